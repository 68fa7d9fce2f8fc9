"""Linear algebra on tensors that stand for matrices, on chains of matrices, and on the powers of a vector."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor, size_of
from pliant.ops.matrices.linear_algebra import inverse, solve
from pliant.ops.matrices.products import product
from pliant.ops.shaping.shapes import positions_along, with_dimension
from pliant.primitives.elementwise import copy
from pliant.sizes import example, require, require_equal, shown

__all__ = ["chain_matmul", "vander"]

# The search for the cheapest order is cubic in the length of the chain.
_LONGEST_SEARCHED_CHAIN = 64


def tensorinv(input: Tensor, ind: int = 2) -> Tensor:
    """The inverse of `input` under `tensordot` over `ind` dimensions."""
    if not 0 < ind <= expect_tensor("linalg.tensorinv", input).ndim:
        raise RuntimeError(f"linalg.tensorinv: ind must be between 1 and the rank {input.ndim}, not {ind}")
    rows, columns = tuple(input.shape[:ind]), tuple(input.shape[ind:])
    template = "linalg.tensorinv: the sizes {} and {} must hold equally many elements"
    require_equal(math.prod(rows), math.prod(columns), template, rows, columns)
    return inverse(input.reshape(math.prod(rows), math.prod(rows))).reshape(columns + rows)


def tensorsolve(input: Tensor, other: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """`X` with `tensordot(input, X, X.ndim) == other`. The dimensions `dims` of `input` are moved to its end first."""
    op = "linalg.tensorsolve"
    if dims:
        input = expect_tensor(op, input).movedim(tuple(dims), tuple(range(-len(dims), 0)))
    shape = tuple(expect_tensor(op, input).shape[expect_tensor(op, other, "other").ndim :])
    size, template = other.numel(), op + ": shapes {} and {} do not make a square system"
    for count in (math.prod(shape), math.prod(input.shape[: other.ndim])):
        require_equal(count, size, template, tuple(input.shape), tuple(other.shape))
    return solve(input.reshape(size, size), other.reshape(size)).reshape(shape)


def _chained(op: str, matrices: Sequence[Tensor]) -> Tensor:
    """The product in the order that is cheapest for the sizes at hand. Any order is right, so nothing is guarded."""
    if len(matrices) > _LONGEST_SEARCHED_CHAIN:
        return functools.reduce(functools.partial(product, op), matrices)
    sizes = [example(size) or 1 for size in (matrices[0].shape[0], *(matrix.shape[1] for matrix in matrices))]

    @functools.cache
    def plan(start: int, stop: int) -> tuple[int, int]:
        """The least cost of a part of the chain, and where that cuts it."""
        costs = (
            (plan(start, cut)[0] + plan(cut, stop)[0] + sizes[start] * sizes[cut] * sizes[stop], cut)
            for cut in range(start + 1, stop)
        )
        return min(costs, default=(0, start))

    def multiplied(start: int, stop: int) -> Tensor:
        cut = plan(start, stop)[1]
        return matrices[start] if cut == start else product(op, multiplied(start, cut), multiplied(cut, stop))

    return multiplied(0, len(matrices))


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of two or more matrices, in the cheapest order. The first and the last may be vectors."""
    op = "linalg.multi_dot"
    ranks = [expect_tensor(op, tensor, "tensors").ndim for tensor in tensors]
    if len(ranks) < 2 or {ranks[0], ranks[-1]} - {1, 2} or set(ranks[1:-1]) - {2}:
        shapes = [shown(tensor.shape) for tensor in tensors]
        raise RuntimeError(f"{op}: expected two or more matrices, with vectors only at the ends, not shapes {shapes}")
    first, *others, last = tensors
    result = _chained(op, [first[None] if ranks[0] == 1 else first, *others, last[:, None] if ranks[-1] == 1 else last])
    result = result.squeeze(1) if ranks[-1] == 1 else result
    return result.squeeze(0) if ranks[0] == 1 else result


def chain_matmul(*matrices: Tensor) -> Tensor:
    """The older form of `linalg.multi_dot`, for one or more matrices."""
    if not matrices or any(expect_tensor("chain_matmul", matrix, "matrices").ndim != 2 for matrix in matrices):
        raise RuntimeError(f"chain_matmul: expected matrices, not shapes {[shown(x.shape) for x in matrices]}")
    return _chained("chain_matmul", matrices) if matrices[1:] else copy(matrices[0])


def linalg_vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """The first `N` powers of each element, from the zeroth up, along a new last dimension."""
    x = with_dimension(expect_tensor("linalg.vander", x, "x"))
    count = x.shape[-1] if N is None else size_of(N)
    require(count >= 0, "linalg.vander: N must not be negative, but is {}", count)
    factors = x.unsqueeze(-1).expand(*x.shape, count)
    return factors.masked_fill(positions_along(factors, x.ndim) == 0, 1).cumprod(-1)


def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """`linalg.vander` of a vector, with the highest power first unless `increasing`."""
    if expect_tensor("vander", x, "x").ndim != 1:
        raise RuntimeError(f"vander: expected a vector, not shape {shown(x.shape)}; linalg.vander() takes batches")
    return linalg_vander(x, N=N) if increasing else linalg_vander(x, N=N).flip(-1)
