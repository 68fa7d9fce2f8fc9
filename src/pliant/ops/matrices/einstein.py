"""Sums of products in Einstein's notation, contracted pair by pair through `matmul`."""

from __future__ import annotations

import collections
import math
import string
from collections.abc import Collection, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.matrices.products import product
from pliant.ops.promotion import broadcast_shape
from pliant.primitives.sized import is_jagged
from pliant.sizes import prove, require_equal

__all__ = ["einsum"]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase

# A letter, or for a dimension under the ellipsis its negative position, so that those line up from the right.
Label = str | int


class _Term(NamedTuple):
    """A tensor with a label for each dimension."""

    tensor: Tensor
    labels: list[Label]

    def sizes(self, labels: Sequence[Label]) -> list[int]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[Label]) -> Tensor:
        return self.tensor.permute([self.labels.index(label) for label in labels])

    def keeping(self, needed: Collection[Label]) -> _Term:
        """This term, summed over every other label."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Term(self.tensor.sum(axes), [label for label in self.labels if label in needed]) if axes else self


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[object]]:
    def spelled(sublist: Sequence[int | EllipsisType]) -> str:
        if not all(item is ... or (isinstance(item, int) and 0 <= item < len(_LETTERS)) for item in sublist):
            raise ValueError(f"einsum: a sublist holds `...` and ints in [0, {len(_LETTERS)}), not {sublist}")
        return "".join("..." if item is ... else _LETTERS[item] for item in sublist)

    equation = ",".join(map(spelled, arguments[1::2]))
    if len(arguments) % 2:
        return f"{equation}->{spelled(arguments[-1])}", arguments[:-1:2]
    return equation, arguments[::2]


def _parts(subscripts: str) -> tuple[str, str, str]:
    """The letters before the ellipsis, the ellipsis if there is one, and the letters after it."""
    before, ellipsis, after = subscripts.partition("...")
    if not set(before + after) <= set(_LETTERS):
        raise RuntimeError(f"einsum: the subscripts {subscripts!r} must be letters, with at most one '...'")
    return before, ellipsis, after


def _labelled(subscripts: str, tensor: Tensor) -> _Term:
    before, ellipsis, after = _parts(subscripts)
    covered = tensor.ndim - len(before + after)
    if covered < 0 or (covered and not ellipsis):
        raise RuntimeError(f"einsum: the subscripts {subscripts!r} do not fit an operand of {tensor.ndim} dimensions")
    return _Term(tensor, [*before, *range(-covered, 0), *after])


def _output_labels(subscripts: str | None, terms: Sequence[_Term]) -> list[Label]:
    counts = collections.Counter(label for term in terms for label in term.labels)
    covered = sorted(label for label in counts if isinstance(label, int))
    if subscripts is None:
        return [*covered, *sorted(label for label, count in counts.items() if isinstance(label, str) and count == 1)]
    before, ellipsis, after = _parts(subscripts)
    if len(set(before + after)) < len(before + after) or not set(before + after) <= counts.keys():
        raise RuntimeError(f"einsum: each output subscript in {subscripts!r} must appear once, and in some operand")
    return [*before, *(covered if ellipsis else ()), *after]


def _without_repeats(term: _Term) -> _Term:
    """The diagonal along each label that appears more than once."""
    tensor, labels = term
    for second, label in enumerate(labels):
        first = labels.index(label)
        if first < second:
            template = "einsum: subscript {} is repeated for an operand of shape {}, but its sizes differ"
            require_equal(tensor.shape[first], tensor.shape[second], template, label, tuple(tensor.shape))
            others = [other for axis, other in enumerate(labels) if axis not in (first, second)]
            return _without_repeats(_Term(tensor.diagonal(0, first, second), [*others, label]))
    return term


def _without_broadcasts(terms: Sequence[_Term]) -> list[_Term]:
    """Drop each dimension of size 1 whose label has another size elsewhere: the term does not vary along it."""
    shapes = [dict(zip(term.labels, term.tensor.shape)) for term in terms]
    sizes: dict[Label, int] = {}
    for label in dict.fromkeys(label for term in terms for label in term.labels):
        found = ([shape[label]] for shape in shapes if label in shape)
        (sizes[label],) = broadcast_shape(f"einsum, subscript {label}", *found)
    results = []
    for term, shape in zip(terms, shapes):
        kept = [label for label, size in shape.items() if prove(sizes[label] == 1) or not prove(size == 1)]
        results.append(term if kept == term.labels else _Term(term.tensor.reshape(term.sizes(kept)), kept))
    return results


def _contract(left: _Term, right: _Term, needed: set[Label]) -> _Term:
    """The product of two terms, summed over the labels that are not `needed` later."""
    left, right = left.keeping(needed.union(right.labels)), right.keeping(needed.union(left.labels))
    batch = [label for label in left.labels if label in right.labels and label in needed]
    summed = [label for label in left.labels if label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    batch_shape, row_shape, column_shape = left.sizes(batch), left.sizes(rows), right.sizes(columns)
    first, second = left.arranged(batch + rows + summed), right.arranged(batch + summed + columns)
    if summed and any(map(is_jagged, column_shape)) and not any(map(is_jagged, row_shape)):
        # The columns are merged into one axis, which the batch and the length of a jagged term cannot be.
        return _contract(right, left, needed)
    if summed:
        depth = math.prod(left.sizes(summed))
        first = first.reshape([*batch_shape, math.prod(row_shape), depth] if batch else [*row_shape, depth])
        second = second.reshape([*batch_shape, depth, math.prod(column_shape)])
        result = product("einsum", first, second).reshape(batch_shape + row_shape + column_shape)
    else:
        first = first.reshape(batch_shape + row_shape + [1] * len(columns))
        result = first * second.reshape(batch_shape + [1] * len(rows) + column_shape)
    return _Term(result, batch + rows + columns)


def einsum(*args: object) -> Tensor:
    """`einsum("ij,jk->ik", a, b)`, or `einsum(a, [0, 1], b, [1, 2], [0, 2])`. Operands are taken left to right."""
    if len(args) < 2:
        raise ValueError("einsum: expected an equation and at least one operand, or an operand and its sublist")
    equation, operands = (args[0], args[1:]) if isinstance(args[0], str) else _from_sublists(args)
    if len(operands) == 1 and isinstance(operands[0], tuple | list):
        operands = operands[0]
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    subscripts = inputs.split(",")
    if len(subscripts) != len(operands):
        raise RuntimeError(f"einsum: {equation!r} names {len(subscripts)} operands, but {len(operands)} were given")
    terms = [_labelled(own, expect_tensor("einsum", x, "operands")) for own, x in zip(subscripts, operands)]
    labels = _output_labels(output if arrow else None, terms)
    result, *rest = _without_broadcasts([_without_repeats(term) for term in terms])
    while rest:
        term = rest.pop(0)
        result = _contract(result, term, set(labels).union(*(later.labels for later in rest)))
    return result.keeping(labels).arranged(labels)
