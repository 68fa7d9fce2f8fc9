"""`jagged.ops` against NumPy: values, two orders of derivatives, one compile, and errors."""

from types import SimpleNamespace

import numpy as np
import pytest
from jagged import operator_reference as reference

import pliant
from pliant.jagged import ops

# The lengths of the rows, the dense length, the features, and how many entries lie outside the rows at each end.
BATCHES = [
    ([3, 0, 2, 5], 3, 4, 0),
    ([], 2, 3, 0),
    ([0, 0], 1, 2, 0),
    ([1], 1, 1, 0),
    ([2, 4], 0, 2, 0),
    ([2, 1, 6], 4, 0, 0),
    ([4, 0, 1], 3, 5, 2),
    ([2, 300, 1], 290, 17, 0),
]


def batch(lengths, length, features, margin, dtype=np.float64, levels=1, index=np.int64):
    rng = np.random.default_rng(len(lengths))

    def random(*shape):
        values = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
        return (values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)

    offsets = [np.cumsum([margin, *lengths]).astype(index)]
    for _ in range(levels - 1):
        offsets.append(np.cumsum([margin, *rng.integers(0, 4, offsets[-1][-1] + margin)]).astype(index))
    sizes = {"B": len(lengths), "L": length, "D": features, "T": int(offsets[-1][-1]) + margin}
    widths = [length, *[2] * (levels - 1)]
    dense_shape = (len(lengths), *widths, features)
    return SimpleNamespace(
        **sizes,
        random=random,
        lengths=np.array(lengths, index),
        offsets=offsets,
        widths=widths,
        values=lambda: random(sizes["T"], features),
        dense=lambda: random(*dense_shape),
    )


def two_heads(b):
    heads = 2 if b.B else 1
    return b.random(b.B * heads, b.L), b.random(b.T, heads * b.D), b.offsets[0]


# For each operator: its arguments, and its first result.
NESTED = {
    "jagged_to_padded_dense": (lambda b: (b.values(), b.offsets, b.widths, -1.5), reference.pad),
    "dense_to_jagged": (lambda b: (b.dense(), b.offsets, b.T), reference.unpad),
    "jagged_dense_elementwise_add": (
        lambda b: (b.values(), b.offsets, b.dense()),
        lambda x, offsets, y: reference.pad(x, offsets, y.shape[1:-1]) + y,
    ),
    "jagged_dense_elementwise_add_jagged_output": (
        lambda b: (b.values(), b.offsets, b.dense()),
        lambda x, offsets, y: x + reference.unpad(y, offsets, len(x)),
    ),
    "jagged_dense_dense_elementwise_add_jagged_output": (
        lambda b: (b.values(), b.offsets, b.dense(), b.dense()),
        lambda x, offsets, y, z: x + reference.unpad(y, offsets, len(x)) + reference.unpad(z, offsets, len(x)),
    ),
    "jagged_dense_elementwise_mul": (
        lambda b: (b.values(), b.offsets, b.dense()),
        lambda x, offsets, y: x * reference.unpad(y, offsets, len(x)),
    ),
}
OPERATORS = NESTED | {
    "jagged_2d_to_dense": (
        lambda b: (b.values(), b.offsets[0], b.L),
        lambda x, offsets, length: reference.pad(x, [offsets], [length]),
    ),
    "jagged_1d_to_dense": (
        lambda b: (b.random(b.T), b.offsets[0], b.L, 7),
        lambda x, offsets, length, padding: reference.pad(x, [offsets], [length], padding),
    ),
    "batched_dense_vec_jagged_2d_mul": (two_heads, reference.vector_product),
    "jagged_softmax": (lambda b: (b.values(), b.offsets[0], b.L), reference.softmax),
    "jagged_jagged_bmm": (
        lambda b: (b.values(), b.random(b.T, b.D + 2), b.offsets[0], b.L),
        reference.jagged_jagged_bmm,
    ),
    "jagged_dense_bmm": (
        lambda b: (b.values(), b.offsets[0], b.random(b.B, b.D, b.D + 2), b.L),
        reference.jagged_dense_bmm,
    ),
    "jagged_index_select": (
        lambda b: (b.values(), b.lengths, np.tile(b.lengths % max(b.B, 1), 2)),
        lambda x, lengths, rows: reference.joined([reference.split(x, lengths)[row] for row in rows], x)[0],
    ),
    "jagged_slice": (
        lambda b: (b.random(b.T), b.lengths, (b.lengths + 1) // 2, b.L),
        lambda x, lengths, starts, count: reference.joined(
            [row[start : start + count] for row, start in zip(reference.split(x, lengths), starts)], x
        )[0],
    ),
    "jagged_1d_to_truncated_values": (
        lambda b: (b.random(b.T), b.lengths, b.L),
        lambda x, lengths, count: reference.joined([row[:count] for row in reference.split(x, lengths)], x)[0],
    ),
    "masked_select_jagged_1d": (
        lambda b: (b.random(b.T), b.lengths, b.random(b.T).real > 0),
        lambda x, lengths, mask: x[: lengths.sum()][mask[: lengths.sum()]],
    ),
}


def tensors(value):
    if isinstance(value, list | tuple):
        return [tensors(item) for item in value]
    return pliant.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value


def first_result(name, *arguments):
    result = getattr(ops, name)(*arguments)
    return result if isinstance(result, pliant.Tensor) else result[0]


def is_inexact(argument):
    return isinstance(argument, np.ndarray) and argument.dtype.kind in "fc"


def with_gradients(name):
    """The result, the gradients of its squared norm, and those of the gradients' squared norm."""

    def run(*arguments):
        operands = [x.requires_grad_() for x in arguments if isinstance(x, pliant.Tensor) and x.dtype.is_inexact]
        result = first_result(name, *arguments)
        first = pliant.autograd.grad((result * result.conj()).real.sum(), operands, create_graph=True)
        second = pliant.autograd.grad(sum((x * x.conj()).real.sum() for x in first), operands)
        return result.detach(), [x.detach() for x in first], second

    return run


def run_on(function, arguments):
    inputs = tensors(arguments)
    for tensor, array in zip(inputs, arguments):
        if is_inexact(array):
            tensor.requires_grad_()
    result, first, second = function(*inputs)
    return result.numpy(), [x.numpy() for x in first], [x.numpy() for x in second]


def assert_derivative(function, arguments, gradients, random):
    """Compare the slope of a real function along a random direction with a central difference."""
    steps = [1e-6 * random(*x.shape) if is_inexact(x) else None for x in arguments]
    ahead, behind = ([x if s is None else x + sign * s for x, s in zip(arguments, steps)] for sign in (1, -1))
    slope = sum(np.vdot(g, s).real for g, s in zip(gradients, [s for s in steps if s is not None], strict=True))
    assert slope * 1e6 == pytest.approx((function(ahead) - function(behind)) * 5e5, rel=1e-5, abs=1e-6)


def squared_norm(*arrays):
    return sum(np.vdot(array, array).real for array in arrays)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize(
    ("name", "levels"), [(name, 1) for name in OPERATORS] + [(name, levels) for name in NESTED for levels in (2, 5)]
)
def test_values_and_two_derivatives(name, levels, dtype):
    make, expected = OPERATORS[name]
    function = with_gradients(name)
    for sizes in BATCHES[:-1]:
        b = batch(*sizes, dtype, levels, np.int32 if dtype is np.float64 else np.int64)
        arguments = make(b)
        result, first, second = run_on(function, arguments)
        np.testing.assert_allclose(result, expected(*arguments), 1e-12, 1e-12, strict=True)
        assert_derivative(lambda moved: squared_norm(expected(*moved)), arguments, first, b.random)
        assert_derivative(lambda moved: squared_norm(*run_on(function, moved)[1]), arguments, second, b.random)


@pytest.mark.parametrize(
    ("name", "levels", "dtype"),
    [
        *((name, 1, np.float64) for name in OPERATORS if "d_to_dense" not in name),
        ("jagged_to_padded_dense", 5, np.float64),
        ("jagged_dense_elementwise_mul", 2, np.complex128),
        ("jagged_dense_bmm", 1, np.complex128),
    ],
)
def test_one_compile_serves_every_size(name, levels, dtype):
    function = with_gradients(name)
    compiled = pliant.compile(function)
    for sizes in BATCHES:
        arguments = OPERATORS[name][0](batch(*sizes, dtype, levels))
        (result, first, second), (want, *wanted) = run_on(compiled, arguments), run_on(function, arguments)
        for got, expected in zip([result, *first, *second], [want, *wanted[0], *wanted[1]], strict=True):
            np.testing.assert_allclose(got, expected, 1e-9, 1e-9 * np.abs(expected).max(initial=1), strict=True)
    assert compiled.compile_count == 1


@pytest.mark.parametrize("dtype", [pliant.float16, pliant.bfloat16, pliant.float32])
def test_narrow_floats_round_once(dtype):
    def everything(calls):
        return [first_result(name, *arguments) for name, arguments in calls.items()]

    b, calls, expected = batch(*BATCHES[0]), {}, []
    for name in ("jagged_to_padded_dense", "jagged_dense_elementwise_mul", "jagged_softmax", "jagged_jagged_bmm"):
        arrays = OPERATORS[name][0](b)
        calls[name] = [x.to(dtype) if is_inexact(array) else x for x, array in zip(tensors(arrays), arrays)]
        rounded = [x.double().numpy() if is_inexact(array) else array for x, array in zip(calls[name], arrays)]
        expected.append(pliant.from_numpy(OPERATORS[name][1](*rounded)).to(dtype))
    pliant.testing.assert_close(everything(calls), expected)
    pliant.testing.assert_close(pliant.compile(everything)(calls), expected)


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    return pliant.compile if request.param == "compiled" else lambda function: function


def test_padding_keeps_every_value(mode):
    offsets = [pliant.tensor([0, 3, 4])]
    pad = mode(lambda values, padding: ops.jagged_to_padded_dense(values, offsets, [3], padding))
    odd = pad(pliant.tensor([-0.0, np.nan, -np.inf, np.inf]), -1.0)
    assert repr(odd.tolist()) == "[[-0.0, nan, -inf], [inf, -1.0, -1.0]]"
    large = 2**53 + 1
    assert pad(pliant.tensor([-(2**63), 1, 2, 3]), large).tolist() == [[-(2**63), 1, 2], [3, large, large]]
    assert pad(pliant.tensor([True, False, True, False]), True).tolist() == [[True, False, True], [False, True, True]]


@pytest.mark.parametrize("name", ["jagged_dense_elementwise_mul", "jagged_softmax", "jagged_dense_bmm"])
def test_entries_beyond_the_limit_may_hold_anything(name):
    arguments = OPERATORS[name][0](batch([3, 1], 2, 2, 0))
    expected = run_on(with_gradients(name), arguments)
    arguments[0][2] = np.nan
    np.testing.assert_equal(run_on(with_gradients(name), arguments)[:2], expected[:2])


def test_sizes_that_come_from_data(mode):
    def round_trip(values, lengths):
        offsets = ops.asynchronous_complete_cumsum(lengths)
        dense = ops.jagged_to_padded_dense(values, [offsets], [lengths.max()])
        return dense, ops.dense_to_jagged(dense, [offsets])[0]

    function = mode(round_trip)
    for lengths in ([2, 0, 3], [1], [7, 7]):
        values = pliant.randn(sum(lengths), 2)
        dense, again = function(values, pliant.tensor(lengths))
        assert dense.shape == (len(lengths), max(lengths), 2)
        assert pliant.equal(again, values)
    assert getattr(function, "compile_count", 1) == 1


def test_lengths_keys_and_permutations(mode):
    def everything(values, lengths):
        offsets, by_key = ops.asynchronous_complete_cumsum(lengths), lengths.reshape(2, -1)
        rows, lengths_of_first = pliant.tensor([2, 0, 1], dtype=pliant.int32), by_key[0]
        moved = ops.asynchronous_complete_cumsum(lengths_of_first[rows])
        return {
            "complete": [offsets, ops.asynchronous_complete_cumsum(by_key), ops.asynchronous_complete_cumsum(rows[:0])],
            "partial": [ops.asynchronous_exclusive_cumsum(lengths), ops.asynchronous_inclusive_cumsum(lengths)],
            "keyed": ops.keyed_jagged_index_select_dim1(values, lengths, offsets, pliant.tensor([1, 0, 0]), 3, -values),
            "permute": [ops.expand_into_jagged_permute(rows, offsets[:4], moved, 4)],
            "stacked 1d": ops.stacked_jagged_1d_to_dense(values, by_key, [0, 4, 9], [1, 2], -1),
            "stacked 2d": ops.stacked_jagged_2d_to_dense(values[:, None], by_key, [0, 4, 9], [0, 1]),
            "select": ops.jagged_index_select(values, lengths, rows, 4),
            "slice": ops.jagged_slice(values, lengths, lengths // 2, 1),
            "mask": ops.masked_select_jagged_1d(values, lengths, values % 2 == 0),
        }

    results = mode(everything)(pliant.arange(9).int(), pliant.tensor([1, 2, 1, 3, 0, 2], dtype=pliant.int32))
    assert {x.dtype for result in results.values() for x in result} == {pliant.int32}
    assert {name: [x.tolist() for x in result] for name, result in results.items()} == {
        "complete": [[0, 1, 3, 4, 7, 7, 9], [[0, 1, 3, 4], [0, 3, 3, 5]], [0]],
        "partial": [[0, 1, 3, 4, 7, 7], [1, 3, 4, 7, 7, 9]],
        "keyed": [[1, 2, 0, 0, 4, 5, 6, 4, 5, 6], [2, 1, 1, 0, 3, 3], [-1, -2, 0, 0, -4, -5, -6, -4, -5, -6]],
        "permute": [[3, 0, 1, 2]],
        "stacked 1d": [[[0], [1], [3]], [[4, 5], [-1, -1], [7, 8]]],
        "stacked 2d": [[[], [], []], [[[4]], [[0]], [[7]]]],
        "select": [[3, 0, 1, 2], [1, 1, 2]],
        "slice": [[0, 2, 3, 5, 8], [1, 1, 1, 1, 0, 1]],
        "mask": [[0, 2, 4, 6, 8], [1, 1, 0, 2, 0, 1]],
    }


@pytest.mark.parametrize(
    "call",
    [
        lambda x, offsets: ops.jagged_to_padded_dense(x, [offsets], [2]),
        lambda x, offsets: ops.dense_to_jagged(pliant.ones(2, 3, 2), [offsets], 4),
        lambda x, offsets: ops.jagged_softmax(x, offsets, 9),
        lambda x, offsets: ops.jagged_jagged_bmm(x, x, offsets, 9),
    ],
)
def test_malformed_offsets_raise(call, mode):
    function, values = mode(call), pliant.ones(4, 2)
    function(values, pliant.tensor([0, 1, 4]))
    for offsets, message in [
        ([0, 3, 2], "row 1 starts at 3 and ends at 2"),
        ([0, 1, 2**40], "only 4"),
        ([-1, 1, 4], "-1"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(values, pliant.tensor(offsets))


def test_malformed_lengths_and_indices_raise(mode):
    select = mode(lambda lengths, rows, total: ops.jagged_index_select(pliant.ones(4, 2), lengths, rows, total))
    for lengths, rows, total, error, message in [
        ([1, -1], [0], 1, ValueError, "row 1 cannot have length -1"),
        ([2**62, 2**62], [0], 1, ValueError, "row 1 cannot have length"),
        ([1, 4], [0], 1, ValueError, "add up to 5"),
        ([1, 3], [2], 1, IndexError, "index 2"),
        ([1, 3], [1], 9, ValueError, "num_dense_output_rows is 9"),
    ]:
        with pytest.raises(error, match=message):
            select(pliant.tensor(lengths), pliant.tensor(rows), total)


def test_wrong_arguments_are_named():
    x, offsets, lengths = pliant.ones(4, 2), pliant.tensor([0, 1, 4]), pliant.tensor([1, 3])
    for call, error, message in [
        (lambda: ops.jagged_to_padded_dense(x, offsets, [2]), TypeError, "list of offsets"),
        (lambda: ops.jagged_to_padded_dense(x, [offsets] * 6, [2] * 6), RuntimeError, "1 to 5 levels"),
        (lambda: ops.jagged_to_padded_dense(x, [offsets], [2, 2]), RuntimeError, "2 maximum lengths for 1"),
        (lambda: ops.jagged_to_padded_dense(x, [offsets, offsets], [2, 2]), ValueError, "only 2 entries"),
        (lambda: ops.jagged_2d_to_dense(x, offsets, -1), ValueError, "must not be negative"),
        (lambda: ops.jagged_2d_to_dense(x, offsets.float(), 1), TypeError, "must hold integers"),
        (lambda: ops.jagged_dense_elementwise_mul(x, [offsets], pliant.ones(3, 2, 2)), RuntimeError, r"\(2, 2, 2\)"),
        (lambda: ops.jagged_jagged_bmm(x, x.double(), offsets, 2), RuntimeError, "one dtype"),
        (lambda: ops.batched_dense_vec_jagged_2d_mul(pliant.ones(3, 2), x, offsets), RuntimeError, "multiple of"),
        (lambda: ops.jagged_slice(x[:, 0], lengths, lengths + 1, 1), RuntimeError, "cannot start at 2"),
        (lambda: ops.asynchronous_complete_cumsum(pliant.tensor([2**30] * 2).int()), OverflowError, "does not fit"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_batches_that_span_many_tasks():
    def both_ways(values, offsets):
        dense = ops.jagged_to_padded_dense(values.T, [offsets], [9], 0.5)
        return dense, ops.dense_to_jagged(dense.flip(-1)[..., :1].expand(-1, -1, 2), [offsets])[0]

    lengths = np.random.default_rng(0).integers(0, 12, 30_000)
    lengths[77] = 150_000
    offsets = np.cumsum([0, *lengths])
    values = np.arange(2.0 * offsets[-1]).reshape(2, -1)
    dense, again = pliant.compile(both_ways)(*tensors([values, offsets]))
    expected = reference.pad(values.T, [offsets], [9], 0.5)
    np.testing.assert_array_equal(dense.numpy(), expected)
    np.testing.assert_array_equal(again.numpy(), reference.unpad(expected[..., [1, 1]], [offsets], offsets[-1]))


@pytest.mark.parametrize("length", [2**40, 2**62, 2**63 - 1])
def test_a_length_beyond_any_memory_raises(length, mode):
    pad = mode(lambda values, offsets, length: ops.jagged_to_padded_dense(values, [offsets], [length]))
    arguments = pliant.ones(4, 4), pliant.arange(5)
    pad(*arguments, 2)
    with pytest.raises((MemoryError, ValueError, OverflowError)):
        pad(*arguments, length)
