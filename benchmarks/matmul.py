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
import time
from collections.abc import Callable

import numpy as np
import threadpoolctl
import torch

from pliant.backends.cpu import threads
from pliant.backends.cpu.builder import F32
from pliant.backends.cpu.routines import routine_address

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


def seconds_per_call(call: Callable[[], object], duration: float) -> float:
    """Return the median time of a call, over about `duration` seconds."""
    call()
    samples: list[float] = []
    end = time.perf_counter() + duration
    while len(samples) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def operand(batch: int, rows: int, columns: int, layout: str) -> torch.Tensor:
    """Return random matrices, stored transposed if `layout` is "T"."""
    return torch.randn(batch, columns, rows).mT if layout == "T" else torch.randn(batch, rows, columns)


def contenders(layout: str, batch: int, rows: int, depth: int, columns: int) -> dict[str, Callable[[], object]]:
    """Return one product as a call for each library, having checked Pliant's answer."""
    a, b = operand(batch, rows, depth, layout[0]), operand(batch, depth, columns, layout[1])
    c = torch.empty(batch, rows, columns)
    words = [word for x in (a, b, c) for word in (x.data_ptr(), 1, *x.shape, 0, *x.stride())]
    routine = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(routine_address("matmul", F32))
    ours = functools.partial(routine, (ctypes.c_int64 * 29)(*words))
    ours()
    torch.testing.assert_close(c, a @ b, rtol=1e-4, atol=1e-4 * math.sqrt(depth))
    a, b, c = a.squeeze(0), b.squeeze(0), c.squeeze(0)
    return {
        "Pliant": ours,
        "PyTorch": functools.partial(torch.matmul, a, b, out=c),
        "NumPy": functools.partial(np.matmul, a.numpy(), b.numpy(), out=c.numpy()),
    }


def main() -> None:
    """Print GFLOP/s for each case, and Pliant's speed relative to the faster peer."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.03, help="time for each measurement")
    parser.add_argument("--rounds", type=int, default=3, help="measurements of each case; the best counts")
    options = parser.parse_args()
    threads.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    threadpoolctl.threadpool_limits(options.threads)

    cases = {(layout, *sizes): contenders(layout, *sizes) for layouts, *sizes in CASES for layout in layouts.split()}
    names = ("Pliant", "PyTorch", "NumPy")
    best = {(case, name): math.inf for case in cases for name in names}
    for name in names * options.rounds:
        time.sleep(0.3)  # Lets the last library's threads stop spinning.
        for case, calls in cases.items():
            best[case, name] = min(best[case, name], seconds_per_call(calls[name], options.seconds))

    print(f"{'layout, batch x M x K x N':28}{''.join(f'{name:>9}' for name in names)}    ratio")
    ratios = []
    for case in cases:
        layout, *sizes = case
        speeds = [2e-9 * math.prod(sizes) / best[case, name] for name in names]
        ratios.append(speeds[0] / max(speeds[1:]))
        label = f"{layout} {' x '.join(map(str, sizes))}"
        print(f"{label:28}{''.join(f'{speed:9.1f}' for speed in speeds)}{ratios[-1]:9.2f}")
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
