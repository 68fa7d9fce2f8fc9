"""Lower the matrix product to calls of the backend's real routine, `[b0, b1, M, K] @ [b0, b1, K, N]`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from pliant.compiler.kernel_ir import Call, Strided
from pliant.compiler.lowering.formulas import Formula, Writer, loads_of, whole
from pliant.graph.ir import Node
from pliant.scalar.expression import Scalar, constant
from pliant.scalar.pairs import is_zero
from pliant.sizes.arithmetic import flatten_index
from pliant.sizes.expression import Size, product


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


def _operand(writer: Writer, formula: Formula, part: Scalar, groups: Sequence[int]) -> tuple[Strided, bool] | None:
    """One part of an operand as a view, and whether it is negated, as in a conjugate. `None` if it is zero."""
    if is_zero(part) and formula.dtype.is_complex:
        return None
    is_negated = part.op == "negate"
    part = part.operands[0] if is_negated else part
    view = formula.as_view(part.buffer, part.address, formula.dtype.to_real()) if part.op == "load" else None
    merged = view and _merged(view, groups)
    if merged is None:
        real = Formula(formula.shape, formula.dtype.to_real(), formula.index, (part,))
        merged = _merged(whole(writer.copy(real)), groups)
    assert merged is not None
    return merged, is_negated


def lower_matmul(writer: Writer, node: Node, left: Formula, right: Formula) -> Formula:
    """One real product for each pair of parts that are not zero: four for complex operands, two if one is real.

    A product whose result is never used, like the imaginary part of a real weight's gradient, is dropped later.
    """
    (result,) = node.outputs
    rank = len(result.shape)
    if len(right.shape) == 2:
        left_groups, right_groups = (0, 0, rank - 1, 1), (0, 0, 1, 1)
    else:
        left_groups = right_groups = (rank - 3, 1, 1, 1)
    lefts = [_operand(writer, left, part, left_groups) for part in left.parts]
    rights = [_operand(writer, right, part, right_groups) for part in right.parts]
    index = writer.index(result.shape)
    position: Size = flatten_index(index, result.shape)
    totals: list[Scalar | None] = [None] * len(lefts)
    for left_part, first in enumerate(lefts):
        for right_part, second in enumerate(rights):
            if first is None or second is None:
                continue
            buffer = writer.buffer(result.shape, result.dtype.to_real())
            destination = _merged(whole(buffer), left_groups)
            assert destination is not None
            writer.add(Call(node, (first[0], second[0]), (destination,), is_native=True))
            (term,) = loads_of(buffer, position)
            is_subtracted = first[1] ^ second[1] ^ (left_part + right_part == 2)
            total = totals[left_part ^ right_part]
            if total is None:
                totals[left_part ^ right_part] = -term if is_subtracted else term
            else:
                totals[left_part ^ right_part] = total - term if is_subtracted else total + term
    zero = constant(0, result.dtype.to_real().numpy)
    return Formula(result.shape, result.dtype, index, tuple(zero if total is None else total for total in totals))
