"""Run the graph of one row on all rows at once.

Each node is replayed on mapped tensors, so the rules for jagged tensors say what it means. A size that differs from row
to row becomes a jagged size. A node that no rule can serve, such as a loop on data, runs once for each row.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import cast

from pliant.autograd.grad_mode import is_grad_enabled, recording
from pliant.autograd.regions import cond, loop, record_loop
from pliant.core import dtypes
from pliant.core.number import read_number
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.func.regions import shared_branch, shared_loop
from pliant.func.rows import as_block, for_each_row, from_blocks, one_row, packing_of_rows
from pliant.graph.interpreter import Replay
from pliant.graph.ir import Graph, Node, Value, map_sizes, shapes_of, symbols_in
from pliant.graph.size_nodes import GuardMiss, check, item
from pliant.jagged.dispatch import apply_rule
from pliant.jagged.levels import Level
from pliant.jagged.size import JaggedSize
from pliant.jagged.tensor import JaggedTensor
from pliant.primitives.checks import ensure_all
from pliant.primitives.creation import full, iota, number
from pliant.primitives.elementwise import floor_divide, maximum, minimum, overwrite
from pliant.primitives.indexing import gather
from pliant.primitives.random import random_bits
from pliant.primitives.views import concatenate, expand, refine, reshape, take_slice
from pliant.sizes.expression import (
    Binary,
    Expression,
    Extent,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    Symbol,
    symbols_of,
)
from pliant.sizes.symbolic import recordable, unwrap

# What `Binary` sizes mean for tensors. NumPy and compiled code give 0 for a division by zero, as sizes do.
_BINARY: dict[type, Callable[[Tensor, Tensor], Tensor]] = {
    Quotient: floor_divide,
    Remainder: lambda left, right: left - floor_divide(left, right) * right,
    Minimum: minimum,
    Maximum: maximum,
}


def _modes_of(node: Node) -> contextlib.AbstractContextManager[None]:
    """The modes in which a node was traced. Where that was `no_grad`, tangents still pass."""
    return setting(**recording(is_grad_enabled() and node.grad_enabled), location=node.location)


class AllRows(Replay):
    """A replay in which some values are mapped over the rows of `root`, and some symbols have a value for each."""

    def __init__(self, root: Level, draws_for_each: bool = False) -> None:
        super().__init__()
        self.root, self.draws_for_each = root, draws_for_each
        self.jagged: dict[Expression, JaggedSize] = {}
        self.varying: set[Symbol] = set()

    def define(self, symbol: Symbol, level: Level) -> None:
        """Give a symbol the length of each row of `level`."""
        self.varying.add(symbol)
        self.jagged[symbol] = JaggedSize(level)

    def size(self, size: Extent) -> int:
        if isinstance(size, int) or self.varying.isdisjoint(size.symbols):
            return super().size(size)
        if size not in self.jagged:
            self.jagged[size] = JaggedSize(Level(self.root, lengths=functools.partial(self._computed, size)))
        return self.jagged[size]  # type: ignore[return-value]

    def _for_rows(self, size: Extent) -> Tensor:
        """The value of a size in each row, or in all."""
        value = self.size(size)
        return value.level.lengths() if isinstance(value, JaggedSize) else number(value, dtypes.int64)

    def _computed(self, size: Expression) -> Tensor:
        if isinstance(size, Binary):
            return _BINARY[type(size)](self._for_rows(size.left), self._for_rows(size.right))
        terms = (functools.reduce(operator.mul, map(self._for_rows, atoms), factor) for atoms, factor in size.terms)
        return functools.reduce(operator.add, terms)  # type: ignore[return-value]

    def match(self, declared: tuple[int, ...], actual: tuple[int, ...]) -> None:
        """The inputs are those that the graph was traced for."""

    def bind(self, values: Sequence[Value], actuals: Sequence[Tensor]) -> None:
        for value, actual in zip(values, actuals, strict=True):
            if actual._is_wrapper or not self.varying.isdisjoint(symbols_in(value.shape)):
                self.values[value] = self._conformed(actual, value)
            else:
                super().bind([value], [actual])

    def _conformed(self, x: Tensor, value: Value) -> Tensor:
        """`x`, with just those axes jagged that `value` declares so. A check may have shown two sizes to be equal."""
        for axis, (own, size) in enumerate(zip(x.shape, map_sizes(value.shape, self.size))):
            if isinstance(own, JaggedSize) != isinstance(size, JaggedSize):
                x = gather(for_each_row(x, self.root).movedim(axis, 0), iota(length=size)).movedim(0, axis)
        return x

    def call(self, node: Node, inputs: list[Tensor], params: dict[str, object]) -> Sequence[Tensor]:
        with _modes_of(node):
            return super().call(dataclasses.replace(node, grad_enabled=True), inputs, params)

    def step(self, node: Node) -> None:
        inputs = [self.values[value] for value in node.inputs]
        is_mapped = any(x._is_wrapper for x in inputs)
        is_draw = node.primitive is random_bits and self.draws_for_each
        bounds = symbols_in(tuple((symbol.lower, symbol.upper) for symbol in node.defines))
        if not (is_mapped or is_draw) and self.varying.isdisjoint(node.symbols() | bounds):
            super().step(node)
        elif node.primitive is item:
            self._define_by(node.defines[0], for_each_row(inputs[0], self.root)._values)
        elif node.primitive is refine:
            refine.learn_ones(inputs[0], map_sizes(node.params["shape"], self.size))
            self.bind(node.outputs, [inputs[0] if node.grad_enabled else inputs[0].detach()])
        elif node.primitive is random_bits:
            self.bind(node.outputs, [self._drawn(node, inputs[0])])
        elif node.primitive is check and node.params["error"] is None:
            if not read_number((self._for_rows(node.params["margin"]) >= 0).all()):
                raise GuardMiss(node.params["template"], node.location)
        elif node.primitive is check:
            self.call(node, [], self._params(node))
        elif node.primitive.only_for_gradients and not (state.grad_enabled and any(x.requires_grad for x in inputs)):
            self.bind(node.outputs, inputs[: len(node.outputs)])
        elif node.primitive.jagged_rule is not None and not node.defines:
            self._by_rule(node, inputs, is_mapped)
        elif (together := self._together(node, inputs)) is not None:
            with _modes_of(node):
                self.bind(node.outputs, together(self._run_region, self.root, inputs, self._params(node)))
        else:
            self._row_by_row(node, inputs)

    def _define_by(self, symbol: Symbol, lengths: Tensor) -> None:
        self.define(symbol, Level(self.root, lengths=lambda: lengths))

    def _drawn(self, node: Node, source: Tensor) -> Tensor:
        """Random bits. Rows that are to draw the same get a start of the same stream, as they would alone."""
        shape, dtype = map_sizes(node.params["shape"], self.size), node.params["dtype"]
        if not self.draws_for_each:
            self._row_by_row(node, [source])
            return self.values[node.outputs[0]]
        packing = packing_of_rows(shape, self.root)
        return JaggedTensor(
            random_bits(source._unwrap().sum(), shape=packing.values_shape(shape), dtype=dtype), packing
        )

    def _by_rule(self, node: Node, inputs: list[Tensor], is_mapped: bool) -> None:
        if inputs and not is_mapped and node.primitive not in (take_slice, expand):
            inputs = [for_each_row(inputs[0], self.root), *inputs[1:]]
        if node.primitive is overwrite or node.primitive.only_for_gradients:
            # These pass on one operand as it is, without broadcasting it.
            inputs = [for_each_row(x, self.root) for x in inputs]
        if node.primitive is reshape and not self._keeps_jagged_sizes(node):
            # The rule would pair the jagged axes of the two shapes.
            inputs = [inputs[0].flatten()]
        params = self._params(node)
        if node.primitive is ensure_all:
            params["values"] = recordable(params["values"])
        try:
            with _modes_of(node):
                results = apply_rule(node.primitive, inputs, params)
        except NotImplementedError:
            self._row_by_row(node, inputs)
        else:
            self.bind(node.outputs, cast(Sequence[Tensor], results if node.primitive.has_many_results else [results]))

    def _keeps_jagged_sizes(self, node: Node) -> bool:
        shapes = node.inputs[0].shape, node.outputs[0].shape
        before, after = ([size for size in shape if not self.varying.isdisjoint(symbols_of(size))] for shape in shapes)
        return before == after

    def _together(self, node: Node, inputs: Sequence[Tensor]) -> Callable[..., list[Tensor]] | None:
        """How to run a branch or a loop on all rows together, if they take the same way and keep their shapes."""
        if node.defines or not self.varying.isdisjoint(node.symbols() | symbols_in(shapes_of(node.inputs))):
            return None
        if node.primitive is cond:
            return None if inputs[0]._is_wrapper else shared_branch
        if node.primitive is not loop or node.params["is_conditional"]:
            return None
        # Without a step, eager code would not learn the shapes of the stacks.
        return shared_loop if state.interpreter is not None or self.size(node.params["limit"]) else None

    def _run_region(self, region: Graph, inputs: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        return AllRows(self.root, self.draws_for_each).run(region, inputs, sizes)

    def _params(self, node: Node) -> dict[str, object]:
        return {name: map_sizes(param, self.size) for name, param in node.params.items()}

    def _row_by_row(self, node: Node, inputs: Sequence[Tensor]) -> None:
        used = node.symbols().union(*(symbols_in(value.shape) for value in node.inputs))
        varying = self.varying.union(node.defines)
        jagged_axes = [
            [a for a, n in enumerate(y.shape) if not varying.isdisjoint(symbols_of(n))] for y in node.outputs
        ]

        def blocks(row: int) -> list[Tensor]:
            """This row's part of each output, and of the value of each symbol that the node defines."""
            run = Replay()
            run.sizes.update(self.sizes)
            for symbol in sorted(used & self.varying, key=operator.attrgetter("order")):
                lowest = symbol.lower if isinstance(symbol.lower, int) else None
                run.sizes[symbol] = unwrap(read_number(self._for_rows(symbol)[row], lowest))
            for value, x in zip(node.inputs, inputs):
                shape = map_sizes(value.shape, run.size)
                run.values[value] = one_row(x, row, shape) if isinstance(x, JaggedTensor) else x
            run.step(dataclasses.replace(node, grad_enabled=True))
            sizes = [full(shape=(1,), value=run.size(symbol), dtype=dtypes.int64) for symbol in node.defines]
            return [*(as_block(run.values[y], axes) for y, axes in zip(node.outputs, jagged_axes)), *sizes]

        count = self.root.total()
        with _modes_of(node):
            if state.interpreter is not None:
                stacks = record_loop(lambda row, _: ((), blocks(row)), (), count)[1]
            elif count:
                stacks = [concatenate(*column, axis=0) for column in zip(*map(blocks, range(count)))]
            else:
                stacks = self._without_rows(node, jagged_axes)
            for symbol, lengths in zip(node.defines, stacks[len(node.outputs) :]):
                self._define_by(symbol, lengths)
            for value, stack in zip(node.outputs, stacks):
                self.values[value] = from_blocks(stack, map_sizes(value.shape, self.size), self.root)

    def _without_rows(self, node: Node, jagged_axes: Sequence[Sequence[int]]) -> list[Tensor]:
        stacks = []
        for value, axes in zip(node.outputs, jagged_axes):
            dense = (self.size(size) for axis, size in enumerate(value.shape) if axis not in axes)
            stacks.append(full(shape=(0, *dense), value=0, dtype=value.dtype))
        return stacks + [iota(length=0) for _ in node.defines]
