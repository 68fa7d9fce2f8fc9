"""Tensors as formulas for their elements, and the kernels that turn a formula into memory.

Fusion starts here: a primitive reads its operand by substituting an index into the operand's formula, so nothing is
stored until something asks for it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pliant.compiler.cost import arithmetic_cost
from pliant.compiler.kernel_ir import Block, Buffer, Kernel, Step, Store, Strided, loop_variable
from pliant.core.dtypes import DType
from pliant.core.layout import contiguous_strides
from pliant.core.location import NOWHERE, Location
from pliant.core.primitive import Index, TensorType
from pliant.scalar.expression import INT64, Scalar, as_index, computed_in, load, substitute_in, walk
from pliant.scalar.pairs import Element, cast, from_parts, part_dtype, parts_of
from pliant.sizes.arithmetic import exact_quotient, flatten_index, substitute
from pliant.sizes.expression import Extent, Symbol, product, stride_of, symbols_of

# The most that an element may cost if it is recomputed at each of many reads, as under a broadcast.
_REREAD_COST = 3


@dataclass(eq=False)
class Formula:
    """A tensor whose element at `index` is `parts`: one scalar, or the two of a complex value."""

    shape: tuple[Extent, ...]
    dtype: DType
    index: tuple[Extent, ...]  # a loop variable for each axis, or 0 for an axis of size 1
    parts: tuple[Scalar, ...]

    @property
    def type(self) -> TensorType:
        """The shape and dtype."""
        return TensorType(self.shape, self.dtype)

    @property
    def length(self) -> Extent:
        """How many scalars the tensor has."""
        return product(self.shape) * len(self.parts)

    @property
    def variables(self) -> tuple[Symbol, ...]:
        """The loop variables of `index`."""
        return tuple(coordinate for coordinate in self.index if isinstance(coordinate, Symbol))

    @property
    def position(self) -> Extent:
        """Where `index` stands in row-major order."""
        return flatten_index(self.index, self.shape)

    def __getitem__(self, index: Sequence[Extent]) -> Any:
        if index == self.index:
            return from_parts(*self.parts)
        values = {own: new for own, new in zip(self.index, index) if isinstance(own, Symbol) and own is not new}
        return from_parts(*(substitute_in(self.parts, values) if values else self.parts))

    def whole_buffer(self) -> Buffer | None:
        """The buffer that holds exactly this tensor, in row-major order, if there is one."""
        buffer = self.parts[0].buffer if self.parts[0].op == "load" else None
        if buffer is None or buffer.dtype is not self.dtype or buffer.length != self.length:
            return None
        return buffer if self.parts == loads_of(buffer, self.position) else None

    def as_margin(self) -> Extent:
        """A bool of one element as a condition on sizes."""
        return as_index(cast(self.parts[0], INT64)) - 1

    def strided(self) -> Strided | None:
        """This tensor as a view of a buffer, if it is one."""
        first = self.parts[0]
        if first.op != "load" or first.buffer.dtype.is_complex != self.dtype.is_complex:
            return None
        position = exact_quotient(first.address, len(self.parts))
        if position is None or self.parts != loads_of(first.buffer, position):
            return None
        return self.as_view(first.buffer, position, self.dtype)

    def as_view(self, buffer: Buffer, address: Extent, dtype: DType) -> Strided | None:
        """The view that has this tensor's element at `address`, if that is linear in the index."""
        if any(computed_in(address)):
            return None
        strides = []
        for coordinate in self.index:
            stride = stride_of(address, coordinate) if isinstance(coordinate, Symbol) else 0
            if stride is None or not symbols_of(stride).isdisjoint(self.variables):
                return None
            strides.append(stride)
        offset = substitute(address, dict.fromkeys(self.variables, 0))
        return Strided(buffer, dtype, offset, self.shape, tuple(strides))


def loads_of(buffer: Buffer, position: Extent) -> tuple[Scalar, ...]:
    """The parts of the element of `buffer` at `position`."""
    count = 2 if buffer.dtype.is_complex else 1
    return tuple(load(buffer, count * position + part, part_dtype(buffer.dtype.numpy)) for part in range(count))


def stores_to(
    buffer: Buffer, position: Extent, parts: Sequence[Scalar], combiner: str = "replace"
) -> tuple[Store, ...]:
    """The stores that write one element."""
    return tuple(Store(buffer, len(parts) * position + index, part, combiner) for index, part in enumerate(parts))


def whole(buffer: Buffer) -> Strided:
    """All of a buffer."""
    return Strided(buffer, buffer.dtype, 0, buffer.shape, contiguous_strides(buffer.shape))


def is_in_memory(part: Scalar) -> bool:
    """Whether reading `part` takes no arithmetic."""
    return part.op in ("load", "constant") and not part.children


class Writer:
    """Appends steps to the block that is being written."""

    def __init__(self, block: Block, prefix: str = "b") -> None:
        self.block = block
        self._prefix = prefix
        self.location: Location = NOWHERE
        self._buffer_count = 0
        self._variables: dict[tuple[int, Extent], Symbol] = {}

    def add(self, step: Step) -> None:
        """Append a step."""
        self.block.steps.append(step)

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Write to an inner block for a while."""
        outer, self.block = self.block, block
        yield
        self.block = outer

    def buffer(self, shape: Sequence[Extent], dtype: DType, is_borrowed: bool = False) -> Buffer:
        """A new buffer."""
        self._buffer_count += 1
        buffer = Buffer(f"{self._prefix}{self._buffer_count}", tuple(shape), dtype, is_borrowed)
        if not is_borrowed:
            self.block.owned.add(buffer)
        return buffer

    def index(self, shape: Sequence[Extent]) -> tuple[Extent, ...]:
        """The index at which tensors of this shape are described.

        Equal shapes share their variables. So an elementwise op substitutes nothing, and kernels over the same
        elements can be recognised by their variables.
        """
        index: list[Extent] = []
        depth = 0
        for size in shape:
            if size != 1 and (depth, size) not in self._variables:
                self._variables[depth, size] = loop_variable(f"i{depth}", size)
            index.append(0 if size == 1 else self._variables[depth, size])
            depth += size != 1
        return tuple(index)

    def formula(self, shape: Sequence[Extent], dtype: DType, element: Callable[[Index], Element]) -> Formula:
        """The tensor whose element at each index is `element(index)`."""
        index = self.index(shape)
        return Formula(tuple(shape), dtype, index, parts_of(element(index)))

    def read(self, buffer: Buffer, shape: Sequence[Extent] | None = None) -> Formula:
        """The tensor that `buffer` holds."""
        shape = buffer.shape if shape is None else tuple(shape)
        index = self.index(shape)
        return Formula(shape, buffer.dtype, index, loads_of(buffer, flatten_index(index, shape)))

    def copy(self, formula: Formula, target: Buffer | None = None) -> Buffer:
        """Write all of a tensor to a buffer of its own."""
        buffer = target or self.buffer(formula.shape, formula.dtype)
        stores = stores_to(buffer, formula.position, formula.parts)
        self.add(Kernel(formula.variables, stores, self.location, source=formula.whole_buffer()))
        return buffer

    def settle(self, formula: Formula, everything: bool = False) -> None:
        """Store what `formula` computes, so that it only loads from now on.

        The parts of a complex tensor go to separate buffers. Kernels then read them without shuffles, and a part that
        is constant or never used costs nothing. Unless `everything` is set, a part that is in memory stays there.
        """
        stores, parts = [], []
        for part in formula.parts:
            if everything or not is_in_memory(part):
                buffer = self.buffer(formula.shape, formula.dtype.to_real())
                stores.append(Store(buffer, formula.position, part))
                (part,) = loads_of(buffer, formula.position)
            parts.append(part)
        if stores:
            self.add(Kernel(formula.variables, tuple(stores), self.location))
        formula.parts = tuple(parts)

    def own_buffers(self, formulas: Sequence[Formula]) -> list[Buffer]:
        """A different buffer of the current block for each tensor, which may be given away."""
        buffers: dict[Buffer, None] = {}
        for formula in formulas:
            buffer = formula.whole_buffer()
            if buffer is None or buffer not in self.block.owned or buffer in buffers:
                buffer = self.copy(formula)
            buffers[buffer] = None
        return list(buffers)

    def view(self, formula: Formula) -> Strided:
        """A tensor as a view of a buffer, for which it is copied if need be."""
        return formula.strided() or whole(self.copy(formula))


class Reader:
    """A formula as a primitive reads it. One that is read repeatedly is stored first, unless it is trivial."""

    def __init__(self, writer: Writer, formula: Formula, own_index: Index, rereads: bool) -> None:
        self.shape = formula.shape
        self.dtype = formula.dtype
        self._writer = writer
        self._formula = formula
        self._own_variables = {variable for variable in own_index if isinstance(variable, Symbol)}
        self._rereads = rereads

    def __getitem__(self, index: Sequence[Extent]) -> Any:
        formula = self._formula
        # A kernel computes a 0-d value once, before its loops.
        if formula.variables and not all(map(is_in_memory, formula.parts)):
            is_reread = self._rereads or not self._own_variables <= set().union(*map(symbols_of, index))
            if is_reread and arithmetic_cost(walk(*formula.parts)) > _REREAD_COST:
                self._writer.settle(formula)
        return formula[index]
