"""Dealing the ids of sparse features out to `my_size` buckets, as for embedding tables that are sharded by rows.

A result lists the rows of bucket 0, then those of bucket 1, and so on. Within a row, ids keep their order. An id
counts as unsigned, so a negative one is a large one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.jagged.arguments import as_size, checked_indices, expect_shape, expect_tensor, integers, offsets_of
from pliant.primitives.checks import ensure
from pliant.primitives.creation import full, iota, number
from pliant.primitives.elementwise import convert, where
from pliant.primitives.indexing import gather, scatter
from pliant.primitives.segments import segment_ids
from pliant.primitives.views import concatenate
from pliant.sizes import require, sym_max

_INT64_MAX = 2**63 - 1


class _Features:
    """Checked ids, and for each the row that holds it."""

    def __init__(self, op: str, lengths: Tensor, indices: Tensor, my_size: int) -> None:
        self.op, self.lengths, self.indices = op, lengths, indices
        ids = integers(op, "the indices", indices)
        bits = 8 * indices.dtype.itemsize
        self.signed, self.ids = ids, ids if bits == 64 else ids & (2**bits - 1)
        self.offsets = _covering_offsets(op, lengths, ids.shape[0])
        self.rows = segment_ids(self.offsets, total=ids.shape[0])
        self.bucket_count = as_size(op, "my_size", my_size)
        require(self.bucket_count > 0, op + ": my_size is the number of buckets, and cannot be 0", error=ValueError)


def _covering_offsets(op: str, lengths: Tensor, total: int) -> Tensor:
    expect_tensor(op, "the lengths", lengths)
    offsets = offsets_of(op, integers(op, "the lengths", lengths.flatten()))
    template = op + ": the lengths add up to {}, but there are {} entries"
    ensure(offsets[-1] == total, template, offsets[-1], values=(total,), error=ValueError)
    return offsets


def _divided(ids: Tensor, divisor: Tensor | int) -> tuple[Tensor, Tensor]:
    """The quotient and the remainder of int64 `ids` that stand for unsigned numbers."""
    halves = (ids >> 1) & _INT64_MAX
    rest = halves % divisor * 2 + (ids & 1)
    carries = convert(rest >= divisor, dtypes.int64)
    return halves // divisor * 2 + carries, rest - carries * divisor


def _places(order: Tensor) -> Tensor:
    """For each entry, its place in `order`."""
    return scatter(order, iota(length=order.shape[0]), order, combiner="replace")


class _Dealt(NamedTuple):
    """FBGEMM's results, in its order."""

    lengths: Tensor
    indices: Tensor
    weights: Tensor | None
    positions: Tensor | None
    places: Tensor | None
    buckets: Tensor | None


def _dealt(features: _Features, buckets: Tensor, ids: Tensor, weights: Tensor | None, *wanted: bool) -> _Dealt:
    """The entries by bucket, under their new `ids`. `wanted` says which of the last three results to compute."""
    op, dtype, row_count = features.op, features.indices.dtype, features.offsets.shape[0] - 1
    zeros = full(shape=(features.bucket_count * row_count,), value=0, dtype=dtypes.int64)
    ones = full(shape=tuple(buckets.shape), value=1, dtype=dtypes.int64)
    lengths = scatter(zeros, ones, buckets * row_count + features.rows, combiner="add")
    order = buckets.argsort(stable=True)
    if weights is not None:
        expect_tensor(op, "the weights", weights)
        expect_shape(op, "the weights", weights, (order.shape[0], *weights.shape[1:]))
    has_positions, has_places, has_buckets = wanted
    return _Dealt(
        convert(lengths, features.lengths.dtype),
        convert(gather(ids, order), dtype),
        None if weights is None else gather(weights, order),
        convert(order - gather(features.offsets, gather(features.rows, order)), dtype) if has_positions else None,
        convert(_places(order), dtype) if has_places else None,
        convert(buckets, dtype) if has_buckets else None,
    )


def bucketize_sparse_features(
    lengths: Tensor, indices: Tensor, bucketize_pos: bool, my_size: int, weights: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Each id goes to the bucket `id % my_size`, as `id // my_size`.

    Gives the lengths, the ids, the weights, and with `bucketize_pos` the position that each id had in its row.
    """
    features = _Features("bucketize_sparse_features", lengths, indices, my_size)
    ids, buckets = _divided(features.ids, features.bucket_count)
    return _dealt(features, buckets, ids, weights, bucketize_pos, False, False)[:4]


def _keys_of(features: _Features, key_count: int, batch_sizes: Tensor | None) -> Tensor:
    """For each entry, the key that its row belongs to."""
    op, row_count = features.op, features.offsets.shape[0] - 1
    if batch_sizes is not None:
        expect_shape(op, "batch_size_per_feature", batch_sizes, (key_count,))
        return gather(segment_ids(_covering_offsets(op, batch_sizes, row_count), total=row_count), features.rows)
    batch = row_count // sym_max(key_count, 1)
    template = op + ": {} lengths do not divide among {} block sizes; pass batch_size_per_feature"
    require(batch * key_count == row_count, template, row_count, key_count)
    return features.rows // sym_max(batch, 1)


def _by_blocks(features: _Features, block_sizes: Tensor, block_counts: Tensor) -> tuple[Tensor, Tensor]:
    """Buckets and new ids, where each bucket has equally many blocks. Ids past the last block are dealt in turn."""
    ids, own_blocks = features.ids, block_counts // features.bucket_count
    is_within = (ids >= 0) & (ids // block_counts < block_sizes)
    own_ids = (block_sizes * own_blocks).clamp(min=1)
    turns, blocks = _divided(ids, block_counts)
    return where(is_within, ids // own_ids, blocks // own_blocks), where(is_within, ids % own_ids, turns)


def _by_bounds(
    features: _Features, keys: Tensor, block_sizes: Tensor, block_counts: Tensor, bounds: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Buckets and new ids, where each key has the ids at which its buckets start, and then their end."""
    op, ids, count = features.op, features.ids, features.bucket_count
    for vector in bounds:
        expect_shape(op, "each of block_bucketize_pos", vector, (count + 1,))
    table = integers(op, "block_bucketize_pos", concatenate(*bounds, axis=0)).reshape(len(bounds), count + 1)
    template = op + ": block_bucketize_pos must never decrease, but has {} before {}"
    ensure(table[:, :-1] <= table[:, 1:], template, table[:, :-1], table[:, 1:], error=ValueError)
    own = gather(table, keys)
    turns, blocks = _divided(ids, block_counts)
    # A block size of 0 says that the ids are hashes, which only choose a block.
    is_hashed = block_sizes == 0
    sought = where(is_hashed, blocks * own[:, -1] // block_counts, features.signed)
    found = (own <= sought.unsqueeze(1)).sum(1) - 1
    is_within = (found >= 0) & (found < count)
    starts = gather(table, keys, found.clamp(min=0))
    quotients, rests = _divided(ids, count)
    return where(is_within, found, rests), where(is_hashed, turns, where(is_within, ids - starts, quotients))


def _block_bucketized(
    features: _Features,
    block_sizes: Tensor,
    batch_sizes: Tensor | None,
    bounds: Sequence[Tensor] | None,
    block_counts: Tensor | None,
    keeps_ids: Tensor | bool,
) -> tuple[Tensor, Tensor]:
    """The bucket and the new id of each entry."""
    op, count = features.op, features.bucket_count
    block_sizes = integers(op, "block_sizes", block_sizes)
    ensure(block_sizes >= 0, op + ": a block size cannot be {}", block_sizes, error=ValueError)
    keys = _keys_of(features, block_sizes.shape[0], batch_sizes)
    if block_counts is None:
        counts = number(count, dtypes.int64)
    else:
        expect_shape(op, "total_num_blocks", block_counts, block_sizes.shape)
        counts = integers(op, "total_num_blocks", block_counts)
        template = op + ": total_num_blocks must hold positive multiples of my_size {1}, not {0}"
        ensure((counts > 0) & (counts % count == 0), template, counts, values=(count,), error=ValueError)
        counts = gather(counts, keys)
    if bounds:
        template = op + ": block_bucketize_pos has {} vectors for {} block sizes"
        require(block_sizes.shape[0] == len(bounds), template, len(bounds), block_sizes.shape[0])
        buckets, ids = _by_bounds(features, keys, gather(block_sizes, keys), counts, bounds)
    else:
        buckets, ids = _by_blocks(features, gather(block_sizes, keys), counts)
    if not isinstance(keeps_ids, Tensor):
        return buckets, features.ids if keeps_ids else ids
    expect_shape(op, "keep_orig_idx_per_feature", keeps_ids, block_sizes.shape)
    return buckets, where(gather(convert(keeps_ids, dtypes.bool), keys), features.ids, ids)


def block_bucketize_sparse_features(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: Sequence[Tensor] | None = None,
    keep_orig_idx: bool = False,
    total_num_blocks: Tensor | None = None,
    keep_orig_idx_per_feature: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Each id goes to the bucket `id // block_size`, as `id % block_size`, with a block size for each key.

    Gives the lengths, the ids, the weights, with `bucketize_pos` the position that each id had in its row, and with
    `sequence` the place that each entry of the input went to. `max_B` is a hint for GPUs.
    """
    features = _Features("block_bucketize_sparse_features", lengths, indices, my_size)
    keeps_ids = keep_orig_idx if keep_orig_idx_per_feature is None else keep_orig_idx_per_feature
    blocks = block_sizes, batch_size_per_feature, block_bucketize_pos, total_num_blocks
    buckets, ids = _block_bucketized(features, *blocks, keeps_ids)
    return _dealt(features, buckets, ids, weights, bucketize_pos, sequence, False)[:5]


def block_bucketize_sparse_features_inference(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: Sequence[Tensor] | None = None,
    return_bucket_mapping: bool = False,
    keep_orig_idx: bool = False,
    total_num_blocks: Tensor | None = None,
    keep_orig_idx_per_feature: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """`block_bucketize_sparse_features`, and then with `sequence` and `return_bucket_mapping` each entry's bucket."""
    features = _Features("block_bucketize_sparse_features_inference", lengths, indices, my_size)
    keeps_ids = keep_orig_idx if keep_orig_idx_per_feature is None else keep_orig_idx_per_feature
    blocks = block_sizes, batch_size_per_feature, block_bucketize_pos, total_num_blocks
    wanted = bucketize_pos, sequence, sequence and return_bucket_mapping
    return _dealt(features, *_block_bucketized(features, *blocks, keeps_ids), weights, *wanted)[:]


def block_bucketize_sparse_features_2d_weights(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor,
    weights_dim: int = 1,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: Sequence[Tensor] | None = None,
    keep_orig_idx: bool = False,
    total_num_blocks: Tensor | None = None,
    keep_orig_idx_per_feature: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """`block_bucketize_sparse_features` with `weights_dim` weights for each id."""
    features = _Features("block_bucketize_sparse_features_2d_weights", lengths, indices, my_size)
    expect_shape(features.op, "the weights", weights, (indices.shape[0], weights_dim))
    keeps_ids = keep_orig_idx if keep_orig_idx_per_feature is None else keep_orig_idx_per_feature
    blocks = block_sizes, batch_size_per_feature, block_bucketize_pos, total_num_blocks
    buckets, ids = _block_bucketized(features, *blocks, keeps_ids)
    return _dealt(features, buckets, ids, weights, bucketize_pos, sequence, False)[:5]


def populate_bucketized_permute(lengths: Tensor, bucketized_lengths: Tensor, bucket_mapping: Tensor) -> Tensor:
    """The place that each entry went to, from the bucket of each."""
    op = "populate_bucketized_permute"
    expect_tensor(op, "bucket_mapping", bucket_mapping, 1)
    counts = (_covering_offsets(op, x, bucket_mapping.shape[0]).shape[0] - 1 for x in (lengths, bucketized_lengths))
    row_count, new_row_count = counts
    buckets = checked_indices(op, "bucket_mapping", bucket_mapping, new_row_count // sym_max(row_count, 1))
    return convert(_places(buckets.argsort(stable=True)), bucket_mapping.dtype)
