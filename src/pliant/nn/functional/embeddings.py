"""Look up rows of a table, one by one or reduced in bags."""

from __future__ import annotations

import math

from pliant import jagged
from pliant.autograd import no_grad
from pliant.autograd.mutation import write_rows
from pliant.autograd.row_gradient import look_up_rows
from pliant.core import dtypes
from pliant.core.location import warn
from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.eager.device_calls import on_one_device
from pliant.eager.large_calls import compiled_when_large, elements
from pliant.nn.functional.operands import as_float, as_indices, expect_choice, expect_rank, matching
from pliant.nn.functional.padding import pad
from pliant.ops.arguments import expect_tensor
from pliant.ops.making.creation import arange, ones_like, zeros
from pliant.ops.pointwise.logic import where
from pliant.ops.promotion import as_tensor_of
from pliant.ops.selecting.indexing import checked_index
from pliant.ops.shaping.shapes import from_front
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import convert, overwrite
from pliant.primitives.indexing import gather, scatter
from pliant.sizes import require, require_shape


def _padding_row(op: str, padding_idx: int, rows: int, error: type[Exception]) -> int:
    fits = (padding_idx >= -rows) & (padding_idx < rows)
    require(fits, op + ": padding_idx {} must be within the {} embeddings", padding_idx, rows, error=error)
    return from_front(padding_idx, rows)


@no_grad()
def _limit_norms(op: str, weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> None:
    """Scale down, in place, the rows at `indices` whose norm exceeds `max_norm`."""
    indices = indices._unwrap().reshape(indices.numel())
    rows = as_float(op, gather(weight, indices))
    norms = rows.norm(norm_type, -1, keepdim=True)
    shortened = where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    write_rows(weight, indices, convert(shortened, weight.dtype), op)


def _lookup_work(weight: Tensor, indices: Tensor) -> int:
    """Only the rows that are read count. A program would first copy a table that is not contiguous."""
    return elements([indices]) * weight.shape[1] if not weight._is_wrapper and weight.is_contiguous() else 0


@compiled_when_large(work=_lookup_work)
def _embedding(weight: Tensor, indices: Tensor) -> Tensor:
    return gather(weight, indices)


def _looked_up(weight: Tensor, indices: Tensor, scale_grad_by_freq: bool, sparse: bool) -> Tensor:
    is_sparse = sparse and not weight._is_wrapper
    rows = indices._rewrap(look_up_rows(weight, indices._unwrap())) if is_sparse else _embedding(weight, indices)
    if not (scale_grad_by_freq and rows.requires_grad):
        return rows
    dense = indices._unwrap()
    counts = scatter(zeros(weight.shape[0], dtype=dtypes.int64), ones_like(dense), dense, combiner="add")
    return overwrite(rows / gather(counts, indices).unsqueeze(-1), rows)


@on_one_device
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of the matrix `weight` at the indices in `input`.

    The row `padding_idx` gets no gradient. With `max_norm`, longer rows that are used are first shortened in place.
    `scale_grad_by_freq` divides a row's gradient by how often it is used. With `sparse`, `backward()` keeps only the
    rows that were used, and SGD and Adagrad update only those. Reading `.grad` gives the dense gradient.
    """
    op = "embedding"
    expect_rank(op, "weight", weight, 2, 2)
    indices = checked_index(op, as_indices(op, "input", input, dtypes.int32), 0, weight.shape[0], allow_negative=False)
    padding = None if padding_idx is None else _padding_row(op, padding_idx, weight.shape[0], AssertionError)
    if max_norm is not None:
        _limit_norms(op, weight, indices, max_norm, norm_type)
    rows = _looked_up(weight, indices, scale_grad_by_freq, sparse)
    if padding is None or not rows.requires_grad:
        return rows
    return where((indices == padding).unsqueeze(-1), rows.detach(), rows)


def _bags(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    """The indices as a matrix with one bag in each row, which is jagged if there are offsets."""
    op = "embedding_bag"
    expect_rank(op, "input", input, 1, 2, ValueError)
    if (offsets is None) == (input.ndim == 1):
        raise ValueError(f"{op}: a 1-D input needs offsets, and a 2-D input, whose rows are the bags, takes none")
    indices = as_indices(op, "input", input, dtypes.int32)
    if offsets is None:
        return indices
    expect_rank(op, "offsets", offsets, 1, 1, ValueError)
    offsets, count = as_indices(op, "offsets", offsets, dtypes.int32), input.shape[0]
    offsets = offsets if include_last_offset else pad(offsets, (0, 1), value=count)
    require(offsets.shape[0] > 0, "embedding_bag: with include_last_offset there must be at least one offset")
    ensure(offsets[:1] == 0, "embedding_bag: the first offset must be 0, not {}", offsets[:1])
    template = "embedding_bag: the offsets must rise to the input's length {1}, but one is {0}"
    ensure(offsets[:-1] <= offsets[1:], template, offsets[:-1], values=(count,))
    ensure(offsets[-1] == count, template, offsets[-1], values=(count,))
    return jagged.from_offsets(indices, offsets)


def _first_maxima(rows: Tensor, is_padding: Tensor | None) -> Tensor:
    """Which entry of its bag is the first to hold the largest value of each feature."""
    length, values = rows.shape[1], rows.detach()
    values = values if is_padding is None else where(is_padding, -math.inf, values)
    wins = (values == values.amax(1, keepdim=True, initial=-math.inf)) | (values != values)
    wins = wins if is_padding is None else wins & ~is_padding
    positions, beyond = arange(length).unsqueeze(-1), 2**62
    return positions == where(wins, positions, beyond).amin(1, keepdim=True, initial=beyond)


@on_one_device
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the `embedding` of each bag of indices. An empty bag gives zeros.

    The bags are the rows of a 2-D input, which may be jagged, or the runs of a 1-D input that start at `offsets`.
    With `include_last_offset`, those end with the input's length. Entries equal to `padding_idx` are left out.
    """
    op = "embedding_bag"
    if expect_tensor(op, input).dtype.is_floating_point and expect_tensor(op, weight, "weight").dtype is dtypes.int64:
        warn(f"{op}: passing the weight first is deprecated; pass the indices first")
        input, weight = weight, input
    expect_choice(op, "mode", mode, ("sum", "mean", "max"))
    expect_rank(op, "weight", weight, 2, 2, ValueError)
    if mode == "max" and (scale_grad_by_freq or sparse):
        raise ValueError(f"{op}: mode 'max' supports neither scale_grad_by_freq nor sparse")
    bags = _bags(input, offsets, include_last_offset)
    indices = checked_index(op, bags, 0, weight.shape[0], allow_negative=False, error=RuntimeError)
    is_padding = None
    if padding_idx is not None:
        is_padding = (indices == _padding_row(op, padding_idx, weight.shape[0], RuntimeError)).unsqueeze(-1)
    if per_sample_weights is not None:
        if mode != "sum":
            raise NotImplementedError(f"{op}: per_sample_weights needs mode 'sum', not {mode!r}")
        template = "embedding_bag: per_sample_weights has shape {}, but the input has {}"
        require_shape(per_sample_weights.shape, input.shape, template, ValueError)
        per_sample_weights = matching(op, "per_sample_weights", per_sample_weights, weight.dtype)
    if max_norm is not None:
        _limit_norms(op, weight, indices, max_norm, norm_type)
    rows = as_float(op, _looked_up(weight, indices, scale_grad_by_freq, sparse))
    if per_sample_weights is not None:
        rows = rows * (per_sample_weights if offsets is None else indices._rewrap(per_sample_weights)).unsqueeze(-1)
    if mode == "max":
        rows = where(_first_maxima(rows, is_padding), rows, 0)
    elif is_padding is not None:
        rows = where(is_padding, 0, rows)
    total = rows.sum(1, keepdim=True)
    if mode == "mean":
        counts = rows._count((1,)) if is_padding is None else (~is_padding).sum(1, keepdim=True)
        total = total / as_tensor_of(counts, total.dtype).clamp(min=1)
    return convert(total.squeeze(1), weight.dtype)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last dimension that is 1 at each class in `tensor` and else 0. By default it just fits the largest."""
    tensor = as_indices("one_hot", "tensor", tensor)
    ensure(tensor >= 0, "one_hot: class values must not be negative, but one is {}", tensor)
    if num_classes == -1:
        require(tensor.numel() > 0, "one_hot: an empty tensor does not show the number of classes; pass num_classes")
        num_classes = read_number(tensor._unwrap().amax(), 0) + 1
    require(num_classes > 0, "one_hot: num_classes must be positive or -1, not {}", num_classes)
    template = "one_hot: class values must be smaller than num_classes, but {} is not smaller than {}"
    ensure(tensor < num_classes, template, tensor, values=(num_classes,))
    return convert(tensor.unsqueeze(-1) == arange(num_classes), dtypes.int64)
