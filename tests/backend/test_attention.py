"""The attention primitives, compiled to chains, against the plain definition in NumPy."""

import functools
import itertools

import numpy as np
import pytest
from backend.native import HOST, TARGETS, fenced

import pliant
from pliant.backends.cpu import allocator, threads
from pliant.backends.cpu.executable import Executable
from pliant.graph.tracer import Tracer
from pliant.primitives.attention import attention_backward, attention_forward

DTYPES = (np.float32, np.float64)
NAMES = ("output", "logsumexp", "grad_query", "grad_key", "grad_value")


@functools.cache
def program(dtype, causal, target, prepare=lambda x: x):
    """Both primitives, for any sizes. `prepare` makes the query, the key and the value from the inputs."""
    tracer, real = Tracer(), getattr(pliant, dtype.name)
    with tracer.recording():
        queries, keys, heads, size, value_size, rows = (tracer.new_symbol("s") for _ in range(6))
        shapes = [(queries, heads, size), (keys, heads, size), (keys, heads, value_size), (rows,), (rows,), ()]
        kinds = zip([*shapes, (queries, heads, value_size)], [*[real] * 3, *[pliant.int64] * 2, real, real])
        *operands, grad_output = (
            tracer.add_input(shape, kind, np.zeros([2] * len(shape), kind.numpy)) for shape, kind in kinds
        )
        operands[:3] = map(prepare, operands[:3])
        forward = attention_forward(*operands, causal=causal)
        results = [*forward, *attention_backward(*operands, *forward, grad_output, causal=causal)]
    return Executable(tracer.finish(results), target=target)


def attend(operands, grad_output, causal, target=HOST, **options):
    return program(grad_output.dtype, causal, target, **options)([*operands, grad_output])


def reference(operands, grad_output, causal):
    query, key, value, grad = (array.astype(np.float64).swapaxes(0, 1) for array in (*operands[:3], grad_output))
    query_offsets, key_offsets, scale = operands[3:]
    output, logsumexp = np.zeros(grad.shape), np.full(grad.shape[:2], -np.inf)
    grad_query, grad_key, grad_value = (np.zeros(array.shape) for array in (query, key, value))
    for query_range, key_range in zip(itertools.pairwise(query_offsets), itertools.pairwise(key_offsets)):
        rows, columns = np.s_[:, slice(*query_range)], np.s_[:, slice(*key_range)]
        scores = scale * query[rows] @ key[columns].mT
        if scores.size == 0:
            continue
        if causal:
            scores = np.where(np.tri(*scores.shape[1:], dtype=bool), scores, -np.inf)
        highest = scores.max(-1, keepdims=True)
        weights = np.exp(scores - highest)
        logsumexp[rows] = highest[..., 0] + np.log(weights.sum(-1))
        weights /= weights.sum(-1, keepdims=True)
        output[rows] = weights @ value[columns]
        grad_weights = grad[rows] @ value[columns].mT
        grad_scores = scale * weights * (grad_weights - (weights * grad_weights).sum(-1, keepdims=True))
        grad_query[rows] = grad_scores @ key[columns]
        grad_key[columns] = grad_scores.mT @ query[rows]
        grad_value[columns] = weights.mT @ grad[rows]
    return [result.swapaxes(0, 1) for result in (output, logsumexp, grad_query, grad_key, grad_value)]


def problem(query_lengths, key_lengths=None, heads=2, size=32, value_size=None, dtype=np.float32):
    random = np.random.default_rng(0)
    key_lengths = query_lengths if key_lengths is None else key_lengths
    value_size = size if value_size is None else value_size
    offsets = [np.cumsum([0, *lengths], dtype=np.int64) for lengths in (query_lengths, key_lengths)]
    queries, keys = offsets[0][-1], offsets[1][-1]
    shapes = [(queries, heads, size), (keys, heads, size), (keys, heads, value_size), (queries, heads, value_size)]
    *inputs, grad_output = (random.standard_normal(shape, dtype) for shape in shapes)
    return [*inputs, *offsets, np.array(max(size, 1) ** -0.5, dtype)], grad_output


def check(operands, grad_output, causal, **options):
    tolerance = 40 * np.finfo(grad_output.dtype).eps
    actual = attend(operands, grad_output, causal, **options)
    for name, result, expected in zip(NAMES, actual, reference(operands, grad_output, causal)):
        magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * magnitude, err_msg=name)


both_masks = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
both_dtypes = pytest.mark.parametrize("dtype", DTYPES)


@both_masks
@both_dtypes
@pytest.mark.parametrize("shape", TARGETS)
def test_every_length_around_the_tile_edges(shape, dtype, causal):
    lengths = [*range(37), 63, 64, 65, 127, 128, 129, 287, 288, 289, 0]
    check(*problem(lengths, dtype=dtype), causal, target=TARGETS[shape])
    check(*problem(lengths, lengths[::-1], 1, 25, 43, dtype), causal, target=TARGETS[shape])


@pytest.mark.parametrize("seed", range(12))
def test_random_problems_after_nan_was_left_in_scratch(seed):
    random = np.random.default_rng(seed)
    dtype, target = DTYPES[seed % 2], [*TARGETS.values()][seed % 3]
    operands, grad_output = problem([256], heads=4, size=96, dtype=dtype)
    for array in (*operands[:3], grad_output):
        array[...] = np.nan
    attend(operands, grad_output, False, target)
    lengths = random.lognormal(3.5, 1.3, (2, 6)).astype(int).clip(0, 600)
    check(*problem(*lengths, 2, *random.integers(1, 80, 2), dtype), seed >= 6, target=target)


@both_masks
@both_dtypes
def test_long_rows_with_unequal_sides(dtype, causal):
    sides = [(700, 700), (3, 900), (900, 3), (0, 600), (600, 0), (300, 800), (800, 300), (513, 512), (5, 5)]
    check(*problem(*zip(*sides), heads=1, size=16, dtype=dtype), causal)


@both_dtypes
@pytest.mark.parametrize(("size", "value_size"), [(0, 3), (3, 0), (1, 1), (16, 48), (64, 17), (128, 128), (1000, 1000)])
def test_head_sizes(size, value_size, dtype):
    check(*problem([9, 40, 0], [35, 7, 2], 3, size, value_size, dtype), causal=False)


def test_heads_too_large_for_scratch_borrow_memory_and_return_it():
    live = allocator.live_bytes()
    check(*problem([5, 34], heads=1, size=threads.SCRATCH_BYTES // 256, value_size=8), causal=True)
    assert allocator.live_bytes() == live


@pytest.mark.parametrize("size", [2**45, 2**59])
def test_running_out_of_memory_is_reported(size):
    @pliant.compile
    def endless(x, value, size):
        query = x.expand(1, 2, size)
        return pliant.nn.functional.scaled_dot_product_attention(query, query, value)

    live = allocator.live_bytes()
    with pytest.raises(MemoryError):
        endless(pliant.ones(1, 2, 1), pliant.ones(1, 2, 3), size)
    assert allocator.live_bytes() == live


@both_masks
@pytest.mark.parametrize(
    ("queries", "keys", "heads"), [([], [], 2), ([0, 0], [0, 0], 2), ([0], [4], 2), ([4], [0], 2), ([3], [3], 0)]
)
def test_nothing_to_attend_to(queries, keys, heads, causal):
    check(*problem(queries, keys, heads), causal)


LAYOUTS = {
    "sliced": lambda x: pliant.cat([x] * 3, -1)[..., x.shape[-1] : 2 * x.shape[-1]],
    "stepped": lambda x: pliant.stack([x, x, x], -1)[..., 1],
    "transposed": lambda x: (
        x.permute(2, 1, 0).cumsum(0).diff(dim=0, prepend=x.new_zeros(1, *x.shape[1::-1])).permute(2, 1, 0)
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_change_no_bit(layout):
    operands, grad_output = problem([37, 2, 70], [20, 41, 70], 3, 20, 33)
    operands[:3] = (np.round(4 * array) / 4 for array in operands[:3])
    actual = attend(operands, grad_output, True, prepare=LAYOUTS[layout])
    for result, expected in zip(actual, attend(operands, grad_output, True)):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("axis", range(3))
def test_broadcast_operands(axis):
    operands, grad_output = problem([37, 5], heads=3, size=20)
    operands[:3] = (array.take([0], axis).repeat(array.shape[axis], axis) for array in operands[:3])
    check(operands, grad_output, causal=True, prepare=lambda x: x.narrow(axis, 0, 1).expand(x.shape))


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("shape", TARGETS)
def test_nothing_outside_the_arrays_is_read(shape, at_end):
    operands, grad_output = problem([3, 33], [18, 5], 2, 25, 7)
    *operands, grad_output = (fenced(array, at_end) for array in (*operands, grad_output))
    check(operands, grad_output, causal=False, target=TARGETS[shape])


@both_masks
def test_bits_depend_on_neither_threads_nor_other_rows(causal):
    operands, grad_output = problem([1100, 7, 40, 300], heads=2)
    first_row = [array[:1100] for array in operands[:3]] + [offsets[:2] for offsets in operands[3:5]] + operands[5:]
    alone = attend(first_row, grad_output[:1100], causal)
    runs = []
    for count in (1, 2, 5):
        threads.set_num_threads(count)
        runs.append(attend(operands, grad_output, causal))
    for part, serial, *parallel in zip(alone, *runs):
        np.testing.assert_array_equal(serial[:1100], part)
        for result in parallel:
            np.testing.assert_array_equal(result, serial)


@pytest.mark.parametrize("position", [0, 2, 3, 199])
@pytest.mark.parametrize("operand", range(3), ids=["query", "key", "value"])
def test_nan_reaches_what_depends_on_it_and_nothing_else(operand, position):
    operands, grad_output = problem([5, 200, 9])
    operands[operand][5 + position, 1, 3] = np.nan
    check(operands, grad_output, causal=False)


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_a_hidden_key_does_not_change_the_output(poison):
    operands, grad_output = problem([150])
    clean = attend(operands, grad_output, True)
    operands[1][137:] = poison
    for result, expected in zip(attend(operands, grad_output, True)[:2], clean):
        np.testing.assert_array_equal(result[:137], expected[:137])


@both_dtypes
def test_huge_scores_pick_one_value(dtype):
    operands, grad_output = problem([300], heads=1, dtype=dtype)
    operands[5][...] = 2.0**40
    query, key, value = (array[:, 0] for array in operands[:3])
    output, _, _, _, grad_value = attend(operands, grad_output, False)
    chosen = (query @ key.T).argmax(-1)
    np.testing.assert_array_equal(output[:, 0], value[chosen])
    expected = np.zeros_like(grad_value)
    np.add.at(expected, chosen, grad_output)
    np.testing.assert_allclose(grad_value, expected, atol=1e-5)


def test_scores_of_minus_infinity_have_no_weight():
    operands, grad_output = problem([4, 4], [200, 3], heads=1, size=1)
    operands[0][...] = 1
    operands[1][:150] = operands[1][200:] = -np.inf
    output, logsumexp, _, _, grad_value = attend(operands, grad_output, False)
    with np.errstate(invalid="ignore"):
        expected = reference(operands, grad_output, False)
    np.testing.assert_allclose(output[:4], expected[0][:4], atol=1e-6)
    np.testing.assert_allclose(grad_value[:200], expected[4][:200], atol=1e-6)
    assert (output[4:] == 0).all() and (logsumexp[4:] == -np.inf).all() and (grad_value[200:] == 0).all()
