"""The `reduction` argument that every loss takes."""

from __future__ import annotations

from pliant.core.dtypes import DType
from pliant.core.location import warn
from pliant.core.tensor import Tensor
from pliant.nn.functional.operands import expect_choice
from pliant.primitives.elementwise import convert


def overridden(op: str, reduction: str, size_average: bool | None, reduce: bool | None) -> str:
    """`reduction`, unless either of the two deprecated flags is given and so overrides it."""
    if size_average is not None or reduce is not None:
        is_reduced, is_averaged = reduce is None or reduce, size_average is None or size_average
        reduction = "none" if not is_reduced else "mean" if is_averaged else "sum"
        warn(f"{op}: size_average and reduce are deprecated; pass reduction={reduction!r}")
    return reduction


def reduction_of(op: str, reduction: str, size_average: bool | None = None, reduce: bool | None = None) -> str:
    """The checked reduction that the arguments of a loss ask for."""
    reduction = overridden(op, reduction, size_average, reduce)
    expect_choice(op, "reduction", reduction, ("none", "mean", "sum"))
    return reduction


def reduced(losses: Tensor, reduction: str, dtype: DType, weights: Tensor | None = None) -> Tensor:
    """The losses, their sum or their mean, as `dtype`. With `weights`, the mean divides by the sum of those."""
    if reduction == "mean":
        losses = losses.mean() if weights is None else losses.sum() / weights.sum()
    return convert(losses.sum() if reduction == "sum" else losses, dtype)
