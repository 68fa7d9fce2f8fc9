"""Deal tasks to blocks. A task is one tile of one group, and a block takes every so many.

Only the GPU knows how many tiles the groups of a ragged domain have. Each warp counts them as it goes, 32 groups at a
time, which takes no launch and no memory of its own. So the grid is only a guess, on which no result depends.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pliant.backends.cuda.device_function import WARP
from pliant.backends.cuda.expressions import ThreadEmitter
from pliant.backends.cuda.frame import Frame
from pliant.backends.cuda.kernels import arguments_of, bound
from pliant.backends.llvm.builder import I32, I64, Value
from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Buffer, extent_of
from pliant.sizes.expression import Extent, Symbol, oldest_first, product

_MOST_BLOCKS = 1 << 20
_BLOCKS_PER_MULTIPROCESSOR = 4
# Every block counts through all groups, so with many groups there should be no more blocks than run at once.
_MOST_COUNTING = 1 << 20


def arguments_of_contraction(step: Contraction) -> list[Buffer | Symbol]:
    """The buffers and the sizes that a step uses."""
    own: list[Buffer | Symbol] = [*step.results, *step.operands, *oldest_first(step.symbols)]
    return list(dict.fromkeys([*own, *(arguments_of(step.epilogue) if step.epilogue else ())]))


def resident_blocks(frame: Frame) -> int:
    """About as many blocks as the GPU runs at once."""
    return _BLOCKS_PER_MULTIPROCESSOR * frame.driver.properties.multiprocessors


def count_blocks(frame: Frame, step: Contraction, tiles: Extent, guess: int) -> int:
    """How many blocks to launch if a group has `tiles`. A ragged step has about `guess` whole tiles in all."""
    groups = frame.size(product(map(extent_of, step.groups)))
    if not step.is_ragged:
        return min(groups * frame.size(tiles), _MOST_BLOCKS)
    most = max(resident_blocks(frame), _MOST_COUNTING // max(frame.size(extent_of(step.groups[0])), WARP))
    return min(groups + guess, most) if groups else 0


@contextlib.contextmanager
def each_task(emitter: ThreadEmitter, step: Contraction, tiles: Extent) -> Iterator[Value]:
    """Run the body for each of the block's tasks, with the groups bound. Yields the tile's number in its group."""
    function, extents = emitter.function, list(map(extent_of, step.groups))
    if not step.is_ragged:
        count = emitter.size(product(extents) * tiles)
        with function.loop(function.special("ctaid.x"), count, function.special("nctaid.x")) as task, emitter.scope():
            *groups, tile = emitter.coordinates(task, [*extents, tiles])
            with bound(emitter, step.groups, groups):
                yield tile
        return
    with _each_ragged_task(emitter, step.groups[0], tiles * product(extents[1:])) as within:
        tile, *heads = emitter.coordinates(within, [tiles, *extents[1:]])
        with bound(emitter, step.groups[1:], heads):
            yield tile


@contextlib.contextmanager
def _each_ragged_task(emitter: ThreadEmitter, group: Symbol, tasks: Extent) -> Iterator[Value]:
    function, groups = emitter.function, emitter.size(extent_of(group))
    lane, blocks = function.special("tid.x") & (WARP - 1), function.special("nctaid.x")
    # The block's next task, counted from the first of the current 32 groups.
    task = function.variable(function.special("ctaid.x"))
    with function.loop(0, groups, WARP) as first:
        with emitter.scope(group, function.minimum(first + lane, groups - 1)):
            count = end = function.select(first + lane < groups, emitter.size(tasks), 0)
        for distance in (1, 2, 4, 8, 16):
            end += function.select(lane >= distance, function.exchange("up", end, distance), 0)
        start, total = end - count, function.exchange("idx", end, WARP - 1)
        with function.forever() as taking:
            taking.break_if(task.get() >= total)
            finished = function.call("llvm.nvvm.vote.ballot.sync", I32, function.constant(I32, -1), end <= task.get())
            found = function.intrinsic("ctpop", finished)
            with emitter.scope(group, first + function.cast(found, I64)):
                yield task.get() - function.exchange("idx", start, found)
            task.set(task.get() + blocks)
        task.set(task.get() - total)
