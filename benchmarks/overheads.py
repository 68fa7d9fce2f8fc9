"""The rows for fixed costs: calling a compiled function, and importing the package."""

import functools
import importlib
import operator
import statistics
import subprocess
import sys
import timeit

from rows import Row
from workers import Worker

ARGUMENT_COUNTS = (1, 2, 4, 16)
CALLS = 5000


class SmallCalls:
    """Functions of a few four-element tensors."""

    def seconds(self):
        """The time of one eager PyTorch op, and then that of a compiled call with each number of arguments."""
        pliant, torch = map(importlib.import_module, ("pliant", "torch"))
        calls = [functools.partial(torch.add, torch.ones(4), torch.ones(4))]
        for count in ARGUMENT_COUNTS:
            total = pliant.compile(lambda *tensors: functools.reduce(operator.add, tensors, 1.0))
            calls.append(functools.partial(total, *(pliant.ones(4) for _ in range(count))))
        rounds = [[timeit.timeit(call, number=CALLS) / CALLS for call in calls] for _ in range(9)]
        return [statistics.median(samples) for samples in zip(*rounds)]


def measure_calls(options):
    """The whole time of a call, for each of its tensor arguments, at the number of arguments where that is worst."""
    with Worker(SmallCalls) as worker:
        op, *calls = worker.call("seconds")
    ratio = max(call / count / op for call, count in zip(calls, ARGUMENT_COUNTS))
    ends = f"{calls[0] * 1e6:.1f} us with {ARGUMENT_COUNTS[0]}, {calls[-1] * 1e6:.1f} with {ARGUMENT_COUNTS[-1]}"
    yield Row("Small compiled call, per tensor, over one PyTorch op", ratio, 3, f"{ends}; `add` {op * 1e6:.1f}", True)


def import_seconds(package):
    """The time that an import takes in a new process."""
    script = f"import time; start = time.perf_counter(); import {package}; print(time.perf_counter() - start)"
    return float(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout)


def measure_import(options):
    """`import pliant` beside `import torch`. Both include NumPy."""
    rounds = [(import_seconds("pliant"), import_seconds("torch")) for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*rounds))
    yield Row("`import pliant` over `import torch`", ours / theirs, 0.2, f"{ours:.2f} s; {theirs:.2f} s", True)
