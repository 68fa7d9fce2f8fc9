"""What all kinds of pooling share: reducing each window of a tensor to one element.

A box-shaped window is pooled one axis at a time, which costs the sum of its sides and not their product. The kinds of
pooling differ only in where the windows lie along an axis, which a `Windows` function says.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pliant.core import dtypes
from pliant.core.dtypes import computation_dtype
from pliant.core.primitive import Primitive
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.nn.functional.operands import along
from pliant.nn.functional.spatial import Slide
from pliant.ops.promotion import as_tensor_of, refuse_kinds
from pliant.ops.selecting.scattering import gather_along
from pliant.primitives.elementwise import convert, where
from pliant.primitives.reductions import reduce_max, reduce_min
from pliant.primitives.views import positions_of, reshape

# From a tensor, an axis and the value of absent taps: the windows along that axis, with their taps first.
Windows = Callable[[Tensor, int, float], Tensor]

_NOWHERE = 2**63 - 1


def _over_taps(reduction: Primitive, taps: Tensor) -> Tensor:
    return reshape(reduction(taps, axes=(0,)), shape=tuple(taps.shape[1:]))


def pooled(reduction: Primitive, input: Tensor, windows: Sequence[Windows], fill: float) -> Tensor:
    """`reduction` of each window, in which absent taps hold `fill`."""
    # The last axis comes last: there a window reads with a stride, which is slower, and least is left to read.
    for axis, take in enumerate(windows, input.ndim - len(windows)):
        input = _over_taps(reduction, take(input, axis, fill))
    return input


def planes(input: Tensor, rank: int) -> Tensor:
    """`input` with its spatial axes merged."""
    return reshape(input, shape=(*input.shape[:-rank], math.prod(input.shape[-rank:])))


def maximum(op: str, input: Tensor, windows: Sequence[Windows], return_indices: bool) -> Any:
    """The largest element of each window, and on request its position in its plane. Only it gets a gradient."""
    refuse_kinds(op, input.dtype, dtypes.BOOLEAN, dtypes.COMPLEX)
    values, rank = convert(input, computation_dtype(input.dtype)), len(windows)
    lowest = -math.inf if values.dtype.is_inexact else int(np.iinfo(values.dtype.numpy).min)
    if not return_indices and not (state.grad_enabled and input.requires_grad):
        return convert(pooled(reduce_max, values, windows, lowest), input.dtype)
    # The least key wins a tie: the first of equal numbers, or the last NaN.
    best, positions = values.detach(), positions_of(tuple(input.shape[-rank:]))
    keys, nowhere = where(best == best, positions, ~positions), as_tensor_of(_NOWHERE, dtypes.int64)
    for axis, take in enumerate(windows, input.ndim - rank):
        taps = take(best, axis, lowest)
        best = _over_taps(reduce_max, taps)
        keys = _over_taps(reduce_min, where((taps == best) | (taps != taps), take(keys, axis, _NOWHERE), nowhere))
    # A dilated window can miss the input altogether.
    is_found = keys != nowhere
    indices = where(keys < 0, ~keys, keys) * is_found
    chosen = gather_along(planes(values, rank), input.ndim - rank, planes(indices, rank))
    result = convert(where(is_found, reshape(chosen, shape=tuple(best.shape)), best), input.dtype)
    return (result, indices) if return_indices else result


def product_of_vectors(vectors: Sequence[Tensor]) -> Tensor:
    """The outer product of one vector for each spatial axis."""
    return functools.reduce(operator.mul, (along(vector, axis, len(vectors)) for axis, vector in enumerate(vectors)))


def sliding(slide: Slide, count: int) -> Windows:
    """`count` windows at a fixed stride."""
    return lambda tensor, axis, fill: slide.windows(tensor, axis, count, fill)


def with_indices(pool: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    """The form of `pool` that returns the indices whatever `return_indices` says."""
    signature = inspect.signature(pool)

    @functools.wraps(pool)
    def form(*args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        return pool(**signature.bind(*args, **kwargs).arguments | {"return_indices": True})

    form.__name__ = form.__qualname__ = pool.__name__ + "_with_indices"
    form.__doc__ = f"`{pool.__name__}`, always with the indices."
    return form
