"""The permutes and the bucketizing of `jagged.ops` against FBGEMM, eager and with one compile, and their errors."""

import numpy as np
import pytest

import pliant
from pliant.jagged import ops

# Keys, rows for each key, the longest row, buckets.
BATCHES = [(3, 4, 5, 3), (1, 1, 1, 1), (2, 3, 0, 2), (4, 4, 4, 4), (2, 30, 9, 5)]


class Batch:
    def __init__(self, keys, rows, longest, buckets, index):
        self.random = np.random.default_rng([keys, rows])
        self.keys, self.rows, self.buckets, self.index = keys, rows, buckets, index
        self.table = self.integers(0, longest + 1, (keys, rows))
        self.lengths, self.total = self.table.ravel(), int(self.table.sum())
        # Some ids lie past the last block, and some are negative.
        self.ids = self.integers(-5, 60, self.total)
        self.weights = self.floats(self.total)
        self.order = self.random.integers(0, keys, keys + 1).astype(np.int32)
        self.blocks = self.integers(1, 9, keys)

    def integers(self, low, high, shape):
        return self.random.integers(low, high, shape).astype(self.index)

    def floats(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def blocked(self, blocks=None):
        return self.lengths, self.ids, True, True, self.blocks if blocks is None else blocks, self.buckets


def two_keys_with_bounds(b, blocks, counts=None):
    bounds = [np.cumsum([0, *b.integers(1, 12, b.buckets)]).astype(b.index) for _ in range(2)]
    sizes = np.array([1, b.lengths.size - 1], b.index)
    arguments = b.lengths, abs(b.ids), True, True, np.array(blocks, b.index), b.buckets, b.weights, sizes, -1, bounds
    return *arguments, False, counts and np.array(counts, b.index) * b.buckets


def pooled(b):
    widths, order = b.random.integers(1, 4, b.keys), b.random.permutation(b.keys)
    offsets = [np.cumsum([0, *sizes]) for sizes in (widths, widths[order])]
    return b.floats(b.rows, widths.sum()), offsets[0], order, offsets[1], np.argsort(order)


def mapping(b):
    buckets, rows = b.integers(0, b.buckets, b.total), np.repeat(np.arange(b.lengths.size), b.lengths)
    lengths = np.bincount(buckets * b.lengths.size + rows, minlength=b.buckets * b.lengths.size)
    return b.lengths, lengths.astype(b.index), buckets


BLOCK = "block_bucketize_sparse_features"
CASES = {
    "permute_2D_sparse_data": lambda b: (b.order, b.table, b.ids, b.weights),
    "permute_2D_sparse_data, total": lambda b: (b.order, b.table, b.ids, None, int(b.table[b.order].sum())),
    "permute_2D_sparse_data_input1D": lambda b: (b.order, b.lengths, b.ids, b.rows, b.weights),
    "permute_1D_sparse_data": lambda b: (b.order * b.rows, b.lengths, b.ids, b.weights),
    "permute_sparse_features": lambda b: (b.order, b.table, b.ids, b.weights),
    "permute_sequence_embeddings": lambda b: (b.order, b.table, b.weights),
    "invert_permute": lambda b: (b.random.permutation(b.rows).astype(b.index),),
    "permute_pooled_embs": pooled,
    "regroup_keyed_tensor": lambda b: (
        [b.floats(b.rows, 5), b.floats(b.rows, 1)],
        [["a", "b"], ["c"]],
        [[2, 3], [1]],
        [["c", "a"], ["b", "a"]],
    ),
    "bucketize_sparse_features": lambda b: (b.lengths, b.ids, True, b.buckets, b.weights),
    BLOCK: lambda b: (*b.blocked(), b.weights),
    BLOCK + ", nothing optional": lambda b: (b.lengths, b.ids, False, False, b.blocks, b.buckets),
    BLOCK + ", hashes": lambda b: b.blocked(b.blocks // 5),
    BLOCK + ", kept ids": lambda b: (*b.blocked(), None, None, -1, None, True),
    BLOCK + ", ids kept by key": lambda b: (*b.blocked(), None, None, -1, None, False, None, b.blocks > 4),
    BLOCK + ", many blocks": lambda b: (*b.blocked(b.blocks // 2), None, None, -1, None, False, b.blocks * b.buckets),
    BLOCK + ", bounds": lambda b: two_keys_with_bounds(b, [3, 7]),
    BLOCK + ", bounds for hashes": lambda b: two_keys_with_bounds(b, [4, 0], [1, 2]),
    BLOCK + "_inference": lambda b: (*b.blocked(), b.weights, None, -1, None, True),
    BLOCK + "_2d_weights": lambda b: (*b.blocked(), b.floats(b.total, 3), 3),
    "populate_bucketized_permute": mapping,
    "offsets_range": lambda b: ((np.cumsum(b.lengths) - b.lengths).astype(b.index), b.total),
    "lengths_range": lambda b: (b.lengths,),
    "segment_sum_csr": lambda b: (2, np.cumsum([0, *b.lengths]).astype(np.int32), b.floats(2 * b.total)),
}
COMPILED = ("permute_2D_sparse_data", "permute_pooled_embs", BLOCK, BLOCK + ", bounds", "lengths_range")


def converted(value, convert):
    if isinstance(value, list | tuple):
        return [converted(item, convert) for item in value]
    return convert(value) if hasattr(value, "shape") and not isinstance(value, np.generic) else value


def assert_same(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert actual is None
    else:
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_operator_equals_fbgemms(name):
    pytest.importorskip("fbgemm_gpu")
    import torch

    operator = name.partition(",")[0]
    compiled = pliant.compile(getattr(ops, operator))
    for index, engines in ((np.int64, [compiled] * (name in COMPILED)), (np.int32, [])):
        for sizes in BATCHES:
            arguments = CASES[name](Batch(*sizes, index))
            expected = getattr(torch.ops.fbgemm, operator)(*converted(arguments, torch.from_numpy))
            for engine in (getattr(ops, operator), *engines):
                actual = engine(*converted(arguments, pliant.from_numpy))
                assert_same(*(converted(x, lambda tensor: tensor.numpy()) for x in (actual, expected)))
    assert compiled.compile_count == (name in COMPILED)


def test_a_repeated_key_gets_both_gradients():
    values = pliant.ones(3, 2, requires_grad=True)
    ops.permute_2D_sparse_data(pliant.tensor([1, 1]), pliant.tensor([[1], [2]]), values)[1].sum().backward()
    assert values.grad.tolist() == [[0, 0], [2, 2], [2, 2]]


def test_ids_go_to_their_blocks():
    lengths, ids = pliant.tensor([2, 1]), pliant.tensor([7, 1, 13])
    results = ops.block_bucketize_sparse_features(lengths, ids, False, True, pliant.tensor([5]), 2)
    assert [x if x is None else x.tolist() for x in results] == [[1, 0, 1, 1], [1, 2, 6], None, None, [1, 0, 2]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: ops.permute_2D_sparse_data(t([2]), t([[1], [1]]), t([5, 6])), IndexError, "2 is out of bounds"),
        (lambda t: ops.permute_1D_sparse_data(t([0]), t([3]), t([5, 6])), ValueError, "add up to 3"),
        (lambda t: ops.permute_1D_sparse_data(t([0]), t([2]), t([5, 6]), None, 1), ValueError, "permuted_lengths_sum"),
        (lambda t: ops.invert_permute(t([0, 0])), ValueError, "lacks 1"),
        (lambda t: ops.bucketize_sparse_features(t([1]), t([5]), False, 0), ValueError, "my_size"),
        (lambda t: ops.bucketize_sparse_features(t([1]), t([5, 6]), False, 2), ValueError, "add up to 1"),
        (lambda t: getattr(ops, BLOCK)(t([1]), t([5]), False, False, t([2, 2]), 2), RuntimeError, "do not divide"),
        (lambda t: getattr(ops, BLOCK)(t([1]), t([5]), False, False, t([-2]), 2), ValueError, "cannot be -2"),
        (lambda t: ops.regroup_keyed_tensor([t([[1.0]])], [["a"]], [[1]], [["b"]]), ValueError, "key 'b'"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(pliant.tensor)
