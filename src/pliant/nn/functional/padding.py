"""Extend or crop the last dimensions of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from pliant.core.dtypes import float32
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.nn.functional.operands import expect_choice, expect_rank
from pliant.ops.arguments import expect_tensor, sizes_of
from pliant.ops.autocast import cast_eligible
from pliant.ops.in_place import scalar_tensor_of
from pliant.ops.making.creation import arange
from pliant.ops.selecting.indexing import gather_at
from pliant.primitives.views import concatenate, expand, replaced, take_slice
from pliant.sizes import prove, require, sym_max


def _cropped(x: Tensor, axis: int, before: int, after: int) -> tuple[Tensor, int, int]:
    """`x` without what negative amounts remove, and the amounts that are left to add."""
    if prove(before >= 0) and prove(after >= 0):
        return x, before, after
    size, start = x.shape[axis], sym_max(-before, 0)
    length = size - start - sym_max(-after, 0)
    require(length >= 0, "pad: the amounts ({}, {}) remove more than the size {}", before, after, size)
    return take_slice(x, axis=axis, start=start, length=length, step=1), sym_max(before, 0), sym_max(after, 0)


def _filled(x: Tensor, axis: int, before: int, after: int, filler: Tensor) -> Tensor:
    x, before, after = _cropped(x, axis, before, after)
    head, tail = (
        [] if prove(length == 0) else [expand(filler, shape=replaced(tuple(x.shape), axis, length))]
        for length in (before, after)
    )
    return concatenate(*head, x, *tail, axis=axis)


def _continued(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    if mode == "circular":
        x, before, after = _cropped(x, axis, before, after)
    size = x.shape[axis]
    template = f"pad: mode {mode!r} cannot add ({{}}, {{}}) to a dimension of size {{}}; "
    if mode == "circular":
        require((before <= size) & (after <= size), template + "it wraps around at most once", before, after, size)
    else:
        require((size > 0) & (size + before + after > 0), template + "neither may be empty", before, after, size)
    if mode == "reflect":
        require((before < size) & (after < size), template + "each must be less than the size", before, after, size)
    positions = arange(size + before + after) - before
    if mode == "circular":
        positions = (positions + size * (positions < 0)) - size * (positions >= size)
    elif mode == "reflect":
        positions = size - 1 - (size - 1 - positions.abs()).abs()
    else:
        positions = positions.clamp(0, size - 1)
    return gather_at(x, {axis: positions})


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Add entries before and after the last dimensions. `pad` lists a pair for each, starting from the last one.

    A negative amount removes entries. New entries hold `value`, or else continue the input: "reflect" mirrors it
    about its edge, "replicate" repeats its edge, and "circular" wraps it around.
    """
    expect_choice("pad", "mode", mode, ("constant", "reflect", "replicate", "circular"), NotImplementedError)
    amounts, rank = sizes_of((pad,)), expect_tensor("pad", input).ndim
    template = "pad: expected two amounts for each of at most {} dimensions, but got {}"
    require(len(amounts) % 2 == 0 and len(amounts) <= 2 * rank, template, rank, amounts)
    pairs = list(zip(reversed(range(rank)), amounts[::2], amounts[1::2]))
    if mode != "constant":
        require(value is None or value == 0, f"pad: mode {mode!r} takes no value, but got {{}}", value)
        expect_rank(f"pad with mode {mode!r}", "input", input, len(pairs) + 1, len(pairs) + 2, NotImplementedError)
    if state.autocast is not None and mode in ("reflect", "replicate"):
        input = cast_eligible(input, float32)  # as in PyTorch
    result, filler = input, scalar_tensor_of("pad", 0 if value is None else value, input.dtype)
    for axis, before, after in pairs:
        if prove(before == 0) and prove(after == 0):
            continue
        if mode == "constant":
            result = _filled(result, axis, before, after, filler)
        else:
            result = _continued(result, axis, before, after, mode)
    return input.clone() if result is input else result
