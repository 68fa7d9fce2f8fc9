"""Which axis of a dense tensor came from the batch of a jagged one.

`x.sum(1) / j` divides each row by its own length, and `w / j` divides all of `w` once for each row. Their shapes
cannot tell the two apart, since `w` may happen to be as long as the batch. So a dense result of a jagged op is marked,
as is a tensor made from the size `x.shape[0]`, and each primitive passes the mark on. Where it is lost, the tensor is
taken for one like `w`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pliant.core.types import Params
from pliant.sizes import is_batch, prove
from pliant.sizes.arithmetic import exact_quotient
from pliant.sizes.symbolic import unwrap, wrap

if TYPE_CHECKING:
    from pliant.core.primitive import Primitive
    from pliant.core.tensor import Tensor

# The primitives with these jagged rules leave each axis of their inputs where it is.
_KEEP_AXES = frozenset(
    ("on_values", "slice", "scan", "argsort", "concatenate", "fft", "rfft", "irfft", "matrix_function", "update_slice")
)


class BatchAxis(NamedTuple):
    """An axis that runs through the batch. A reshape may have merged it with `outer` and `inner` other entries."""

    axis: int
    outer: int = 1
    inner: int = 1

    @property
    def is_alone(self) -> bool:
        """Whether the axis is the batch and nothing else."""
        return prove(self.outer == 1) and prove(self.inner == 1)


def sole_batch_axis(tensor: Tensor) -> int | None:
    """The axis of an eager tensor that is the batch, unless none is or several are. One row is at the first."""
    axes = [known.axis for known in tensor._batch if known.is_alone]
    wide = [axis for axis in axes if tensor.shape[axis] != 1]
    return None if len(wide) > 1 else min(wide or axes, default=None)


def rows_and_widths(tensor: Tensor) -> Iterator[tuple[int, int]]:
    """For each batch that `tensor` has: the number of rows, and of the elements that belong to each."""
    shape = tensor.shape
    for axis, outer, inner in tensor._batch:
        if (rows := _quotient(shape[axis], outer * inner)) is not None:
            yield rows, math.prod((*shape[:axis], outer, inner, *shape[axis + 1 :]))


def mark_sizes(result: Tensor, shape: Sequence[int]) -> None:
    """Mark the axes of `result` whose size in `shape` is that of a batch."""
    named = [BatchAxis(axis) for axis, size in enumerate(shape) if is_batch(size)]
    result._batch = (*named, *(known for known in result._batch if not is_batch(shape[known.axis])))


def pass_on(primitive: Primitive, inputs: Sequence[Tensor], params: Params, outputs: Sequence[Tensor]) -> None:
    """Mark the axes of `outputs` at which the marked axes of `inputs` arrive."""
    for output in outputs:
        found: dict[int, BatchAxis] = {}
        for position, x in enumerate(inputs):
            for known in x._batch:
                for moved in _arrivals(primitive, inputs, params, output, position, known):
                    found.setdefault(moved.axis, moved)
        if found:
            output._batch = tuple(found.values())


def _arrivals(
    primitive: Primitive,
    inputs: Sequence[Tensor],
    params: Params,
    output: Tensor,
    position: int,
    known: BatchAxis,
) -> Iterator[BatchAxis]:
    old, new = inputs[position].shape, output.shape
    if primitive.jagged_rule == "reshape":
        yield from _reshaped(known, old, new)
        return
    axis = _destination(primitive.jagged_rule, inputs, params, len(new), position, known.axis)
    if axis is None or not 0 <= axis < len(new):
        return
    # A batch of one row that is broadcast no longer has an entry for each row.
    if prove(new[axis] == old[known.axis]) or (known.is_alone and not prove(old[known.axis] == 1)):
        yield known._replace(axis=axis)


def _destination(
    rule: str | None, inputs: Sequence[Tensor], params: Params, rank: int, position: int, axis: int
) -> int | None:
    """The axis of a result of `rank` dimensions that stands for `axis` of the input at `position`."""
    own_rank = inputs[position].ndim
    match rule:
        case "elementwise" | "expand":
            return axis + rank - own_rank
        case "matmul":
            return None if axis == own_rank - 1 - position else axis + rank - own_rank
        case "permute":
            return int(params["axes"].index(axis))
        case "reduction":
            return None if axis in params["axes"] else axis
        case "gather" if position:
            return axis + max(index.ndim for index in inputs[1:]) - own_rank
        case "gather":
            return None if axis < len(inputs) - 1 else axis + rank - own_rank
        case "scatter":
            return None if position else axis
        case "convolution":
            return None if position or axis else 0
        case "windows" | "overlap_add":
            moved = axis + rank - own_rank
            return None if min(axis, moved) == params["axis"] else moved
        case "affine":
            movers = [new for new, step in enumerate(params["steps"]) if not prove(step[axis] == 0)]
            return movers[0] if len(movers) == 1 else None
    return axis if rule in _KEEP_AXES else None


def _quotient(size: int, divisor: int) -> int | None:
    exact = exact_quotient(unwrap(size), unwrap(divisor))
    return None if exact is None else wrap(exact)


def _reshaped(known: BatchAxis, old: Sequence[int], new: Sequence[int]) -> Iterator[BatchAxis]:
    """Where row-major order puts the batch. A batch of one row is at every axis of size 1 that could be it."""
    rows = _quotient(old[known.axis], known.outer * known.inner)
    if rows is None:
        return
    before = math.prod(old[: known.axis]) * known.outer
    starts = [math.prod(new[:axis]) for axis in range(len(new))]
    alone = [axis for axis, start in enumerate(starts) if prove(start == before) and prove(new[axis] == rows)]
    yield from map(BatchAxis, alone)
    for axis, start in () if alone else enumerate(starts):
        outer = _quotient(before, start)
        inner = None if outer is None else _quotient(new[axis], outer * rows)
        if outer is not None and inner is not None:
            yield BatchAxis(axis, outer, inner)
            return
