"""Reordering the keys or rows of sparse features, and the columns of pooled embeddings."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.jagged.arguments import as_size, checked_indices, checked_offsets, expect_shape, expect_tensor
from pliant.jagged.ops.selection import row_offsets, runs
from pliant.primitives.checks import ensure
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert
from pliant.primitives.indexing import gather, scatter
from pliant.primitives.segments import lengths_of
from pliant.primitives.views import concatenate
from pliant.sizes import require, sym_max

# The lengths, the values and the weights, if any were given.
Permuted = tuple[Tensor, Tensor, Tensor | None]


def _permuted(
    op: str, permute: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None, total: int | None
) -> Permuted:
    """The keys at `permute`, where `lengths` has a row for each key."""
    expect_tensor(op, "the lengths", lengths, 2)
    offsets = row_offsets(op, values, lengths.flatten())
    keys, batch = checked_indices(op, "permute", permute, lengths.shape[0]), lengths.shape[1]
    chosen = gather(lengths, keys)
    starts, stops = gather(offsets, keys * batch), gather(offsets, (keys + 1) * batch)
    positions = runs(op, starts, stops - starts, "permuted_lengths_sum", total)
    if weights is None:
        return chosen, gather(values, positions), None
    expect_tensor(op, "the weights", weights)
    expect_shape(op, "the weights", weights, (values.shape[0], *weights.shape[1:]))
    return chosen, gather(values, positions), gather(weights, positions)


def permute_2D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """The lengths, values and weights of the keys at `permute`, which may repeat some. `lengths` is `(keys, B)`."""
    return _permuted("permute_2D_sparse_data", permute, lengths, values, weights, permuted_lengths_sum)


permute_sparse_data = permute_2D_sparse_data


def permute_2D_sparse_data_input1D(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: int,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """`permute_2D_sparse_data` for a vector of lengths, which holds `stride` of them for each key."""
    op = "permute_2D_sparse_data_input1D"
    expect_tensor(op, "the lengths", lengths, 1)
    count, stride = lengths.shape[0], as_size(op, "stride", stride)
    keys = count // sym_max(stride, 1)
    require(keys * stride == count, op + ": {} lengths do not divide into keys of {}", count, stride)
    chosen, values, weights = _permuted(
        op, permute, lengths.reshape(keys, stride), values, weights, permuted_lengths_sum
    )
    return chosen.flatten(), values, weights


def permute_1D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """The lengths, values and weights of the rows at `permute`, which may repeat some."""
    op = "permute_1D_sparse_data"
    expect_tensor(op, "the lengths", lengths, 1)
    chosen, values, weights = _permuted(op, permute, lengths.unsqueeze(1), values, weights, permuted_lengths_sum)
    return chosen.flatten(), values, weights


def permute_sparse_features(
    permute: Tensor, lengths: Tensor, indices: Tensor, weights: Tensor | None = None
) -> Permuted:
    """`permute_2D_sparse_data` without a stated total."""
    return _permuted("permute_sparse_features", permute, lengths, indices, weights, None)


def permute_sequence_embeddings(permute: Tensor, lengths: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """The lengths and the embeddings of the keys at `permute`. `lengths` is `(keys, B)`."""
    return _permuted("permute_sequence_embeddings", permute, lengths, embeddings, None, None)[:2]


def invert_permute(permute: Tensor) -> Tensor:
    """The permutation that undoes `permute`."""
    op = "invert_permute"
    expect_tensor(op, "permute", permute, 1)
    count = permute.shape[0]
    places = iota(length=count)
    unset = full(shape=(count,), value=-1, dtype=dtypes.int64)
    inverse = scatter(unset, places, checked_indices(op, "permute", permute, count), combiner="replace")
    ensure(inverse >= 0, op + ": this is not a permutation, since it lacks {}", places, error=ValueError)
    return convert(inverse, permute.dtype)


def permute_pooled_embs(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """The blocks of columns at `permute_list`, which may repeat some. `offset_dim_list` says where each one starts.

    The last two arguments describe the inverse, which gradients here do not need.
    """
    op = "permute_pooled_embs"
    expect_tensor(op, "pooled_embs", pooled_embs, 2)
    offsets = checked_offsets(op, offset_dim_list, pooled_embs.shape[1])
    blocks = checked_indices(op, "permute_list", permute_list, offsets.shape[0] - 1)
    return pooled_embs.index_select(1, runs(op, gather(offsets, blocks), gather(lengths_of(offsets), blocks)))


permute_pooled_embs_auto_grad = permute_duplicate_pooled_embs = permute_pooled_embs
permute_duplicate_pooled_embs_auto_grad = permute_pooled_embs


def regroup_keyed_tensor(
    pooled_embs: Sequence[Tensor],
    keys: Sequence[Sequence[str]],
    lengths: Sequence[Sequence[int]],
    groups: Sequence[Sequence[str]],
) -> list[Tensor]:
    """For each group, the columns of its keys side by side. Each matrix has a list of keys, and one of their widths."""
    op = "regroup_keyed_tensor"
    if not len(pooled_embs) == len(keys) == len(lengths) or list(map(len, keys)) != list(map(len, lengths)):
        raise ValueError(f"{op}: each matrix needs a list of keys, and a list with a width for each of them")
    columns: dict[str, Tensor] = {}
    for matrix, names, widths in zip(pooled_embs, keys, lengths):
        expect_tensor(op, "pooled_embs", matrix, 2)
        expect_shape(op, "each of pooled_embs", matrix, (pooled_embs[0].shape[0], sum(widths)))
        columns.update(zip(names, matrix.split(list(widths), 1)))
    for name in itertools.chain(*groups):
        if name not in columns:
            raise ValueError(f"{op}: a group names the key {name!r}, but the keys are {list(columns)}")
    if not all(groups):
        raise ValueError(f"{op}: each group needs at least one key")
    dtype = pooled_embs[0].dtype
    return [concatenate(*(convert(columns[name], dtype) for name in group), axis=1) for group in groups]
