"""Sorting, order statistics, and searching in sorted data. Every sort is stable, and NaN counts as the largest."""

from __future__ import annotations

import math
from typing import NamedTuple

from pliant.core import dtypes
from pliant.core.dtypes import computation_dtype
from pliant.core.tensor import Tensor
from pliant.ops.arguments import axis_of, expect_tensor, require_nonempty, size_of
from pliant.ops.promotion import Operand, as_tensor_of, common_dtype, refuse_kinds
from pliant.ops.selecting.indexing import checked_index
from pliant.ops.selecting.scattering import gather_along
from pliant.ops.shaping.rearranging import movedim
from pliant.ops.shaping.shapes import flattened, part, with_dimension
from pliant.primitives import sorting as primitive
from pliant.primitives.creation import full
from pliant.primitives.elementwise import convert, copy, where
from pliant.primitives.products import as_rows
from pliant.primitives.reductions import reduce_max
from pliant.primitives.sized import is_jagged
from pliant.primitives.views import concatenate, reshape
from pliant.sizes import prove, require, require_shape, shown, sym_max

__all__ = ["argsort", "bucketize", "isin", "kthvalue", "median", "nanmedian", "searchsorted", "sort", "topk"]


class ValuesAndIndices(NamedTuple):
    """Chosen elements, and where along the dimension each was found."""

    values: Tensor
    indices: Tensor


def comparable(op: str, input: Tensor) -> Tensor:
    """The elements of `input`, without history, in a dtype that the sorting primitives take."""
    refuse_kinds(op, input.dtype, dtypes.COMPLEX)
    if input.dtype is dtypes.uint64:
        # Flipping the top bit keeps the order of the numbers that int64 cannot hold.
        return convert(input, dtypes.int64) ^ -(2**63)
    return convert(input.detach(), computation_dtype(input.dtype) if input.dtype.is_inexact else dtypes.int64)


def sorted_positions(op: str, input: Tensor, axis: int, descending: bool = False, count: int | None = None) -> Tensor:
    """The positions along `axis` of the elements in sorted order, or of the first `count` of them."""
    if count is not None and is_jagged(count):
        # Such a count belongs to the rows of `input`, which the lines that are sorted no longer show.
        return copy(part(sorted_positions(op, input, axis, descending), axis, 0, count))
    moved = movedim(comparable(op, input), axis, -1)
    count = moved.shape[-1] if count is None else count
    order = primitive.argsort(as_rows(moved), count=count, descending=bool(descending))
    if moved._is_wrapper and moved.ndim > 2 and not order._is_wrapper:
        order._batch = ()  # it was that of the lines, of which each row has several
    order = reshape(order, shape=(*moved.shape[:-1], count))
    return order if axis == input.ndim - 1 else copy(movedim(order, -1, axis))


def _lines(op: str, input: Tensor, dim: int) -> tuple[Tensor, int]:
    """`input` with at least one dimension, and the axis to work along."""
    return with_dimension(expect_tensor(op, input)), axis_of(op, dim, input.ndim)


def _chosen(input: Tensor, axis: int, positions: Tensor, keepdim: bool = True) -> ValuesAndIndices:
    results = gather_along(with_dimension(input), axis, positions), positions
    if keepdim and input.ndim:
        return ValuesAndIndices(*results)
    shape = (*input.shape[:axis], *input.shape[axis + 1 :])
    return ValuesAndIndices(*(reshape(result, shape=shape) for result in results))


def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    """The indices that sort `input` along `dim`."""
    positions = sorted_positions("argsort", *_lines("argsort", input, dim), descending)
    return positions if input.ndim else reshape(positions, shape=())


def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> ValuesAndIndices:
    """The elements sorted along `dim`, and the index that each had."""
    lines, axis = _lines("sort", input, dim)
    return _chosen(input, axis, sorted_positions("sort", lines, axis, descending))


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices:
    """The `k` largest or smallest elements along `dim`, in order, and their indices."""
    (lines, axis), k = _lines("topk", input, dim), size_of(k)
    size = lines.shape[axis]
    require((k >= 0) & (k <= size), "topk: k={} is out of range for a dimension of size {}; use sym_min", k, size)
    return _chosen(input, axis, sorted_positions("topk", lines, axis, largest, k if input.ndim else 1))


def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The `k`-th smallest element along `dim`, counting from 1, and its index."""
    (lines, axis), k = _lines("kthvalue", input, dim), size_of(k)
    size = lines.shape[axis]
    require_nonempty("kthvalue", lines, axis)
    require((k >= 1) & (k <= size), "kthvalue: k={} is out of range for a dimension of size {}", k, size)
    order = sorted_positions("kthvalue", lines, axis, count=k)
    return _chosen(input, axis, copy(part(order, axis, k - 1, 1)), keepdim)


def _median_position(op: str, lines: Tensor, axis: int, skips_nan: bool) -> Tensor:
    numbers = (lines == lines).sum(axis, keepdim=True)
    middle = (numbers - 1).clamp(min=0) // 2
    # The first NaN, if there is one, comes straight after the numbers.
    rank = middle if skips_nan else where(numbers < lines.shape[axis], numbers, middle)
    return gather_along(sorted_positions(op, lines, axis), axis, rank)


def _median(op: str, input: Tensor, dim: int | None, keepdim: bool, skips_nan: bool) -> Tensor | ValuesAndIndices:
    if dim is not None:
        lines, axis = _lines(op, input, dim)
        require_nonempty(op, lines, axis)
        return _chosen(input, axis, _median_position(op, lines, axis, skips_nan), keepdim)
    values = convert(flattened(expect_tensor(op, input)), computation_dtype(input.dtype))
    if not prove(values.shape[0] > 0):
        absent = full(shape=(sym_max(1 - values.shape[0], 0),), value=math.nan, dtype=values.dtype)
        values = concatenate(values, absent, axis=0)
    middle = gather_along(values.detach(), 0, _median_position(op, values, 0, skips_nan))
    if input.dtype.is_inexact:
        # As the largest of the elements up to it, so that equal elements share the gradient.
        is_candidate = (values <= middle) | (middle != middle)
        middle = reduce_max(where(is_candidate, values, as_tensor_of(-math.inf, values.dtype)), axes=(0,))
    return convert(reshape(middle, shape=()), input.dtype)


def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | ValuesAndIndices:
    """The lower middle element, or NaN if there is one. With `dim`, those along it and their indices."""
    return _median("median", input, dim, keepdim, skips_nan=False)


def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | ValuesAndIndices:
    """Like `median`, over the elements that are not NaN."""
    return _median("nanmedian", input, dim, keepdim, skips_nan=True)


def places_in(boundaries: Tensor, values: Tensor, right: bool) -> Tensor:
    """`searchsorted` for tensors of one comparable dtype whose shapes have been checked."""
    rows = as_rows(values) if boundaries.ndim > 1 else reshape(values, shape=(1, values.shape.numel()))
    return reshape(primitive.search_sorted(as_rows(boundaries), rows, right=bool(right)), shape=tuple(values.shape))


def _in_common_dtype(op: str, *operands: Operand) -> list[Tensor]:
    dtype = common_dtype(op, *operands)
    # Integers go straight to int64, where a number that is too large for the tensor's own dtype keeps its value.
    dtype = dtype if dtype.is_inexact or dtype is dtypes.uint64 else dtypes.int64
    return [comparable(op, as_tensor_of(operand, dtype)) for operand in operands]


def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each element of `input` would go in its row of `sorted_sequence`: before its equals, or after."""
    op = "searchsorted"
    if side not in (None, "left", "right") or (side == "left" and right):
        raise RuntimeError(f"{op}: side must be 'left' or 'right' and agree with right={right}, but got {side!r}")
    if not expect_tensor(op, sorted_sequence, "sorted_sequence").ndim:
        raise RuntimeError(f"{op}: the sorted sequence must have at least one dimension; unsqueeze it")
    boundaries, values = _in_common_dtype(op, sorted_sequence, input)
    last = boundaries.ndim - 1
    if last:
        template = op + ": the leading dimensions {} of the sorted sequence and {} of the input must match"
        require_shape(boundaries.shape[:-1], values.shape[:-1], template)
    if sorter is not None:
        expect_tensor(op, sorter, "sorter")
        require_shape(sorter.shape, boundaries.shape, op + ": the sorter {} must have the sequence's shape {}")
        order = checked_index(op, sorter, last, boundaries.shape[last], False, RuntimeError)
        boundaries = gather_along(boundaries, last, order)
    return convert(places_in(boundaries, values, right or side == "right"), dtypes.int32 if out_int32 else dtypes.int64)


def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """The bucket of each element, among those that the sorted vector `boundaries` separates."""
    if expect_tensor("bucketize", boundaries, "boundaries").ndim != 1:
        raise RuntimeError(
            f"bucketize: the boundaries must be a vector, not of shape {shown(boundaries.shape)}; use searchsorted()"
        )
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each of `elements` is among `test_elements`. NaN is among none."""
    values, candidates = _in_common_dtype("isin", elements, test_elements)
    candidates = sort(flattened(candidates)).values
    first, last = (places_in(candidates, values, right) for right in (False, True))
    return first == last if invert else first != last
