"""Pliant's float32 matmul routine against NumPy and PyTorch, side by side.

All three write into an existing result, from the same 64-byte-aligned operands, on the same number of threads. A
layout such as NT says that A is stored as it is used and B is stored transposed.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import math
import statistics
from collections.abc import Callable

import numpy as np
import threadpoolctl
import torch

from pliant.backends.cpu.routines import routine_address
from pliant.backends.cpu.runtime import CALLBACKS
from pliant.backends.cpu.target import host_target
from pliant.backends.llvm.builder import F32
from side_by_side import parse_options
from timing import median_seconds, settle

LIBRARIES = ("Pliant", "PyTorch", "NumPy")
# Layouts, then batch, M, K and N.
CASES = [
    ("NN NT", 1, 2000, 128, 128),
    ("NN NT", 1, 2000, 128, 384),
    ("NN NT TN", 1, 2000, 128, 512),
    ("NN NT", 1, 2000, 512, 128),
    ("TN", 1, 128, 2000, 128),
    ("TN", 1, 384, 2000, 128),
    ("TN NN NT", 1, 128, 2000, 512),
    ("TN", 1, 512, 2000, 128),
    ("NN NT", 1, 16, 64, 128),
    ("NN NT TN", 1, 64, 128, 128),
    ("NN NT", 1, 300, 128, 128),
    ("TN", 1, 128, 300, 128),
    ("NN TN", 1, 2000, 128, 1),
    ("NN", 1, 2000, 1, 128),
    ("NN NT", 1, 1, 384, 1536),
    ("NN NT", 1, 1, 2048, 2048),
    ("NT", 1, 10, 384, 384),
    ("NN NT", 1, 10, 384, 1536),
    ("NT", 1, 24, 1536, 384),
    ("NN NT", 1, 40, 384, 1536),
    ("NT", 1, 200, 384, 1536),
    ("NT", 1, 4000, 384, 384),
    ("NT", 1, 4000, 384, 1536),
    ("NT", 1, 4000, 1536, 384),
    ("NN", 1, 512, 512, 512),
    ("NN NT TN", 1, 1024, 1024, 1024),
    ("NN TN", 1, 2048, 2048, 2048),
    ("NN NT", 256, 32, 32, 32),
    ("NT", 512, 17, 24, 17),
    ("NN NT", 1, 1999, 100, 300),
    ("TN", 1, 100, 1999, 300),
    ("NN NT", 1, 2000, 128, 10),
]


def operand(batch: int, rows: int, columns: int, layout: str) -> torch.Tensor:
    """Return random matrices, stored transposed if `layout` is "T"."""
    return torch.randn(batch, columns, rows).mT if layout == "T" else torch.randn(batch, rows, columns)


def contenders(layout: str, batch: int, rows: int, depth: int, columns: int) -> dict[str, Callable[[], object]]:
    """Return one product as a call for each library, having checked Pliant's answer."""
    a, b = operand(batch, rows, depth, layout[0]), operand(batch, depth, columns, layout[1])
    c = torch.empty(batch, rows, columns)
    words = [word for x in (a, b, c) for word in (x.data_ptr(), 1, *x.shape, 0, *x.stride())]
    routine = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(routine_address("matmul", F32, host_target()))
    ours = functools.partial(routine, (ctypes.c_int64 * (len(words) + 2 * CALLBACKS))(*words))
    ours()
    torch.testing.assert_close(c, a @ b, rtol=1e-4, atol=1e-4 * math.sqrt(depth))
    a, b, c = a.squeeze(0), b.squeeze(0), c.squeeze(0)
    return {
        "Pliant": ours,
        "PyTorch": functools.partial(torch.matmul, a, b, out=c),
        "NumPy": functools.partial(np.matmul, a.numpy(), b.numpy(), out=c.numpy()),
    }


def measure(cases: list[tuple] = CASES, duration: float = 0.03, rounds: int = 3) -> dict[str, list[float]]:
    """Return each library's FLOPs a second on each product: its best, over the rounds, of a median over `duration`."""
    products = {(layout, *sizes): contenders(layout, *sizes) for layouts, *sizes in cases for layout in layouts.split()}
    best = {(product, name): math.inf for product in products for name in LIBRARIES}
    for name in LIBRARIES * rounds:
        settle()
        for product, calls in products.items():
            best[product, name] = min(best[product, name], median_seconds(calls[name], duration=duration))
    return {
        f"{layout} {' x '.join(map(str, sizes))}": [
            2 * math.prod(sizes) / best[(layout, *sizes), name] for name in LIBRARIES
        ]
        for layout, *sizes in products
    }


def peak_byte_rate() -> float:
    """Return the best rate at which any library reads a gibibyte, as the matrix of a product with one row."""
    calls = contenders("NT", 1, 1, 2048, 2**17).values()
    return max((settle(), 2**30 / median_seconds(call))[1] for call in calls)


def peak_flop_rate() -> float:
    """Return the best rate of any of the libraries on a large product, which stands for the hardware's limit."""
    (rates,) = measure([("NN", 1, 1536, 1536, 1536)], rounds=2).values()
    return max(rates)


def main() -> None:
    """Print GFLOP/s for each case, and Pliant's speed relative to the faster peer."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.03, help="time for each measurement")
    parser.add_argument("--rounds", type=int, default=3, help="measurements of each case; the best counts")
    options = parse_options(parser)
    threadpoolctl.threadpool_limits(options.threads)

    print(f"{'layout, batch x M x K x N':28}{''.join(f'{name:>9}' for name in LIBRARIES)}    ratio")
    ratios = []
    for label, speeds in measure(CASES, options.seconds, options.rounds).items():
        ratios.append(speeds[0] / max(speeds[1:]))
        print(f"{label:28}{''.join(f'{speed / 1e9:9.1f}' for speed in speeds)}{ratios[-1]:9.2f}")
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
