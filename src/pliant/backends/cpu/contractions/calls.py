"""The call of a routine that carries out a contraction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pliant.backends.cpu.contractions.chains import ChainWriter
from pliant.backends.cpu.contractions.operands import OperandWriter
from pliant.backends.cpu.expressions import Emitter
from pliant.backends.cpu.kernels import Callback
from pliant.backends.llvm.builder import I64, POINTER, VOID
from pliant.backends.llvm.builder.idioms import store_words
from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Buffer, Kernel, Strided, extent_of
from pliant.scalar.expression import Scalar, computed_in
from pliant.sizes.arithmetic import substitute
from pliant.sizes.expression import Extent, Symbol, stride_of, symbols_of


class RoutineCall(NamedTuple):
    """A routine's name and arguments, and then the functions that it calls back. A buffer stands for its address."""

    routine: str
    arguments: Sequence[Strided | Buffer | Extent]
    callbacks: Sequence[Kernel | Callback | None]


def call_for(step: Contraction) -> RoutineCall:
    """How to run `step`."""
    if step.chain is not None:
        writer = ChainWriter(step)
        return RoutineCall("chain", writer.sizes(), writer.callbacks())
    return _ragged_call(step) if step.is_ragged else _dense_call(step)


def _layout(address: Extent, variables: Sequence[Symbol]) -> list[Extent] | None:
    """The offset and the strides of an address that is linear in `variables`."""
    words = [substitute(address, dict.fromkeys(variables, 0))]
    for variable in variables:
        stride = stride_of(address, variable)
        if stride is None or not symbols_of(stride).isdisjoint(variables):
            return None
        words.append(stride)
    return words


def _view(element: Scalar, variables: Sequence[Symbol]) -> Strided | None:
    layout = _layout(element.address, variables) if element.op == "load" else None
    if layout is None or any(computed_in(element.address)):
        return None
    shape = tuple(map(extent_of, variables))
    return Strided(element.buffer, element.buffer.dtype.to_real(), layout[0], shape, tuple(layout[1:]))


def _dense_call(step: Contraction) -> RoutineCall:
    (product,) = step.products
    left = _view(product.left, (*step.groups, step.row, product.depth))
    right = _view(product.right, (*step.groups, product.depth, step.column))
    result = _view(product.element, (*step.groups, step.row, step.column))
    assert left is not None and result is not None
    if right is not None:
        return RoutineCall("matmul", [left, right, result], [step.epilogue])
    writer = OperandWriter(step)
    return RoutineCall("matmul", [left, 0, *writer.imagined(), result], [step.epilogue, *writer.callbacks()])


def _ragged_call(step: Contraction) -> RoutineCall:
    (product,), (group, head) = step.products, step.groups
    row, depth, column = step.row, product.depth, step.column
    left, right = product.left, product.right
    if stride_of(product.address, row) == 1 != stride_of(product.address, column):
        # Tiles store whole rows, so a transposed result is computed as the product of the transposes.
        left, right, row, column = right, left, column, row
    matrices = (left, row, depth), (right, depth, column), (product.element, row, column)
    words = [word for element, *axes in matrices for word in _layout(element.address, (head, *axes)) or ()]
    words += map(extent_of, (row, depth, column))

    def write_describe(emitter: Emitter) -> None:
        _, index, record = emitter.function.arguments
        with emitter.scope(group, index):
            store_words(record, [emitter.size(word) for word in words])

    arguments = [*(element.buffer for element, *_ in matrices), product.buffer.length, *map(extent_of, step.groups)]
    arguments += [0, 0] if step.epilogue is None else [extent_of(step.column), step.epilogue.extents[1]]
    describe = Callback("describe", VOID, [I64, POINTER], write_describe)
    return RoutineCall("ragged_matmul", arguments, [describe, step.epilogue])
