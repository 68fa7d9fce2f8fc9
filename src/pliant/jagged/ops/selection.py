"""Choosing rows, and parts of rows, of values that are described by their lengths."""

from __future__ import annotations

from pliant.core import dtypes
from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.jagged.arguments import (
    as_size,
    checked_indices,
    checked_offsets,
    expect_shape,
    expect_tensor,
    integers,
    offsets_of,
)
from pliant.primitives.checks import ensure
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import convert
from pliant.primitives.indexing import gather
from pliant.primitives.segments import lengths_of, segment_offsets, spread, starts_of
from pliant.sizes import require, sym_max


def runs(op: str, starts: Tensor, lengths: Tensor, name: str = "", total: int | None = None) -> Tensor:
    """The positions in runs that have these starts and lengths. `total`, the argument `name`, says how many."""
    offsets = offsets_of(op, lengths)
    if total is None:
        total = read_number(offsets[-1], 0)
    else:
        total = as_size(op, name, total)
        template = f"{op}: the chosen rows hold {{}} entries, but {name} is {{}}"
        ensure(offsets[-1] == total, template, offsets[-1], values=(total,), error=ValueError)
    return spread(starts - starts_of(offsets), offsets, total) + iota(length=total)


def row_offsets(op: str, values: Tensor, lengths: Tensor) -> Tensor:
    """The offsets of the rows of `values`."""
    expect_tensor(op, "the values", values)
    return offsets_of(op, integers(op, "the lengths", lengths), values.shape[0])


def jagged_index_select(
    values: Tensor, lengths: Tensor, indices: Tensor, num_dense_output_rows: int | None = None
) -> list[Tensor]:
    """The values and the lengths of the rows at `indices`. `num_dense_output_rows` is the sum of those lengths."""
    op = "jagged_index_select"
    offsets = row_offsets(op, values, lengths)
    indices = checked_indices(op, "the indices", indices, lengths.shape[0])
    chosen = gather(lengths_of(offsets), indices)
    positions = runs(op, gather(offsets, indices), chosen, "num_dense_output_rows", num_dense_output_rows)
    return [gather(values, positions), convert(chosen, lengths.dtype)]


def keyed_jagged_index_select_dim1(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    selected_lengths_sum: int | None = None,
) -> list[Tensor]:
    """Choose the same rows under every key, where each key has `batch_size` consecutive rows.

    Returns their values and their lengths, and then their weights if there are any.
    """
    op = "keyed_jagged_index_select_dim1"
    expect_tensor(op, "the values", values)
    offsets, own_lengths = checked_offsets(op, offsets, values.shape[0]), integers(op, "the lengths", lengths)
    count, batch_size = offsets.shape[0] - 1, as_size(op, "batch_size", batch_size)
    expect_shape(op, "the lengths", lengths, (count,))
    template = op + ": row {} has length {}, but its offsets are {} apart"
    spans = lengths_of(offsets)
    ensure(own_lengths == spans, template, iota(length=count), own_lengths, spans, error=ValueError)
    keys = count // sym_max(batch_size, 1)
    require(keys * batch_size == count, op + ": {} rows do not divide into batches of {}", count, batch_size)
    rows = (
        iota(length=keys).unsqueeze(1) * batch_size + checked_indices(op, "the indices", indices, batch_size)
    ).flatten()
    chosen = gather(spans, rows)
    positions = runs(op, gather(offsets, rows), chosen, "selected_lengths_sum", selected_lengths_sum)
    results = [gather(values, positions), convert(chosen, lengths.dtype)]
    if weights is None:
        return results
    expect_shape(op, "the weights", weights, values.shape[:1])
    return [*results, gather(weights, positions)]


def expand_into_jagged_permute(
    permute: Tensor, input_offset: Tensor, output_offset: Tensor, output_size: int
) -> Tensor:
    """From a permutation of rows to one of entries: for each entry of the output, its position in the input."""
    op = "expand_into_jagged_permute"
    sources, targets = checked_offsets(op, input_offset), checked_offsets(op, output_offset)
    rows = checked_indices(op, "permute", permute, sources.shape[0] - 1)
    expect_shape(op, "output_offset", output_offset, (rows.shape[0] + 1,))
    ensure(targets[0] == 0, op + ": output_offset must start at 0, not at {}", targets[0], error=ValueError)
    lengths, available = lengths_of(targets), gather(lengths_of(sources), rows)
    template = op + ": row {} has {} entries in the input, but {} in the output"
    ensure(lengths == available, template, rows, available, lengths, error=ValueError)
    return convert(runs(op, gather(sources, rows), lengths, "output_size", output_size), permute.dtype)


def jagged_slice(x_values: Tensor, x_lengths: Tensor, start: Tensor, slice_length: int) -> tuple[Tensor, Tensor]:
    """The values and the lengths of up to `slice_length` entries of each row `b`, from its entry `start[b]` on."""
    op = "jagged_slice"
    offsets, start = row_offsets(op, x_values, x_lengths), integers(op, "start", start)
    expect_shape(op, "start", start, x_lengths.shape)
    lengths = lengths_of(offsets)
    template = op + ": row {} has length {}, so a slice cannot start at {}"
    ensure((start >= 0) & (start <= lengths), template, iota(length=start.shape[0]), lengths, start)
    kept = (lengths - start).clamp(max=as_size(op, "slice_length", slice_length))
    return gather(x_values, runs(op, starts_of(offsets) + start, kept)), convert(kept, x_lengths.dtype)


def jagged_1d_to_truncated_values(values: Tensor, lengths: Tensor, max_truncated_length: int) -> Tensor:
    """The values of the first `max_truncated_length` entries of each row."""
    op = "jagged_1d_to_truncated_values"
    offsets = row_offsets(op, values, lengths)
    kept = lengths_of(offsets).clamp(max=as_size(op, "max_truncated_length", max_truncated_length))
    return gather(values, runs(op, starts_of(offsets), kept))


def masked_select_jagged_1d(
    values: Tensor, lengths: Tensor, mask: Tensor, check_length: bool | None = False
) -> tuple[Tensor, Tensor]:
    """The values where `mask` is true, and how many each row keeps. The mask's length is always checked."""
    op = "masked_select_jagged_1d"
    offsets = row_offsets(op, values, lengths)
    expect_shape(op, "the mask", mask, values.shape[:1])
    if mask.dtype is not dtypes.bool:
        raise TypeError(f"{op}: the mask must be boolean, not {mask.dtype}; convert it with bool()")
    mask = mask & (iota(length=mask.shape[0]) < offsets[-1])
    kept_before = gather(segment_offsets(convert(mask, dtypes.int64)), offsets)
    return values[mask], convert(lengths_of(kept_before), lengths.dtype)
