"""The vector functions against references of higher precision, over the whole range of each type."""

import ctypes
import functools
import itertools
import math
import re

import mpmath
import numpy as np
import pytest
from backend.native import load
from scipy import special

from pliant.backends.cpu import jit
from pliant.backends.cpu.target import AVX2, AVX512, NEON
from pliant.backends.llvm.builder import F32, F64, I32, I64, POINTER, VOID, Module
from pliant.backends.llvm.vector_math import FUNCTIONS, ULP_BOUNDS, apply_function, exp_weight

ELEMENTS = {np.float32: F32, np.float64: F64}
BINARY = {"atan2", "fmod", "hypot", "pow"}
LANES = (16, 1, 3, 4)
# What is asked of the C library, which promises no bound.
LIBRARY_ULPS = 8
REFERENCES = {
    "erf": lambda x: special.erf(x.astype(np.float64)),
    "erfc": lambda x: np.vectorize(math.erfc)(x.astype(np.float64)),
    "lgamma": np.vectorize(lambda x: precise_lgamma(float(x))),
    "sigmoid": lambda x: np.where(x < 0, np.exp(x), 1) / (1 + np.exp(-np.abs(x))),
}


def precise_lgamma(x):
    """SciPy's is inexact near its roots, and wrong for subnormals."""
    if math.isinf(x) or (x <= 0 and x.is_integer()):
        return math.inf
    return x if math.isnan(x) else float(mpmath.loggamma(x).real)


def add_loop(module, symbol, emit, arity, type):
    function = module.function(symbol, VOID, [I64] + [POINTER] * (arity + 1), exported=True)
    count, result, *sources = function.arguments
    with function.loop(0, count, type.lanes) as index:
        places = [function.offset(source, index, type.element) for source in sources]
        value = emit(*(function.load(type, place) for place in places))
        function.store(value, function.offset(result, index, type.element))


@functools.cache
def compiled(name, dtype):
    module = Module()
    emit = exp_weight if name == "exp_weight" else functools.partial(apply_function, name)
    for lanes in LANES:
        add_loop(module, f"run{lanes}", emit, 1 + (name in BINARY), ELEMENTS[dtype].vector(lanes))
    return load(module, [f"run{lanes}" for lanes in LANES])


def run(name, *operands, lanes=16):
    count = len(operands[0])
    arrays = [np.resize(operand, count + -count % lanes) for operand in operands]
    arrays.insert(0, np.empty_like(arrays[0]))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(arrays))
    address = compiled(name, operands[0].dtype.type).address(f"run{lanes}")
    signature(address)(len(arrays[0]), *(array.ctypes.data for array in arrays))
    return arrays[0][:count]


def landmarks(dtype):
    info = np.finfo(dtype)
    points = [0, 0.5, 1, 2, 3, 4, 10, np.pi / 4, np.pi / 2, np.pi, 0.5**0.5, 2**0.5, 2.0**20, np.inf]
    points += [info.max, info.tiny, info.smallest_subnormal, info.eps, 1 / info.eps, 2 / info.eps]
    points += [info.maxexp, np.log(info.max), np.log(info.tiny), np.log(info.smallest_subnormal)]
    points = np.array(points + [np.nan], dtype)
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return np.concatenate([points, -points])


def spread(dtype, count, random):
    """Every bit pattern is equally likely in one part; the others cover where functions bend."""
    info = np.finfo(dtype)
    patterns = np.frombuffer(random.bytes(count * info.bits // 8), dtype)
    parts = [
        np.where(np.isnan(patterns), np.nan, patterns),
        random.normal(size=count) * 2.0 ** random.uniform(-8, 6, count),
        1 + random.normal(size=count) * 2.0 ** random.uniform(-20, 0, count),
        random.uniform(-1.2, 1.2, count) * info.maxexp,
        np.round(2.0 ** random.uniform(0, 21, count)) * (np.pi / 2),
        random.integers(-40, 40, count),
    ]
    return random.permutation(np.concatenate(parts).astype(dtype))


def samples(name, dtype, count):
    random = np.random.default_rng(0)
    if name not in BINARY:
        return [np.concatenate([landmarks(dtype), spread(dtype, count, random)])]
    pairs = np.array(list(itertools.product(landmarks(dtype), repeat=2))).T
    left, right = spread(dtype, count, random), spread(dtype, count, random)
    # Powers that land anywhere between underflow and overflow, whatever the base.
    reach = random.uniform(-1.2, 1.2, len(left)) * np.finfo(dtype).maxexp / np.log2(np.abs(left))
    return [np.concatenate([pairs[0], left, left]), np.concatenate([pairs[1], right, reach.astype(dtype)])]


def reference(name, *operands):
    wide = np.float64 if operands[0].dtype == np.float32 else np.longdouble
    return (REFERENCES.get(name) or getattr(np, name))(*(x.astype(wide) for x in operands))


def ulps(actual, exact):
    """Return the error of each result. A wrong NaN, infinity or sign counts as infinite."""
    rounded = exact.astype(actual.dtype)
    largest = np.finfo(actual.dtype).max
    unit = np.spacing(np.minimum(np.abs(rounded), largest / 2))
    error = np.abs(actual - exact) / np.where(np.abs(rounded) > largest / 2, 2 * unit, unit)
    error = np.where(np.isfinite(rounded), error, np.where(actual == rounded, 0, np.inf))
    error = np.where(np.isnan(actual) | (np.signbit(actual) != np.signbit(rounded)), np.inf, error)
    return np.where(np.isnan(actual) & np.isnan(rounded), 0, error)


@pytest.fixture(autouse=True)
def quiet_floats():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", ELEMENTS)
@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_error_stays_within_the_stated_bound(name, dtype):
    bound = ULP_BOUNDS[name][dtype is np.float64]
    operands = samples(name, dtype, 20_000 if bound else 500)
    if bound is None:
        bound = LIBRARY_ULPS
    elif dtype is np.float64 and np.finfo(np.longdouble).bits == 64:
        bound += 2  # The reference is no more precise than the result.
    error = ulps(run(name, *operands), reference(name, *operands))
    worst = error.argmax()
    assert error[worst] <= bound, [operand[worst] for operand in operands]


@pytest.mark.parametrize("dtype", ELEMENTS)
@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_a_result_depends_on_neither_neighbours_nor_lane_count(name, dtype):
    operands = samples(name, dtype, 300)
    alone = run(name, *operands, lanes=1)
    for lanes in (3, 4, 16):
        together = run(name, *operands, lanes=lanes)
        np.testing.assert_array_equal(together, alone)
        assert (np.signbit(together) == np.signbit(alone))[~np.isnan(alone)].all()


@pytest.mark.parametrize("dtype", ELEMENTS)
def test_results_that_users_compare_exactly_are_exact(dtype):
    def check(name, expected, *operands):
        actual = run(name, *(np.array(operand, dtype) for operand in operands))
        np.testing.assert_array_equal(actual, np.array(expected, dtype), name)

    whole = np.arange(-140, 128)
    check("exp2", 2.0**whole, whole)
    check("log2", whole, 2.0**whole)
    check("log10", range(11), 10.0 ** np.arange(11))
    check("pow", [9, -27, 1e10, 0.25, 3, 4095**2], [3, -3, 10, 2, 9, 4095], [2, 3, 10, -2, 0.5, 2])
    check("hypot", [5, 13, 7], [3, -5, 7], [4, 12, 0])
    check("exp", [1, 0], [0, -np.inf])
    check("cos", [1], [0])
    check("log", [0], [1])
    check("sigmoid", [0.5, 1, 0], [0, 50, -1000])
    check("tanh", [1, -1], [20, -np.inf])
    check("erf", [1, -1], [6, -np.inf])


@pytest.mark.parametrize("name", ["cos", "erf", "sigmoid", "sin", "tanh"])
def test_bounded_functions_never_pass_one(name):
    assert np.nanmax(np.abs(run(name, *samples(name, np.float32, 20_000)))) <= 1


@pytest.mark.parametrize("dtype", ELEMENTS)
def test_softmax_weights(dtype):
    x = np.linspace(np.log(np.finfo(dtype).tiny), 0, 50_000, dtype=dtype)
    assert (ulps(run("exp_weight", x), reference("exp", x)) <= 2.5 + np.abs(x) / 2).all()
    edges = np.array([0, -np.inf, -1e30, -800, np.nan], dtype)
    np.testing.assert_array_equal(run("exp_weight", edges), [1, 0, 0, 0, np.nan])


@pytest.mark.parametrize("target", [AVX2, AVX512, NEON], ids=["avx2", "avx512", "neon"])
def test_vector_functions_are_inline_on_every_target(target):
    module = Module()
    for name, bounds in ULP_BOUNDS.items():
        for element, bound in zip((F32, F64), bounds):
            if bound is not None:
                type = element.vector(target.lanes(element))
                emit = functools.partial(apply_function, name)
                add_loop(module, f"{name}.{type.suffix}", emit, 1 + (name in BINARY), type)
    assembly = jit.emit_assembly(module.text(), target)
    called = set(re.findall(r"^\s+(?:callq?|bl)\s+(\w+)", assembly, re.MULTILINE))
    assert called == {"lanes", "sinf", "cosf", "tanf"}


def test_misuse_is_reported():
    number, integer = Module().function("misuse", VOID, [F32, I32]).arguments
    with pytest.raises(ValueError, match="no vector function is named 'gamma'"):
        apply_function("gamma", number)
    with pytest.raises(TypeError, match="pow takes 2"):
        apply_function("pow", number)
    with pytest.raises(TypeError, match=r"got \(i32\)"):
        apply_function("exp", integer)
