"""Updates whose iterations may store to the same address, as a scatter's do.

Atomic additions would arrive in any order, and so give other bits on every run. Instead the iterations are sorted by
their destination, and one thread combines all those of a destination, in their own order: the CPU's.
"""

from __future__ import annotations

import functools

from pliant.backends.cuda.driver import OutOfMemoryError
from pliant.backends.cuda.expressions import ThreadEmitter
from pliant.backends.cuda.frame import DeviceKernel, Frame, Plan
from pliant.backends.cuda.kernels import arguments_of, bound, plan_kernel
from pliant.backends.cuda.routines.sorting import plan_argsort
from pliant.backends.llvm import scalar_ops
from pliant.backends.llvm.builder import I64, Value
from pliant.compiler.forms import form_of
from pliant.compiler.kernel_ir import Buffer, Kernel, Store, extent_of
from pliant.core import dtypes
from pliant.scalar.expression import from_size, load
from pliant.sizes.arithmetic import flatten_index, substitute
from pliant.sizes.expression import Symbol, product, stride_of, symbols_of

# Up to this many iterations in a thread cost less than a sort.
_LONGEST_IN_ORDER = 64


def plan_scatter(kernel: Kernel) -> Plan:
    """Either way gives the same bits."""
    in_order, by_destination = plan_kernel(kernel), functools.cache(lambda: _ByDestination(kernel))
    length = product(extent_of(variable) for variable in kernel.variables if variable in kernel.ordered)

    def run(frame: Frame) -> None:
        if frame.size(length) <= _LONGEST_IN_ORDER or not all(map(frame.size, kernel.extents)):
            in_order(frame)
            return
        try:
            by_destination()(frame)
        except OutOfMemoryError:
            # Other inputs may have been written already, so this step must not fail.
            in_order(frame)

    return run


class _ByDestination:
    """A variable that only moves the address by a fixed stride is *free*. The others number the *entries*."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._free = [variable for variable in kernel.variables if self._is_free(variable)]
        self._sorted = [variable for variable in kernel.variables if variable not in self._free]
        shape = tuple(map(extent_of, self._sorted))
        self._entries = product(shape)
        self._keys, self._order = (Buffer(name, (self._entries,), dtypes.int64) for name in ("keys", "order"))
        key = from_size(substitute(kernel.stores[0].address, dict.fromkeys(self._free, 0)))
        stores = (Store(self._keys, flatten_index(self._sorted, shape), key),)
        self._find_keys = plan_kernel(Kernel(tuple(self._sorted), stores))
        self._sort = plan_argsort(self._keys, self._order, self._entries)
        arguments = [self._keys, self._order, *arguments_of(kernel)]
        self._combine = DeviceKernel(f"scatter\n{form_of(kernel, arguments)}", arguments, self._write)

    def _is_free(self, variable: Symbol) -> bool:
        stride = stride_of(self._kernel.stores[0].address, variable)
        is_fixed = stride is not None and symbols_of(stride).isdisjoint(self._kernel.variables)
        return is_fixed and variable not in self._kernel.ordered

    def __call__(self, frame: Frame) -> None:
        with frame.scratch(self._keys, self._order):
            self._find_keys(frame)
            self._sort(frame)
            self._combine.launch_threads(frame, frame.size(product(self._kernel.extents)))

    def _write(self, emitter: ThreadEmitter) -> None:
        function, stores, entries = emitter.function, self._kernel.stores, emitter.size(self._entries)

        def entry_at(place: Value) -> Value:
            return function.load(I64, function.offset(emitter.pointer_of(self._order), place, I64))

        def key_at(place: Value) -> Value:
            return function.load(I64, function.offset(emitter.pointer_of(self._keys), entry_at(place), I64))

        def index_at(place: Value) -> list[Value]:
            return emitter.coordinates(entry_at(place), list(map(extent_of, self._sorted)))

        thread = function.thread_in_grid()
        with function.when(thread >= emitter.size(product(self._kernel.extents))):
            function.return_()
        first, *free = emitter.coordinates(thread, [self._entries, *map(extent_of, self._free)])
        key = key_at(first)
        with function.when(first > 0), function.when(key_at(first - 1) == key):
            function.return_()
        with bound(emitter, [*self._free, *self._sorted], [*free, *index_at(first)]):
            pointers = [emitter.pointer(store.buffer, store.address, store.value.dtype) for store in stores]
            # What is replaced need not have been set.
            olds = (x.value if x.combiner == "replace" else load(x.buffer, x.address, x.value.dtype) for x in stores)
            totals = [function.variable(emitter.scalar(old)) for old in olds]
        place = function.variable(first)
        with function.forever() as run, bound(emitter, [*self._free, *self._sorted], [*free, *index_at(place.get())]):
            for total, (_, _, scalar, combiner) in zip(totals, stores):
                value = emitter.scalar(scalar)
                total.set(
                    value if combiner == "replace" else scalar_ops.operate(combiner, scalar.dtype, total.get(), value)
                )
            place.set(place.get() + 1)
            run.break_if(place.get() == entries)
            run.break_if(key_at(place.get()) != key)
        for store, pointer, total in zip(stores, pointers, totals):
            emitter.put(total.get(), pointer, store.value.dtype)
