"""Lower the nodes that write their result piece by piece: updates of a tensor, and concatenation."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from pliant.compiler.kernel_ir import Buffer, Kernel, loads_in
from pliant.compiler.lowering.formulas import Formula, Reader, Writer, stores_to
from pliant.core.primitive import Index, UpdatePrimitive
from pliant.graph.ir import Node
from pliant.primitives.views import replaced, update_slice
from pliant.scalar import from_size, select
from pliant.sizes.arithmetic import flatten_index
from pliant.sizes.expression import Extent, Symbol, stride_of, symbols_of

# A last axis up to this long is selected from, which fuses. It mostly holds the parts of complex numbers.
_SHORT_AXIS = 2


def lower_concatenate(writer: Writer, node: Node, operands: Sequence[Formula]) -> Formula:
    """One kernel for each piece."""
    (value,), axis = node.outputs, node.params["axis"]
    pieces = [operand for operand in operands if operand.shape[axis] != 0]
    is_short = 0 < len(pieces) <= _SHORT_AXIS and all(piece.shape[axis] == 1 for piece in pieces)
    if is_short and axis == len(value.shape) - 1:

        def element(index: Index) -> Any:
            first, last = (piece[(*index[:-1], 0)] for piece in (pieces[0], pieces[-1]))
            return select(from_size(index[-1]).equals(0), first, last)

        return writer.formula(value.shape, value.dtype, element)
    buffer = writer.buffer(value.shape, value.dtype)
    start: Extent = 0
    for piece in pieces:
        position = flatten_index(replaced(piece.index, axis, start + piece.index[axis]), value.shape)
        writer.add(Kernel(piece.variables, stores_to(buffer, position, piece.parts), node.location))
        start = start + piece.shape[axis]
    return writer.read(buffer)


def is_update_by_kernel(node: Node) -> bool:
    """Whether `node` is an update that stores can make. They combine the parts of a complex value one by one."""
    if not isinstance(node.primitive, UpdatePrimitive):
        return False
    return not node.outputs[0].dtype.is_complex or node.params["combiner"] in ("replace", "add")


def lower_update(writer: Writer, node: Node, operands: Sequence[Formula], still_needed: Iterable[Formula]) -> Formula:
    """A copy of the first operand, and a kernel that updates it. A later pass skips the copy if it can."""
    assert isinstance(node.primitive, UpdatePrimitive)
    (base, update), combiner = operands[:2], node.params["combiner"]
    source = base.whole_buffer()
    if source is not None:
        _detach_readers(writer, source, still_needed)
    elif _writes_one_of_a_pair(node, base, update):
        return _update_by_selection(writer, node, base, update)
    readers = [Reader(writer, operand, update.index, rereads=False) for operand in operands]
    destination = node.primitive.destination(update.index, *readers, **node.params)
    buffer = writer.copy(base)
    stores = stores_to(buffer, flatten_index(destination, base.shape), update.parts, combiner)
    ordered = _colliding_variables(node, update.variables, destination)
    writer.add(Kernel(update.variables, stores, node.location, is_update=True, ordered=ordered))
    return writer.read(buffer, base.shape)


def _writes_one_of_a_pair(node: Node, base: Formula, update: Formula) -> bool:
    is_on_last_axis = node.primitive is update_slice and node.params["axis"] == len(base.shape) - 1
    return is_on_last_axis and base.shape[-1] == _SHORT_AXIS and update.shape[-1] == 1


def _update_by_selection(writer: Writer, node: Node, base: Formula, update: Formula) -> Formula:
    def element(index: Index) -> Any:
        old, new = base[index], update[(*index[:-1], 0)]
        new = new if node.params["combiner"] == "replace" else old + new
        return select(from_size(index[-1] - node.params["start"]).equals(0), new, old)

    return writer.formula(base.shape, base.dtype, element)


def _detach_readers(writer: Writer, source: Buffer, formulas: Iterable[Formula]) -> None:
    """Store those of `formulas` that are computed from a part of `source`, so that it can be overwritten."""
    for formula in formulas:
        if formula.length != source.length and any(load.buffer is source for load in loads_in(*formula.parts)):
            writer.settle(formula, everything=True)


def _colliding_variables(node: Node, variables: Sequence[Symbol], destination: Index) -> frozenset[Symbol]:
    """The variables whose iterations may reach the same place: those that no coordinate follows by itself."""
    colliding = set(variables)
    for coordinate in destination:
        followed = symbols_of(coordinate).intersection(variables)
        if len(followed) == 1 and (stride := stride_of(coordinate, *followed)) is not None:
            # A slice's step may be symbolic, but is never zero.
            moves = node.primitive is update_slice or (isinstance(stride, int) and stride != 0)
            colliding -= followed if moves else set()
    return frozenset(colliding)
