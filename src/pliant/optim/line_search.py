"""A search along a line for a step that meets the strong Wolfe conditions (Nocedal and Wright, section 3.5)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from pliant.core.tensor import Tensor

# A step must achieve this share of the decrease that the first slope promises, and flatten the slope to this share.
_DECREASE, _FLATTENING = 1e-4, 0.9
# A bracket in which no parameter changes by more than this is not narrowed further.
_RESOLUTION = 1e-9


class Trial(NamedTuple):
    """What the loss is like after a step of some length."""

    length: float
    loss: float
    slope: float
    grad: Tensor


def _cubic_minimum(first: Trial, second: Trial, low: float, high: float) -> float:
    """Where the cubic that fits both trials has its minimum, kept within bounds. If it has none, their middle."""
    left, right = (first, second) if first.length <= second.length else (second, first)
    width = right.length - left.length
    bend = left.slope + right.slope - 3 * (right.loss - left.loss) / width if width else math.nan
    discriminant = bend * bend - left.slope * right.slope
    root = math.sqrt(discriminant) if discriminant >= 0 else math.nan
    divisor = right.slope - left.slope + 2 * root
    rise = width * (right.slope + root - bend)
    # Where the loss is a straight line the minimum is infinitely far away.
    minimum = right.length - (rise / divisor if divisor else rise * math.inf)
    return (low + high) / 2 if math.isnan(minimum) else min(max(minimum, low), high)


def strong_wolfe(
    attempt: Callable[[float], Trial], start: Trial, length: float, reach: float, retries: int
) -> tuple[Trial, int]:
    """The best trial, beginning with one of `length`, and how many were made.

    `start` is the trial of no step, and `reach` the most by which a step of length 1 changes a parameter.
    """

    def is_too_long(trial: Trial) -> bool:
        return trial.loss > start.loss + _DECREASE * trial.length * start.slope

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -_FLATTENING * start.slope

    # Lengthen the step until a minimum lies between the last two trials.
    before, trial, retried = start, attempt(length), 0
    while retried < retries:
        if is_too_long(trial) or (retried > 1 and trial.loss >= before.loss):
            break
        if is_flat(trial):
            return trial, retried + 1
        if trial.slope >= 0:
            break
        shortest = trial.length + (trial.length - before.length) / 100
        before, trial = trial, attempt(_cubic_minimum(before, trial, shortest, 10 * trial.length))
        retried += 1
    else:
        before = start

    # Narrow that bracket.
    best, other = (before, trial) if before.loss <= trial.loss else (trial, before)
    was_near_end = False
    while retried < retries and abs(best.length - other.length) * reach >= _RESOLUTION:
        low, high = sorted((best.length, other.length))
        length, margin = _cubic_minimum(best, other, low, high), (high - low) / 10
        is_near_end = min(high - length, length - low) < margin
        # A trial at an end, or a second one near an end, would hardly narrow it.
        if is_near_end and (was_near_end or not low < length < high):
            length, is_near_end = high - margin if high - length < length - low else low + margin, False
        trial, was_near_end = attempt(length), is_near_end
        retried += 1
        if is_too_long(trial) or trial.loss >= best.loss:
            best, other = (best, trial) if best.loss <= trial.loss else (trial, best)
        elif is_flat(trial):
            return trial, retried + 1
        else:
            best, other = trial, best if trial.slope * (other.length - best.length) >= 0 else other
    return best, retried + 1
