"""Connectionist temporal classification: the likelihood of a label sequence, summed over all its alignments.

An alignment walks through the *states* blank, label 0, blank, label 1, ..., blank. At each time step it stays,
moves on by one, or skips the blank between two different labels. Only the forward recursion over those states is
written here. Its derivatives, of any order, are those of the loop.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from pliant.capture.control_flow import counted_loop
from pliant.core import dtypes
from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large, loop_work
from pliant.nn.functional.loss_reduction import reduced, reduction_of
from pliant.nn.functional.operands import as_float, expect_rank
from pliant.nn.functional.padding import pad
from pliant.ops.autocast import autocasting
from pliant.ops.making.creation import arange, tensor
from pliant.ops.pointwise.logic import where
from pliant.ops.promotion import as_tensor_of
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import convert
from pliant.primitives.indexing import gather
from pliant.sizes import require, require_equal

# Stands for the logarithm of 0. With minus infinity itself, unreachable states would have NaN for derivatives.
_IMPOSSIBLE = -1e30

Lengths = Tensor | Sequence[int] | int


def _lengths(name: str, lengths: Lengths, batch: int) -> Tensor:
    given = lengths if isinstance(lengths, Tensor) else tensor(lengths)
    if given.dtype.kind != dtypes.INTEGER:
        raise RuntimeError(f"ctc_loss: {name} must hold integers, not {given.dtype}")
    given = convert(given, dtypes.int64).flatten()
    require_equal(
        given.shape[0], batch, f"ctc_loss: {name} has {{}} entries for a batch of {{}}", given.shape[0], batch
    )
    ensure(given >= 0, f"ctc_loss: {name} must not be negative, but one is {{}}", given)
    return given


def _state_classes(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """The class that each state emits, as `(batch, states)`. States past the end of a target emit blanks."""
    batch = lengths.shape[0]
    if targets.ndim == 2:
        rows, longest = targets.shape
        require_equal(rows, batch, "ctc_loss: there are {} rows of targets for a batch of {}", rows, batch)
        template = "ctc_loss: the target length {} is more than the {} labels in a row of targets"
        ensure(lengths <= longest, template, lengths, values=(longest,))
        starts = arange(batch) * longest
    else:
        count, total = targets.shape[0], lengths.sum()
        ensure(total == count, "ctc_loss: target_lengths sum to {}, but there are {} labels", total, values=(count,))
        starts, longest = lengths.cumsum(0) - lengths, read_number(lengths.amax(initial=0), 0, count)
    states = arange(2 * longest + 1)
    is_label = (states % 2 == 1) & (states < 2 * lengths.unsqueeze(1))
    classes = pad(convert(targets, dtypes.int64).flatten(), (1, 0), value=blank)
    return gather(classes, where(is_label, starts.unsqueeze(1) + states // 2 + 1, 0))


def _shifted(states: Tensor, distance: int, filler: float) -> Tensor:
    """For each state, the value of the one that lies `distance` before it."""
    return pad(states, (distance, 0), value=filler).narrow(1, 0, states.shape[1])


@compiled_when_large(work=lambda emissions, *_: loop_work(emissions))
def _log_likelihood(emissions: Tensor, classes: Tensor, input_lengths: Tensor, target_lengths: Tensor) -> Tensor:
    """The forward recursion, from the `(time, batch, states)` log-probabilities of what each state emits."""
    may_skip = classes != _shifted(classes, 2, -1)
    states = arange(classes.shape[1])

    def advance(step: int, carries: Sequence[Tensor], emitted: Tensor) -> tuple[tuple[Tensor], tuple[()]]:
        (stayed,) = carries
        moved = _shifted(stayed, 1, _IMPOSSIBLE)
        skipped = where(may_skip, _shifted(stayed, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        peak = stayed.maximum(moved).maximum(skipped).detach()
        arrived = ((stayed - peak).exp() + (moved - peak).exp() + (skipped - peak).exp()).log() + peak
        return (where(step < input_lengths.unsqueeze(1), arrived + emitted, stayed),), ()

    start = where(states == 0, 0, as_tensor_of(_IMPOSSIBLE, emissions.dtype)).expand(classes.shape)
    (final,), _ = counted_loop(emissions.shape[0], advance, (start,), sequences=(emissions,))
    # An alignment ends on the last label or on the blank after it.
    is_end = (states + 1) // 2 == target_lengths.unsqueeze(1)
    return where(is_end, final, _IMPOSSIBLE).logsumexp(1)


@autocasting
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-likelihood of `targets` under `log_probs` of shape `(time, batch, classes)`, or without a batch.

    The targets are padded rows, or all in one vector. The mean first divides each loss by its target's length.
    A target that cannot be aligned has an infinite loss, or 0 with `zero_infinity`, and gives no gradient.
    """
    op = "ctc_loss"
    reduction = reduction_of(op, reduction)
    expect_rank(op, "log_probs", log_probs, 2, 3)
    expect_rank(op, "targets", targets, 1, 2)
    x = as_float(op, log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1))
    time, batch, count = x.shape
    require((blank >= 0) & (blank < count), "ctc_loss: the blank {} must be one of the {} classes", blank, count)
    input_lengths = _lengths("input_lengths", input_lengths, batch)
    target_lengths = _lengths("target_lengths", target_lengths, batch)
    template = "ctc_loss: the input length {} is more than the {} time steps of log_probs"
    ensure(input_lengths <= time, template, input_lengths, values=(time,))
    classes = _state_classes(targets, target_lengths, blank)
    template = "ctc_loss: the label {} must be one of the {} classes"
    ensure((classes >= 0) & (classes < count), template, classes, values=(count,))

    steps = arange(time).reshape(time, 1, 1)
    emissions = gather(x, steps, arange(batch).unsqueeze(1), classes)
    emissions = where(steps < input_lengths.unsqueeze(1), emissions, 0).clamp(min=_IMPOSSIBLE)
    likelihood = _log_likelihood(emissions, classes, input_lengths, target_lengths)
    losses = where(likelihood < _IMPOSSIBLE / 2, 0 if zero_infinity else math.inf, -likelihood)
    if reduction == "mean":
        losses = losses / target_lengths.clamp(min=1)
    return reduced(losses if log_probs.ndim == 3 else losses.squeeze(0), reduction, log_probs.dtype)
