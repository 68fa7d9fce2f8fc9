"""The native functions that carry out a program's steps. Each is `i64 (ptr frame, ptr data, i64 table)`.

They are compiled once for the process. `entry.py` lays out the tables that they read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pliant.backends.cpu import tables, timeline
from pliant.backends.llvm.builder import I1, I8, I32, I64, POINTER, VOID, Function, Module, Type, Value
from pliant.backends.llvm.builder.idioms import divide_up, load_words, stack_words, store_words

STEP_FUNCTIONS = ("pliant_steps",)
# The kinds of step in its list.
ACQUIRE, RELEASE, LAUNCH, CALL, APPEND, POLL = range(6)
_KINDS = ("acquire_all", "release_all", "launch", "call", "append", "poll")

# After its other arguments, a routine gets this many functions, which may be null, each with its closure.
CALLBACKS = 3

# The work of one task, in the units of `compiler.cost`: several microseconds.
_TASK_WORK = 1 << 19
# Tasks of many light rows are cut at multiples of this, so that vectors and cache lines are not split.
_ROW_ALIGNMENT = 64
# Taking the GIL back can cost milliseconds beside a busy Python thread, so Ctrl-C is looked for only this often.
_POLL_NANOSECONDS = 100_000_000


class Cursor:
    """Reads a table word by word."""

    def __init__(self, function: Function, frame: Value, data: Value, table: Value | int) -> None:
        self.function = function
        self.frame = frame
        self._data = data
        self._next = function.variable(function.offset(data, table, I64))

    def word(self, type: Type = I64) -> Value:
        """The next word."""
        pointer = self._next.get()
        self._next.set(self.function.offset(pointer, 1, I64))
        return self.function.load(type, pointer)

    def slot(self) -> Value:
        """A pointer to the slot that the next word names."""
        return self.function.offset(self.frame, self.word(), I64)

    def value(self, type: Type = I64) -> Value:
        """What the slot that the next word names holds."""
        return self.function.load(type, self.slot())

    def closure(self) -> Value:
        """The closure of a kernel whose arguments are in the table that the next word names."""
        return stack_words(self.function, [self.frame, self.function.offset(self._data, self.word(), I64)])

    @contextlib.contextmanager
    def each(self) -> Iterator[Value]:
        """Read a count, and repeat the body that often."""
        with self.function.loop(0, self.word()) as position:
            yield position


def write_steps(module: Module) -> None:
    """Write `STEP_FUNCTIONS`."""
    for write in (_write_acquire, _write_release, _write_task, _write_launch, _write_call, _write_append, _write_poll):
        write(module)
    _write_list(module)


def _step(module: Module, name: str) -> tuple[Function, Cursor]:
    function = module.function(name, I64, [POINTER, POINTER, I64], exported=name in STEP_FUNCTIONS)
    return function, Cursor(function, *function.arguments)


def _write_list(module: Module) -> None:
    """For each step: its kind and its table. A long program is thus data, which takes no time to compile."""
    function, cursor = _step(module, "pliant_steps")
    module.global_table("kinds", [module.functions[name] for name in _KINDS])
    with cursor.each():
        step = function.load(POINTER, function.offset(function.symbol("kinds"), cursor.word(), POINTER))
        status = function.call(step, I64, *function.arguments[:2], cursor.word())
        with function.when(status != tables.SUCCESS):
            function.return_(status)
    function.return_(tables.SUCCESS)


def _timed(function: Function) -> contextlib.AbstractContextManager[None]:
    _, data, table = function.arguments
    return timeline.timed(function, function.load(I64, function.offset(data, tables.NUMBER, I64)), table)


def _allocate(function: Function, size: Value) -> Value:
    pointer = function.call("pliant_acquire", POINTER, size)
    with function.when(pointer == 0):
        function.return_(tables.OUT_OF_MEMORY)
    return pointer


def _write_acquire(module: Module) -> None:
    """For each buffer: its slot, its element's bytes, its rank and the slots of its sizes."""
    function, cursor = _step(module, "acquire_all")
    with cursor.each():
        slot, size = cursor.slot(), function.variable(cursor.word())
        with cursor.each():
            # Saturating keeps an overflow too large to allocate, unless a later size is zero.
            size.set(function.intrinsic("umul.fix.sat", size.get(), cursor.value(), function.constant(I32, 0)))
        function.store(_allocate(function, size.get()), slot)
    function.return_(tables.SUCCESS)


def _write_release(module: Module) -> None:
    """For each buffer: its slot."""
    function, cursor = _step(module, "release_all")
    with cursor.each():
        slot = cursor.slot()
        function.call("pliant_release", VOID, function.load(POINTER, slot))
        function.store(function.constant(POINTER, 0), slot)
    function.return_(tables.SUCCESS)


def _write_task(module: Module) -> None:
    """Take one chunk of a launch's rows through its stages: each a function, its table, and the slot of its scale."""
    function = module.function("task", VOID, [POINTER, I64, POINTER])
    launch, index, _ = function.arguments
    frame, data, stages, rows, chunk = load_words(launch, [POINTER, POINTER, I64, I64, I64])
    begin = index * chunk
    end = function.minimum(begin + chunk, rows)
    cursor = Cursor(function, frame, data, stages)
    with cursor.each():
        kernel = cursor.word(POINTER)
        closure = cursor.closure()
        scale = cursor.value()
        function.call(kernel, VOID, closure, begin * scale, end * scale)


def _write_launch(module: Module) -> None:
    """The slots of the rows and of the work in each, then the stages."""
    function, cursor = _step(module, "launch")
    frame, data, table = function.arguments
    rows, work = cursor.value(), function.maximum(cursor.value(), 1)
    chunk = function.maximum(_TASK_WORK // work, 1)
    chunk = function.select(chunk > _ROW_ALIGNMENT, chunk & -_ROW_ALIGNMENT, chunk)
    launch = stack_words(function, [frame, data, table + 2, rows, chunk])
    with _timed(function):
        with function.when(rows <= chunk):
            function.call("task", VOID, launch, 0, function.constant(POINTER, 0))
        with function.otherwise():
            function.call("pliant_parallel", VOID, function.symbol("task"), launch, divide_up(rows, chunk))
    function.return_(tables.SUCCESS)


@contextlib.contextmanager
def _holding_gil(function: Function, frame: Value) -> Iterator[None]:
    thread_state = function.offset(frame, tables.THREAD_STATE, I64)
    function.call("PyEval_RestoreThread", VOID, function.load(POINTER, thread_state))
    yield
    function.store(function.call("PyEval_SaveThread", POINTER), thread_state)


def _write_call(module: Module) -> None:
    """The routine or 0 for the host, each callback and its table, slots to build the arguments in, and their words."""
    function, cursor = _step(module, "call")
    frame, routine = cursor.frame, cursor.word(POINTER)
    callbacks = [word for _ in range(CALLBACKS) for word in (cursor.word(POINTER), cursor.closure())]
    arguments = cursor.slot()
    end = function.variable(arguments)
    with cursor.each():
        function.store(cursor.value() + cursor.value(), end.get())
        end.set(function.offset(end.get(), 1, I64))
    store_words(end.get(), callbacks)
    with function.when(routine != 0):
        with _timed(function):
            failed = function.call(routine, I32, arguments) != 0
        function.return_(function.select(failed, tables.OUT_OF_MEMORY, tables.SUCCESS))
    result = function.variable(function.constant(POINTER, 0))
    with _timed(function), _holding_gil(function, frame):
        address = function.call("PyLong_FromVoidPtr", POINTER, arguments)
        with function.when(address != 0):
            host = function.load(POINTER, function.offset(frame, tables.HOST, I64))
            result.set(function.call("PyObject_CallOneArg", POINTER, host, address))
            function.call("Py_DecRef", VOID, address)
            function.call("Py_DecRef", VOID, result.get())
    function.return_(function.select(result.get() == 0, tables.PYTHON_ERROR, tables.SUCCESS))


def _write_append(module: Module) -> None:
    """The slots of the stack, of the source, of the bytes in use and of the bytes to add."""
    function, cursor = _step(module, "append")
    stack, source, used, added = cursor.slot(), cursor.value(POINTER), cursor.value(), cursor.value()

    def capacity(size: Value) -> Value:
        # The next power of two, so that the capacity need not be remembered. No block is smaller than 64 bytes.
        return 1 << (64 - function.intrinsic("ctlz", function.maximum(size, 64) - 1, function.constant(I1, 0)))

    with function.when(used + added > capacity(used)):
        grown, old = _allocate(function, capacity(used + added)), function.load(POINTER, stack)
        function.copy_bytes(grown, old, used)
        function.call("pliant_release", VOID, old)
        function.store(grown, stack)
    function.copy_bytes(function.offset(function.load(POINTER, stack), used, I8), source, added)
    function.return_(tables.SUCCESS)


def _write_poll(module: Module) -> None:
    """Let Python run its signal handlers now and then. There is no table."""
    function, cursor = _step(module, "poll")
    now = timeline.now(function)
    next_poll = function.offset(cursor.frame, tables.NEXT_POLL, I64)
    due = function.load(I64, next_poll)
    status = function.variable(tables.SUCCESS)
    with function.when(now >= due):
        function.store(now + _POLL_NANOSECONDS, next_poll)
        with function.when(due != 0), _holding_gil(function, cursor.frame):
            is_interrupted = function.call("PyErr_CheckSignals", I32) != 0
            status.set(function.select(is_interrupted, tables.PYTHON_ERROR, tables.SUCCESS))
    function.return_(status.get())
