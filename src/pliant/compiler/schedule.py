"""The choices that depend on the device. Each backend makes them, and the passes ask."""

from __future__ import annotations

from typing import Protocol

from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Block
from pliant.graph.ir import Node
from pliant.sizes.expression import Extent


class Schedule(Protocol):
    """How one kind of device wants a program cut up. No answer may change a result by more than rounding."""

    # Whether products are far faster than other arithmetic, most of all those of 16-bit floats.
    has_matrix_units: bool

    def has_routine(self, node: Node) -> bool:
        """Whether the device runs a primitive that has no element by itself, rather than through NumPy."""

    def rows_per_block(self, shape: tuple[Extent, ...], axes: tuple[int, ...]) -> Extent | None:
        """How much of the first of `axes` a reduction combines in a first stage, or `None` for a single stage."""

    def takes_epilogue(self, step: Contraction) -> bool:
        """Whether a product should run the elementwise kernel that follows it."""

    def form_launches(self, block: Block) -> None:
        """Replace every kernel of a block, whose loops are normalised, with a stage of some launch."""
