"""The allocator of generated programs, in generated code.

`ptr pliant_acquire(i64 bytes)` returns at least 64 bytes, aligned to 64, or null. `void pliant_release(ptr)` takes
them back, and allows null. Small blocks come from `malloc`. Large ones are mapped, and wait in a bounded free list
after release, because faulting their pages in again would cost more than most kernels do.
"""

from __future__ import annotations

import ctypes
import mmap
import os

from pliant.backends.cpu import jit
from pliant.backends.llvm.builder import I32, I64, POINTER, VOID, Function, Module, Value
from pliant.backends.llvm.library import once

_ALIGNMENT = 64
_PAGE_BYTES = 4096
_LARGE_BYTES = 64 << 10
_HUGE_PAGE_WORTHY_BYTES = 4 << 20
_ABSURD_BYTES = 1 << 46
# Refusing a roomy cached block maps a second one beside it, so a tighter limit makes the footprint larger.
_MAX_WASTE = 4
_MAX_CACHED_BLOCKS = 1024
_MAX_CACHED_BYTES = 1 << 30
# A cached block that this many releases have passed by belongs to a phase that is over.
_MAX_AGE = 1 << 15

# Byte offsets of a block's header from its data. A block from `malloc` has a capacity of zero.
_BASE, _CAPACITY, _SIZE = -8, -16, -24
# Byte offsets in each of `entries`, the free list, which runs from the oldest release to the latest.
_ENTRY_DATA, _ENTRY_CAPACITY, _ENTRY_TIME = 0, 8, 16
_ENTRY_BYTES = 24


class _State(ctypes.Structure):
    """Owned by Python, so that reading the counts compiles nothing."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("live", "peak", "cached", "locked", "count", "time", "maps"))


_state = _State()


def allocator_symbols() -> dict[str, int]:
    """Return the imports of code that allocates."""
    return {name: _library().address(name) for name in ("pliant_acquire", "pliant_release")}


def live_bytes() -> int:
    """Return the bytes acquired and not yet released."""
    return int(_state.live)


def peak_bytes() -> int:
    """Return the highest `live_bytes` since the last `reset_peak_bytes`."""
    return int(_state.peak)


def reset_peak_bytes() -> None:
    """Start measuring the peak from now."""
    _state.peak = _state.live


def cached_bytes() -> int:
    """Return the bytes that wait in the free list."""
    return int(_state.cached)


@once
def _library() -> jit.Library:
    imports = {"state": ctypes.addressof(_state)}
    library = jit.load("allocator", build, ["pliant_acquire", "pliant_release"], imports)
    library.keep_for_ever(_state)
    os.register_at_fork(after_in_child=_recover_from_fork)
    return library


def _recover_from_fork() -> None:
    # A thread that did not survive was changing the list, so the list cannot be trusted.
    if _state.locked:
        _state.count = _state.cached = _state.locked = 0


def build() -> Module:
    """Write the allocator."""
    module = Module()
    module.global_bytes("entries", _ENTRY_BYTES * _MAX_CACHED_BLOCKS)
    _write_lock(module)
    _write_remove(module)
    _write_evict(module)
    _write_reuse(module)
    _write_map(module)
    _write_acquire(module)
    _write_release(module)
    return module


def _field(function: Function, name: str) -> Value:
    return function.offset(function.external("state"), getattr(_State, name).offset)


def _read(function: Function, name: str) -> Value:
    return function.load(I64, _field(function, name))


def _add(function: Function, name: str, amount: Value | int) -> None:
    function.store(_read(function, name) + amount, _field(function, name))


def _entry(function: Function, index: Value | int, field: int = 0) -> Value:
    return function.offset(function.symbol("entries"), index * _ENTRY_BYTES + field)


def _unlock(function: Function) -> None:
    function.atomic_store(0, _field(function, "locked"), "release")


def _write_lock(module: Module) -> None:
    function = module.function("lock", VOID, [])
    with function.forever() as waiting:
        waiting.break_if(function.compare_exchange(_field(function, "locked"), 0, 1))
        function.call("sched_yield", I32)


def _write_remove(module: Module) -> None:
    """Take one entry out of the list, and return its block."""
    function = module.function("remove_entry", POINTER, [I64])
    (index,) = function.arguments
    data = function.load(POINTER, _entry(function, index, _ENTRY_DATA))
    _add(function, "cached", -function.load(I64, _entry(function, index, _ENTRY_CAPACITY)))
    _add(function, "count", -1)
    later_bytes = (_read(function, "count") - index) * _ENTRY_BYTES
    function.call("memmove", POINTER, _entry(function, index), _entry(function, index + 1), later_bytes)
    function.return_(data)


def _write_evict(module: Module) -> None:
    """Give the system the oldest blocks with a capacity under `limit`, until `goal` bytes have gone."""
    function = module.function("evict", VOID, [I64, I64])
    limit, goal = function.arguments
    index, freed = function.variable(0), function.variable(0)
    with function.forever() as scan:
        scan.break_if((index.get() >= _read(function, "count")) | (freed.get() >= goal))
        capacity = function.load(I64, _entry(function, index.get(), _ENTRY_CAPACITY))
        with function.when(capacity < limit):
            data = function.call("remove_entry", POINTER, index.get())
            function.call("munmap", I32, function.load(POINTER, function.offset(data, _BASE)), capacity + _PAGE_BYTES)
            freed.set(freed.get() + capacity)
        with function.otherwise():
            index.set(index.get() + 1)


def _write_reuse(module: Module) -> None:
    """Take the latest cached block that fits closely, or else the best fit that is not too wasteful, or null."""
    function = module.function("reuse", POINTER, [I64])
    (size,) = function.arguments
    best, best_capacity = function.variable(-1), function.variable(_MAX_WASTE * size)
    with function.loop(_read(function, "count") - 1, -1, -1) as index:
        capacity = function.load(I64, _entry(function, index, _ENTRY_CAPACITY))
        with function.when((capacity >= size) & (capacity < best_capacity.get())):
            with function.when(capacity <= size + (size >> 2)):
                function.return_(function.call("remove_entry", POINTER, index))
            best.set(index)
            best_capacity.set(capacity)
    with function.when(best.get() >= 0):
        function.return_(function.call("remove_entry", POINTER, best.get()))
    # The blocks that the program has outgrown pay for the new one.
    function.call("evict", VOID, size, size)
    function.return_(0)


def _write_map(module: Module) -> None:
    """Get a large block from the system, or null."""
    function = module.function("map_block", POINTER, [I64])
    (size,) = function.arguments
    # Room to grow is free until it is touched, and saves a miss when the next batch is a little longer.
    capacity = (size + (size >> 3) + _PAGE_BYTES - 1) & -_PAGE_BYTES
    protection = function.constant(I32, mmap.PROT_READ | mmap.PROT_WRITE)
    flags = function.constant(I32, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    null, no_file = function.constant(POINTER, 0), function.constant(I32, -1)
    base = function.call("mmap", POINTER, null, capacity + _PAGE_BYTES, protection, flags, no_file, 0)
    with function.when(function.cast(base, I64) == -1):
        function.return_(0)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with function.when(size >= _HUGE_PAGE_WORTHY_BYTES):
            function.call("madvise", I32, base, capacity + _PAGE_BYTES, function.constant(I32, mmap.MADV_HUGEPAGE))
    # Blocks that all began at one offset in a page would compete for the same cache sets.
    _add(function, "maps", 1)
    data = function.offset(base, (_read(function, "maps") * 7 & 15) * 256 + _ALIGNMENT)
    function.store(base, function.offset(data, _BASE))
    function.store(capacity, function.offset(data, _CAPACITY))
    function.return_(data)


def _write_acquire(module: Module) -> None:
    function = module.function("pliant_acquire", POINTER, [I64], exported=True)
    (size,) = function.arguments
    with function.when((size < 0) | (size >= _ABSURD_BYTES)):
        function.return_(0)
    data = function.variable(function.constant(POINTER, 0))
    with function.when(size < _LARGE_BYTES):
        base = function.call("malloc", POINTER, size + 3 * _ALIGNMENT)
        with function.when(base != 0):
            data.set(function.offset(base, (-function.cast(base, I64) & (_ALIGNMENT - 1)) + _ALIGNMENT))
            function.store(base, function.offset(data.get(), _BASE))
            function.store(function.constant(I64, 0), function.offset(data.get(), _CAPACITY))
    with function.otherwise():
        function.call("lock", VOID)
        data.set(function.call("reuse", POINTER, size))
        with function.when(data.get() == 0):
            data.set(function.call("map_block", POINTER, size))
        with function.when(data.get() == 0):
            function.call("evict", VOID, 2 * _ABSURD_BYTES, _ABSURD_BYTES)
            data.set(function.call("map_block", POINTER, size))
        _unlock(function)
    with function.when(data.get() != 0):
        function.store(size, function.offset(data.get(), _SIZE))
        live = function.atomic_update("add", _field(function, "live"), size) + size
        with function.when(live > function.atomic_load(I64, _field(function, "peak"))):
            function.atomic_update("max", _field(function, "peak"), live)
    function.return_(data.get())


def _write_release(module: Module) -> None:
    function = module.function("pliant_release", VOID, [POINTER], exported=True)
    (data,) = function.arguments
    with function.when(data == 0):
        function.return_()
    function.atomic_update("sub", _field(function, "live"), function.load(I64, function.offset(data, _SIZE)))
    base = function.load(POINTER, function.offset(data, _BASE))
    capacity = function.load(I64, function.offset(data, _CAPACITY))
    with function.when(capacity == 0):
        function.call("free", VOID, base)
        function.return_()
    with function.when(capacity > _MAX_CACHED_BYTES):
        function.call("munmap", I32, base, capacity + _PAGE_BYTES)
        function.return_()
    function.call("lock", VOID)
    _add(function, "time", 1)
    count, time = _read(function, "count"), _read(function, "time")
    function.store(data, _entry(function, count, _ENTRY_DATA))
    function.store(capacity, _entry(function, count, _ENTRY_CAPACITY))
    function.store(time, _entry(function, count, _ENTRY_TIME))
    _add(function, "count", 1)
    _add(function, "cached", capacity)
    oldest_must_go = (count + 1 == _MAX_CACHED_BLOCKS) | (
        time - function.load(I64, _entry(function, 0, _ENTRY_TIME)) > _MAX_AGE
    )
    excess = function.maximum(_read(function, "cached") - _MAX_CACHED_BYTES, function.cast(oldest_must_go, I64))
    function.call("evict", VOID, _ABSURD_BYTES, excess)
    _unlock(function)
