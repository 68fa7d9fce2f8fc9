"""The IR writer, checked by running what it writes."""

import ctypes
import math
import operator

import numpy as np
import pytest
from backend.native import load

from pliant.backends.llvm.builder import F16, F32, F64, I1, I8, I32, I64, POINTER, VOID, Module, idioms


def run(write, *arrays):
    """Call `write(function, *pointers)` to build a function, and run that on the arrays."""
    module = Module()
    function = module.function("main", VOID, [POINTER] * len(arrays), exported=True)
    write(function, *function.arguments)
    library = load(module, ["main"])
    entry = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(library.address("main"))
    entry(*(array.ctypes.data for array in arrays))


def store_rows(function, out, values):
    for index, value in enumerate(values):
        function.store(value, function.offset(out, index, value.type))


COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
INTEGER_OPERATORS = [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor]
FLOAT_OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]


@pytest.mark.parametrize(
    ("type", "values", "operators"),
    [
        (I32, np.array([-7, 0, 1, 2**31 - 1], np.int32), INTEGER_OPERATORS),
        (F64, np.array([-0.0, 1, math.nan, -math.inf]), FLOAT_OPERATORS),
    ],
)
def test_operators_match_numpy(type, values, operators):
    def formulas(x):
        pairs = [pair for number in (0, 1, -3) for pair in ((x, number), (number, x))]
        return [apply(*pair) for apply in operators + COMPARISONS for pair in pairs] + [-x, abs(x)]

    def write(function, source, out):
        results = formulas(function.load(type.vector(4), source))
        store_rows(function, out, [function.cast(result, type) for result in results])

    with np.errstate(all="ignore"):
        wanted = np.array(formulas(values), values.dtype)
    out = np.empty_like(wanted)
    run(write, values, out)
    np.testing.assert_array_equal(out, wanted)
    assert np.array_equal(np.signbit(out[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize(("type", "dtype"), [(F16, np.float16), (F32, np.float32), (F64, np.float64)])
def test_float_constants_round_as_numpy_does(type, dtype):
    numbers = [0.1, -0.0, 1e-7, 1e-40, 5e-324, 65520.0, -1e300, math.inf, math.nan]
    out = np.empty(len(numbers), dtype)
    run(lambda function, pointer: store_rows(function, pointer, [function.constant(type, x) for x in numbers]), out)
    with np.errstate(over="ignore"):
        assert out.tobytes() == np.array(numbers).astype(dtype).tobytes()


def test_loops_and_branches():
    def write(function, out):
        total, steps, number = function.variable(0), function.variable(0), function.variable(27)
        with function.loop(10, -1, -3) as index:
            with function.when(index & 1 == 0):
                with function.when(index > 5):
                    total.set(total.get() + 1000)
                with function.otherwise():
                    total.set(total.get() + 100)
            with function.otherwise():
                total.set(total.get() + index)
        with function.loop(3, 3):
            function.return_()
        with function.forever() as loop:
            loop.break_if(number.get() == 1)
            number.set(function.select(number.get() % 2 == 0, number.get() // 2, 3 * number.get() + 1))
            steps.set(steps.get() + 1)
        store_rows(function, out, [total.get(), steps.get()])
        function.return_()
        function.store(function.constant(I64, -1), out)

    out = np.zeros(2, np.int64)
    run(write, out)
    assert out.tolist() == [1108, 111]


@pytest.mark.parametrize("lanes", [1, 4, 16])
def test_masked_and_indexed_memory(lanes):
    def write(function, source, doubled, reversed_):
        with function.loop(0, 21, lanes) as start:
            mask = function.lane_mask(19 - start, lanes)
            values = function.load(F32.vector(lanes), function.offset(source, start, F32), mask)
            indices = start + function.iota(I64.vector(lanes))
            gathered = function.gather(F32, function.offset(source, indices, F32), mask)
            function.store(values + gathered, function.offset(doubled, start, F32), mask)
            function.scatter(values, function.offset(reversed_, 18 - indices, F32), mask)

    source, doubled, reversed_ = np.arange(19, dtype=np.float32), *np.full((2, 40), -1, np.float32)
    run(write, source, doubled, reversed_)
    assert doubled.tolist() == [*(2 * source), *[-1] * 21]
    assert reversed_.tolist() == [*source[::-1], *[-1] * 21]


def test_folding_and_transposing_lanes():
    def write(function, square, folded):
        rows = [function.load(I64.vector(8), function.offset(square, 8 * row, I64)) for row in range(8)]
        store_rows(function, square, idioms.transposed(rows))
        store_rows(function, folded, [idioms.fold_lanes(row, operator.add, 2) for row in rows])

    original = np.arange(64).reshape(8, 8) ** 2
    square, folded = original.copy(), np.empty((8, 2), np.int64)
    run(write, square, folded)
    np.testing.assert_array_equal(square, original.T)
    np.testing.assert_array_equal(folded, original.reshape(8, 4, 2).sum(1))


def test_bisection_matches_numpy():
    def write(function, values, out):
        with function.loop(0, 7) as length, function.loop(0, 10) as sought:

            def is_reached(index):
                return function.load(I64, function.offset(values, index, I64)) >= sought

            function.store(idioms.bisect(0, length, is_reached), function.offset(out, length * 10 + sought, I64))

    values, out = np.array([1, 3, 3, 3, 4, 8]), np.empty((7, 10), np.int64)
    run(write, values, out)
    np.testing.assert_array_equal(out, [values[:length].searchsorted(range(10)) for length in range(7)])


def test_casts_and_calls():
    def write(function, out):
        byte = function.constant(I8, 200)
        values = [
            function.cast(byte, F64),
            function.cast(byte, F64, signed=False),
            function.cast(function.constant(I1, 1), F64),
            function.cast(function.cast(function.constant(F32, -2.9), I32), F64),
            function.cast(function.bitcast(function.constant(I32, 0x3FC00000), F32), F64),
            function.call("cbrt", F64, 8.0),
            function.intrinsic("sqrt", function.constant(F64, 9)),
        ]
        store_rows(function, out, values)

    out = np.empty(7)
    run(write, out)
    assert out.tolist() == [-56, 200, 1, -2, 1.5, 2, 3]


def test_mistakes_are_caught_while_writing():
    function = Module().function("main", VOID, [I64, F32])
    integer, real = function.arguments
    with pytest.raises(TypeError, match="expected i64"):
        integer + real
    with pytest.raises(TypeError, match="got the float"):
        integer * 0.5
    with pytest.raises(TypeError, match="run time"):
        bool(integer < 1)
    with pytest.raises(RuntimeError, match="directly after"), function.otherwise():
        pass
