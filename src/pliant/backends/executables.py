"""What every backend makes of a graph, and the choice of the backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from pliant.backends.cpu.executable import Executable as CpuExecutable
from pliant.compiler.kernel_ir import Program
from pliant.core import arrays
from pliant.graph.ir import Graph


class Executable(Protocol):
    """The program for `graph`. `updates` maps an output's position to that of the input which it overwrites.

    Inputs are C-contiguous arrays of the graph's dtypes and ranks, and an updated input overlaps no other input.
    A call returns the other outputs, in order, as new contiguous arrays on the devices that the graph gives them. It
    raises `GuardMiss` if a guard fails, or if a requirement on the inputs' sizes alone does. A call that raises has
    changed nothing.
    """

    graph: Graph
    updates: dict[int, int]
    program: Program

    def __call__(self, arrays: Sequence[Any], sizes: Sequence[int] = ()) -> list[Any]: ...

    def describe(self) -> str:
        """The kernels and the memory plan, as text."""


def executable_for(graph: Graph, updates: Mapping[int, int] | None = None) -> Executable:
    """Compile a graph for the GPU if any of its values is there, and else for the CPU."""
    values = (value for each in (graph.inputs, *(node.outputs for node in graph.nodes)) for value in each)
    if not (arrays.gpu_in_use and any(value.on_gpu for value in values)):
        return CpuExecutable(graph, updates)
    # Few processes need this, and it takes a while to import.
    from pliant.backends.cuda.executable import Executable as GpuExecutable

    return GpuExecutable(graph, updates)
