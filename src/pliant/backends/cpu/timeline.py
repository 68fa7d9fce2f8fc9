"""A log of when each launch and call of a program ran, which the runtime fills while recording is on."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import threading
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pliant.backends.cpu.builder import I32, I64, POINTER, Function, Value
from pliant.core.location import Location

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
        if _state.is_on:
            _seen_while_recording.append(self)


class _State(ctypes.Structure):
    _fields_ = (("is_on", ctypes.c_int64), ("count", ctypes.c_int64), ("events", ctypes.c_void_p))


_state = _State()
_program_numbers = itertools.count()
_programs: weakref.WeakValueDictionary[int, Labels] = weakref.WeakValueDictionary()
_seen_while_recording: list[Labels] = []
_recorder = threading.Lock()
# Never freed: a step that began while recording was on may write its event after it has been turned off.
_events: list[np.ndarray] = []


def timeline_symbols() -> dict[str, int]:
    """The imports of code that calls `timed`."""
    return {"pliant_timeline": ctypes.addressof(_state)}


@contextlib.contextmanager
def recording() -> Iterator[list[Event]]:
    """Record the steps that any thread runs. The list is filled when the block ends."""
    if not _recorder.acquire(blocking=False):
        raise RuntimeError("profile: another profile is being recorded; end that one first")
    if not _events:
        _events.append(np.zeros((_CAPACITY, _EVENT_WORDS), np.int64))
    _seen_while_recording[:] = _programs.values()
    _state.events, _state.count, _state.is_on = _events[0].ctypes.data, 0, 1
    events: list[Event] = []
    try:
        yield events
    finally:
        _state.is_on = 0
        for program, table, *times in _events[0][: _state.count].tolist():
            if program in _programs:
                events.append(Event(_programs[program][table], (program, table), *times))
        _seen_while_recording.clear()
        _recorder.release()


def now(function: Function) -> Value:
    """Emit a reading of the monotonic clock."""
    moment = function.stack(I64, 2)
    function.call("clock_gettime", I32, function.constant(I32, time.CLOCK_MONOTONIC), moment)
    return function.load(I64, moment) * 10**9 + function.load(I64, function.offset(moment, 1, I64))


@contextlib.contextmanager
def timed(function: Function, program: Value, table: Value) -> Iterator[None]:
    """Emit code that logs how long the code emitted inside takes, if recording is on."""
    function.module.external_global("pliant_timeline")
    is_on, count, events = (function.offset(function.symbol("pliant_timeline"), word, I64) for word in range(3))
    start = function.variable(0)
    with function.when(function.load(I64, is_on) != 0):
        start.set(now(function))
    yield
    with function.when(start.get() != 0):
        position = function.atomic_update("add", count, 1)
        with function.when(position < _CAPACITY):
            words = program, table, function.call("pthread_self", I64), start.get(), now(function)
            for word, value in enumerate(words):
                function.store(
                    value, function.offset(function.load(POINTER, events), position * _EVENT_WORDS + word, I64)
                )
