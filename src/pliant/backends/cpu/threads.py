"""The one thread pool, in generated code.

`void pliant_parallel(ptr task, ptr arguments, i64 count)` runs `void task(ptr arguments, i64 index, ptr scratch)`
for every index below `count`. `scratch` is `SCRATCH_BYTES` of 64-byte-aligned memory that no other running task has.

A launch deals the indices into one contiguous range per thread. Each thread takes from the front of its own range,
so that it meets the same data on every launch, and then from the back of the others'. The caller waits only for
tasks that were claimed, never for a worker that the system has not scheduled.
"""

from __future__ import annotations

import ctypes
import math
import operator
import os
from pathlib import Path

from pliant.backends.cpu import jit, timeline
from pliant.backends.cpu.target import Target, host_target
from pliant.backends.llvm.builder import I32, I64, POINTER, VOID, Function, Module, Value
from pliant.backends.llvm.library import once

SCRATCH_BYTES = 4 << 20
MAX_THREADS = 256

# Waking a worker costs about 50 microseconds, so it stays awake across the Python between two calls.
_WORKER_SPIN_NANOSECONDS = 500_000
_CALLER_SPIN_NANOSECONDS = 200_000
_PAUSES_BETWEEN_CLOCK_READS = 128

# Byte offsets in `pool`. What different threads write lies on different cache lines.
_OWNED, _STARTED = 0, 8
_TASK, _ARGUMENTS, _PARTS, _FINISHED = 128, 136, 144, 256
_POOL_BYTES = 384
# Byte offsets in each of `seats`, one per thread. A range holds its next index below, and its end above, bit 32.
_RANGE, _LAUNCHES, _ASLEEP, _SCRATCH, _NUMBER, _MUTEX, _CONDITION = 0, 8, 16, 24, 32, 128, 256
_SEAT_BYTES = 384
_MAX_SHARED_COUNT = 2**31 - 1
# Byte offsets in each of `lockers`, which lend scratch to callers.
_TAKEN, _BLOCK = 0, 8
_LOCKER_BYTES = 64
_LOCKERS = 64

# Generated code reads this as `pliant_thread_count`. Zero means not yet decided.
_thread_count = ctypes.c_int64(0)


def get_num_threads() -> int:
    """Return how many threads one operation may use."""
    if not _thread_count.value:
        _thread_count.value = min(_default_thread_count(), MAX_THREADS)
    return _thread_count.value


def set_num_threads(count: int) -> None:
    """Set how many threads one operation may use. Results do not depend on it."""
    count = operator.index(count)
    if count < 1:
        raise RuntimeError(f"set_num_threads: expected a positive number of threads, got {count}")
    _thread_count.value = min(count, MAX_THREADS)


def thread_symbols() -> dict[str, int]:
    """Return the imports of code that uses the pool: `pliant_parallel`, and the i64 `pliant_thread_count`."""
    get_num_threads()
    return {
        "pliant_parallel": _library().address("pliant_parallel"),
        "pliant_thread_count": ctypes.addressof(_thread_count),
    }


def _default_thread_count() -> int:
    if setting := os.environ.get("PLIANT_NUM_THREADS", "").strip():
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"PLIANT_NUM_THREADS must be a positive integer or unset, got {setting!r}")
        return int(setting)
    # This one is OpenMP's, which lists a count for each level of nesting and ignores a bad value.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return int(outermost)
    processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([processors, *container_limits(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))])


def container_limits(root: Path, membership: Path) -> list[int]:
    """Return the CPU quotas, in whole processors, of the process's control groups and their ancestors."""
    groups = {Path("/"), *(Path(line.split(":", 2)[-1]) for line in _words(membership))}
    limits = []
    for group in {ancestor for leaf in groups for ancestor in (leaf, *leaf.parents)}:
        relative = str(group).lstrip("/")
        legacy = root / "cpu" / relative
        for words in (
            _words(root / relative / "cpu.max"),
            _words(legacy / "cpu.cfs_quota_us") + _words(legacy / "cpu.cfs_period_us"),
        ):
            if len(words) == 2 and all(word.isdecimal() and int(word) > 0 for word in words):
                limits.append(math.ceil(int(words[0]) / int(words[1])))
    return limits


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


@once
def _library() -> jit.Library:
    imports = {"pliant_thread_count": ctypes.addressof(_thread_count)}
    library = jit.load("threads", lambda: build(host_target()), ["pliant_parallel", "forget_threads"], imports)
    library.keep_for_ever(_thread_count)
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(library.address("forget_threads")))
    return library


def build(target: Target) -> Module:
    """Write the pool."""
    module = Module()
    module.global_bytes("pool", _POOL_BYTES)
    module.global_bytes("seats", _SEAT_BYTES * MAX_THREADS)
    module.global_bytes("lockers", _LOCKER_BYTES * _LOCKERS)
    _write_now(module)
    _write_new_scratch(module)
    _write_spin(module, target)
    _write_work(module)
    _write_worker(module)
    _write_start_workers(module)
    _write_share(module)
    _write_run(module)
    _write_parallel(module)
    _write_forget_threads(module)
    return module


def _pool(function: Function, field: int) -> Value:
    return function.offset(function.symbol("pool"), field)


def _seat(function: Function, number: Value, field: int = 0) -> Value:
    return function.offset(function.symbol("seats"), number * _SEAT_BYTES + field)


def _write_now(module: Module) -> None:
    function = module.function("now", I64, [])
    function.return_(timeline.now(function))


def _write_new_scratch(module: Module) -> None:
    function = module.function("new_scratch", POINTER, [])
    function.return_(function.call("aligned_alloc", POINTER, 4096, SCRATCH_BYTES))


def _write_spin(module: Module, target: Target) -> None:
    """Spin for a few microseconds until a counter reaches a goal, and return whether it did."""
    function = module.function("spin", I64, [POINTER, I64])
    counter, goal = function.arguments
    with function.loop(0, _PAUSES_BETWEEN_CLOCK_READS):
        with function.when(function.atomic_load(I64, counter, "acquire") >= goal):
            function.return_(1)
        if target.is_x86:
            function.call("llvm.x86.sse2.pause", VOID)
    function.return_(0)


def _write_work(module: Module) -> None:
    """Claim and run tasks until there are none.

    A worker may arrive after its launch has ended, or during the next. So it reads the task only once it holds a
    claim, which keeps that launch open until the worker reports.
    """
    function = module.function("work", VOID, [I64, POINTER])
    number, scratch = function.arguments
    finished = function.variable(0)
    parts = function.atomic_load(I64, _pool(function, _PARTS))
    with function.loop(0, parts) as distance:
        word = _seat(function, (number + distance) % parts, _RANGE)
        is_own = distance == 0
        with function.forever() as claiming:
            indices = function.atomic_load(I64, word)
            first, end = indices & 0xFFFFFFFF, indices >> 32
            claiming.break_if(first >= end)
            rest = indices + function.select(is_own, 1, -(1 << 32))
            with function.when(function.compare_exchange(word, indices, rest)):
                task = function.load(POINTER, _pool(function, _TASK))
                arguments = function.load(POINTER, _pool(function, _ARGUMENTS))
                function.call(task, VOID, arguments, function.select(is_own, first, end - 1), scratch)
                finished.set(finished.get() + 1)
    with function.when(finished.get() > 0):
        function.atomic_update("add", _pool(function, _FINISHED), finished.get())


def _write_worker(module: Module) -> None:
    function = module.function("worker", POINTER, [POINTER])
    (seat,) = function.arguments
    launches, asleep, mutex = (function.offset(seat, field) for field in (_LAUNCHES, _ASLEEP, _MUTEX))
    with function.forever():
        awaited = function.atomic_load(I64, launches) + 1
        number = function.load(I64, function.offset(seat, _NUMBER))
        function.call("work", VOID, number, function.load(POINTER, function.offset(seat, _SCRATCH)))
        deadline = function.call("now", I64) + _WORKER_SPIN_NANOSECONDS
        with function.forever() as waiting:
            waiting.break_if(function.call("spin", I64, launches, awaited) != 0)
            with function.when(function.call("now", I64) < deadline):
                # Holding no claim, this is the best moment to let another process have the core.
                function.call("sched_yield", I32)
                waiting.continue_()
            function.call("pthread_mutex_lock", I32, mutex)
            function.atomic_store(1, asleep)
            with function.when(function.atomic_load(I64, launches) < awaited):
                function.call("pthread_cond_wait", I32, function.offset(seat, _CONDITION), mutex)
            function.atomic_store(0, asleep)
            function.call("pthread_mutex_unlock", I32, mutex)


def _write_start_workers(module: Module) -> None:
    """Start workers until there are `wanted` threads with the caller, and return how many of those there are."""
    function = module.function("start_workers", I64, [I64])
    (wanted,) = function.arguments
    null = function.constant(POINTER, 0)
    with function.loop(function.load(I64, _pool(function, _STARTED)) + 1, wanted) as number:
        scratch = _seat(function, number, _SCRATCH)
        with function.when(function.load(POINTER, scratch) == 0):
            function.store(function.call("new_scratch", POINTER), scratch)
        with function.when(function.load(POINTER, scratch) == 0):
            function.return_(number)
        function.store(number, _seat(function, number, _NUMBER))
        function.call("pthread_mutex_init", I32, _seat(function, number, _MUTEX), null)
        function.call("pthread_cond_init", I32, _seat(function, number, _CONDITION), null)
        thread = function.stack(I64)
        error = function.call("pthread_create", I32, thread, null, function.symbol("worker"), _seat(function, number))
        with function.when(error != 0):
            function.return_(number)
        function.store(number, _pool(function, _STARTED))
    function.return_(wanted)


def _write_share(module: Module) -> None:
    """Run one launch on the pool, which the caller owns."""
    function = module.function("share", VOID, [POINTER, POINTER, I64, POINTER, I64])
    task, arguments, count, scratch, wanted = function.arguments
    parts = function.call("start_workers", I64, wanted)
    function.store(task, _pool(function, _TASK))
    function.store(arguments, _pool(function, _ARGUMENTS))
    function.atomic_store(parts, _pool(function, _PARTS), "release")
    function.atomic_store(0, _pool(function, _FINISHED), "release")
    with function.loop(0, parts) as number:
        first, end = count * number // parts, count * (number + 1) // parts
        function.atomic_store(first | (end << 32), _seat(function, number, _RANGE), "release")
    with function.loop(1, parts) as number:
        function.atomic_update("add", _seat(function, number, _LAUNCHES), 1)
        asleep = _seat(function, number, _ASLEEP)
        with function.when(function.atomic_load(I64, asleep) != 0):
            # Passing through the mutex makes sure that the worker has reached its wait.
            function.call("pthread_mutex_lock", I32, _seat(function, number, _MUTEX))
            function.atomic_store(0, asleep)
            function.call("pthread_mutex_unlock", I32, _seat(function, number, _MUTEX))
            function.call("pthread_cond_signal", I32, _seat(function, number, _CONDITION))
    function.call("work", VOID, 0, scratch)
    deadline = function.call("now", I64) + _CALLER_SPIN_NANOSECONDS
    with function.forever() as waiting:
        waiting.break_if(function.call("spin", I64, _pool(function, _FINISHED), count) != 0)
        with function.when(function.call("now", I64) > deadline):
            function.call("sched_yield", I32)


def _write_run(module: Module) -> None:
    """Run one launch, on the pool if that is useful and the pool is free, and otherwise on the caller."""
    function = module.function("run", VOID, [POINTER, POINTER, I64, POINTER])
    task, arguments, count, scratch = function.arguments
    wanted = function.minimum(count, function.atomic_load(I64, function.external("pliant_thread_count")))
    owned = _pool(function, _OWNED)
    is_useful = (wanted > 1) & (count <= _MAX_SHARED_COUNT)
    with function.when(is_useful), function.when(function.compare_exchange(owned, 0, 1)):
        function.call("share", VOID, task, arguments, count, scratch, wanted)
        function.atomic_store(0, owned, "release")
        function.return_()
    with function.loop(0, count) as index:
        function.call(task, VOID, arguments, index, scratch)


def _write_parallel(module: Module) -> None:
    """Find scratch for the caller, and run. With no memory even for that, wait until there is some."""
    function = module.function("pliant_parallel", VOID, [POINTER, POINTER, I64], exported=True)
    with function.when(function.arguments[2] <= 0):
        function.return_()
    with function.forever():
        with function.loop(0, _LOCKERS * _LOCKER_BYTES, _LOCKER_BYTES) as position:
            locker = function.offset(function.symbol("lockers"), position)
            taken, block = function.offset(locker, _TAKEN), function.offset(locker, _BLOCK)
            with function.when(function.compare_exchange(taken, 0, 1)):
                with function.when(function.load(POINTER, block) == 0):
                    function.store(function.call("new_scratch", POINTER), block)
                scratch = function.load(POINTER, block)
                with function.when(scratch != 0):
                    function.call("run", VOID, *function.arguments, scratch)
                    function.atomic_store(0, taken, "release")
                    function.return_()
                function.atomic_store(0, taken, "release")
        scratch = function.call("new_scratch", POINTER)
        with function.when(scratch != 0):
            function.call("run", VOID, *function.arguments, scratch)
            function.call("free", VOID, scratch)
            function.return_()
        function.call("usleep", I32, function.constant(I32, 1000))


def _write_forget_threads(module: Module) -> None:
    """Start afresh in a forked child, where no other thread survives. Scratch is kept."""
    function = module.function("forget_threads", VOID, [], exported=True)
    function.zero_bytes(function.symbol("pool"), _POOL_BYTES)
    with function.loop(0, MAX_THREADS) as number:
        function.zero_bytes(_seat(function, number), _SCRATCH)
    with function.loop(0, _LOCKERS) as number:
        function.atomic_store(0, function.offset(function.symbol("lockers"), number * _LOCKER_BYTES + _TAKEN))
