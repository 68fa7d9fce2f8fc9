"""A stable merge sort of the rows of a matrix, with a thread for each element.

To merge two sorted runs, each element finds by bisection how many of the other run go before it. A block does that in
shared memory for runs of up to its size, and each doubling after that is a launch.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from pliant.backends.cuda.device_function import WARP
from pliant.backends.cuda.expressions import ThreadEmitter
from pliant.backends.cuda.frame import DeviceKernel, Frame, Plan
from pliant.backends.cuda.kernels import arguments_of, bound
from pliant.backends.cuda.routines.elements import Elements
from pliant.backends.llvm import scalar_ops
from pliant.backends.llvm.builder import I32, I64, Value
from pliant.compiler.forms import listing_of
from pliant.compiler.kernel_ir import Buffer, Call, Kernel, Store, extent_of, loop_variable
from pliant.core import dtypes
from pliant.scalar import Scalar, cast, constant, select
from pliant.scalar.expression import bitcast, load
from pliant.sizes.expression import Extent, Symbol

_THREADS = 1024


def _merged_place(place: Value, key: Value, run: Value, length: Value, key_at: Callable[[Value], Value]) -> Value:
    """Where an element goes when runs of `run`, a power of two, are merged in pairs. There are `length` elements."""
    function = place.function
    is_second, other = place & run != 0, (place & -run) ^ run
    count, step = function.variable(function.constant(place.type, 0)), function.variable(run)
    available = function.minimum(length - other, run)
    with function.forever() as searching:
        probe = count.get() + step.get()
        # An element that has no place to probe looks at itself.
        found = key_at(function.select(probe <= available, other + probe - 1, place))
        goes_before = function.select(is_second, found <= key, found < key)
        count.set(function.select(goes_before & (probe <= available), probe, count.get()))
        step.set(step.get() >> 1)
        searching.break_if(step.get() == 0)
    return (place & ~run) + count.get()


class _Sort:
    """Fill each row of `order` with the first `count` positions of that row of `key`, a signed integer, in order."""

    def __init__(self, key: Scalar, index: tuple[Symbol, Symbol], order: Buffer, count: Extent) -> None:
        self._key, self._index, self._order, self._count = key, index, order, count
        self._shape = self._rows, self._length = extent_of(index[0]), extent_of(index[1])
        self._type = scalar_ops.memory_type(key.dtype)
        # A row has `width` threads: a power of two, or whole blocks.
        self._width, self._run = Symbol("width", 1), Symbol("run", 1)
        self._sizes = arguments_of(Kernel(index, (Store(order, count, key),)))
        key_type = dtypes.int32 if self._type == I32 else dtypes.int64
        self._copies = [(Buffer("keys", self._shape, key_type), Buffer("at", self._shape, dtypes.int64)) for _ in "ab"]
        self._kernels: dict[tuple[int | None, int | None], DeviceKernel] = {}

    def __call__(self, frame: Frame) -> None:
        rows, length = map(frame.size, self._shape)
        if not rows * frame.size(self._count):
            return
        if length <= _THREADS:
            width = 1 << (length - 1).bit_length()
            frame.assign({self._width: width, self._run: width})
            threads = min(max(1 << (rows * width - 1).bit_length(), WARP), max(width, _THREADS // 4))
            self._kernel(None, None).launch(frame, (-(-rows * width // threads), 1, 1), threads)
            return
        blocks = -(-length // _THREADS)
        merges = (blocks - 1).bit_length()
        places = [None, *(number % 2 for number in range(merges)), None]
        with frame.scratch(*self._copies[0], *(self._copies[1] if merges > 1 else ())):
            for number, (source, target) in enumerate(itertools.pairwise(places)):
                frame.assign({self._width: blocks * _THREADS, self._run: _THREADS << max(number - 1, 0)})
                self._kernel(source, target).launch(frame, (rows * blocks, 1, 1))

    def _kernel(self, source: int | None, target: int | None) -> DeviceKernel:
        """The launch from one of the copies, or from the input, to another, or to the result."""
        if (source, target) not in self._kernels:
            sources, targets = (() if copy is None else self._copies[copy] for copy in (source, target))
            arguments = [*self._sizes, self._width, self._run, *sources, *targets]
            form = listing_of((arguments, self._key, self._index, self._order, self._count, sources, targets))
            self._kernels[source, target] = DeviceKernel(
                f"sort\n{form}", arguments, lambda emitter: self._write(emitter, sources, targets), _THREADS
            )
        return self._kernels[source, target]

    def _write(self, emitter: ThreadEmitter, sources: Sequence[Buffer], targets: Sequence[Buffer]) -> None:
        function = emitter.function
        row, place = emitter.coordinates(function.thread_in_grid(), (self._rows, self._width))
        rows, length, count = map(emitter.size, (*self._shape, self._count))
        is_real, run = (row < rows) & (place < length), emitter.size(self._run)

        def entry(buffer: Buffer, place: Value) -> Value:
            return function.offset(
                emitter.pointer_of(buffer), row * length + place, scalar_ops.memory_type(buffer.dtype.numpy)
            )

        if sources:
            with function.when(~is_real):
                function.return_()
            key, position = (
                function.load(self._type, entry(sources[0], place)),
                function.load(I64, entry(sources[1], place)),
            )
            place = _merged_place(place, key, run, length, lambda at: function.load(self._type, entry(sources[0], at)))
        else:
            # Padding has the largest key, and the sort is stable, so it stays at the end.
            padded = function.variable(scalar_ops.identity(function, "minimum", self._key.dtype))
            with function.when(is_real), bound(emitter, self._index, (row, place)):
                padded.set(emitter.scalar(self._key))
            key, position = padded.get(), place
            place += function.cast(self._moved_in_block(emitter, key, function.cast(run, I32)), I64)
        if targets:
            with function.when(is_real):
                function.store(key, entry(targets[0], place))
                function.store(position, entry(targets[1], place))
        else:
            with function.when(is_real & (place < count)):
                function.store(position, function.offset(emitter.pointer_of(self._order), row * count + place, I64))

    def _moved_in_block(self, emitter: ThreadEmitter, key: Value, longest: Value) -> Value:
        """How far a thread's key moves when each `longest` of the block's are sorted. It stays with its thread."""
        function = emitter.function
        keys, thread = function.shared(_THREADS * self._type.bytes), function.special("tid.x", I32)
        place, run, threads = (
            function.variable(thread),
            function.variable(thread * 0 + 1),
            function.special("ntid.x", I32),
        )

        def key_at(at: Value) -> Value:
            return function.load(self._type, function.offset(keys, at, self._type))

        with function.forever() as doubling:
            doubling.break_if(run.get() >= longest)
            function.store(key, function.offset(keys, place.get(), self._type))
            function.barrier()
            place.set(_merged_place(place.get(), key, run.get(), threads, key_at))
            function.barrier()
            run.set(run.get() * 2)
        return place.get() - thread


def _ordered(value: Scalar) -> Scalar:
    """A signed integer that sorts as `value` should: the zeros equal, and NaN after every number."""
    is_wide = value.dtype.itemsize == 8
    integer = (dtypes.int64 if is_wide else dtypes.int32).numpy
    largest = 2 ** (8 * integer.itemsize - 1) - 1
    if value.dtype.kind in "biu":
        is_too_large = value.dtype.kind == "u" and value.dtype.itemsize == integer.itemsize
        return bitcast(value, integer) ^ ~largest if is_too_large else cast(value, integer)
    value = value if is_wide else cast(value, dtypes.float32.numpy)
    bits = bitcast(value, integer)
    return select(value.differs(value), constant(largest, integer), select(bits < 0, -(bits & largest), bits))


def plan_argsort(keys: Buffer, order: Buffer, length: Extent) -> Plan:
    """Fill `order` with the positions of `length` int64 keys, from the least key to the greatest."""
    index = loop_variable("r", 1), loop_variable("i", length)
    return _Sort(load(keys, index[1], keys.dtype.numpy), index, order, length)


def plan_argsort_call(call: Call) -> Plan:
    """The primitive `argsort`."""
    (matrix,), (result,) = call.operands, call.results
    index = loop_variable("r", matrix.shape[0]), loop_variable("i", matrix.shape[1])
    key = _ordered(Elements(matrix)[index])
    return _Sort(~key if call.node.params["descending"] else key, index, result.buffer, result.shape[1])
