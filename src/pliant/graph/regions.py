"""The two primitives that own regions: a choice between two graphs, and the repetition of one.

A region is a closed graph. The outer tensors that it uses are inputs of the node, and the outer sizes that it uses
are its `size_inputs`, whose values are the node's parameter `sizes`. A region may reuse the symbols of the graph
around it, but they mean only what `sizes` gives them. Results are new values: they never alias an input.

Only the structure is here. The instances, which also have derivatives, are in `pliant.autograd.regions`.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pliant.core.contract import COUNT, FLAG, SIZE, SIZES, Conditions, Signature, instance_of, optional
from pliant.core.primitive import Index, Primitive, TensorType
from pliant.graph.interpreter import interpret
from pliant.graph.ir import Graph
from pliant.sizes.arithmetic import maximum, substitute
from pliant.sizes.expression import Extent, Symbol, symbols_of
from pliant.sizes.scope import equality_margin


def seen_from_outside(size: Extent, outer: Mapping[Symbol, Extent]) -> Extent | None:
    """A region's `size` in terms of the graph around it, or `None` if only the region knows it."""
    return substitute(size, outer) if symbols_of(size) <= outer.keys() else None


REGION = instance_of(Graph)


def _enters(region: Graph, inputs: Sequence[TensorType], symbols: Sequence[Symbol], sizes: Index) -> Conditions:
    """The region takes operands of these sizes, and its `symbols` may have these values. `verify` checks the rest."""
    outer = dict(zip(symbols, sizes))
    for value, operand in zip(region.inputs, inputs):
        for declared, size in zip(value.shape, operand.shape):
            if isinstance(declared, Symbol):
                outer.setdefault(declared, size)
            expected = seen_from_outside(declared, outer)
            yield False if expected is None else equality_margin(size, expected)
    for symbol, size in outer.items():
        for bound, sign in ((symbol.lower, 1), (symbol.upper, -1)):
            if bound is not None and (limit := seen_from_outside(bound, outer)) is not None:
                yield (size - limit) * sign


class Cond(Primitive):
    """Run `if_true` or `if_false`, as the first input, a 0-d bool, says.

    Both regions take the other inputs, and `sizes`. Their outputs agree in dtype and rank. A size in which they do
    not agree, or that a region defines, is a new symbol of the node.
    """

    signature = Signature("ba*", if_true=REGION, if_false=REGION, sizes=SIZES)
    has_many_results = True

    def requires(
        self, predicate: TensorType, *inputs: TensorType, if_true: Graph, if_false: Graph, sizes: Index
    ) -> Conditions:
        for arm in (if_true, if_false):
            yield from _enters(arm, inputs, arm.size_inputs, sizes)

    def infer(
        self, *inputs: TensorType, if_true: Graph, if_false: Graph, sizes: tuple[Extent, ...]
    ) -> tuple[TensorType, ...]:
        def shapes(arm: Graph) -> list[list[Extent | None]]:
            outer = dict(zip(arm.size_inputs, sizes, strict=True))
            return [[seen_from_outside(size, outer) for size in value.shape] for value in arm.outputs]

        return tuple(
            TensorType(tuple(size if size == other else None for size, other in zip(*pair, strict=True)), value.dtype)
            for value, *pair in zip(if_true.outputs, shapes(if_true), shapes(if_false), strict=True)
        )

    def evaluate(
        self, predicate: np.ndarray, *arrays: np.ndarray, if_true: Graph, if_false: Graph, sizes: tuple[int, ...]
    ) -> list[np.ndarray]:
        return [array.copy() for array in interpret(if_true if predicate else if_false, arrays, sizes)]


class Loop(Primitive):
    """Run `body` for step 0, 1, 2 and so on.

        inputs:            carries..., captured...     the first `carry_count` are the carries
        body.inputs:       carries..., captured...
        body.size_inputs:  step, then one for each of `sizes`
        body.outputs:      carries..., emitted...
        results:           carries..., stacks...

    The loop ends before the step numbered `limit`, a size that is never negative, unless that is `None`. If it
    `is_conditional`, the first carry is a 0-d bool, and the loop also ends as soon as that is false.

    A carry keeps its dtype and rank. Each of its sizes is either the same expression over `sizes` on the way in and
    on the way out, or it varies: then it is a symbol of its own on the way in, and a new symbol of the node.

    A stack is the concatenation along axis 0 of what each step emitted. Only that axis may vary between steps. Its
    length is a new symbol of the node, unless it can be told before the loop starts.
    """

    signature = Signature("a*", body=REGION, carry_count=COUNT, sizes=SIZES, limit=optional(SIZE), is_conditional=FLAG)
    has_many_results = True

    def requires(self, *inputs: TensorType, body: Graph, sizes: Index, limit: Extent | None, **_: object) -> Conditions:
        yield 0 if limit is None else limit
        yield from _enters(body, inputs, body.size_inputs[1:], sizes)

    def infer(
        self,
        *inputs: TensorType,
        body: Graph,
        carry_count: int,
        sizes: tuple[Extent, ...],
        limit: Extent | None,
        is_conditional: bool,
    ) -> tuple[TensorType, ...]:
        outer = dict(zip(body.size_inputs[1:], sizes, strict=True))
        types = []
        for position, value in enumerate((*body.inputs[:carry_count], *body.outputs[carry_count:])):
            shape = [seen_from_outside(size, outer) for size in value.shape]
            if position >= carry_count:
                # The body's sizes may rely on there being a step, and be negative if there is none.
                shape[1:] = [None if size is None else maximum(size, 0) for size in shape[1:]]
                shape[0] = None if is_conditional or limit is None or shape[0] is None else limit * shape[0]
            types.append(TensorType(tuple(shape), value.dtype))
        return tuple(types)

    def evaluate(
        self,
        *arrays: np.ndarray,
        body: Graph,
        carry_count: int,
        sizes: tuple[int, ...],
        limit: int | None,
        is_conditional: bool,
    ) -> list[np.ndarray]:
        carries: Sequence[np.ndarray] = arrays[:carry_count]
        outer = dict(zip(body.size_inputs[1:], sizes, strict=True))
        stacks: list[list[Any]] = [
            [np.empty((0, *(maximum(substitute(size, outer), 0) for size in value.shape[1:])), value.dtype.numpy)]
            for value in body.outputs[carry_count:]
        ]
        for step in itertools.count() if limit is None else range(limit):
            if is_conditional and not carries[0]:
                break
            outputs = interpret(body, (*carries, *arrays[carry_count:]), (step, *sizes))
            carries = outputs[:carry_count]
            for stack, emitted in zip(stacks, outputs[carry_count:]):
                stack.append(emitted)
        return [*(carry.copy() for carry in carries), *map(np.concatenate, stacks)]
