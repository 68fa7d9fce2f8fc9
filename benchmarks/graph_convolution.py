"""A training step of a two-layer graph convolution on a large random graph, beside eager PyTorch.

Both libraries run the same model on the same normalised adjacency matrix, in each sparse layout. The ratio that counts
is that of each library's faster layout.
"""

from __future__ import annotations

import argparse
import functools
import sys
import warnings
from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch

import pliant
from side_by_side import add_clock_option, copy_weights, parse_options
from timing import take_turns

LAYOUTS = ("coo", "csr")


def make_graph(options: argparse.Namespace) -> tuple[np.ndarray, ...]:
    """The edges with a loop at each node, their weights, and each node's features and class."""
    generator, nodes = np.random.default_rng(0), options.nodes
    edges = np.concatenate([generator.integers(nodes, size=(2, options.edges)), np.tile(np.arange(nodes), (2, 1))], 1)
    scales = np.bincount(edges[0]).astype(np.float32) ** -0.5
    features = generator.standard_normal((nodes, options.features), np.float32)
    return edges, scales[edges[0]] * scales[edges[1]], features, generator.integers(options.classes, size=nodes)


def make_layers(library: ModuleType, options: argparse.Namespace) -> object:
    """The two linear maps."""
    sizes = (options.features, options.hidden), (options.hidden, options.classes)
    return library.nn.ModuleList(library.nn.Linear(*pair) for pair in sizes)


def make_step(library: ModuleType, layers, graph: tuple[np.ndarray, ...], layout: str, wrap=None) -> Callable:
    """One step of Adam on the whole graph."""
    edges, weights, features, labels = map(library.from_numpy, graph)
    adjacency = library.sparse_coo_tensor(edges, weights, (len(labels), len(labels))).coalesce()
    optimizer = library.optim.Adam(layers.parameters(), lr=0.01)

    def step(adjacency, features, labels):
        optimizer.zero_grad()
        hidden = library.sparse.mm(adjacency, layers[0](features)).relu()
        loss = library.nn.functional.cross_entropy(library.sparse.mm(adjacency, layers[1](hidden)), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    adjacency = adjacency.to_sparse_csr() if layout == "csr" else adjacency
    return functools.partial(wrap(step) if wrap else step, adjacency, features, labels)


def main() -> None:
    """Print the time of a step in each library, mode and layout."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"nodes": 100_000, "edges": 1_000_000, "features": 64, "hidden": 64, "classes": 16}.items():
        parser.add_argument("--" + name, type=int, default=default)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--need", type=float, default=2.0, help="exit with 1 if compiled Pliant is not this much faster"
    )
    add_clock_option(parser)
    options = parse_options(parser)
    warnings.filterwarnings("ignore", "Sparse")
    graph, steps = make_graph(options), {}
    for layout in LAYOUTS:
        theirs = make_layers(torch, options)
        for name, wrap in (("Pliant, eager", None), ("Pliant, compiled", pliant.compile)):
            ours = make_layers(pliant, options)
            copy_weights(theirs, ours)
            steps[name, layout] = make_step(pliant, ours, graph, layout, wrap)
        steps["PyTorch, eager", layout] = make_step(torch, theirs, graph, layout)
        losses = [[step().item() for _ in range(3)] for (_, own), step in steps.items() if own == layout]
        np.testing.assert_allclose(losses[:-1], [losses[-1]] * 2, rtol=1e-4)
    times = dict(zip(steps, take_turns(list(steps.values()), options.rounds, options.clock)))
    best = {name: min(times[name, layout] for layout in LAYOUTS) for name, _ in steps}
    print(f"{'':18}{'COO':>10}{'CSR':>10}{'speed':>8}")
    for name, seconds in best.items():
        cells = "".join(f"{times[name, layout] * 1e3:7.0f} ms" for layout in LAYOUTS)
        print(f"{name:18}{cells}{best['PyTorch, eager'] / seconds:7.1f}x")
    sys.exit(int(best["PyTorch, eager"] < options.need * best["Pliant, compiled"]))


if __name__ == "__main__":
    main()
