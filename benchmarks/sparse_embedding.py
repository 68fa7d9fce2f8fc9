"""The time of a training step on an embedding table with `sparse=True`, as the table grows.

The step looks up uniformly random rows, which is the worst case for the caches. The larger table and its Adagrad
state take 1.3 GB.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from collections.abc import Callable

import pliant
from pliant import Tensor, nn, optim
from timing import seconds

SMALL, LARGE = 100_000, 10_000_000
BAGS, BAG_LENGTH = 512, 8


def make_step(
    table: nn.Embedding, optimizer_class: type[optim.Optimizer], mode: str
) -> Callable[[Tensor, Tensor], Tensor]:
    """A step of a click model: the sum of each bag's rows, and a small network on top."""
    head = nn.Sequential(nn.Linear(table.embedding_dim, 64), nn.ReLU(), nn.Linear(64, 1))
    optimizer = optimizer_class([*table.parameters(), *head.parameters()], lr=0.01)

    def model(bags: Tensor) -> Tensor:
        return head(table(bags).sum(1))

    forward = pliant.compile(model) if mode == "compiled model" else model

    def step(bags: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(forward(bags), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return pliant.compile(step) if mode == "compiled step" else step


def step_seconds(step: Callable[[Tensor, Tensor], Tensor], rows: int) -> float:
    """The median time of a step, each on a new batch."""
    batches = [(pliant.randint(rows, (BAGS, BAG_LENGTH)), pliant.rand(BAGS, 1).round()) for _ in range(30)]
    return statistics.median(seconds(functools.partial(step, *batch)) for batch in batches)


def main() -> None:
    """Print both times and their ratio for each optimizer and mode."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--within", type=float, default=2.0, help="exit with 1 if a ratio is above this")
    options = parser.parse_args()
    make_rows = functools.partial(pliant.full, fill_value=0.01)
    tables = [
        nn.Embedding.from_pretrained(make_rows((rows, options.width)), False, sparse=True) for rows in (SMALL, LARGE)
    ]
    print(f"{'':25}{SMALL:>12,} rows{LARGE:>12,} rows   ratio")
    ratios = []
    for optimizer_class in (optim.SGD, optim.Adagrad):
        for mode in ("eager", "compiled model", "compiled step"):
            steps = [make_step(table, optimizer_class, mode) for table in tables]
            # The tables take turns, so that a change in the machine's load meets both.
            rounds = [[step_seconds(step, rows) for step, rows in zip(steps, (SMALL, LARGE))] for _ in range(5)]
            small, large = map(statistics.median, zip(*rounds))
            ratios.append(large / small)
            print(
                f"{optimizer_class.__name__:10}{mode:15}{small * 1e3:14.2f} ms{large * 1e3:14.2f} ms{ratios[-1]:8.2f}"
            )
    sys.exit(int(max(ratios) > options.within))


if __name__ == "__main__":
    main()
