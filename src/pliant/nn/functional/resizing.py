"""Resize the spatial dimensions of an `(N, C, ...)` tensor, one dimension after another."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from pliant.core import dtypes
from pliant.core.dtypes import DType
from pliant.core.location import warn
from pliant.core.tensor import Tensor
from pliant.nn.functional import filters
from pliant.nn.functional.adaptive_pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from pliant.nn.functional.operands import as_float, expect_choice, expect_rank
from pliant.nn.functional.spatial import Ints, per_dimension
from pliant.ops.arguments import size_of
from pliant.ops.making.creation import arange
from pliant.ops.pointwise.logic import where
from pliant.ops.promotion import as_tensor_of
from pliant.ops.selecting.indexing import gather_at
from pliant.primitives.elementwise import convert, zero_where
from pliant.primitives.sized import is_jagged
from pliant.sizes import require, sym_ite, sym_max, sym_min

Factors = float | Sequence[float] | None

# The modes that interpolate between samples, and the rank of input that each takes.
_RANKS = {"linear": 3, "bilinear": 4, "bicubic": 4, "lanczos": 4, "trilinear": 5}
# Each antialiasing filter, and how many samples it reaches to each side.
_FILTERS = {"bilinear": (filters.triangle, 1), "bicubic": (filters.catmull_rom, 2), "lanczos": (filters.lanczos, 3)}


@dataclasses.dataclass(frozen=True)
class _Resize:
    """How one dimension changes."""

    axis: int
    old: int
    new: int
    factor: float | None  # the caller's scale factor, if that and not the ratio of the sizes places the samples
    align_corners: bool

    def spans(self) -> tuple[float, float]:
        """The lengths, in old and in new samples, of what is stretched to fit."""
        return (self.old - 1, sym_max(self.new - 1, 1)) if self.align_corners else (self.old, self.new)

    def step(self, dtype: DType, keeps_same_size: bool) -> Tensor:
        """The distance between two new samples, in old samples. `keeps_same_size` makes it 1 if the size stays."""
        if self.factor is None or self.align_corners:
            old, new = self.spans()
            step = as_tensor_of(old * sym_ite(self.new == 1, not self.align_corners, 1), dtype) / new
        else:
            step = as_tensor_of(1.0 / self.factor, dtype)
        return where(as_tensor_of(self.old - self.new, dtypes.int64) == 0, 1, step) if keeps_same_size else step

    def mixed(self, x: Tensor, taps: Tensor, weights: Tensor, is_used: Tensor | None = None) -> Tensor:
        """The weighted sum of the old samples at `taps`, which has the shape `(taps, new)`."""

        def spread(per_tap: Tensor) -> Tensor:
            return per_tap.reshape(*per_tap.shape, *(1,) * (x.ndim - 1 - self.axis))

        samples = gather_at(x, {self.axis: convert(taps, dtypes.int64).clamp(0, self.old - 1)})
        if is_used is not None:
            # A weight of 0 would not keep out a NaN or an infinity from beyond the window.
            samples = where(spread(is_used), samples, 0)
        return (samples * spread(weights)).sum(self.axis)


def _nearest(x: Tensor, resize: _Resize, is_centered: bool) -> Tensor:
    # Which sample is nearest can turn on rounding, so this is done in float32 whatever the dtype, as PyTorch does it.
    positions = arange(resize.new, dtype=dtypes.float32) + (0.5 if is_centered else 0)
    nearest = convert(positions * resize.step(dtypes.float32, False), dtypes.int64)
    return gather_at(x, {resize.axis: nearest.clamp(max=resize.old - 1)})


def _interpolated(x: Tensor, resize: _Resize, is_cubic: bool) -> Tensor:
    step, samples = resize.step(x.dtype, not is_cubic), arange(resize.new, dtype=x.dtype)
    positions = samples * step if resize.align_corners else (samples + 0.5) * step - 0.5
    return resize.mixed(x, *filters.neighbours(positions if is_cubic else positions.clamp(min=0), is_cubic))


def _antialiased(x: Tensor, resize: _Resize, mode: str) -> Tensor:
    """Interpolate with a filter that widens as the dimension shrinks, so that no old sample is skipped."""
    (weigh, reach), step, (old, new) = _FILTERS[mode], resize.step(x.dtype, True), resize.spans()
    centers, widening = (arange(resize.new, dtype=x.dtype) + 0.5) * step, step.clamp(min=1)
    start = (centers - reach * widening + 0.5).floor().clamp(min=0)
    stop = (centers + reach * widening + 0.5).floor().clamp(max=resize.old)
    most_taps = sym_min(2 * sym_max((reach * old + new - 1) // new, reach) + 1, resize.old)
    taps = start + arange(most_taps, dtype=x.dtype).unsqueeze(1)
    weights = zero_where(taps >= stop, weigh((taps + 0.5 - centers).abs() / widening))
    total = weights.sum(0)
    return resize.mixed(x, taps, weights / where(total == 0, 1, total), taps < stop)


def _resized(x: Tensor, resize: _Resize, mode: str, antialias: bool) -> Tensor:
    if is_jagged(resize.old) and not is_jagged(resize.new):
        # The samples lie elsewhere in each row, so each needs positions of its own.
        per_row = dataclasses.replace(resize, new=resize.old * 0 + resize.new)
        return _resized(x, per_row, mode, antialias).narrow(resize.axis, 0, resize.new).clone()
    if mode.startswith("nearest"):
        return _nearest(x, resize, mode == "nearest-exact")
    if x.dtype is dtypes.uint8:
        # Image libraries round bytes after each dimension.
        return convert((_resized(convert(x, dtypes.float32), resize, mode, antialias) + 0.5).clamp(0, 255), x.dtype)
    return _antialiased(x, resize, mode) if antialias else _interpolated(x, resize, mode == "bicubic")


def _scaled_size(size: int, factor: float) -> int:
    if isinstance(factor, int):
        return size * factor
    # For a factor such as 2.0 or 0.75 the product is exact, and integer arithmetic lets sizes be proved equal.
    if type(factor) is float and (factor * 1024).is_integer():
        numerator, denominator = factor.as_integer_ratio()
        return size * numerator // denominator
    return math.floor(size * factor)


def _for_each_dimension(name: str, value: Any, count: int) -> Sequence[Any]:
    values = per_dimension(value, count)
    template = f"interpolate: the input has {count} spatial dimensions after (N, C), but {name} is {{}}"
    require(len(values) == count, template, value, error=ValueError)
    return values


def _resizes(
    input: Tensor, size: Ints | None, scale_factor: Factors, recompute: bool, align_corners: bool
) -> list[_Resize]:
    old_sizes = tuple(input.shape[2:])
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give either size or scale_factor, but not both")
    if size is not None and recompute:
        raise ValueError("interpolate: recompute_scale_factor has no meaning with an explicit size; leave it out")
    factors = _for_each_dimension("scale_factor", scale_factor, len(old_sizes))
    if size is None:
        new_sizes = tuple(map(_scaled_size, old_sizes, factors))
    else:
        new_sizes = tuple(map(size_of, _for_each_dimension("size", size, len(old_sizes))))
    template = "interpolate: cannot resize {} to {}; all of these sizes must be greater than 0"
    for length in old_sizes + new_sizes:
        require(length > 0, template, old_sizes, new_sizes)
    return [
        _Resize(axis, old, new, None if recompute else factor, align_corners)
        for axis, (old, new, factor) in enumerate(zip(old_sizes, new_sizes, factors), 2)
    ]


def _check_mode(input: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    op = "interpolate"
    expect_choice(op, "mode", mode, ("nearest", "nearest-exact", "area", *_RANKS), NotImplementedError)
    if align_corners is not None and mode not in _RANKS:
        raise ValueError(f"{op}: align_corners has no meaning for mode {mode!r}; leave it out")
    if antialias and (mode not in _FILTERS or input.ndim != 4):
        raise ValueError(f"{op}: antialias needs a 4-D input and one of the modes {', '.join(_FILTERS)}")
    ranks = _RANKS.get(mode, 3), _RANKS.get(mode, 5)
    expect_rank(f"{op} with mode {mode!r}", "input", input, *ranks, NotImplementedError)
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError(f"{op}: mode 'lanczos' needs antialias=True, and cannot align corners")


def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: Factors = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the 1 to 3 dimensions after `(N, C)` to `size`, or by `scale_factor`, rounding down.

    The modes are "nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear", "bicubic" and "lanczos".
    `align_corners` lines up the centres of the corner samples instead of their outer edges. `antialias` averages over
    all old samples when shrinking. `recompute_scale_factor` places samples by the ratio of the rounded sizes.
    """
    _check_mode(input, mode, align_corners, antialias)
    resizes = _resizes(input, size, scale_factor, bool(recompute_scale_factor), bool(align_corners))
    if mode == "area":
        pool = (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[len(resizes) - 1]
        return pool(input, [resize.new for resize in resizes])
    keeps_dtype = mode.startswith("nearest") or input.dtype is dtypes.uint8
    x = input if keeps_dtype else as_float("interpolate", input)
    for resize in reversed(resizes):
        x = _resized(x, resize, mode, antialias)
    return convert(x, input.dtype)


def _warn_deprecated(op: str) -> None:
    warn(f"{op} is deprecated; use interpolate instead")


def upsample(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: Factors = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """A deprecated name for `interpolate`."""
    _warn_deprecated("upsample")
    return interpolate(input, size, scale_factor, mode, align_corners)


def upsample_nearest(input: Tensor, size: Ints | None = None, scale_factor: Factors = None) -> Tensor:
    """A deprecated name for `interpolate` with mode "nearest"."""
    _warn_deprecated("upsample_nearest")
    return interpolate(input, size, scale_factor)


def upsample_bilinear(input: Tensor, size: Ints | None = None, scale_factor: Factors = None) -> Tensor:
    """A deprecated name for `interpolate` with mode "bilinear" and aligned corners."""
    _warn_deprecated("upsample_bilinear")
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)
