"""Lower matrix products to contractions: a dense one as `[b0, b1, M, K] @ [b0, b1, K, N]`, and a ragged one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from pliant.compiler.contraction import Contraction, Product, unwidened
from pliant.compiler.cost import arithmetic_cost
from pliant.compiler.indices import as_polynomial
from pliant.compiler.kernel_ir import Strided, extent_of, loads_in, loop_variable
from pliant.compiler.lowering.formulas import Formula, Writer, loads_of, whole
from pliant.compiler.schedule import Schedule
from pliant.core import dtypes
from pliant.graph.ir import Node
from pliant.primitives.block_products import Blocks
from pliant.scalar.expression import Scalar, constant, load, walk
from pliant.scalar.pairs import cast, is_zero
from pliant.sizes.arithmetic import flatten_index, unflatten_index
from pliant.sizes.expression import Extent, Symbol, product, stride_of, symbols_of

# The most that it may cost to unpack one element of a compact operand.
_UNPACKING_COST = 12


def is_compact(formula: Formula) -> bool:
    """Whether a product should read a tensor through its formula: gathered rows, or a weight that is stored narrow."""
    nodes = walk(*formula.parts)
    if formula.dtype.is_complex or arithmetic_cost(nodes) > _UNPACKING_COST or any(n.op == "reduce" for n in nodes):
        return False
    (value,), variables = formula.parts, formula.variables
    if value.op == "load":
        return bool(variables) and stride_of(value.address, variables[-1]) == 1
    narrow = [read for read in loads_in(value) if read.dtype.itemsize < value.dtype.itemsize]
    # A wide value is allowed if a group of elements shares it, as they do their scale.
    streams = [read for read in loads_in(value) if read not in narrow and read.symbols.issuperset(variables)]
    return bool(narrow) and not any(_is_linear(read.address, variables) for read in streams)


def kept_narrow(writer: Writer, formula: Formula) -> Formula | None:
    """If a tensor is widened from 16-bit floats, the same tensor with those stored in its place."""
    narrow = None if formula.dtype.is_complex else unwidened(formula.parts[0])
    if narrow is None:
        return None
    stored = Formula(formula.shape, dtypes.BY_NUMPY[narrow.dtype], formula.index, (narrow,))
    writer.settle(stored)
    return replace(formula, parts=(cast(stored.parts[0], formula.dtype.numpy),))


def _is_linear(address: Extent, variables: Sequence[Symbol]) -> bool:
    strides = (stride_of(address, variable) for variable in variables)
    return all(stride is not None and symbols_of(stride).isdisjoint(variables) for stride in strides)


def _merged(view: Strided, groups: Sequence[int]) -> Strided | None:
    """`view` with each run of `groups[k]` axes as one axis, if its strides allow that."""
    shape, strides, start = [], [], 0
    for count in groups:
        axes = [axis for axis in range(start, start + count) if view.shape[axis] != 1]
        if any(view.strides[a] != view.strides[b] * view.shape[b] for a, b in itertools.pairwise(axes)):
            return None
        shape.append(product(view.shape[axis] for axis in axes))
        strides.append(view.strides[axes[-1]] if axes else 0)
        start += count
    return view._replace(shape=tuple(shape), strides=tuple(strides))


def _operand(
    writer: Writer, formula: Formula, part: Scalar, groups: Sequence[int], at: Sequence[Symbol], fuses: bool
) -> tuple[Scalar, bool] | None:
    """One part of an operand at the merged index `at`, and whether it is negated, as in a conjugate. `None` if zero.

    It is copied if it is no view of memory, unless it `fuses` and is compact, or repeats what is in memory.
    """
    if is_zero(part) and formula.dtype.is_complex:
        return None
    is_negated = part.op == "negate"
    part = part.operands[0] if is_negated else part
    real = Formula(formula.shape, formula.dtype.to_real(), formula.index, (part,))
    view = formula.as_view(part.buffer, part.address, real.dtype) if part.op == "load" else None
    merged = view and _merged(view, groups)
    index = [0 if extent_of(variable) == 1 else variable for variable in at]
    if merged is None and fuses and (part.op == "load" or is_compact(real)):
        shapes = (formula.shape[end - count : end] for count, end in zip(groups, itertools.accumulate(groups)))
        return real[[axis for merge in zip(index, shapes) for axis in unflatten_index(*merge)]], is_negated
    merged = merged or _merged(whole(writer.copy(real)), groups)
    assert merged is not None
    address = merged.offset + sum(stride * coordinate for stride, coordinate in zip(merged.strides, index))
    return load(merged.buffer, address, part.dtype), is_negated


def lower_matmul(writer: Writer, schedule: Schedule, node: Node, left: Formula, right: Formula) -> list[Formula]:
    """One real product for each pair of parts that are not zero: four for complex operands, two if one is real.

    A product whose result is never used, like the imaginary part of a real weight's gradient, is dropped later.
    """
    (result,) = node.outputs
    rank = len(result.shape)
    if len(right.shape) == 2:
        left_groups, right_groups = (0, 0, rank - 1, 1), (0, 0, 1, 1)
    else:
        left_groups = right_groups = (rank - 3, 1, 1, 1)
    ends = itertools.accumulate(left_groups)
    extents = [product(result.shape[end - count : end]) for count, end in zip(left_groups, ends)]
    outer, inner, row, column = variables = tuple(map(loop_variable, ("g", "h", "m", "n"), extents))
    depth = loop_variable("k", left.shape[-1])
    address = flatten_index([0 if extent == 1 else own for own, extent in zip(variables, extents)], extents)
    is_narrow = schedule.has_matrix_units and unwidened(left.parts[0]) is not None
    lefts = [_operand(writer, left, part, left_groups, (outer, inner, row, depth), is_narrow) for part in left.parts]
    rights = [_operand(writer, right, part, right_groups, (outer, inner, depth, column), True) for part in right.parts]
    index = writer.index(result.shape)
    position: Extent = flatten_index(index, result.shape)
    totals: list[Scalar | None] = [None] * len(lefts)
    for left_part, first in enumerate(lefts):
        for right_part, second in enumerate(rights):
            if first is None or second is None:
                continue
            buffer = writer.buffer(result.shape, result.dtype.to_real())
            products = (Product(buffer, address, depth, first[0], second[0]),)
            writer.add(Contraction((outer, inner), row, column, products, node.location))
            (term,) = loads_of(buffer, position)
            is_subtracted = first[1] ^ second[1] ^ (left_part + right_part == 2)
            total = totals[left_part ^ right_part]
            if total is None:
                totals[left_part ^ right_part] = -term if is_subtracted else term
            else:
                totals[left_part ^ right_part] = total - term if is_subtracted else total + term
    zero = constant(0, result.dtype.to_real().numpy)
    return [Formula(result.shape, result.dtype, index, tuple(zero if total is None else total for total in totals))]


def lower_block_matmul(
    writer: Writer, schedule: Schedule, node: Node, left: Formula, right: Formula, *vectors: Formula
) -> list[Formula]:
    """A ragged contraction. Its addresses are formulas of the vectors, so a view of an operand need not be copied."""
    (result,) = node.outputs
    group, head = loop_variable("g", vectors[0].shape[0]), loop_variable("h", node.params["heads"])
    words = [as_polynomial(vector[(group,)]) for vector in vectors]
    row, depth, column = map(loop_variable, ("m", "k", "n"), words[12:])

    def position(place: Blocks, down: Symbol, across: Symbol) -> Extent:
        steps = (stride * own for stride, own in zip(place[1:], (head, down, across)) if extent_of(own) != 1)
        return place.start + sum(steps)

    def operand(flat: Formula, where: Extent) -> Scalar:
        element = flat[(where,)]
        read = (unwidened(element) if schedule.has_matrix_units else None) or element
        if read.op != "load" or not _is_linear(read.address, (head, row, depth, column)):
            (element,) = loads_of(writer.copy(flat), where)
        return element

    first = operand(left, position(Blocks(*words[:4]), row, depth))
    second = operand(right, position(Blocks(*words[4:8]), depth, column))
    buffer = writer.buffer(result.shape, result.dtype)
    products = (Product(buffer, position(Blocks(*words[8:12]), row, column), depth, first, second),)
    writer.add(Contraction((group, head), row, column, products, node.location, is_ragged=True))
    return [writer.read(buffer)]
