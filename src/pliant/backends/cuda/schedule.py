"""How a program is cut up for very many threads, where each launch costs more than a small kernel does."""

from __future__ import annotations

from dataclasses import dataclass

from pliant.backends.cuda.device_function import WARP
from pliant.backends.cuda.kernels import arguments_of
from pliant.backends.cuda.routines import has_routine
from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Block, Kernel, Launch, Stage, Step
from pliant.compiler.launches import joined
from pliant.graph.ir import Node
from pliant.sizes.arithmetic import ceiling_divide, maximum
from pliant.sizes.expression import Extent, product

# A warp's share of a long reduction is at least this many elements, and a thread's at least this many rows.
_FEWEST_ELEMENTS, _FEWEST_ROWS = 1024, 32
# The most blocks that a first stage leaves for a warp, and for a thread, to combine.
_MOST_FOR_A_WARP, _MOST_FOR_A_THREAD = 4096, 256
# With this many results, a reduction fills the GPU in one stage.
_MANY_RESULTS = 1024
_MOST_STAGES = 16
# A kernel's parameters must fit 4,096 bytes.
_MOST_ARGUMENTS = 400


@dataclass(eq=False)
class SideBySide(Launch):
    """A launch of kernels that share nothing which one of them writes, as those of an optimizer's parameters."""


class GpuSchedule:
    """The GPU's answers to `compiler.schedule.Schedule`."""

    has_matrix_units = True

    def has_routine(self, node: Node) -> bool:
        return has_routine(node)

    def rows_per_block(self, shape: tuple[Extent, ...], axes: tuple[int, ...]) -> Extent | None:
        length, outer = shape[axes[0]], product(shape[: axes[0]])
        if not isinstance(outer, int) or outer >= _MANY_RESULTS:
            return None
        along = product(shape[axis] for axis in axes[1:])
        is_for_warps = all(axis in axes or size == 1 for axis, size in enumerate(shape) if axis > axes[0])
        fewest = _FEWEST_ELEMENTS if is_for_warps or len(axes) > 1 else _FEWEST_ROWS
        rows = max(fewest // max(along, 1), 1) if isinstance(along, int) else 1
        if isinstance(length, int) and length <= 4 * rows:
            return None
        return maximum(rows, ceiling_divide(length, _MOST_FOR_A_WARP if is_for_warps else _MOST_FOR_A_THREAD))

    def takes_epilogue(self, step: Contraction) -> bool:
        # A block has a tile of the result, and the epilogue of a ragged product may need whole rows.
        return not step.is_ragged

    def form_launches(self, block: Block) -> None:
        steps: list[Step] = []
        for merge in (_in_rows, _side_by_side):
            for step in block.steps:
                step = _launch_of(step) if isinstance(step, Kernel) else step
                last = steps[-1] if steps else None
                if isinstance(last, Launch) and isinstance(step, Launch) and (both := merge(last, step)):
                    steps[-1] = both
                else:
                    steps.append(step)
            block.steps, steps = steps, []


def _launch_of(kernel: Kernel) -> Launch:
    return Launch(kernel.extents[0], [Stage(kernel, 1)])


def _may_share(first: Launch, second: Launch) -> bool:
    kernels = [stage.kernel for stage in first.stages + second.stages]
    if len(kernels) > _MOST_STAGES or any(kernel.ordered for kernel in kernels):
        return False
    return len(arguments_of(*kernels)) <= _MOST_ARGUMENTS


def _in_rows(first: Launch, second: Launch) -> Launch | None:
    """A warp for each row is worth it around a reduction along the row, which has a warp for each row anyway."""
    both = joined(first, second) if _may_share(first, second) else None
    if both is None:
        return None
    if both.rows == 1:
        counts = (product(kernel.extents) for kernel, _ in both.stages)
        return both if all(isinstance(count, int) and count <= WARP for count in counts) else None
    return both if any(kernel.has_inner_loop and kernel.extents == (both.rows,) for kernel, _ in both.stages) else None


def _side_by_side(first: Launch, second: Launch) -> Launch | None:
    if (len(first.stages) > 1 and not isinstance(first, SideBySide)) or len(second.stages) > 1:
        return None
    for one, other in ((first, second), (second, first)):
        if not {buffer.home for buffer in one.writes}.isdisjoint(x.home for x in (*other.reads, *other.writes)):
            return None
    stages = [Stage(kernel, kernel.extents[0]) for kernel, _ in first.stages + second.stages]
    return SideBySide(1, stages) if _may_share(first, second) else None
