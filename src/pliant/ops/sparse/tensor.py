"""`SparseTensor`: a pattern and a dense tensor of entries, which holds the elements and the history."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, SupportsIndex, TypeVar

from pliant.core import dtypes
from pliant.core.dtypes import DType, computation_dtype
from pliant.core.primitive import Primitive
from pliant.core.state import state
from pliant.core.tensor import Size, Tensor
from pliant.ops.reducing.sorting import places_in
from pliant.ops.sparse.patterns import Compressed, Layout, Pattern, from_parts, in_rows, in_stored_order, raveled
from pliant.primitives.checks import ensure
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert, copy, zero_where
from pliant.primitives.indexing import gather, scatter
from pliant.primitives.segments import starts_of
from pliant.primitives.views import concatenate, reshape, with_rank
from pliant.sizes import shown

Rule = TypeVar("Rule", bound=Callable[..., object])

_rules: dict[object, Callable[..., object]] = {}


def rule(*keys: Primitive | type[Primitive]) -> Callable[[Rule], Rule]:
    """Register `function(primitive, *inputs, **params)` as what some primitives, or classes of them, do when sparse."""

    def register(function: Rule) -> Rule:
        _rules.update(dict.fromkeys(keys, function))
        return function

    return register


def unsupported(op: str, reason: str) -> NotImplementedError:
    """The error for something that would take the memory of a dense tensor."""
    return NotImplementedError(f"{op}: {reason}; apply it to to_dense(), or to the values() of the coalesced tensor")


class _DenseOnlyError(NotImplementedError, AttributeError):
    """An op reached for memory that only a dense tensor has."""


def _refuse_dense_state(x: Tensor) -> NoReturn:
    raise _DenseOnlyError("this op needs a dense tensor here; call to_dense() on the sparse one")


class SparseTensor(Tensor):
    """A tensor that stores only some entries. The others are zero.

    Its first axes are sparse. Each entry is a dense tensor with the remaining axes, most often none.
    """

    __slots__ = ("_entries", "_maker", "_pattern")
    _is_wrapper = True
    _data = _storage = _view = property(_refuse_dense_state)

    def __init__(self, entries: Tensor, pattern: Pattern) -> None:
        self._entries, self._pattern = entries, pattern
        # Only the trace that made a tensor can give it another pattern.
        self._maker = state.interpreter
        self.dtype = entries.dtype

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        # Adding zero simplifies a size by what a trace has learned since.
        return Size((*(size + 0 for size in self._pattern.sizes), *self._entries.shape[1:]))

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self.sparse_dim() + self.dense_dim() + self._batch_rank()

    @property
    def layout(self) -> Layout:
        """How the entries are stored."""
        return self._pattern.layout

    @property
    def is_sparse(self) -> bool:
        """Whether the layout is COO. As in PyTorch, the compressed layouts do not count."""
        return self.layout is Layout.sparse_coo

    def _batch_rank(self) -> int:
        return 0 if self.is_sparse else len(self._pattern.sizes) - 2

    def sparse_dim(self) -> int:
        """How many dimensions the indices address, apart from those of a batch of compressed matrices."""
        return len(self._pattern.sizes) - self._batch_rank()

    def dense_dim(self) -> int:
        """How many dimensions each entry has."""
        return self._entries.ndim - 1

    def numel(self) -> int:
        """The number of elements, stored or not."""
        return self.shape.numel()

    def _nnz(self) -> int:
        """The number of entries that are stored, in each matrix of a compressed batch."""
        return self._batched(self._entries).shape[self._batch_rank()]

    def _batched(self, per_entry: Tensor) -> Tensor:
        """`per_entry` with the batch of a compressed tensor in front. Its matrices must have equally many entries."""
        if not self._batch_rank():
            return per_entry
        pattern = self._compressed("values", self.layout)
        *batch, height, _ = pattern.stored_sizes
        matrices = math.prod(batch)
        each = pattern.count // (matrices + (matrices == 0))
        numbers = iota(length=matrices + 1)
        template = "the matrices of this batch have different numbers of entries; use to_sparse_coo()"
        ensure(gather(pattern.offsets, numbers * height) == numbers * each, template)
        return per_entry.reshape(*batch, each, *per_entry.shape[1:])

    def _expect(self, op: str, layout: Layout) -> None:
        if self.layout is not layout:
            raise RuntimeError(
                f"{op}: expected layout {layout}, not {self.layout}; convert it with to_{layout.name}() first"
            )

    def _compressed(self, op: str, layout: Layout) -> Compressed:
        self._expect(op, layout)
        assert isinstance(self._pattern, Compressed)
        return self._pattern

    def _expect_coalesced(self, op: str) -> None:
        if self.is_sparse and not self._pattern.is_coalesced:
            raise RuntimeError(f"{op}: cannot get {op} on an uncoalesced tensor; call coalesce() first, or use _{op}()")

    def is_coalesced(self) -> bool:
        """Whether the entries of a COO tensor are known to be in order, and each in a place of its own."""
        self._expect("is_coalesced", Layout.sparse_coo)
        return self._pattern.is_coalesced

    def coalesce(self) -> SparseTensor:
        """This COO tensor with its entries in order, and those that share a place added."""
        self._expect("coalesce", Layout.sparse_coo)
        return coalesced(self)

    def _indices(self) -> Tensor:
        """A copy of the coordinates of a COO tensor, with a row for each sparse dimension."""
        self._expect("_indices", Layout.sparse_coo)
        rows = (coordinate.unsqueeze(0) for coordinate in self._pattern.coordinates())
        return concatenate(full(shape=(0, self._pattern.count), value=0, dtype=dtypes.int64), *rows, axis=0)

    def indices(self) -> Tensor:
        """`_indices` of a coalesced tensor."""
        self._expect("indices", Layout.sparse_coo)
        self._expect_coalesced("indices")
        return self._indices()

    def _values(self) -> Tensor:
        """The entries of a COO tensor as they are stored, in shared memory and without history."""
        self._expect("_values", Layout.sparse_coo)
        return self._entries.detach()

    def values(self) -> Tensor:
        """The entries, in shared memory. A COO tensor must be coalesced."""
        self._expect_coalesced("values")
        return self._batched(self._entries[...])

    def _offsets(self, op: str, layout: Layout) -> Tensor:
        pattern = self._compressed(op, layout)
        *batch, height, _ = pattern.stored_sizes
        firsts = (iota(length=math.prod(batch)) * height).reshape(*batch, 1)
        offsets = gather(pattern.offsets, firsts + iota(length=height + 1)) - gather(pattern.offsets, firsts)
        return convert(offsets, pattern.index_dtype)

    def _plain_indices(self, op: str, layout: Layout) -> Tensor:
        pattern = self._compressed(op, layout)
        return self._batched(convert(copy(pattern.indices), pattern.index_dtype))

    def crow_indices(self) -> Tensor:
        """Where each row of a CSR tensor starts among its entries, and then their number."""
        return self._offsets("crow_indices", Layout.sparse_csr)

    def col_indices(self) -> Tensor:
        """The column of each entry of a CSR tensor."""
        return self._plain_indices("col_indices", Layout.sparse_csr)

    def ccol_indices(self) -> Tensor:
        """Where each column of a CSC tensor starts among its entries, and then their number."""
        return self._offsets("ccol_indices", Layout.sparse_csc)

    def row_indices(self) -> Tensor:
        """The row of each entry of a CSC tensor."""
        return self._plain_indices("row_indices", Layout.sparse_csc)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """Choose whether gradients are computed. A new leaf is coalesced, so that its `.grad` can be written to."""
        if requires_grad and not self.requires_grad and self._maker is state.interpreter:
            canonical = coalesced(self)
            self._entries, self._pattern = canonical._entries, canonical._pattern
        return Tensor.requires_grad_(self, requires_grad)

    requires_grad = property(lambda self: self._entries.requires_grad, requires_grad_)  # type: ignore[arg-type]

    def item(self) -> object:
        """The value of a tensor of one element."""
        return densified(self).item()

    def tolist(self) -> NoReturn:
        """Raises, since the lists would hold every zero."""
        raise RuntimeError("tolist: this tensor is sparse; call to_dense() first")

    def numpy(self, *, force: bool = False) -> NoReturn:
        """Raises, since an array cannot be sparse."""
        raise TypeError("numpy: an array cannot be sparse; call to_dense() first")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        self.numpy()

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise TypeError(
            "index assignment: a sparse tensor cannot be assigned to; write to its values(), or add another"
        )

    def _become(self, op: str, result: Tensor) -> Tensor:
        """Take on the elements of `result` in place, and its pattern too where that is possible."""
        if not isinstance(result, SparseTensor):
            raise RuntimeError(f"{op}: the result would be dense; write `x = x + y`, or call to_sparse() on the other")
        is_free = self._maker is state.interpreter and not (self.requires_grad and self.is_leaf)
        if result._pattern is self._pattern or not is_free or result.layout is not self.layout:
            return Tensor.copy_(self, result)
        if not dtypes.can_cast(result.dtype, self.dtype) or result.shape != self.shape:
            raise RuntimeError(
                f"{op}: a {result.dtype} result of shape {shown(result.shape)} does not fit a {self.dtype} tensor of "
                f"shape {shown(self.shape)}; use the form without the underscore"
            )
        self._entries, self._pattern = convert(copy(result._entries), self.dtype), result._pattern
        return self

    def add_(self, other: Tensor, *, alpha: float = 1) -> Tensor:
        """The in-place form of `add`, which may add entries."""
        return self._become("add_", self.add(other, alpha=alpha))

    def sub_(self, other: Tensor, *, alpha: float = 1) -> Tensor:
        """The in-place form of `sub`, which may add entries."""
        return self._become("sub_", self.sub(other, alpha=alpha))

    def copy_(self, src: Tensor, non_blocking: bool = False) -> Tensor:
        """Take on the elements of another tensor."""
        source = convert(src, self.dtype)
        sparse = source if source._is_wrapper else source.to_sparse(layout=self.layout, dense_dim=self.dense_dim())
        return self._become("copy_", sparse)

    def zero_(self) -> Tensor:
        """Set every entry to zero."""
        self._entries.zero_()
        return self

    __iadd__, __isub__ = add_, sub_

    def _apply(self, primitive: Primitive, inputs: Sequence[Tensor], params: Mapping[str, object]) -> object:
        for key in (primitive, *type(primitive).__mro__):
            if key in _rules:
                return _rules[key](primitive, *inputs, **params)
        raise unsupported(primitive.name, "this op does not take sparse tensors")

    def _on_entries(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """An elementwise `function` that leaves zero as it is."""
        x = coalesced(self)
        return x._rewrap(function(x._entries))

    def _unwrap(self) -> Tensor:
        return self._entries

    def _rewrap(self, dense: Tensor) -> SparseTensor:
        return SparseTensor(dense, self._pattern)

    def _align_gradient(self, other: Tensor) -> Tensor:
        """Entries that share a place each get that place's gradient."""
        return entries_at(other, self._pattern)

    def _wrap_gradient(self, dense: Tensor) -> SparseTensor:
        """Entries that share a place have the same gradient, which must count once."""
        if self._pattern.is_coalesced:
            return self._rewrap(dense)
        runs, pattern = self._pattern.coalescing()
        return SparseTensor(gather(dense, gather(runs.order, starts_of(runs.offsets))), pattern)

    def _align(self, other: Tensor) -> Tensor:
        if isinstance(other, SparseTensor) and other._pattern is self._pattern:
            return other._entries
        if not isinstance(other, SparseTensor):
            raise unsupported("write", "a sparse tensor cannot be given the elements of a dense one")
        other = coalesced(other)
        entries = entries_at(other, self._pattern)
        if not self._pattern.is_coalesced:
            runs, _ = self._pattern.coalescing()
            firsts = gather(runs.order, starts_of(runs.offsets))
            entries = scatter(entries.new_zeros(entries.shape), gather(entries, firsts), firsts, combiner="replace")
        template = "this write would add entries to a sparse tensor, which it cannot here; make a new one instead"
        ensure(entries.count_nonzero() == other._entries.count_nonzero(), template)
        return entries

    def _flatten(self) -> tuple[list[Tensor], Structure]:
        pattern = self._pattern
        return [self._entries, *pattern.parts()], Structure(pattern.layout, pattern.is_coalesced, pattern.index_dtype)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        tensors, structure = self._flatten()
        return structure.unflatten, (tensors,)

    def __repr__(self) -> str:
        if self.is_sparse:
            fields = {"indices": self._indices()}
        elif self.layout is Layout.sparse_csr:
            fields = {"crow_indices": self.crow_indices(), "col_indices": self.col_indices()}
        else:
            fields = {"ccol_indices": self.ccol_indices(), "row_indices": self.row_indices()}
        fields["values"] = self._batched(self._entries.detach())
        lines = [f"{name}={value!r}".replace("\n", "\n" + " " * (8 + len(name))) for name, value in fields.items()]
        notes = [f"size={tuple(self.shape)}", f"nnz={self._nnz()!r}", f"layout={self.layout}"]
        if self.requires_grad:
            notes.append("requires_grad=True" if self.is_leaf else f"grad_fn=<{self.grad_fn.name()}>")
        return "tensor(" + ",\n       ".join([*lines, ", ".join(notes)]) + ")"


@dataclass(frozen=True)
class Structure:
    """What a sparse tensor is besides the dense tensors that it consists of."""

    layout: Layout
    is_coalesced: bool
    index_dtype: DType

    def unflatten(self, tensors: Sequence[Tensor]) -> SparseTensor:
        """The inverse of `SparseTensor._flatten`."""
        entries, *parts = tensors
        pattern = from_parts(parts, entries.shape[0], self.layout, self.is_coalesced, self.index_dtype)
        result = SparseTensor(entries, pattern)
        # In a trace this stands for a tensor from outside.
        result._maker = None
        return result


def widened(entries: Tensor) -> Tensor:
    """`entries` in the dtype in which they are added."""
    return convert(entries, computation_dtype(entries.dtype))


def coalesced(x: SparseTensor) -> SparseTensor:
    """`x` with one entry for each place, in the order of its layout."""
    if x._pattern.is_coalesced:
        return x
    runs, pattern = x._pattern.coalescing()
    totals = in_rows(gather(widened(x._entries), runs.order), runs.offsets).sum(1)
    return SparseTensor(convert(totals, x.dtype), pattern)


def densified(x: Tensor) -> Tensor:
    """`x` with its zeros written out."""
    if not isinstance(x, SparseTensor):
        return x
    pattern, entries = x._pattern, widened(x._entries)
    zeros = full(shape=(math.prod(pattern.sizes), *entries.shape[1:]), value=0, dtype=entries.dtype)
    return convert(reshape(scatter(zeros, entries, pattern.positions(), combiner="add"), shape=tuple(x.shape)), x.dtype)


def places_among(keys: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Where each of `wanted` would be among some ascending, distinct `keys`, and whether it is there."""
    places = places_in(keys, wanted, right=False)
    padded = concatenate(keys, full(shape=(1,), value=-1, dtype=dtypes.int64), axis=0)
    return places, gather(padded, places) == wanted


def entries_at(x: Tensor, pattern: Pattern) -> Tensor:
    """What `x`, which is dense or has the sparse axes of `pattern`, holds at the place of each of its entries."""
    if not isinstance(x, SparseTensor):
        coordinates = pattern.coordinates()
        return gather(x, *coordinates) if coordinates else gather(x.unsqueeze(0), pattern.positions())
    if len(x._pattern.sizes) != len(pattern.sizes):
        raise RuntimeError(
            f"sparse tensors with {len(x._pattern.sizes)} and {len(pattern.sizes)} sparse dimensions cannot be "
            "combined; make both with the same sparse_dim"
        )
    x = coalesced(x)
    if x._pattern is pattern:
        return x._entries
    coordinates, sizes = pattern.coordinates(), x._pattern.sizes
    wanted = raveled(in_stored_order(coordinates, x.layout), in_stored_order(sizes, x.layout), pattern.count)
    places, is_found = places_among(x._pattern.keys(), wanted)
    padded = concatenate(x._entries, x._entries.new_zeros(1, *x._entries.shape[1:]), axis=0)
    return zero_where(with_rank(~is_found, padded.ndim), gather(padded, places))
