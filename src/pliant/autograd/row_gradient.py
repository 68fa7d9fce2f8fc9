"""The gradient of a large table of which few rows were used. It is held as those rows until it is read densely."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from pliant.core import dtypes
from pliant.core.contract import Conditions
from pliant.core.number import read_number
from pliant.core.primitive import Primitive, TensorType
from pliant.core.tape import PrimitiveNode, Saved, already_released
from pliant.core.tensor import Size, Tensor
from pliant.core.types import Params
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert, copy
from pliant.primitives.indexing import Gather, gather, scatter, true_positions
from pliant.primitives.segments import segment_reduce
from pliant.primitives.sorting import argsort
from pliant.primitives.views import concatenate, reshape
from pliant.sizes import require_equal


class LookUpRows(Gather):
    """`gather` of the rows of a matrix, by a name that asks the engine for a `RowGradient` where one will do."""

    def requires(self, table: TensorType, *indices: TensorType) -> Conditions:
        yield len(table.shape) == 2 and len(indices) == 1


look_up_rows = LookUpRows("look_up_rows")


class RowGradient(Tensor):
    """A matrix of zeros to whose `rows`, which may repeat, the rows of `entries` are added.

    Only the engine and the optimizers see one: reading `.grad` replaces it with the dense matrix.
    """

    __slots__ = ("entries", "extent", "rows")
    _is_wrapper = True

    def __init__(self, rows: Tensor, entries: Tensor, extent: Tensor) -> None:
        self.rows, self.entries = rows, entries
        # The table's height may be known only at run time, so it travels as the shape of a tensor without elements.
        self.extent = extent
        self.dtype = entries.dtype

    @classmethod
    def of_lookup(cls, node: PrimitiveNode, gradient: Tensor) -> RowGradient:
        """From the gradient of a call of `look_up_rows`. It keeps copies, since the user may go on to write."""
        if node.inputs is None:
            raise already_released(node)
        table, saved = node.inputs
        assert isinstance(table, TensorType) and isinstance(saved, Saved)
        height, indices = table.shape[0], saved.unpack(node)
        count = indices.shape.numel()
        entries = reshape(gradient, shape=(count, gradient.shape[-1]))
        return cls(
            copy(reshape(indices, shape=(count,))), copy(entries), full(shape=(height, 0), value=0, dtype=dtypes.bool)
        )

    @property
    def shape(self) -> Size:
        """The shape of the table."""
        return Size((self.extent.shape[0], self.entries.shape[1]))

    @property
    def ndim(self) -> int:
        """2."""
        return 2

    def joined(self, other: RowGradient) -> RowGradient:
        """The sum of two gradients of one table."""
        rows = concatenate(self.rows, other.rows, axis=0)
        return RowGradient(rows, concatenate(self.entries, other.entries, axis=0), self.extent)

    def summed(self) -> tuple[Tensor, Tensor]:
        """Each row that was used, once and in order, and its total."""
        count = self.rows.shape[0]
        order = reshape(argsort(reshape(self.rows, shape=(1, count)), count=count, descending=False), shape=(count,))
        rows, positions = gather(self.rows, order), iota(length=count)
        is_first = (positions == 0) | (rows != gather(rows, (positions - 1).clamp(min=0)))
        starts = true_positions(is_first, count=read_number(is_first.sum(), 0, count))
        offsets = concatenate(starts, full(shape=(1,), value=count, dtype=dtypes.int64), axis=0)
        entries = convert(gather(self.entries, order), dtypes.computation_dtype(self.dtype))
        return gather(rows, starts), convert(segment_reduce(entries, offsets, "add"), self.dtype)

    def dense(self) -> Tensor:
        """The whole matrix."""
        rows, totals = self.summed()
        return scatter(full(shape=tuple(self.shape), value=0, dtype=self.dtype), totals, rows, combiner="replace")

    def _apply(self, primitive: Primitive, inputs: Sequence[Tensor], params: Params) -> Tensor | tuple[Tensor, ...]:
        return primitive(*(x.dense() if isinstance(x, RowGradient) else x for x in inputs), **params)

    def _flatten(self) -> tuple[list[Tensor], type[RowGradient]]:
        return [self.rows, self.entries, self.extent], RowGradient

    @classmethod
    def unflatten(cls, tensors: Iterable[Tensor]) -> RowGradient:
        """The inverse of `_flatten`, from the first tensors of `tensors`."""
        rows, entries, extent = itertools.islice(tensors, 3)
        require_equal(rows.shape[0], entries.shape[0], "the parts of a sparse gradient do not fit together")
        return cls(rows, entries, extent)
