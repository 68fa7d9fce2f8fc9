"""Making sparse tensors, and converting them. Indices are checked and copied here, so nothing later doubts them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.dtypes import DType
from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.core.types import Shape
from pliant.ops.arguments import dtype_of, expect_cpu, expect_tensor, shape_of
from pliant.ops.making.creation import as_tensor
from pliant.ops.placement import Arrangement
from pliant.ops.selecting.indexing import true_positions
from pliant.ops.sparse.patterns import Compressed, Layout, in_stored_order, unraveled
from pliant.ops.sparse.rearranging import from_coordinates, in_layout, with_sparse_axes
from pliant.ops.sparse.tensor import SparseTensor, coalesced, densified, entries_at
from pliant.primitives.checks import ensure
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import cast, convert
from pliant.primitives.indexing import gather
from pliant.primitives.views import concatenate
from pliant.sizes import is_symbolic, require, require_shape, shown

__all__ = [
    "sparse_compressed_tensor",
    "sparse_coo",
    "sparse_coo_tensor",
    "sparse_csc",
    "sparse_csc_tensor",
    "sparse_csr",
    "sparse_csr_tensor",
]

sparse_coo, sparse_csr, sparse_csc = Layout


def _dense(op: str, name: str, data: object) -> Tensor:
    tensor = as_tensor(data)
    if tensor._is_wrapper:
        raise TypeError(f"{op}: the {name} must be a dense tensor; pass its values()")
    return tensor


def _indices(op: str, name: str, data: object) -> Tensor:
    tensor = _dense(op, name, data)
    if tensor.dtype.kind != dtypes.INTEGER and isinstance(data, Tensor) and op != "sparse_coo_tensor":
        raise RuntimeError(f"{op}: the {name} must be integers, not {tensor.dtype}; convert them with long()")
    return tensor


def _entries(op: str, values: object, dtype: object, device: object, requires_grad: bool) -> Tensor:
    """The values as a tensor of their own, which shares the memory and the history of the user's."""
    expect_cpu(op, device)
    entries = _dense(op, "values", as_tensor(values, dtype=dtype_of(op, dtype)))
    return entries.detach() if requires_grad else entries[...]


def _sizes(op: str, size: Sequence[int]) -> Shape:
    sizes = shape_of(op, (size,))
    if not any(map(is_symbolic, sizes)) and math.prod(max(each, 1) for each in sizes) >= 2**63:
        raise RuntimeError(f"{op}: a tensor of shape {sizes} has 2**63 elements or more; split it")
    return sizes


def _size_to_hold(indices: Tensor) -> int:
    """The least size along which all `indices` are in range."""
    needed = concatenate(indices.reshape(indices.numel()) + 1, full(shape=(1,), value=0, dtype=dtypes.int64), axis=0)
    return read_number(needed.amax(), 0)


def _ensure_within(op: str, indices: Tensor, axis: int, size: int) -> None:
    template = op + ": index {} is out of bounds for dimension {} with size {}"
    ensure((indices >= 0) & (indices < size), template, indices, values=(axis, size))


def sparse_coo_tensor(
    indices: object = None,
    values: object = None,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: object = None,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> Tensor:
    """A tensor that holds `values[k]` at the place `indices[:, k]`. Values that share a place add up.

    It shares the memory of `values`. Indices are always checked, whatever `check_invariants` says.
    """
    op = "sparse_coo_tensor"
    if values is None:
        sizes = _sizes(op, indices if size is None else size)  # type: ignore[arg-type]
        indices, values, size = full(shape=(len(sizes), 0), value=0, dtype=dtypes.int64), [], sizes
        is_coalesced = True
    matrix = cast(_indices(op, "indices", indices), dtype=dtypes.int64)
    entries = _entries(op, values, dtype, device, requires_grad)
    entries = entries if entries.ndim else entries.unsqueeze(0)
    template = op + ": indices of shape {} do not fit values of shape {}; give a column of indices for each value"
    shapes = tuple(matrix.shape), tuple(entries.shape)
    require(matrix.ndim == 2, template, *shapes)
    require(matrix.shape[1] == entries.shape[0], template, *shapes)
    rank = int(matrix.shape[0]) if size is None else len(size) - entries.ndim + 1
    template = op + ": indices of shape {} and values of shape {} do not make a tensor of {} dimensions"
    require(matrix.shape[0] == rank, template, *shapes, rank + entries.ndim - 1)
    coordinates = [matrix[axis] for axis in range(rank)]
    sizes = _sizes(op, (*map(_size_to_hold, coordinates), *entries.shape[1:]) if size is None else size)
    require_shape(entries.shape[1:], sizes[rank:], op + ": each value has shape {}, but the size asks for {}")
    for axis, coordinate in enumerate(coordinates):
        _ensure_within(op, coordinate, axis, sizes[axis])
    result = from_coordinates(entries, coordinates, sizes[:rank], bool(is_coalesced))
    if is_coalesced:
        positions = result._pattern.positions()
        ensure(positions[1:] > positions[:-1], op + ": is_coalesced=True, but the indices are out of order or repeat")
    return result.requires_grad_() if requires_grad else result


def _compressed_tensor(
    op: str, layout: Layout, starts: object, places: object, entries: Tensor, size: Sequence[int] | None
) -> Tensor:
    given, indices = _indices(op, "compressed indices", starts), _indices(op, "plain indices", places)
    index_dtype = dtypes.int32 if given.dtype is dtypes.int32 else dtypes.int64
    offsets, indices = convert(given, dtypes.int64), cast(indices, dtype=dtypes.int64)
    template = op + ": compressed indices of shape {}, plain indices of shape {} and values of shape {} do not fit"
    shapes = tuple(offsets.shape), tuple(indices.shape), tuple(entries.shape)
    require(0 < offsets.ndim == indices.ndim <= entries.ndim, template, *shapes)
    *batch, count = indices.shape
    for own, expected in (*zip(offsets.shape, batch), *zip(entries.shape, indices.shape)):
        require(own == expected, template, *shapes)
    require(offsets.shape[-1] > 0, template, *shapes)
    height, dense_sizes = offsets.shape[-1] - 1, tuple(entries.shape[indices.ndim :])
    rank = len(batch) + 2
    if size is None:
        size = (*in_stored_order((*batch, height, _size_to_hold(indices)), layout), *dense_sizes)
    sizes = _sizes(op, size)
    require(len(sizes) == rank + len(dense_sizes), template + " the size {}", *shapes, sizes)
    stored = in_stored_order(sizes[:rank], layout)
    for own, expected in zip((*batch, height, *dense_sizes), (*stored[:-1], *sizes[rank:])):
        require(own == expected, template + " the size {}", *shapes, sizes)
    first, last = offsets[..., 0], offsets[..., -1]
    template = op + ": the compressed indices must run from 0 to the number of values, not from {} to {} of {}"
    ensure((first == 0) & (last == count), template, first, last, values=(count,))
    earlier, later = offsets[..., :-1], offsets[..., 1:]
    ensure(
        earlier <= later, op + ": the compressed indices must not decrease, but {} is followed by {}", earlier, later
    )
    _ensure_within(op, indices, rank - 1 - (layout is Layout.sparse_csc), stored[-1])
    matrices = math.prod(batch)
    joined = earlier.reshape(matrices, height) + iota(length=matrices).unsqueeze(1) * count
    total = full(shape=(1,), value=matrices * count, dtype=dtypes.int64)
    offsets = concatenate(joined.reshape(matrices * height), total, axis=0)
    pattern = Compressed(offsets, indices.reshape(matrices * count), sizes[:rank], layout, False, index_dtype)
    return SparseTensor(entries.reshape(matrices * count, *dense_sizes), pattern)


def sparse_compressed_tensor(
    compressed_indices: object,
    plain_indices: object,
    values: object,
    size: Sequence[int] | None = None,
    *,
    layout: Layout,
    dtype: DType | None = None,
    device: object = None,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Tensor:
    """`sparse_csr_tensor` or `sparse_csc_tensor`, as `layout` says."""
    if layout not in (Layout.sparse_csr, Layout.sparse_csc):
        raise RuntimeError(f"sparse_compressed_tensor: the layout must be sparse_csr or sparse_csc, not {layout}")
    op = layout.name + "_tensor"
    entries = _entries(op, values, dtype, device, requires_grad)
    result = _compressed_tensor(op, layout, compressed_indices, plain_indices, entries, size)
    return result.requires_grad_() if requires_grad else result


def sparse_csr_tensor(
    crow_indices: object, col_indices: object, values: object, size: Sequence[int] | None = None, **options: object
) -> Tensor:
    """A matrix whose row `r` has the `col_indices` and `values` from `crow_indices[r]` up to `crow_indices[r + 1]`.

    The columns of a row may come in any order, and repeat. The options are those of `sparse_compressed_tensor`.
    """
    options = {"layout": Layout.sparse_csr} | options
    return sparse_compressed_tensor(crow_indices, col_indices, values, size, **options)  # type: ignore[arg-type]


def sparse_csc_tensor(
    ccol_indices: object, row_indices: object, values: object, size: Sequence[int] | None = None, **options: object
) -> Tensor:
    """`sparse_csr_tensor` with rows and columns exchanged."""
    options = {"layout": Layout.sparse_csc} | options
    return sparse_compressed_tensor(ccol_indices, row_indices, values, size, **options)  # type: ignore[arg-type]


def _nonzero_entries(x: Tensor, rank: int) -> SparseTensor:
    """A dense tensor as COO with `rank` sparse axes."""
    sizes = tuple(x.shape[:rank])
    rows = x.reshape(math.prod(sizes), *x.shape[rank:])
    positions = true_positions((rows != 0).any(tuple(range(1, rows.ndim))))
    return from_coordinates(gather(rows, positions), unraveled(positions, sizes), sizes, True)


def to_sparse(
    self: Tensor,
    sparse_dim: int | None = None,
    *,
    layout: Layout | Arrangement | None = None,
    blocksize: None = None,
    dense_dim: int | None = None,
) -> Tensor:
    """The entries that are not zero, as a sparse tensor. The last `dense_dim` dimensions stay inside each entry."""
    layout = layout or Layout.sparse_coo
    if not isinstance(layout, Layout) or blocksize is not None:
        raise RuntimeError(
            f"to_sparse: the layout must be sparse_coo, sparse_csr or sparse_csc, not {layout} in blocks"
        )
    rank = self.ndim - (dense_dim or 0) if sparse_dim is None else sparse_dim
    if not min(1, self.ndim) <= rank <= self.ndim:
        raise RuntimeError(f"to_sparse: a tensor of shape {shown(self.shape)} cannot have {rank} sparse dimensions")
    if not self._is_wrapper:
        return in_layout(_nonzero_entries(self, rank), layout)
    if not isinstance(self, SparseTensor):
        raise NotImplementedError("to_sparse: this tensor is jagged; use sparse_csr_tensor() on its offsets and values")
    if (sparse_dim, dense_dim) != (None, None) and rank != len(self._pattern.sizes):
        raise RuntimeError(f"to_sparse: this tensor has {self.sparse_dim()} sparse dimensions, which cannot change")
    return in_layout(self, layout)


def to_sparse_coo(self: Tensor) -> Tensor:
    """`to_sparse` in the COO layout."""
    return to_sparse(self)


def to_sparse_csr(self: Tensor, dense_dim: int | None = None) -> Tensor:
    """`to_sparse` in the CSR layout."""
    return to_sparse(self, layout=Layout.sparse_csr, dense_dim=dense_dim)


def to_sparse_csc(self: Tensor, dense_dim: int | None = None) -> Tensor:
    """`to_sparse` in the CSC layout."""
    return to_sparse(self, layout=Layout.sparse_csc, dense_dim=dense_dim)


def to_dense(self: Tensor, dtype: DType | None = None, *, masked_grad: bool | None = None) -> Tensor:
    """A sparse tensor with its zeros written out, or a dense one itself. Only stored entries get gradients."""
    return convert(densified(self), dtype_of("to_dense", dtype, self.dtype))


def sparse_mask(self: Tensor, mask: Tensor) -> Tensor:
    """The elements of this tensor at the places where the sparse `mask` has entries."""
    mask = expect_tensor("sparse_mask", mask, "mask").detach()
    if not isinstance(mask, SparseTensor):
        raise RuntimeError("sparse_mask: the mask must be sparse; call to_sparse() on it")
    require_shape(self.shape, mask.shape, "sparse_mask: the tensor has shape {}, but the mask has shape {}")
    pattern = coalesced(mask)._pattern
    source = with_sparse_axes(self, len(pattern.sizes)) if isinstance(self, SparseTensor) else self
    return SparseTensor(entries_at(source, pattern), pattern)


def sparse_dim(self: Tensor) -> int:
    """How many dimensions are sparse."""
    return 0


def dense_dim(self: Tensor) -> int:
    """How many dimensions are dense."""
    return self.ndim


is_sparse_csr = property(lambda self: self.layout is Layout.sparse_csr, doc="Whether the layout is CSR.")
