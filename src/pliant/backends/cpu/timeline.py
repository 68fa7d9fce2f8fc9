"""A log of when each launch and call of a program ran, which the runtime fills while recording is on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pliant.backends.llvm.builder import I32, I64, POINTER, Function, Value
from pliant.backends.llvm.builder.idioms import load_words, store_words
from pliant.core.location import Location
from pliant.core.locks import fork_safe_lock

_CAPACITY = 1 << 20
_EVENT_WORDS = 5


class StepLabel(NamedTuple):
    """What a step is, and the user's line that it came from."""

    name: str
    location: Location


class Event(NamedTuple):
    """One run of one step. Times are nanoseconds on the monotonic clock."""

    label: StepLabel
    step: tuple[int, int]  # tells apart steps with the same label
    thread: int
    start: int
    stop: int


class Labels(dict[int, StepLabel]):
    """The labels of one program's steps, by where their tables start."""

    def __init__(self) -> None:
        super().__init__()
        self.number = next(_program_numbers)
        _programs[self.number] = self
        if log.is_on:
            _seen_while_recording.append(self)


class _Log(ctypes.Structure):
    """What generated code shares with Python. `events` points into `rows`."""

    _fields_ = (("is_on", ctypes.c_int64), ("count", ctypes.c_int64), ("events", ctypes.c_void_p))

    @functools.cached_property
    def rows(self) -> np.ndarray:
        # Never freed: a step that began while recording was on may write its event after it has been turned off.
        return np.zeros((_CAPACITY, _EVENT_WORDS), np.int64)


# Code that calls `timed` imports this as `pliant_timeline`.
log = _Log()
_lock = fork_safe_lock()
_program_numbers = itertools.count()
_programs: weakref.WeakValueDictionary[int, Labels] = weakref.WeakValueDictionary()
_seen_while_recording: list[Labels] = []
# The thread that would end a recording may not exist in a child.
os.register_at_fork(after_in_child=lambda: setattr(log, "is_on", 0))


@contextlib.contextmanager
def recording() -> Iterator[list[Event]]:
    """Record the steps that any thread runs. The list is filled when the block ends."""
    with _lock:
        if log.is_on:
            raise RuntimeError("profile: another profile is being recorded; end that one first")
        _seen_while_recording[:] = _programs.values()
        log.rows[: log.count] = 0
        log.events, log.count, log.is_on = log.rows.ctypes.data, 0, 1
    events: list[Event] = []
    try:
        yield events
    finally:
        with _lock:
            log.is_on = 0
            for program, table, *times in log.rows[: log.count].tolist():
                # Another thread may have claimed a row and not yet filled it.
                if (labels := _programs.get(program)) and table in labels:
                    events.append(Event(labels[table], (program, table), *times))
            _seen_while_recording.clear()


def now(function: Function) -> Value:
    """Emit a reading of the monotonic clock."""
    moment = function.stack(I64, 2)
    function.call("clock_gettime", I32, function.constant(I32, time.CLOCK_MONOTONIC), moment)
    seconds, nanoseconds = load_words(moment, [I64, I64])
    return seconds * 10**9 + nanoseconds


@contextlib.contextmanager
def timed(function: Function, program: Value, table: Value) -> Iterator[None]:
    """Emit code that logs how long the code emitted inside takes, if recording is on."""
    is_on, count, events = (function.offset(function.external("pliant_timeline"), word, I64) for word in range(3))
    start = function.variable(0)
    with function.when(function.load(I64, is_on) != 0):
        start.set(now(function))
    yield
    with function.when(start.get() != 0):
        position = function.atomic_update("add", count, 1)
        with function.when(position < _CAPACITY):
            words = program, table, function.call("pthread_self", I64), start.get(), now(function)
            store_words(function.offset(function.load(POINTER, events), position * _EVENT_WORDS, I64), words)
