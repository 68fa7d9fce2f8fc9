"""A training step of a hand-written RNN, looped in Python over `x.shape[1]`: compiled Pliant against eager PyTorch.

Both run the same source from the same weights, on the same number of threads, and take turns so that they meet the
same load. A step is the forward pass, the backward pass and an SGD update.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import pliant
from side_by_side import parse_options

WIDTH = 64
BATCH = 16
LENGTHS = (5, 10, 25, 50, 100, 200)


def training_step(framework: Any) -> Callable[[Any, Any], Any]:
    """A step that trains a new RNN, written with `pliant` or with `torch`."""
    random = np.random.default_rng(0)
    shapes = ((WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH,))
    arrays = (random.uniform(-1, 1, shape).astype(np.float32) * WIDTH**-0.5 for shape in shapes)
    input_weight, hidden_weight, bias = (framework.tensor(array, requires_grad=True) for array in arrays)
    optimizer = framework.optim.SGD([input_weight, hidden_weight, bias], lr=0.01)

    def step(x: Any, target: Any) -> Any:
        optimizer.zero_grad()
        hidden = x.new_zeros(x.shape[0], WIDTH)
        outputs = []
        for t in range(x.shape[1]):
            hidden = framework.tanh(x[:, t] @ input_weight + hidden @ hidden_weight + bias)
            outputs.append(hidden)
        loss = (framework.stack(outputs, dim=1) - target).pow(2).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def main() -> None:
    """Print the median time of a step at each length."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=30)
    options = parse_options(parser, threads=1)
    steps = {torch: training_step(torch), pliant: pliant.compile(training_step(pliant))}

    random = np.random.default_rng(1)
    totals = dict.fromkeys(steps, 0.0)
    print(f"{'length':>6} {'PyTorch ms':>11} {'Pliant ms':>10} {'speed-up':>9}")
    for length in LENGTHS:
        arrays = random.standard_normal((2, BATCH, length, WIDTH), dtype=np.float32)
        seconds: dict[Any, list[float]] = {framework: [] for framework in steps}
        for _ in range(options.repeats):
            losses = []
            for framework, step in steps.items():
                inputs = [framework.tensor(array) for array in arrays]
                start = time.perf_counter()
                loss = step(*inputs)
                seconds[framework].append(time.perf_counter() - start)
                losses.append(loss.item())
            np.testing.assert_allclose(*losses, rtol=1e-4)
        medians = {framework: statistics.median(times) * 1e3 for framework, times in seconds.items()}
        totals = {framework: total + medians[framework] for framework, total in totals.items()}
        print(f"{length:6} {medians[torch]:11.3f} {medians[pliant]:10.3f} {medians[torch] / medians[pliant]:8.1f}x")
    print(f"{'all':>6} {totals[torch]:11.3f} {totals[pliant]:10.3f} {totals[torch] / totals[pliant]:8.1f}x")
    print(f"compiles: {steps[pliant].compile_count}, {pliant.stats().compile_seconds:.1f} s")


if __name__ == "__main__":
    main()
