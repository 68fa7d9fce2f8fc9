"""The time of `pliant.jagged.ops`, forward and backward, eager and compiled, and beside FBGEMM if that is installed.

Row lengths are log-normal and at most 256, and one row in twenty is empty. FBGEMM's package is `fbgemm-gpu-cpu`.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import statistics
import warnings
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

import pliant
from timing import median_seconds, settle

# Each operator's arguments. Capitals spell the shape of a float tensor: total, batch, longest row and width.
ARGUMENTS = {
    "jagged_to_padded_dense": "TD levels max_lengths",
    "dense_to_jagged": "BLD levels",
    "jagged_dense_elementwise_add": "TD levels BLD",
    "jagged_dense_dense_elementwise_add_jagged_output": "TD levels BLD BLD",
    "jagged_dense_elementwise_mul": "TD levels BLD",
    "batched_dense_vec_jagged_2d_mul": "BL TD offsets",
    "jagged_softmax": "TD offsets longest",
    "jagged_jagged_bmm": "TD TD offsets longest",
    "jagged_dense_bmm": "TD offsets BDD longest",
    "jagged_index_select": "TD lengths rows",
}


def make_arguments(library: ModuleType, name: str, options: argparse.Namespace) -> list[Any]:
    """The arguments of an operator. They hold the same numbers in every library."""
    rng, rows = np.random.default_rng(options.seed), options.rows
    lengths = np.where(rng.random(rows) < 0.05, 0, rng.lognormal(3.3, 1.0, rows).clip(max=256)).astype(np.int64)
    sizes = {"T": lengths.sum(), "B": rows, "L": int(lengths.max()), "D": options.width}
    offsets = library.from_numpy(np.cumsum([0, *lengths]))
    named = SimpleNamespace(
        offsets=offsets,
        levels=[offsets],
        lengths=library.from_numpy(lengths),
        longest=sizes["L"],
        max_lengths=[sizes["L"]],
        rows=library.from_numpy(rng.integers(rows, size=rows)),
    )

    def operand(shape: str) -> Any:
        return library.from_numpy(rng.standard_normal([sizes[axis] for axis in shape], np.float32)).requires_grad_()

    return [operand(word) if word.isupper() else getattr(named, word) for word in ARGUMENTS[name].split()]


def with_backward(library: ModuleType, operators: Any, name: str) -> Callable[..., Any]:
    """A function that gives an operator's first result and the gradients of its float operands."""

    def run(*arguments: Any) -> Any:
        result = getattr(operators, name)(*arguments)
        result = result if isinstance(result, library.Tensor) else result[0]
        operands = [argument for argument, word in zip(arguments, ARGUMENTS[name].split()) if word.isupper()]
        return result.detach(), *library.autograd.grad(result, operands, result.detach())

    return run


def milliseconds(function: Callable[..., Any], arguments: list[Any]) -> float:
    """The median time of a call, after another library's threads have stopped spinning."""
    settle()
    return median_seconds(lambda: function(*arguments), calls=9) * 1e3


def main() -> None:
    """Print a line for each operator."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    has_peer = importlib.util.find_spec("fbgemm_gpu") is not None
    if has_peer:
        torch, _ = (importlib.import_module(module) for module in ("torch", "fbgemm_gpu"))
        warnings.filterwarnings("ignore", ".*an autograd kernel was not registered")
    print(f"{'milliseconds':50}{'eager':>9}{'compiled':>10}" + f"{'FBGEMM':>9}{'ratio':>8}" * has_peer)
    ratios = []
    for name in ARGUMENTS:
        eager, arguments = with_backward(pliant, pliant.jagged.ops, name), make_arguments(pliant, name, options)
        compiled = pliant.compile(eager)
        own = milliseconds(compiled, arguments)
        line = f"{name:50}{milliseconds(eager, arguments):9.2f}{own:10.2f}"
        if has_peer:
            peer, peer_arguments = with_backward(torch, torch.ops.fbgemm, name), make_arguments(torch, name, options)
            for got, expected in zip(compiled(*arguments), peer(*peer_arguments), strict=True):
                np.testing.assert_allclose(got.numpy(), expected.numpy(), 1e-3, 1e-5 * float(expected.abs().max()))
            theirs = milliseconds(peer, peer_arguments)
            ratios.append(theirs / own)
            line += f"{theirs:9.2f}{ratios[-1]:8.2f}"
        print(line)
    if ratios:
        print(f"FBGEMM's time over the compiled time, geometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
