"""Plain products. The sizes of each call choose how: by tiles of one of two sizes, or by a sum for each element.

A long sum with few results, as the gradient of a weight is, would leave the GPU idle. It is cut into parts that are
products of their own, and a second launch adds those up.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from pliant.backends.cuda import switches
from pliant.backends.cuda.contractions.multipliers import Sums, method_for
from pliant.backends.cuda.contractions.tasks import arguments_of_contraction, count_blocks, each_task
from pliant.backends.cuda.contractions.tiles import Layout, Operand, Tile, each_element
from pliant.backends.cuda.device_function import WARP
from pliant.backends.cuda.expressions import ThreadEmitter
from pliant.backends.cuda.frame import DeviceKernel, Frame, Plan
from pliant.backends.cuda.kernels import bound, plan_kernel
from pliant.backends.llvm.builder import I32, Value
from pliant.compiler.contraction import Contraction
from pliant.compiler.forms import form_of
from pliant.compiler.kernel_ir import Buffer, Kernel, Store, extent_of, loop_variable
from pliant.compiler.loops import normalize_loops
from pliant.scalar.expression import load, reduce_over, substitute_in
from pliant.sizes.arithmetic import ceiling_divide, flatten_index, minimum
from pliant.sizes.expression import Symbol, product, stride_of


class Shape(NamedTuple):
    """A block's square of results, and each warp's part of that."""

    side: int
    warp_rows: int
    warp_columns: int

    @property
    def threads(self) -> int:
        """The threads of a block."""
        return WARP * self.side**2 // (self.warp_rows * self.warp_columns)


SMALL, LARGE = Shape(64, 32, 32), Shape(128, 64, 32)
# The depth of the operands' tiles.
_DEPTH_BYTES = 64
# A thinner or smaller result would leave a tile nearly empty.
_FEWEST_LINES, _FEWEST_RESULTS = 3, 128
_SHORTEST_PART = 512
# The tasks that keep a large GPU busy. It is fixed so that the order of a sum depends on sizes alone.
_ENOUGH_TASKS = 256


class _Tiled:
    """The kernel that gives each block a square. If the product `is_transient`, only the epilogue sees it."""

    def __init__(self, step: Contraction, shape: Shape, allows_tf32: bool, is_transient: bool = False) -> None:
        self._is_transient = is_transient
        self._step, self._shape, (self._product,) = step, shape, step.products
        _, address, depth, left, right, _, _ = self._product
        self._method = method = method_for(left, right, step.variables, allows_tf32, splits=False)
        self._operands = Operand(method.left, step.row, depth), Operand(method.right, step.column, depth)
        self._layouts = [each.layout(shape.side, _DEPTH_BYTES // each.value.dtype.itemsize) for each in self._operands]
        is_transposed = stride_of(address, step.row) == 1 != stride_of(address, step.column)
        self._result = Layout(method.total, shape.side, shape.side, not is_transposed)
        self._counts = [ceiling_divide(extent_of(each), shape.side) for each in (step.row, step.column)]
        arguments = arguments_of_contraction(step)
        forms = (form_of(each, arguments) for each in (step, step.epilogue) if each is not None)
        form = "\n".join([f"product {shape} {method.name} {step.is_ragged} {is_transient}", *forms])
        shared_bytes = max(sum(layout.bytes for layout in self._layouts), self._result.bytes)
        self._code = DeviceKernel(form, arguments, self._write, shape.threads, shared_bytes)

    def __call__(self, frame: Frame) -> None:
        guess = 4 * frame.size(self._product.buffer.length) // self._shape.side**2
        self._code.launch(frame, (count_blocks(frame, self._step, product(self._counts), guess), 1, 1))

    def _write(self, emitter: ThreadEmitter) -> None:
        function, step, shape = emitter.function, self._step, self._shape
        function.prefer_registers()
        memory, warp = function.shared(), function.special("tid.x", I32) // WARP
        down, across = divmod(warp, shape.side // shape.warp_columns)
        own = down * shape.warp_rows, across * shape.warp_columns
        with each_task(emitter, step, product(self._counts)) as number:
            first_row, first_column = (x * shape.side for x in emitter.coordinates(number, self._counts))
            emitter.hoist([self._product.left, self._product.right], [step.row, step.column, self._product.depth])
            sums = Sums(function, self._method.total, shape.warp_rows, shape.warp_columns)
            self._multiply(emitter, memory, sums, (first_row, first_column), own)
            # Going through shared memory lets neighbouring threads store neighbours, and the epilogue be written once.
            result = Tile(self._result, memory)
            sums.store(result.from_element(*own))
            function.barrier()
            with each_element(emitter, result, (step.row, step.column), (first_row, first_column), shape.threads) as x:
                self._finish(emitter, functools.reduce(Value.__mul__, map(emitter.scalar, self._method.scales), x))

    def _multiply(
        self, emitter: ThreadEmitter, memory: Value, sums: Sums, corner: tuple[Value, Value], own: tuple[Value, Value]
    ) -> None:
        """Each pass fetches the next tiles into registers, and multiplies the present ones while those arrive."""
        function, threads, depth = emitter.function, self._shape.threads, self._layouts[0].depth
        tiles = Tile(self._layouts[0], memory), Tile(self._layouts[1], function.offset(memory, self._layouts[0].bytes))
        numbers = [function.special("tid.x", I32) + done for done in range(0, self._layouts[0].chunk_count, threads)]
        with function.loop(0, emitter.size(extent_of(self._product.depth)) + depth, depth) as start, emitter.scope():
            chunks = [
                (tile, operand.fetch(emitter, tile.layout, (first, start), number), number)
                for tile, operand, first in zip(tiles, self._operands, corner)
                for number in numbers
            ]
            with function.when(start > 0):
                left, right = (tile.from_element(first) for tile, first in zip(tiles, own))
                self._method.multiplier.accumulate(sums, left, right, depth)
            function.barrier()
            for tile, chunk, number in chunks:
                tile.put(chunk, number)
            function.barrier()

    def _finish(self, emitter: ThreadEmitter, value: Value) -> None:
        step, result = self._step, self._product.element
        epilogue = step.epilogue
        if not self._is_transient:
            emitter.store(result.buffer, result.address, result.dtype, value)
        if epilogue is not None:
            rows = (*step.groups, step.row)
            index = emitter.size(flatten_index(rows, [*map(extent_of, rows)])), emitter.size(step.column)
            with bound(emitter, epilogue.variables, index):
                for read in epilogue.loads:
                    if read.buffer is result.buffer:
                        emitter.know(read, value)
                emitter.store_all(epilogue.stores)


def _then_epilogue(step: Contraction, store: Store, variables: tuple[Symbol, ...]) -> Plan:
    kernels = [Kernel(variables, (store,), step.location), *([step.epilogue] if step.epilogue else [])]
    plans = [plan_kernel(normalize_loops(kernel)) for kernel in kernels]

    def run(frame: Frame) -> None:
        for plan in plans:
            plan(frame)

    return run


class _Dense:
    """The plans of a dense product, each made when a call first needs it."""

    def __init__(self, step: Contraction, released: Collection[Buffer]) -> None:
        self._step, (self._product,) = step, step.products
        overwritten = step.epilogue.writes if step.epilogue else ()
        self._is_transient = self._product.buffer.home in {buffer.home for buffer in (*released, *overwritten)}
        self._sizes = product(map(extent_of, step.groups)), extent_of(step.row), extent_of(step.column)
        self._part_length = Symbol("part", 1)
        self._plans: dict[tuple[Shape | None, bool, bool], Plan] = {}

    def __call__(self, frame: Frame) -> None:
        groups, rows, columns = map(frame.size, self._sizes)
        if not groups * rows * columns:
            return
        shape: Shape | None
        if min(rows, columns) < _FEWEST_LINES or rows * columns < _FEWEST_RESULTS:
            shape, tasks = None, -(-groups * rows * columns // WARP)
        else:
            fills = min(rows, columns) > SMALL.side and 2 * groups * rows * columns >= _ENOUGH_TASKS * LARGE.side**2
            shape = LARGE if fills and self._product.left.dtype.itemsize < 8 else SMALL
            tasks = groups * -(-rows // shape.side) * -(-columns // shape.side)
        depth = frame.size(extent_of(self._product.depth))
        parts = min(_ENOUGH_TASKS // tasks, depth // _SHORTEST_PART)
        if parts > 1:
            frame.assign({self._part_length: -(-depth // (parts * WARP)) * WARP})
        key = shape, parts > 1, switches.allows_tf32()
        if key not in self._plans:
            self._plans[key] = (self._in_parts if parts > 1 else self._whole)(self._step, shape, key[-1])
        self._plans[key](frame)

    def _whole(self, step: Contraction, shape: Shape | None, allows_tf32: bool) -> Plan:
        if shape is not None:
            return _Tiled(step, shape, allows_tf32, self._is_transient and step.epilogue is not None)
        ((buffer, address, depth, left, right, _, _),) = step.products
        store = Store(buffer, address, reduce_over("add", depth, left * right))
        return _then_epilogue(step, store, (*step.groups, step.row, step.column))

    def _in_parts(self, step: Contraction, shape: Shape | None, allows_tf32: bool) -> Plan:
        (buffer, address, depth, left, right, _, _), length = self._product, self._part_length
        count = ceiling_divide(extent_of(depth), length)
        part, added, index = loop_variable("p", count), loop_variable("r", count), loop_variable("i", buffer.length)
        within = loop_variable("k", minimum(length, extent_of(depth) - part * length))
        left, right = substitute_in([left, right], {depth: part * length + within})
        parts = Buffer("parts", (count, buffer.length), buffer.dtype)
        each = self._product._replace(
            buffer=parts, address=part * buffer.length + address, depth=within, left=left, right=right
        )
        multiply = self._whole(
            replace(step, groups=(part, *step.groups), products=(each,), epilogue=None), shape, allows_tf32
        )
        total = reduce_over("add", added, load(parts, added * buffer.length + index, left.dtype))
        add = _then_epilogue(step, Store(buffer, index, total), (index,))

        def run(frame: Frame) -> None:
            with frame.scratch(parts):
                multiply(frame)
                add(frame)

        return run


def plan_product(step: Contraction, released: Collection[Buffer]) -> Plan:
    """The launches of a contraction without a chain."""
    if not step.is_ragged:
        return _Dense(step, released)
    (result,), tiled = step.results, functools.cache(functools.partial(_Tiled, step, SMALL))

    def run(frame: Frame) -> None:
        frame.driver.fill(frame.values[result.home], 0, frame.size(result.length) * result.dtype.itemsize)
        tiled(switches.allows_tf32())(frame)

    return run
