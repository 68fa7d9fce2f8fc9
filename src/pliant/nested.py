"""Jagged tensors under the names of `torch.nested`."""

from __future__ import annotations

from collections.abc import Sequence

from pliant import jagged
from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.jagged.arguments import integers
from pliant.jagged.construction import Row
from pliant.jagged.indexing import gather_with
from pliant.jagged.parts import part_of
from pliant.ops.arguments import axis_of, dtype_of, expect_cpu, expect_tensor
from pliant.ops.making.creation import arange, full
from pliant.ops.promotion import broadcast_into
from pliant.primitives.checks import ensure
from pliant.primitives.sized import is_jagged
from pliant.sizes import require, require_equal

__all__ = [
    "as_nested_tensor",
    "masked_select",
    "narrow",
    "nested_tensor",
    "nested_tensor_from_jagged",
    "to_padded_tensor",
]


def _expect_jagged_layout(op: str, layout: object, device: object = None) -> None:
    expect_cpu(op, device)
    if layout is not None and layout is not jagged:
        raise NotImplementedError(f"{op}: the only layout is pliant.jagged, not {layout}")


def _varying_axis(rows: Sequence[Tensor]) -> int:
    """The first dimension in which the rows differ, or else 0."""
    if not rows or not all(isinstance(row, Tensor) and row.ndim == rows[0].ndim > 1 for row in rows):
        return 0
    return next((a for a in range(rows[0].ndim) if any(row.shape[a] != rows[0].shape[a] for row in rows)), 0)


def as_nested_tensor(
    ts: Tensor | Sequence[Tensor], dtype: DType | None = None, device: object = None, layout: object = None
) -> Tensor:
    """A jagged tensor, through which gradients flow, from a list of rows or from a dense batch."""
    _expect_jagged_layout("as_nested_tensor", layout, device)
    dtype = dtype_of("as_nested_tensor", dtype)
    if isinstance(ts, Tensor):
        if not ts._is_wrapper:
            require(ts.ndim >= 2, "as_nested_tensor: a dense batch needs two dimensions, not {}", tuple(ts.shape))
            ts = jagged.from_offsets(ts.flatten(0, 1), arange(ts.shape[0] + 1) * ts.shape[1])
        return ts.to(dtype or ts.dtype)
    axis = _varying_axis(ts) if isinstance(ts, list | tuple) else 0
    return jagged.from_list([row.movedim(axis, 0) for row in ts] if axis else ts, dtype=dtype).movedim(1, axis + 1)


def nested_tensor(
    tensor_list: Sequence[Row],
    *,
    dtype: DType | None = None,
    layout: object = None,
    device: object = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A new jagged tensor without history, from a list of rows that differ in one dimension."""
    if not isinstance(tensor_list, list | tuple):
        raise TypeError(f"nested_tensor: expected a list or tuple of rows, not {type(tensor_list).__name__}")
    return as_nested_tensor(tensor_list, dtype, device, layout).detach().requires_grad_(requires_grad)


def _runs(op: str, starts: Tensor, lengths: Tensor, size: int) -> Tensor:
    """For each row, the positions of `lengths[b]` entries from `starts[b]` on, along a dimension of `size`."""
    starts, lengths = integers(op, "the starts", starts), integers(op, "the lengths", lengths)
    template = op + ": in row {}, start {} and length {} do not fit in a dimension of size {}"
    fits = (starts >= 0) & (lengths >= 0) & (lengths <= size - starts)
    ensure(fits, template, arange(starts.shape[0]), starts, lengths, values=(size,))
    return jagged.positions(jagged.from_lengths(arange(lengths.sum().item()), lengths)) + starts[:, None]


def nested_tensor_from_jagged(
    values: Tensor,
    offsets: Tensor | None = None,
    lengths: Tensor | None = None,
    jagged_dim: int | None = None,
    min_seqlen: int | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """A jagged tensor whose dimension `jagged_dim` is cut from `values`. The last two arguments are speed hints.

    With both offsets and lengths, the rows may have gaps between them.
    """
    op = "nested_tensor_from_jagged"
    axis = 1 if jagged_dim is None else jagged_dim
    if not 1 <= axis <= expect_tensor(op, values, "values").ndim:
        raise ValueError(f"{op}: jagged_dim must be from 1 to {values.ndim}, not {jagged_dim}")
    values = values.movedim(axis - 1, 0) if axis > 1 else values
    if offsets is None:
        if lengths is None:
            raise RuntimeError(f"{op}: at least one of offsets or lengths is required")
        result = jagged.from_lengths(values, lengths)
    elif lengths is None:
        result = jagged.from_offsets(values, offsets)
    else:
        template = op + ": {} offsets do not go with {} lengths"
        require_equal(offsets.shape[0] - 1, lengths.shape[0], template, offsets.shape[0], lengths.shape[0])
        starts = offsets[:-1]
        result = gather_with(part_of, values, _runs(op, starts, lengths, values.shape[0]))
    return result.movedim(1, axis)


def to_padded_tensor(input: Tensor, padding: float, output_size: Sequence[int] | None = None) -> Tensor:
    """A dense copy, filled with `padding` up to the longest row or to `output_size`. No row may be cut."""
    expect_tensor("to_padded_tensor", input)
    if not isinstance(input, jagged.JaggedTensor):
        raise RuntimeError("to_padded_tensor: expected a jagged tensor, but this one is dense already")
    padded = input.to_padded(padding)
    if output_size is None:
        return padded
    template = "to_padded_tensor: output_size {} must be at least the padded size {} in each dimension"
    sizes = tuple(output_size), tuple(padded.shape)
    require(len(output_size) == padded.ndim, template, *sizes)
    for size, least in zip(*sizes):
        require(size >= least, template, *sizes)
    result = full(sizes[0], padding, dtype=input.dtype)
    result[tuple(slice(size) for size in padded.shape)] = padded
    return result


def narrow(tensor: Tensor, dim: int, start: int | Tensor, length: int | Tensor, layout: object = None) -> Tensor:
    """A jagged view of `length[b]` entries from `start[b]` along dimension 1 of each row of a dense tensor."""
    _expect_jagged_layout("narrow", layout)
    if axis_of("narrow", dim, expect_tensor("narrow", tensor, "tensor").ndim) != 1 or is_jagged(tensor.shape[1]):
        raise RuntimeError(f"narrow: only dimension 1 of a dense tensor can become jagged, not dimension {dim}")
    batch, width = tensor.shape[:2]
    rows = arange(batch)
    starts, lengths = (broadcast_into("narrow", rows * 0 + value, (batch,)) for value in (start, length))
    return gather_with(part_of, tensor, rows[:, None], _runs("narrow", starts, lengths, width))


def masked_select(tensor: Tensor, mask: Tensor) -> Tensor:
    """The elements of a dense tensor where `mask` is true, with one row for each line along its last dimension."""
    if expect_tensor("masked_select", tensor, "tensor").ndim != expect_tensor("masked_select", mask, "mask").ndim:
        raise RuntimeError(f"masked_select: the mask has {mask.ndim} dimensions, but the tensor has {tensor.ndim}")
    lines = tensor.shape[:-1].numel(), tensor.shape[-1]
    flags = broadcast_into("masked_select", mask, tensor.shape)
    return jagged.from_padded(tensor.reshape(lines), mask=flags.reshape(lines))
