"""Read the arguments of functions that slide a window over the last dimensions of their input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pliant.core.tensor import Tensor
from pliant.nn.functional.operands import expect_rank
from pliant.ops.arguments import size_of
from pliant.primitives.windows import windows
from pliant.sizes import require, sym_min

Ints = int | Sequence[int]


def per_dimension(value: Any, rank: int) -> tuple[Any, ...]:
    """The entries of a sequence or a vector, or else `value` repeated for `rank` dimensions."""
    return tuple(value) if hasattr(value, "__iter__") and getattr(value, "ndim", 1) > 0 else (value,) * rank


def per_axis(op: str, name: str, value: Ints, rank: int, least: int = 1) -> tuple[int, ...]:
    """An argument with one integer for each of `rank` spatial axes, or one for all of them."""
    values = tuple(map(size_of, per_dimension(value, 1)))
    if len(values) not in (1, rank):
        raise RuntimeError(f"{op}: '{name}' must be one integer or a tuple of {rank}, but got {value}")
    for item in values:
        require(item >= least, f"{op}: '{name}' must be at least {least}, but got {{}}", values)
    return values * (rank // len(values))


def spatial_sizes(op: str, input: Tensor, rank: int) -> tuple[Any, ...]:
    """The last `rank` sizes of an input [N, C, ...] or [C, ...]. None of them may be zero."""
    expect_rank(op, "input", input, rank + 1, rank + 2)
    sizes = tuple(input.shape[-rank:])
    for size in sizes:
        require(size > 0, op + ": the spatial sizes must not be zero, but the input has shape {}", tuple(input.shape))
    return sizes


class Slide(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        """The distance from the first tap to just past the last."""
        return (self.taps - 1) * self.dilation + 1

    def window_count(self, op: str, size: int, ceil_mode: bool = False) -> int:
        """How many windows there are. With `ceil_mode` the last may overhang, if it starts before the padding."""
        room = size + 2 * self.padding - self.span + (self.stride - 1 if ceil_mode else 0)
        template = op + ": a window that spans {} elements does not fit in a size of {} with padding {}"
        require(room >= 0, template, self.span, size, self.padding)
        return (sym_min(room, size + self.padding - 1) if ceil_mode else room) // self.stride + 1

    def windows(self, input: Tensor, axis: int, count: int, fill: float) -> Tensor:
        """The windows along `axis`, with their taps along a new first axis."""
        return windows(input, axis=axis, count=count, fill=fill, **self._asdict())


def slides(op: str, rank: int, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints) -> list[Slide]:
    """A `Slide` for each spatial axis."""
    return list(
        map(
            Slide,
            per_axis(op, "kernel_size", kernel_size, rank),
            per_axis(op, "stride", stride, rank),
            per_axis(op, "padding", padding, rank, least=0),
            per_axis(op, "dilation", dilation, rank),
        )
    )
