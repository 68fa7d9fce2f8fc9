"""Ops whose result has a size that depends on data.

Each first counts, and reads that count with the tightest bounds that hold for all data. In compiled code the count is
a new symbol, and the rest of the op is ordinary code of that size.
"""

from __future__ import annotations

import math
from typing import Literal, overload

from pliant.core import dtypes
from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large
from pliant.ops.arguments import axis_of, expect_mask, expect_same_dtype, expect_tensor, size_of
from pliant.ops.in_place import has_in_place_form
from pliant.ops.promotion import broadcast_into
from pliant.ops.reducing.reductions import temporary_work
from pliant.ops.reducing.sorting import comparable, places_in, sorted_positions
from pliant.ops.scalars import limits_of
from pliant.ops.selecting.indexing import gather_at, true_coordinates, true_positions
from pliant.ops.shaping.joining import stack
from pliant.ops.shaping.rearranging import broadcast_tensors, diff, movedim
from pliant.ops.shaping.shapes import flattened, part, with_dimension
from pliant.primitives.checks import ensure
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert, copy
from pliant.primitives.indexing import gather, scatter
from pliant.primitives.reductions import reduce_max
from pliant.primitives.sorting import argsort_rows
from pliant.primitives.views import concatenate, expand, replaced, reshape
from pliant.sizes import require, require_shape, shown, sym_max, sym_min

__all__ = [
    "argwhere",
    "bincount",
    "masked_scatter",
    "masked_select",
    "nonzero",
    "repeat_interleave",
    "unique",
    "unique_consecutive",
]


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The coordinates of the nonzero elements: a row for each, or with `as_tuple` a vector for each dimension."""
    coordinates = true_coordinates(with_dimension(convert(expect_tensor("nonzero", input), dtypes.bool)))
    if as_tuple:
        return tuple(coordinates)
    return stack(coordinates, 1) if input.ndim else full(shape=(*coordinates[0].shape, 0), value=0, dtype=dtypes.int64)


def argwhere(input: Tensor) -> Tensor:
    """The coordinates of each nonzero element, as a row."""
    return nonzero(expect_tensor("argwhere", input))


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements at which `mask` is true. The two broadcast together."""
    input, mask = broadcast_tensors(expect_tensor("masked_select", input), expect_mask("masked_select", mask))
    return gather(flattened(input), true_positions(mask))


@has_in_place_form
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A copy of `input` with the first elements of `source`, in order, wherever `mask` is true."""
    op = "masked_scatter"
    input, mask = broadcast_tensors(expect_tensor(op, input), expect_mask(op, mask))
    expect_same_dtype(op, input, source, "source")
    positions = true_positions(mask)
    count, available = positions.shape[0], source.shape.numel()
    require(count <= available, op + ": the mask is true {} times, but the source has {} elements", count, available)
    update = part(flattened(source), 0, 0, count)
    return reshape(scatter(flattened(input), update, positions, combiner="replace"), shape=tuple(input.shape))


def _run_starts(entries: Tensor) -> Tensor:
    """For each entry along the first axis, whether it differs from the one before it, or is the first."""
    size = entries.shape[0]
    first = sym_min(size, 1)
    later, earlier = (part(entries, 0, start, size - first) for start in (first, 0))
    differs = later != earlier
    if entries.ndim > 1:
        differs = differs.any(tuple(range(1, entries.ndim)))
    return concatenate(full(shape=(first,), value=True, dtype=dtypes.bool), differs, axis=0)


def _sorting_order(op: str, entries: Tensor) -> Tensor:
    if entries.ndim == 1:
        return sorted_positions(op, entries, 0)
    return argsort_rows(reshape(comparable(op, entries), shape=(entries.shape[0], math.prod(entries.shape[1:]))))


def _distinct(
    op: str, input: Tensor, dim: int | None, sorts: bool, return_inverse: bool, return_counts: bool
) -> Tensor | tuple[Tensor, ...]:
    if dim is not None and not expect_tensor(op, input).ndim:
        raise IndexError(f"{op}: dimension {dim} was given, but the tensor has no dimensions")
    axis = 0 if dim is None else axis_of(op, dim, input.ndim)
    entries = flattened(expect_tensor(op, input)) if dim is None else movedim(input, axis, 0)
    size = entries.shape[0]
    order = _sorting_order(op, entries) if sorts else None
    entries = entries if order is None else gather(entries, order)
    is_start = _run_starts(entries)
    starts = true_positions(is_start, least=sym_min(size, 1))
    distinct = gather(entries, starts)
    results = [copy(movedim(distinct, 0, axis)) if axis else distinct]
    if return_inverse:
        runs = is_start.cumsum(0) - 1
        if order is not None:
            runs = scatter(full(shape=(size,), value=0, dtype=dtypes.int64), runs, order, combiner="replace")
        results.append(reshape(runs, shape=tuple(input.shape)) if dim is None else runs)
    if return_counts:
        results.append(diff(starts, append=full(shape=(1,), value=size, dtype=dtypes.int64)))
    return tuple(results) if results[1:] else results[0]


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """The distinct elements, or entries along `dim`, always in ascending order. Every NaN is distinct.

    On request also the position among them of each original one, and how often each occurs.
    """
    return _distinct("unique", input, dim, True, return_inverse, return_counts)


def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Tensor | tuple[Tensor, ...]:
    """Like `unique`, but it keeps the order, and one of each run of equal neighbours."""
    return _distinct("unique_consecutive", input, dim, False, return_inverse, return_counts)


@compiled_when_large(work=temporary_work)
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 to the largest occurs in a vector, or the sum of its `weights`."""
    if expect_tensor("bincount", input).ndim != 1 or input.dtype.kind != dtypes.INTEGER:
        raise RuntimeError(f"bincount: expected a vector of integers, not {input.dtype} of shape {shown(input.shape)}")
    minlength, bins = size_of(minlength), convert(input, dtypes.int64)
    require(minlength >= 0, "bincount: minlength must not be negative, but is {}", minlength)
    ensure(bins >= 0, "bincount: the input must not be negative, but holds {}", bins)
    ensure(bins < 2**60, "bincount: there cannot be enough memory for the bin {}; use unique() instead", bins)
    if weights is None:
        update = full(shape=tuple(bins.shape), value=1, dtype=dtypes.int64)
    else:
        expect_tensor("bincount", weights, "weights")
        require_shape(weights.shape, bins.shape, "bincount: the weights {} must have the input's shape {}")
        update = weights if weights.dtype is dtypes.float32 else convert(weights, dtypes.float64)
    needed = concatenate(bins + 1, full(shape=(1,), value=minlength, dtype=dtypes.int64), axis=0)
    limit = None if input.dtype is dtypes.int64 else sym_max(minlength, limits_of(input.dtype)[1] + 1)
    length = read_number(reshape(reduce_max(needed, axes=(0,)), shape=()), minlength, limit)
    return scatter(full(shape=(length,), value=0, dtype=update.dtype), update, bins, combiner="add")


def _owners(repeats: Tensor, output_size: int | None) -> Tensor:
    """Each position in a vector of counts, that many times."""
    op = "repeat_interleave"
    if repeats.dtype not in (dtypes.int64, dtypes.int32):
        raise NotImplementedError(f"{op}: the repeats must be int64 or int32, not {repeats.dtype}; use long()")
    ensure(repeats >= 0, op + ": the repeats must not be negative, but one is {}", repeats)
    ends, total = repeats.cumsum(0), repeats.sum()
    ensure(ends >= 0, op + ": the sum of the repeats does not fit in 64 bits")
    if output_size is None:
        length = read_number(total, 0)
    else:
        length = size_of(output_size)
        require(length >= 0, op + ": output_size must not be negative, but is {}", length)
        ensure(total == length, op + ": the repeats sum to {}, but output_size is {}", total, values=(length,))
    return places_in(ends, iota(length=length), right=True)


def repeat_interleave(
    input: Tensor, repeats: Tensor | int | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Each entry along `dim` several times in a row: `repeats` is one count for all, or a count for each.

    Without `dim` the input is flattened. Without `repeats`, `input` holds the counts, and its indices are repeated.
    """
    op = "repeat_interleave"
    counts = expect_tensor(op, input) if repeats is None else repeats
    if isinstance(counts, Tensor) and (counts.ndim > 1 or (repeats is None and not counts.ndim)):
        raise RuntimeError(f"{op}: the repeats must be a vector, not of shape {shown(counts.shape)}")
    if repeats is None:
        return convert(_owners(input, output_size), input.dtype)
    source = flattened(expect_tensor(op, input)) if dim is None else with_dimension(expect_tensor(op, input))
    axis, shape = axis_of(op, dim or 0, source.ndim), tuple(source.shape)
    if isinstance(repeats, Tensor):
        return gather_at(source, {axis: _owners(broadcast_into(op, repeats, shape[axis : axis + 1]), output_size)})
    count = size_of(repeats)
    require(count >= 0, op + ": the repeats must not be negative, but are {}", count)
    length = shape[axis] * count
    if output_size is not None:
        require(length == size_of(output_size), op + ": the result has size {}, not {}", length, size_of(output_size))
    spaced = (*shape[: axis + 1], 1, *shape[axis + 1 :])
    copies = copy(expand(reshape(source, shape=spaced), shape=replaced(spaced, axis + 1, count)))
    return reshape(copies, shape=replaced(shape, axis, length))
