"""Move elements between channels, and between channels and space."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.nn.functional.operands import expect_rank
from pliant.sizes import require


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Turn `(..., C * r * r, H, W)` into `(..., C, H * r, W * r)`, where `r` is the factor."""
    expect_rank("pixel_shuffle", "input", input, 3)
    factor, (*batch, channels, height, width) = upscale_factor, input.shape
    require(factor > 0, "pixel_shuffle: the factor must be positive, not {}", factor)
    template = "pixel_shuffle: the {} channels must be divisible by the square of the factor {}"
    require(channels % (factor * factor) == 0, template, channels, factor)
    channels, lead = channels // (factor * factor), len(batch)
    blocks = input.unflatten(-3, (channels, factor, factor))
    moved = blocks.permute(*range(lead + 1), lead + 3, lead + 1, lead + 4, lead + 2)
    return moved.clone().reshape(*batch, channels, height * factor, width * factor)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """Turn `(..., C, H * r, W * r)` into `(..., C * r * r, H, W)`. It undoes `pixel_shuffle`."""
    expect_rank("pixel_unshuffle", "input", input, 3)
    factor, (*batch, _, height, width) = downscale_factor, input.shape
    require(factor > 0, "pixel_unshuffle: the factor must be positive, not {}", factor)
    template = "pixel_unshuffle: the height {} and the width {} must be divisible by the factor {}"
    require((height % factor == 0) & (width % factor == 0), template, height, width, factor)
    blocks, lead = input.unflatten(-1, (width // factor, factor)).unflatten(-3, (height // factor, factor)), len(batch)
    return blocks.permute(*range(lead + 1), lead + 2, lead + 4, lead + 1, lead + 3).clone().flatten(-5, -3)


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Split the channels of an `(N, C, ...)` input into `groups` runs, and interleave those."""
    expect_rank("channel_shuffle", "input", input, 3)
    channels = input.shape[1]
    require(groups > 0, "channel_shuffle: the number of groups must be positive, not {}", groups)
    require(channels % groups == 0, "channel_shuffle: {} channels do not divide into {} groups", channels, groups)
    return input.unflatten(1, (groups, channels // groups)).transpose(1, 2).clone().flatten(1, 2)


def native_channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Another name for `channel_shuffle`."""
    return channel_shuffle(input, groups)
