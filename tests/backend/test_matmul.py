"""The matmul routine against NumPy, on every path that its planner can choose."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from backend.native import HOST, TARGETS, call_routine, fenced, load

from pliant.backends.cpu import allocator, threads
from pliant.backends.llvm.builder import F32, I64, POINTER, VOID, Module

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
    (1, 3, 3, 2070, 64),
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


every_variant = pytest.mark.parametrize(
    ("dtype", "target"),
    [pytest.param(dtype, TARGETS[name], id=f"{dtype}-{name}") for name in TARGETS for dtype in ("float32", "float64")],
)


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
    return view(fenced(random.integers(-4, 5, stored, np.int8).astype(dtype), at_end=random.random() < 0.75))


def multiply(a, b, target=HOST, epilogue=0):
    c = fenced(np.full((*a.shape[:3], b.shape[3]), np.nan, a.dtype))
    closure = (ctypes.c_int64 * 2)(c.ctypes.data, c.shape[3])
    callbacks = {"epilogue": (epilogue, ctypes.addressof(closure)), "fetch": (0, 0), "dot": (0, 0)}
    call_routine("matmul", [a, b, c], callbacks, target)
    return c


def operands(random, sizes, dtype, layouts):
    *batch, rows, depth, columns = sizes
    a = operand(random, (*batch, rows, depth), dtype, layouts[0])
    return a, operand(random, (*batch, depth, columns), dtype, layouts[1])


def expected(a, b):
    return np.ascontiguousarray(a) @ np.ascontiguousarray(b)


USUAL_LAYOUTS = [(left, right) for left in ("plain", "transposed") for right in ("plain", "transposed")]


@every_variant
def test_every_blocking_and_layout(dtype, target):
    random = np.random.default_rng(0)
    for sizes in SHAPES:
        for layouts in [*USUAL_LAYOUTS, ("strided", "strided")]:
            a, b = operands(random, sizes, dtype, layouts)
            assert np.array_equal(multiply(a, b, target), expected(a, b)), (sizes, layouts)


@every_variant
def test_random_small_shapes_and_strides(dtype, target):
    random = np.random.default_rng(1)
    names = ["plain", "transposed"] * 3 + ["strided", "shared", "inner shared", "one row", "one column"]
    for _ in range(600):
        threads.set_num_threads(int(random.integers(1, 5)))
        sizes = (*random.integers(1, 4, 2), *(random.integers(0, random.choice([3, 20, 150])) for _ in range(3)))
        layouts = random.choice(names, 2)
        a, b = operands(random, sizes, dtype, layouts)
        assert np.array_equal(multiply(a, b, target), expected(a, b)), (sizes, layouts)


@pytest.mark.parametrize("layouts", USUAL_LAYOUTS)
def test_bits_do_not_depend_on_threads(layouts):
    random = np.random.default_rng(2)
    for sizes in SHAPES:
        a, b = operands(random, sizes, np.float32, layouts)
        a[...], b[...] = random.random(a.shape, np.float32), random.random(b.shape, np.float32)
        results = []
        for count in (1, 2, 3, 6):
            threads.set_num_threads(count)
            results.append(multiply(a, b))
        assert all(np.array_equal(results[0], result) for result in results), sizes
        np.testing.assert_allclose(results[0], expected(a.astype(float), b.astype(float)), rtol=2e-6)


@every_variant
def test_nan_and_infinity_stay_in_their_row_and_column(dtype, target):
    for rows in (3, 50):
        for layouts in USUAL_LAYOUTS:
            a, b = operands(np.random.default_rng(3), (1, 1, rows, 67, 35), dtype, layouts)
            a[...], b[...] = 1, 1
            a[0, 0, 1, -1], b[0, 0, -1, -1] = np.nan, np.inf
            wanted = np.full((1, 1, rows, 35), 67, dtype)
            wanted[..., -1], wanted[..., 1, :] = np.inf, np.nan
            np.testing.assert_array_equal(multiply(a, b, target), wanted)


def test_epilogue_sees_each_finished_element_once():
    module = Module()
    function = module.function("epilogue", VOID, [POINTER, I64, I64, I64, I64], exported=True)
    arguments, row_begin, row_end, column_begin, column_end = function.arguments
    c, columns = function.load(POINTER, arguments), function.load(I64, function.offset(arguments, 8))
    with function.loop(row_begin, row_end) as row, function.loop(column_begin, column_end) as column:
        place = function.offset(c, row * columns + column, F32)
        function.store(function.load(F32, place) * 2 + 1, place)
    library = load(module, ["epilogue"])
    random = np.random.default_rng(4)
    threads.set_num_threads(3)
    for sizes in [*SHAPES, (2, 2, 5, 0, 9), (2, 1, 5, 0, 1), (1, 1, 0, 4, 4), (0, 2, 4, 4, 4)]:
        for layouts in [*USUAL_LAYOUTS, ("plain", "shared")]:
            a, b = operands(random, sizes, np.float32, layouts)
            result = multiply(a, b, epilogue=library.address("epilogue"))
            assert np.array_equal(result, expected(a, b) * 2 + 1), (sizes, layouts)


def test_eight_callers_at_once_and_no_leak():
    def check(seed):
        random = np.random.default_rng(seed)
        a, b = operands(random, (1, 1, 100, 900, 90), np.float32, USUAL_LAYOUTS[seed % 4])
        wanted = expected(a, b)
        return all(np.array_equal(multiply(a, b), wanted) for _ in range(20))

    threads.set_num_threads(3)
    live = allocator.live_bytes()
    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(check, range(8)))
    assert allocator.live_bytes() <= live


def test_a_weight_changed_between_calls_is_packed_again():
    a, b = operands(np.random.default_rng(5), (1, 1, 300, 40, 64), np.float32, ("plain", "plain"))
    for _ in range(3):
        b += 1
        assert np.array_equal(multiply(a, b), expected(a, b))
