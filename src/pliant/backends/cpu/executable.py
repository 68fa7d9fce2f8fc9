"""A graph, ready to be called on NumPy arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from pliant.graph.interpreter import interpret
from pliant.graph.ir import Graph


class Executable:
    """The program for `graph`. `updates` maps an output's position to that of the input which it overwrites.

    Inputs are C-contiguous arrays of the graph's dtypes and ranks, and an updated input overlaps no other input.
    A call returns the other outputs, in order, as new contiguous arrays. It raises `GuardMiss` if a guard fails, or
    if a requirement on the inputs' sizes alone does. A call that raises has changed nothing.
    """

    def __init__(self, graph: Graph, updates: Mapping[int, int] | None = None) -> None:
        self.graph = graph
        self.updates = dict(updates or {})

    def __call__(self, arrays: Sequence[np.ndarray], sizes: Sequence[int] = ()) -> list[np.ndarray]:
        outputs = [np.array(output, order="C") for output in interpret(self.graph, arrays, sizes)]
        for position, target in self.updates.items():
            np.copyto(arrays[target], outputs[position])
        return [output for position, output in enumerate(outputs) if position not in self.updates]

    def describe(self) -> str:
        """The kernels and the memory plan, as text."""
        return ""
