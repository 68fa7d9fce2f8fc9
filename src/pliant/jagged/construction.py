"""Making jagged tensors. Offsets are checked and copied here, so that nothing later has to doubt them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pliant.core import dtypes
from pliant.core.dtypes import DType
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.jagged.arguments import ensure_ordered, expect_tensor, integers, offsets_of
from pliant.jagged.levels import Level
from pliant.jagged.packing import Packing
from pliant.jagged.selection import select_where
from pliant.jagged.size import JaggedSize
from pliant.jagged.tensor import JaggedTensor, wrap
from pliant.primitives.checks import ensure
from pliant.primitives.creation import iota, literal
from pliant.primitives.elementwise import convert, copy
from pliant.primitives.indexing import gather
from pliant.primitives.transfer import placed
from pliant.primitives.views import concatenate
from pliant.sizes import require, require_equal, shown

MAX_LEVELS = 5
# Checking offsets waits for the GPU anyway. Once they are on the host, no size that follows from them has to.
_MOST_ROWS_ON_HOST = 8192

Vector = Tensor | np.ndarray | Sequence[int]
Levels = Vector | Sequence[Vector]
Row = Tensor | np.ndarray | Sequence[Any]


def _literal(array: np.ndarray) -> Tensor:
    dtypes.from_numpy_dtype(array.dtype)  # which refuses strings and objects
    return literal(array=array)


def _integer_vector(op: str, name: str, data: object) -> Tensor:
    """`data` as an int64 vector that nobody else can write to."""
    if not isinstance(data, Tensor):
        array = np.array(data)
        data = _literal(array.astype(np.int64) if array.dtype.kind == "u" or not array.size else array)
    if data.ndim != 1 or data._is_wrapper:
        raise ValueError(f"{op}: {name} must be a dense vector, but have shape {shown(data.shape)}")
    if state.interpreter is None and data.is_cuda and data.shape[0] <= _MOST_ROWS_ON_HOST:
        data = placed(data, on_gpu=False)
    return integers(op, name, data)


def _each_level(op: str, name: str, data: Levels) -> list[Tensor]:
    """One vector, or a sequence of them, as a list."""
    is_nested = isinstance(data, list | tuple) and data and isinstance(data[0], Tensor | np.ndarray | list | tuple)
    return [_integer_vector(op, name, vector) for vector in (data if is_nested else [data])]


def _grouped(op: str, values: Tensor, offsets: Tensor) -> Tensor:
    """`values` with the entries of its first dimension cut into rows."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{op}: the values must be a Tensor, not {type(values).__name__}; wrap them in tensor()")
    if not values.ndim:
        raise ValueError(f"{op}: the values need a dimension to cut into rows, but are 0-d")
    total = values.shape[0]
    ensure_ordered(op, offsets)
    ensure(offsets[0] == 0, op + ": the offsets must start at 0, not at {}", offsets[0], error=ValueError)
    template = op + ": the rows hold {} entries in all, but the values have {}"
    ensure(offsets[-1] == total, template, offsets[-1], values=(total,), error=ValueError)
    level = Level(Level(None, total=offsets.shape[0] - 1, is_batch=True), offsets=offsets, total=total)
    if not isinstance(values, JaggedTensor):
        return JaggedTensor(values, Packing(level, (0, 1)))
    packing = values._packing
    if packing.axes[0] != 0:
        raise ValueError(f"{op}: jagged values must have their batch first, but have shape {shown(values.shape)}")
    if packing.level.depth >= MAX_LEVELS:
        raise ValueError(f"{op}: a tensor can have at most {MAX_LEVELS} nested jagged dimensions")
    for old in packing.level.chain[1:]:
        origin = old.origin
        level = Level(level.chain[origin.depth], offsets=origin.offsets(), total=origin.total()).under(level)
    return JaggedTensor(values._values, Packing(level, (0, *(axis + 1 for axis in packing.axes))))


def from_offsets(values: Tensor, offsets: Levels) -> Tensor:
    """A tensor of shape `(B, j, ...)` whose row `b` is `values[offsets[b] : offsets[b + 1]]`, in the same memory.

    For nested dimensions, give a list of offsets with the outermost first, or values that are jagged themselves.
    """
    for vector in reversed(_each_level("from_offsets", "the offsets", offsets)):
        values = _grouped("from_offsets", values, vector)
    return values


def from_lengths(values: Tensor, lengths: Levels) -> Tensor:
    """Like `from_offsets`, from the length of each row."""
    for vector in reversed(_each_level("from_lengths", "the lengths", lengths)):
        values = _grouped("from_lengths", values, offsets_of("from_lengths", vector))
    return values


def _as_tensor(data: object, dtype: DType | None) -> Tensor:
    array = np.array(data)
    if dtype is None and not isinstance(data, np.ndarray) and array.dtype.kind in "fc":
        dtype = dtypes.default_of(dtypes.from_numpy_dtype(array.dtype).kind)
    return _literal(array if dtype is None else np.array(data, dtype.numpy))


def _joined(rows: Sequence[Row], levels: int, dtype: DType | None) -> tuple[Tensor, list[Vector]]:
    """The values of these rows, and their lengths at each level."""
    if not all(getattr(row, "ndim", 1) and hasattr(row, "__len__") for row in rows):
        raise ValueError("from_list: each row must be a sequence, an array or a tensor with at least one dimension")
    sizes = [row.shape[0] if isinstance(row, Tensor) else len(row) for row in rows]
    is_static = all(type(size) is int for size in sizes)
    lengths = sizes if is_static else concatenate(*(iota(length=1) + size for size in sizes), axis=0)
    if levels > 1:
        values, inner = _joined([entry for row in rows for entry in row], levels - 1, dtype)
        return values, [lengths, *inner]
    if not any(isinstance(row, Tensor | np.ndarray) for row in rows):
        return _as_tensor([entry for row in rows for entry in row], dtype), [lengths]
    parts = [row if isinstance(row, Tensor) else _as_tensor(row, dtype) for row in rows if _has_shape(row)]
    template = "from_list: rows may differ only in their first dimension, but have shapes {} and {}"
    for part in parts:
        shapes = tuple(parts[0].shape), tuple(part.shape)
        require(part.ndim == parts[0].ndim, template, *shapes, error=ValueError)
        for size, expected in zip(part.shape[1:], parts[0].shape[1:]):
            if not isinstance(size, JaggedSize):
                require_equal(size, expected, template, *shapes, error=ValueError)
    dtype = dtype or functools.reduce(dtypes.promote_types, (part.dtype for part in parts))
    return concatenate(*(convert(part, dtype) for part in parts), axis=0), [lengths]


def _has_shape(row: Row) -> bool:
    """Whether a row says what shape and dtype its entries have. An empty list does not."""
    return isinstance(row, Tensor | np.ndarray) or len(row) > 0


def from_list(rows: Sequence[Row], *, dtype: DType | None = None, levels: int = 1) -> Tensor:
    """A tensor of shape `(B, j, ...)` that holds a copy of each row: a tensor, an array or a list.

    `levels` is the number of jagged dimensions in nested lists. Rows that are jagged tensors add theirs.
    """
    if not isinstance(rows, list | tuple):
        raise TypeError(f"from_list: expected a list or tuple of rows, not {type(rows).__name__}")
    if not isinstance(dtype, DType | None):
        raise TypeError(f"from_list: dtype must be one of Pliant's, such as pliant.float32, not {dtype!r}")
    if not 1 <= levels <= MAX_LEVELS:
        raise ValueError(f"from_list: levels must be from 1 to {MAX_LEVELS}, not {levels}")
    values, lengths = _joined(rows, levels, dtype)
    if state.default_device == "cuda" and not any(isinstance(row, Tensor) for row in rows):
        values = placed(values, on_gpu=True)
    return from_lengths(values, lengths)


def from_padded(padded: Tensor, lengths: Vector | None = None, *, mask: Tensor | None = None) -> Tensor:
    """The first `lengths[b]` entries of each row of a `(B, L, ...)` tensor, or those where a `(B, L)` mask is true."""
    if (lengths is None) == (mask is None):
        raise TypeError("from_padded: give either lengths or mask")
    if not isinstance(padded, Tensor) or padded._is_wrapper or padded.ndim < 2:
        raise ValueError("from_padded: expected a dense tensor of shape (B, L, ...)")
    batch, width = padded.shape[:2]
    root = Level(None, total=batch, is_batch=True)
    if isinstance(lengths, Tensor) and lengths.dtype is dtypes.bool:
        mask = lengths
    if mask is not None:
        expect_tensor("from_padded", "the mask", mask)
        template = "from_padded: expected a boolean mask of shape {}, but got {} of shape {}"
        details = (batch, width), mask.dtype, tuple(mask.shape)
        require(mask.dtype is dtypes.bool and mask.ndim == 2, template, *details, error=ValueError)
        for size, expected in zip(mask.shape, (batch, width)):
            require_equal(size, expected, template, *details, error=ValueError)
        regular = Packing(Level(root, width=width), (0, 1))
        return select_where(JaggedTensor(padded.flatten(0, 1), regular), 1, mask)
    vector = _integer_vector("from_padded", "the lengths", lengths)
    template = "from_padded: got {} lengths for {} rows"
    require_equal(vector.shape[0], batch, template, vector.shape[0], batch, error=ValueError)
    template = "from_padded: row {} has length {}, which is not between 0 and the padded length {}"
    ensure((vector >= 0) & (vector <= width), template, root.entries(), vector, values=(width,), error=ValueError)
    level = Level(root, lengths=lambda: vector)
    return JaggedTensor(gather(padded, level.positions(0), level.positions(1)), Packing(level, (0, 1)))


def positions(x: Tensor, dim: int | None = None) -> Tensor:
    """The position of each entry within its row, as an int64 tensor with the batch and jagged dimensions of `x`.

    `dim` chooses among several jagged dimensions. It defaults to the innermost.
    """
    if not isinstance(x, JaggedTensor):
        raise TypeError(f"positions: expected a jagged tensor, not {type(x).__name__}; use arange() for a dense one")
    level, axes = x._packing
    axis = axes[-1] if dim is None else dim + x.ndim * (dim < 0)
    if axis is None or axis not in axes[1:]:
        raise ValueError(f"positions: dimension {dim} of shape {shown(x.shape)} is not jagged")
    shown_axes = sorted(axis for axis in axes if axis is not None)
    return wrap(placed(copy(level.positions(axes.index(axis))), x.is_cuda), x._packing.moved(shown_axes.index))
