"""Lower `cond` and `loop` to branches and repeats. A region reads outer buffers directly and moves its results out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from pliant.compiler.kernel_ir import Append, Assign, Block, Branch, Buffer, Move, Repeat
from pliant.compiler.lowering.formulas import Formula, Writer
from pliant.graph.ir import Graph, Node
from pliant.sizes.arithmetic import minimum
from pliant.sizes.expression import Extent, Symbol, product

# Lowers a graph on some inputs into the writer's current block, and gives its outputs.
LowerGraph = Callable[[Graph, Sequence[Formula]], list[Formula]]


def _defined_sizes(node: Node, shapes: Sequence[Sequence[Extent]]) -> dict[Symbol, Extent]:
    """The value of each symbol that `node` defines, if its results have these shapes."""
    pairs = (pair for value, shape in zip(node.outputs, shapes) for pair in zip(value.shape, shape))
    return {size: actual for size, actual in pairs if isinstance(size, Symbol) and size in node.defines}


def _borrowed(operands: Sequence[Formula]) -> list[Formula]:
    # Storing a formula changes it, and what a region stores does not exist outside.
    return [replace(operand) for operand in operands]


def lower_cond(writer: Writer, lower: LowerGraph, node: Node, operands: Sequence[Formula]) -> list[Formula]:
    """Two blocks that fill the same results."""
    results = tuple(writer.buffer(value.shape, value.dtype) for value in node.outputs)
    arms = Block(), Block()
    for block, graph in zip(arms, (node.params["if_true"], node.params["if_false"])):
        with writer.inside(block):
            outputs = lower(graph, _borrowed(operands[1:]))
            writer.add(Move(results, tuple(writer.own_buffers(outputs))))
            writer.add(Assign(_defined_sizes(node, [output.shape for output in outputs])))
    writer.add(Branch(operands[0].as_margin(), arms, results))
    return [writer.read(buffer) for buffer in results]


def lower_loop(writer: Writer, lower: LowerGraph, node: Node, operands: Sequence[Formula]) -> list[Formula]:
    """A block that owns the carries, so that it may update them in place, and appends to the stacks."""
    graph, count = node.params["body"], node.params["carry_count"]
    carries = [writer.buffer(value.shape, value.dtype) for value in graph.inputs[:count]]
    stacks = [writer.buffer(value.shape, value.dtype) for value in node.outputs[count:]]
    step_count, heights = Symbol("steps"), [Symbol("height") for _ in stacks]
    varying = [
        (size, position, axis)
        for position, carry in enumerate(carries)
        for axis, size in enumerate(carry.shape)
        if isinstance(size, Symbol) and node.outputs[position].shape[axis] in node.defines
    ]

    def carried_sizes(values: Sequence[Formula]) -> dict[Symbol, Extent]:
        return {size: values[position].shape[axis] for size, position, axis in varying}

    initial = [*map(writer.copy, operands[:count]), *(writer.buffer((0,), stack.dtype) for stack in stacks)]
    writer.add(Move((*carries, *stacks), tuple(initial)))
    writer.add(Assign({step_count: 0, **dict.fromkeys(heights, 0), **carried_sizes(operands)}))

    body = Block(owned=set(carries), carried=set(carries))
    with writer.inside(body):
        writer.add(Assign({graph.size_inputs[0]: step_count}))
        outputs = lower(graph, [*map(writer.read, carries), *_borrowed(operands[count:])])
        grown: dict[Symbol, Extent] = {}
        for stack, height, emitted in zip(stacks, heights, outputs[count:]):
            used = height * product(emitted.shape[1:]) * len(emitted.parts)
            writer.add(Append(stack, used, emitted.whole_buffer() or writer.copy(emitted)))
            grown[height] = height + emitted.shape[0]
        writer.add(Move(tuple(carries), tuple(writer.own_buffers(outputs[:count]))))
        writer.add(Assign({step_count: step_count + 1, **grown, **carried_sizes(outputs)}))

    margin: Extent = 0 if node.params["limit"] is None else node.params["limit"] - 1 - step_count
    if node.params["is_conditional"]:
        margin = minimum(margin, writer.read(carries[0]).as_margin())
    results: list[Buffer] = [*carries, *stacks]
    writer.add(Repeat(margin, body, tuple(results)))
    shapes = [*(carry.shape for carry in carries), *((height,) for height in heights)]
    writer.add(Assign(_defined_sizes(node, shapes)))
    return [writer.read(buffer, value.shape) for buffer, value in zip(results, node.outputs)]
