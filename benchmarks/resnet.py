"""A ResNet-18 forward pass on 224 by 224 images: compiled Pliant against eager PyTorch, with the same weights.

One compiled program serves every batch size. The two libraries take turns, and the median time of each is reported.
"""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import numpy as np
import torch

import pliant
from side_by_side import add_clock_option, copy_weights, parse_options
from timing import take_turns


def resnet18(nn: Any) -> Any:
    """The model, from either library's `nn`."""

    def normalized(channels: int, filters: int, kernel: int, stride: int) -> Any:
        convolution = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(filters))

    class Block(nn.Module):
        def __init__(self, channels: int, filters: int) -> None:
            super().__init__()
            stride = filters // channels
            self.first = normalized(channels, filters, 3, stride)
            self.second = normalized(filters, filters, 3, 1)
            self.shortcut = nn.Identity() if stride == 1 else normalized(channels, filters, 1, stride)

        def forward(self, x: Any) -> Any:
            return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        normalized(3, 64, 7, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )


def main() -> None:
    """Print a row for each batch size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rounds", type=int, default=7)
    add_clock_option(parser)
    options = parse_options(parser)

    torch.manual_seed(0)
    peer, model = resnet18(torch.nn).eval(), resnet18(pliant.nn).eval()
    copy_weights(peer, model)
    compiled = pliant.compile(model)
    print(f"{options.threads} threads\nbatch  PyTorch ms  Pliant ms  speed-up")
    with torch.no_grad(), pliant.no_grad():
        for batch in options.batches:
            images = np.random.default_rng(batch).standard_normal((batch, 3, 224, 224), np.float32)
            calls = [partial(peer, torch.from_numpy(images)), partial(compiled, pliant.from_numpy(images))]
            np.testing.assert_allclose(calls[1]().numpy(), calls[0]().numpy(), rtol=1e-3, atol=1e-4)
            theirs, ours = take_turns(calls, options.rounds, options.clock)
            print(f"{batch:5}  {theirs * 1e3:10.1f}  {ours * 1e3:9.1f}  {theirs / ours:7.2f}x")
    print(f"compiles: {compiled.compile_count}")


if __name__ == "__main__":
    main()
