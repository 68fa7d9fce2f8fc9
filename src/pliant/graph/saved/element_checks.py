"""Nodes that check what a primitive expects of the elements of its operands: indices, offsets and counts in range.

A traced graph has such checks wherever the elements came from a user. One from a file gets them before every use.
"""

from __future__ import annotations

import functools
from typing import Any

from pliant.core import dtypes
from pliant.core.primitive import Primitive
from pliant.graph.ir import Node, Value
from pliant.primitives.relocation import NOWHERE
from pliant.sizes.expression import Size, product


def element_checks(node: Node, template: str) -> list[Node]:
    """What to run just before `node`, whose operands fit its signature. `template` is the message of a failure."""
    checks, inputs, params = _Checks(node, template), node.inputs, node.params
    match node.primitive.name:
        case "gather" | "look_up_rows":
            checks.indices(inputs[0], inputs[1:], node.outputs[0])
        case "scatter" | "scatter_reduce":
            checks.indices(inputs[0], inputs[2:], inputs[1])
        case "relocate":
            checks.between(inputs[2], NOWHERE, inputs[0].shape[0] - 1)
            checks.between(inputs[3], NOWHERE, product(inputs[2].shape) - 1)
        case "item":
            checks.between(inputs[0], node.defines[0].lower, node.defines[0].upper)
        case "true_positions":
            count = checks.call("sum", checks.call("cast", inputs[0], dtype=dtypes.int64), axes=(0,))
            checks.between(count, params["count"], params["count"])
        case "segment_ids":
            checks.offsets(inputs[0], params["total"])
        case "segment_sum" | "segment_extremum" | "segment_fft":
            checks.offsets(inputs[1], inputs[0].shape[0])
        case "spread":
            checks.indices(inputs[0], inputs[1:2], node.outputs[0])
            checks.offsets(inputs[2], inputs[1].shape[0])
        case "attention_forward" | "attention_backward":
            checks.offsets(inputs[3], inputs[0].shape[0])
            checks.offsets(inputs[4], inputs[1].shape[0])
        case "block_matmul":
            heads, (rows, depth, columns) = checks.number(params["heads"]), inputs[14:]
            checks.blocks(inputs[2:6], (heads, rows, depth), inputs[0].shape[0])
            checks.blocks(inputs[6:10], (heads, depth, columns), inputs[1].shape[0])
            checks.blocks(inputs[10:14], (heads, rows, columns), params["total"])
    return checks.nodes


class _Checks:
    """The nodes built so far."""

    def __init__(self, node: Node, template: str) -> None:
        self.location = node.location
        self.template = template
        self.nodes: list[Node] = []

    def call(self, name: str, *inputs: Value, **params: Any) -> Value:
        primitive = Primitive.registry[name]
        result = Value(*primitive.infer(*(value.type for value in inputs), **params))
        self.nodes.append(Node(primitive, inputs, params, (result,), location=self.location))
        return result

    def number(self, size: Size) -> Value:
        return self.call("full", shape=(), value=size, dtype=dtypes.int64)

    def ensure(self, holds: Value, unless: Value | None = None) -> None:
        holds = holds if unless is None else self.call("or", holds, unless)
        params = {"error": RuntimeError, "template": self.template, "values": ()}
        self.nodes.append(Node(Primitive.registry["ensure"], (holds,), params, (), location=self.location))

    def between(self, value: Value, lowest: Size | None, highest: Size | None, unless: Value | None = None) -> None:
        tests = [] if lowest is None else [self.call("less_equal", self.number(lowest), value)]
        tests += [] if highest is None else [self.call("less_equal", value, self.number(highest))]
        if tests:
            self.ensure(functools.reduce(functools.partial(self.call, "and"), tests), unless)

    def indices(self, indexed: Value, indices: tuple[Value, ...], part: Value) -> None:
        is_empty = self.call("equal", self.number(product(part.shape)), self.number(0))
        for size, index in zip(indexed.shape, indices):
            self.between(index, 0, size - 1, unless=is_empty)

    def offsets(self, offsets: Value, total: Size) -> None:
        self.between(offsets, 0, total)
        ends = [self.call("slice", offsets, axis=0, start=k, length=offsets.shape[0] - 1, step=1) for k in (0, 1)]
        self.ensure(self.call("less_equal", *ends))

    def blocks(self, place: tuple[Value, ...], counts: tuple[Value, ...], total: Size) -> None:
        last, *strides = place
        for value in (*place, *counts):
            self.between(value, 0, None)
        for stride, count in zip(strides, counts):
            last = self.call("add", last, self.call("multiply", stride, self.call("subtract", count, self.number(1))))
        fewest = functools.reduce(functools.partial(self.call, "minimum"), counts)
        self.between(last, 0, total - 1, unless=self.call("equal", fewest, self.number(0)))
