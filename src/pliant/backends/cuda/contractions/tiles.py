"""Tiles in shared memory. A tile has lines, which are rows or columns of a product, and a depth that is summed over.

It lies in whichever order its formula walks through global memory, so filling it never transposes. What is beyond an
operand's edge holds zeros.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from pliant.backends.cuda.expressions import ThreadEmitter
from pliant.backends.llvm.builder import I1, I32, I64, VOID, Type, Value
from pliant.backends.llvm.scalar_ops import memory_type
from pliant.compiler.kernel_ir import extent_of
from pliant.scalar.expression import Scalar, walk
from pliant.sizes.expression import Symbol, stride_of

# The widest access of one thread.
CHUNK_BYTES = 16


class Layout(NamedTuple):
    """The shape of a tile. If it `is_along_depth`, the elements of a line are neighbours."""

    element: Type
    lines: int
    depth: int
    is_along_depth: bool

    @property
    def run(self) -> int:
        """How many elements lie side by side."""
        return self.depth if self.is_along_depth else self.lines

    @property
    def stride(self) -> int:
        """The elements from one run to the next. The padding spreads what a warp reads at once over all banks."""
        return self.run + (4 if self.element.bytes == 8 or (self.element.bytes == 4 and self.is_along_depth) else 8)

    @property
    def bytes(self) -> int:
        """The shared memory that it takes, a multiple of `CHUNK_BYTES`."""
        return self.lines * self.depth // self.run * self.stride * self.element.bytes

    @property
    def chunk(self) -> Type:
        """What one thread fills at a time."""
        return self.element.vector(CHUNK_BYTES // self.element.bytes)

    @property
    def chunk_count(self) -> int:
        """How many of those there are."""
        return self.lines * self.depth // self.chunk.lanes


class Tile(NamedTuple):
    """A layout at an address."""

    layout: Layout
    data: Value

    def at(self, line: Value | int, depth: Value | int) -> Value:
        """Where an element lies. Indices have 32 bits."""
        outer, inner = (line, depth) if self.layout.is_along_depth else (depth, line)
        return self.data.function.offset(self.data, outer * self.layout.stride + inner, self.layout.element)

    def from_element(self, line: Value | int, depth: Value | int = 0) -> Tile:
        """The part from this element on."""
        return self._replace(data=self.at(line, depth))

    def load(self, line: Value | int, depth: Value | int, count: int = 1) -> Value:
        """`count` neighbouring elements, from a multiple of `count` on."""
        return load_aligned(self.layout.element.vector(count), self.at(line, depth))

    def store(self, value: Value, line: Value | int, depth: Value | int) -> None:
        """The counterpart of `load`."""
        self.data.function.emit(VOID, f"store {value}, {self.at(line, depth)}, align {_alignment(value.type)}")

    def put(self, chunk: Value, number: Value) -> None:
        """Store what `Operand.fetch` gave."""
        outer, inner = _place(self.layout, number)
        self.store(chunk, *((outer, inner) if self.layout.is_along_depth else (inner, outer)))


def _alignment(type: Type) -> int:
    return min(type.bytes * type.lanes, CHUNK_BYTES)


def load_aligned(type: Type, pointer: Value) -> Value:
    """Load a vector in as few instructions as there can be."""
    return pointer.function.emit(type, f"load {type}, {pointer}, align {_alignment(type)}")


def vector_of(elements: list[Value]) -> Value:
    """Values as the lanes of one."""
    function = elements[0].function
    vector = function.splat(elements[0], len(elements))
    for lane, element in enumerate(elements[1:], 1):
        vector = function.insert(vector, lane, element)
    return vector


def _place(layout: Layout, number: Value) -> tuple[Value, Value]:
    """The run that a chunk is in, and where in that it starts."""
    per_run = layout.run // layout.chunk.lanes
    return number >> (per_run.bit_length() - 1), (number & (per_run - 1)) * layout.chunk.lanes


def _streams(value: Scalar, variable: Symbol) -> list[Scalar]:
    """The loads that walk through memory as `variable` counts, and that each element of `value` makes once."""
    nodes = walk(value)
    if any(node.variable is not None for node in nodes):
        return []
    return [x for x in nodes if x.op == "load" and x.dtype.kind != "b" and stride_of(x.address, variable) == 1]


class Operand(NamedTuple):
    """A formula of the variables `line` and `depth`."""

    value: Scalar
    line: Symbol
    depth: Symbol

    def layout(self, lines: int, depth: int) -> Layout:
        """How its tiles of this size lie."""
        is_along_depth = len(_streams(self.value, self.depth)) >= len(_streams(self.value, self.line))
        return Layout(memory_type(self.value.dtype), lines, depth, is_along_depth)

    def fetch(self, emitter: ThreadEmitter, layout: Layout, corner: tuple[Value, Value], number: Value) -> Value:
        """Chunk `number` of the tile whose first line and depth are `corner`."""
        function, lanes, order = emitter.function, layout.chunk.lanes, 1 if layout.is_along_depth else -1
        across, along = (self.line, self.depth)[::order]
        run, first = (start + function.cast(x, I64) for start, x in zip(corner[::order], _place(layout, number)))
        length, result = emitter.size(extent_of(along)), function.variable(function.constant(layout.chunk, 0))
        with function.when((run < emitter.size(extent_of(across))) & (first < length)), emitter.scope(across, run):
            emitter.hoist([self.value], [along])
            # Sizes cannot prove alignment, and the offsets of ragged rows are known only here.
            is_whole, pointers = first + lanes <= length, {}
            with emitter.scope(along, first):
                for stream in _streams(self.value, along):
                    pointers[stream] = emitter.pointer(stream.buffer, stream.address, stream.dtype)
                    alignment = _alignment(memory_type(stream.dtype).vector(lanes))
                    is_whole &= function.cast(pointers[stream], I64) & (alignment - 1) == 0
            with function.when(is_whole if pointers else function.constant(I1, 0)):
                vectors = {x: load_aligned(memory_type(x.dtype).vector(lanes), at) for x, at in pointers.items()}
                elements = []
                for lane in range(lanes):
                    with emitter.scope(along, first + lane):
                        for stream, vector in vectors.items():
                            emitter.know(stream, function.extract(vector, lane))
                        elements.append(emitter.scalar(self.value))
                result.set(vector_of(elements))
            with function.otherwise():
                elements = []
                for lane in range(lanes):
                    with emitter.scope(along, function.minimum(first + lane, length - 1)):
                        elements.append(function.select(first + lane < length, emitter.scalar(self.value), 0))
                result.set(vector_of(elements))
        return result.get()

    def fill(self, emitter: ThreadEmitter, tile: Tile, corner: tuple[Value, Value], threads: int) -> None:
        """Let the block's threads fill a tile."""
        function = emitter.function
        with function.loop(function.special("tid.x", I32), tile.layout.chunk_count, threads) as number, emitter.scope():
            tile.put(self.fetch(emitter, tile.layout, corner, number), number)


@contextlib.contextmanager
def each_element(
    emitter: ThreadEmitter, tile: Tile, variables: tuple[Symbol, Symbol], corner: tuple[Value, Value], threads: int
) -> Iterator[Value]:
    """Share out the elements of a tile that are in range, neighbours to neighbouring threads, and yield each."""
    function, layout, order = emitter.function, tile.layout, 1 if tile.layout.is_along_depth else -1
    (across, along), (first_run, start) = variables[::order], corner[::order]
    thread = function.special("tid.x", I32)
    width = min(layout.run, threads)
    runs = function.minimum(emitter.size(extent_of(across)) - first_run, layout.lines * layout.depth // layout.run)
    length = function.minimum(emitter.size(extent_of(along)) - start, layout.run)
    with (
        function.loop(thread & (width - 1), function.cast(length, I32), width) as place,
        emitter.scope(along, start + function.cast(place, I64)),
        function.loop(thread >> (width.bit_length() - 1), function.cast(runs, I32), threads // width) as run,
        emitter.scope(across, first_run + function.cast(run, I64)),
    ):
        yield tile.load(run, place) if layout.is_along_depth else tile.load(place, run)
