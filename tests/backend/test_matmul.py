"""The matmul routine against NumPy, on every path that its planner can choose."""

import ctypes
import functools
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pliant.backends.cpu import allocator, jit, threads
from pliant.backends.cpu.builder import F32, F64, I64, POINTER, VOID, Module
from pliant.backends.cpu.routines import load_routine, routine_address
from pliant.backends.cpu.target import AVX2, host_target

ROUTINE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
ELEMENTS = {np.float32: F32, np.float64: F64}
# Batch sizes, M, K and N.
SHAPES = [
    (1, 1, 1, 1, 1),
    (1, 1, 7, 1, 130),
    (1, 1, 1, 300, 77),
    (1, 1, 301, 70, 1),
    (2, 3, 40, 50, 1),
    (1, 1, 1, 70_000, 1),
    (1, 1, 10, 384, 203),
    (1, 1, 3, 4200, 37),
    (1, 1, 11, 400, 700),
    (1, 1, 200, 130, 3),
    (1, 1, 97, 64, 128),
    (1, 1, 300, 515, 331),
    (1, 1, 1100, 530, 70),
    (1, 1, 30, 20, 2200),
    (1, 1, 70, 3301, 65),
    (1, 1, 100, 310, 32),
    (1, 3, 33, 900, 47),
    (7, 9, 17, 24, 17),
]


@pytest.fixture(autouse=True)
def restore_threads():
    count = threads.get_num_threads()
    yield
    threads.set_num_threads(count)


@functools.cache
def avx2_library(dtype):
    return load_routine("matmul", ELEMENTS[dtype], AVX2)


@pytest.fixture(params=[(dtype, name) for name in ("host", "avx2") for dtype in ELEMENTS], ids=str)
def variant(request):
    dtype, name = request.param
    if name == "host":
        return dtype, routine_address("matmul", ELEMENTS[dtype])
    if "+avx2" not in host_target().features.split(","):
        pytest.skip("this processor cannot run AVX2")
    return dtype, avx2_library(dtype).address("routine")


def fenced(shape, dtype, at_end):
    """Return an array that starts or ends at a page which faults when touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    inside = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, mmap.PAGESIZE + inside):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (inside - size if at_end else 0)
    return memory[start : start + size].view(dtype).reshape(shape)


def operand(random, shape, dtype, layout):
    """Return small integers, so that every product is exact and can be compared with `==`."""
    *batch, rows, columns = shape
    stored, view = {
        "plain": (shape, lambda x: x),
        "transposed": ((*batch, columns, rows), lambda x: x.swapaxes(2, 3)),
        "strided": ((*batch, rows, 2 * columns), lambda x: x[:, :, ::-1, ::2]),
        "shared": ((1, 1, rows, columns), lambda x: np.broadcast_to(x, shape)),
        "inner shared": ((batch[0], 1, rows, columns), lambda x: np.broadcast_to(x, shape)),
        "one row": ((*batch, 1, columns), lambda x: np.broadcast_to(x, shape)),
        "one column": ((*batch, rows, 1), lambda x: np.broadcast_to(x, shape)),
    }[layout]
    array = fenced(stored, dtype, at_end=random.random() < 0.75)
    array[...] = random.integers(-4, 5, stored, np.int8)
    return view(array)


def multiply(address, a, b, epilogue=0):
    c = fenced((*a.shape[:3], b.shape[3]), a.dtype, at_end=True)
    c[...] = np.nan
    words = [word for x in (a, b, c) for word in (x.ctypes.data, *x.shape, *(s // x.itemsize for s in x.strides))]
    epilogue_arguments = (ctypes.c_int64 * 2)(c.ctypes.data, c.shape[3])
    assert ROUTINE(address)((ctypes.c_int64 * 29)(*words, epilogue, ctypes.addressof(epilogue_arguments))) == 0
    return c


def operands(random, sizes, dtype, layouts):
    *batch, rows, depth, columns = sizes
    a = operand(random, (*batch, rows, depth), dtype, layouts[0])
    return a, operand(random, (*batch, depth, columns), dtype, layouts[1])


def expected(a, b):
    return np.ascontiguousarray(a) @ np.ascontiguousarray(b)


USUAL_LAYOUTS = [(left, right) for left in ("plain", "transposed") for right in ("plain", "transposed")]


def test_every_blocking_and_layout(variant):
    dtype, address = variant
    random = np.random.default_rng(0)
    for sizes in SHAPES:
        for layouts in [*USUAL_LAYOUTS, ("strided", "strided")]:
            a, b = operands(random, sizes, dtype, layouts)
            assert np.array_equal(multiply(address, a, b), expected(a, b)), (sizes, layouts)


def test_random_small_shapes_and_strides(variant):
    dtype, address = variant
    random = np.random.default_rng(1)
    names = ["plain", "transposed"] * 3 + ["strided", "shared", "inner shared", "one row", "one column"]
    for _ in range(600):
        threads.set_num_threads(int(random.integers(1, 5)))
        sizes = (*random.integers(1, 4, 2), *(random.integers(0, random.choice([3, 20, 150])) for _ in range(3)))
        layouts = random.choice(names, 2)
        a, b = operands(random, sizes, dtype, layouts)
        assert np.array_equal(multiply(address, a, b), expected(a, b)), (sizes, layouts)


@pytest.mark.parametrize("layouts", USUAL_LAYOUTS)
def test_bits_do_not_depend_on_threads(layouts):
    random = np.random.default_rng(2)
    for sizes in SHAPES:
        a, b = operands(random, sizes, np.float32, layouts)
        a[...], b[...] = random.random(a.shape, np.float32), random.random(b.shape, np.float32)
        results = []
        for count in (1, 2, 3, 6):
            threads.set_num_threads(count)
            results.append(multiply(routine_address("matmul", F32), a, b))
        assert all(np.array_equal(results[0], result) for result in results), sizes
        np.testing.assert_allclose(results[0], expected(a.astype(float), b.astype(float)), rtol=2e-6)


def test_nan_and_infinity_stay_in_their_row_and_column(variant):
    dtype, address = variant
    for rows in (3, 50):
        for layouts in USUAL_LAYOUTS:
            a, b = operands(np.random.default_rng(3), (1, 1, rows, 67, 35), dtype, layouts)
            a[...], b[...] = 1, 1
            a[0, 0, 1, -1], b[0, 0, -1, -1] = np.nan, np.inf
            wanted = np.full((1, 1, rows, 35), 67, dtype)
            wanted[..., -1], wanted[..., 1, :] = np.inf, np.nan
            np.testing.assert_array_equal(multiply(address, a, b), wanted)


def test_epilogue_sees_each_finished_element_once():
    module = Module()
    function = module.function("epilogue", VOID, [POINTER, I64, I64, I64, I64], exported=True)
    arguments, row_begin, row_end, column_begin, column_end = function.arguments
    c, columns = function.load(POINTER, arguments), function.load(I64, function.offset(arguments, 8))
    with function.loop(row_begin, row_end) as row, function.loop(column_begin, column_end) as column:
        place = function.offset(c, row * columns + column, F32)
        function.store(function.load(F32, place) * 2 + 1, place)
    library = jit.load(module.text(), ["epilogue"])
    random = np.random.default_rng(4)
    threads.set_num_threads(3)
    for sizes in [*SHAPES, (2, 2, 5, 0, 9), (2, 1, 5, 0, 1), (1, 1, 0, 4, 4), (0, 2, 4, 4, 4)]:
        for layouts in [*USUAL_LAYOUTS, ("plain", "shared")]:
            a, b = operands(random, sizes, np.float32, layouts)
            result = multiply(routine_address("matmul", F32), a, b, library.address("epilogue"))
            assert np.array_equal(result, expected(a, b) * 2 + 1), (sizes, layouts)


def test_eight_callers_at_once_and_no_leak():
    def check(seed):
        random = np.random.default_rng(seed)
        a, b = operands(random, (1, 1, 100, 900, 90), np.float32, USUAL_LAYOUTS[seed % 4])
        wanted = expected(a, b)
        return all(np.array_equal(multiply(routine_address("matmul", F32), a, b), wanted) for _ in range(20))

    threads.set_num_threads(3)
    live = allocator.live_bytes()
    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(check, range(8)))
    assert allocator.live_bytes() <= live


def test_a_weight_changed_between_calls_is_packed_again():
    a, b = operands(np.random.default_rng(5), (1, 1, 300, 40, 64), np.float32, ("plain", "plain"))
    for _ in range(3):
        b += 1
        assert np.array_equal(multiply(routine_address("matmul", F32), a, b), expected(a, b))
