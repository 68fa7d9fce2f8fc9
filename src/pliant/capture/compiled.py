"""`compile`: a function together with the programs that have been captured from it."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import sys
import threading
import time
import types
import warnings
from collections.abc import Callable
from typing import Any

from pliant.capture.boundary.source import Miss
from pliant.capture.bytecode import tests_type_of_number
from pliant.capture.explaining import Explanation, explanation, users_traceback
from pliant.capture.program import Program, Trace, Varying, tracing_lock
from pliant.capture.statistics import count
from pliant.core import journal
from pliant.core.location import Location, user_location
from pliant.core.state import setting, state
from pliant.core.watching import Watched
from pliant.graph.region_tracer import CaptureError
from pliant.graph.size_nodes import GuardMiss
from pliant.sizes.scope import using_scope
from pliant.sizes.symbolic import DataDependentError

_COMPILES_BEFORE_WARNING = 8
# Beyond this many variants, the one that has gone unused longest is dropped, along with what it keeps alive.
_MOST_PROGRAMS = 64
# A trace that finds state which it both reads and replaces is made again. Any that is left then is guarded.
_MOST_PASSES = 8


class RecompileWarning(UserWarning):
    """A compiled function keeps being compiled again, or cannot use its program."""


class CompiledFunction:
    """A function that runs as compiled programs. Each call takes the first program whose guards hold."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"only a function or a module can be compiled, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.compile_count = 0
        self._name = getattr(function, "__name__", type(function).__name__)
        self._programs: tuple[Program, ...] = ()  # most recently used first; replaced whole, never changed
        self._varying = Varying()
        self._causes: list[Miss] = []
        self._warned: set[str] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if state.interpreter is not None:
            return self._inlined()(*args, **kwargs)
        if journal.is_needed:
            with journal.attempts():
                return self._call(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: Any, kwargs: Any) -> Any:
        programs = self._programs
        misses: list[Miss] = []
        for program in programs:
            try:
                outcome = program.run(args, kwargs)
            except GuardMiss as failure:
                outcome = program.miss_for(failure)
            if type(outcome) is not Miss:
                if misses:
                    self._prefer(program)
                return outcome
            if outcome.needs_eager:
                return self._run_eagerly(outcome, args, kwargs)
            misses.append(outcome)
            journal.rewind()
        try:
            return self._compile_and_run(programs, misses, args, kwargs)
        except Exception as error:
            raise error.with_traceback(users_traceback(error))  # noqa: B904

    def _inlined(self) -> Callable[..., Any]:
        """What a call from inside another trace runs."""
        return self.__wrapped__ if state.rewriter is None else state.rewriter(self.__wrapped__)

    def _prefer(self, program: Program) -> None:
        # Another thread may be adding a program. The order is only a matter of speed, so it is not worth a wait.
        if tracing_lock.acquire(blocking=False):
            self._programs = (program, *(other for other in self._programs if other is not program))[:_MOST_PROGRAMS]
            tracing_lock.release()

    def _compile_and_run(self, tried: tuple[Program, ...], misses: list[Miss], args: Any, kwargs: Any) -> Any:
        with tracing_lock:
            # Another thread's trace may have added the program, or have made guards fail for its duration.
            for program in self._programs if threading.active_count() > 1 else ():
                outcome = _attempt(program, args, kwargs)
                if type(outcome) is not Miss:
                    return outcome
            self._expect_new_program(misses)
            outcome = _attempt(self._add_program(tried, misses, args, kwargs), args, kwargs)
        if type(outcome) is not Miss:
            return outcome
        if not outcome.needs_eager:
            # A value has changed since the trace, or a frozen float is rounded otherwise in machine code.
            outcome = Miss(f"the program that was just made for it does not fit: {outcome.reason}", outcome.location)
        return self._run_eagerly(outcome, args, kwargs)

    def _expect_new_program(self, misses: list[Miss]) -> None:
        """Raise if these misses should not lead to another program."""

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Capture a program for these arguments without running it."""
        try:
            with tracing_lock, setting(interpreter=None), using_scope(None), journal.closed():
                self._add_program((), [], args, kwargs)
        except Exception as error:
            raise error.with_traceback(users_traceback(error))  # noqa: B904

    def _add_program(self, tried: tuple[Program, ...], misses: list[Miss], args: Any, kwargs: Any) -> Program:
        for program, miss in zip(tried, misses):
            self._varying.learn_from_miss(program, miss)
        if self.compile_count % _MOST_PROGRAMS == _MOST_PROGRAMS - 1:
            self._varying = Varying()  # it would keep alive every object that has ever been passed
        start = time.perf_counter()
        program = self._capture(args, kwargs)
        count(compiles=1, compile_seconds=time.perf_counter() - start)
        self.compile_count += 1
        self._prefer(program)
        if misses:
            self._causes.append(misses[0])
        if self.compile_count == _COMPILES_BEFORE_WARNING and misses:
            self._warn(
                f"{self._name} has been compiled {self.compile_count} times, last because {misses[0].reason}. Pass a "
                "value that changes as an argument or keep it in a tensor, keep sizes symbolic with sym_min, sym_max, "
                "cond and while_loop, and call explain() to see every cause",
                misses[0],
            )
        return program

    def _capture(self, args: Any, kwargs: Any) -> Program:
        """A new program for this call. Source is rewritten only if a plain trace would be tied to the example."""
        try:
            trace = self._trace(args, kwargs)
        except DataDependentError:
            if (rewritten := self._trace_rewritten(args, kwargs)) is None:
                raise
            return rewritten.compile()
        ties = _ties(trace)
        # Only in rewritten code does `type` give `int` for a symbolic int.
        tests_types = any(tests_type_of_number(code) for code, _ in trace.executed.code.values())
        if ties or tests_types:
            rewritten = self._trace_rewritten(args, kwargs)
            if rewritten is not None and (tests_types or len(_ties(rewritten)) < len(ties)):
                trace = rewritten
        return trace.compile()

    def _trace_rewritten(self, args: Any, kwargs: Any) -> Trace | None:
        try:
            return self._trace(args, kwargs, rewrites=True)
        except Exception:
            # It also runs arms that this call does not take, and they may fail in any way. Guards are always right.
            return None

    def _trace(self, args: Any, kwargs: Any, rewrites: bool = False) -> Trace:
        journal.rewind()
        trace = Trace(self.__wrapped__, args, kwargs, self._varying, rewrites)
        for _ in range(_MOST_PASSES - 1):
            if (varying := self._varying.extended_by(trace)) is None:
                break
            journal.rewind()
            try:
                trace = Trace(self.__wrapped__, args, kwargs, varying, rewrites)
            except (CaptureError, DataDependentError):
                raise
            except Exception:
                break  # the code needs real numbers, as `json.dumps` does, so the state stays guarded
            self._varying = varying
        return trace

    def _run_eagerly(self, miss: Miss, args: Any, kwargs: Any) -> Any:
        count(eager_calls=1)
        if miss.reason not in self._warned:
            self._warned.add(miss.reason)
            self._warn(f"this call of {self._name} runs uncompiled, because {miss.reason}", miss)
        journal.rewind()
        return self.__wrapped__(*args, **kwargs)

    def _warn(self, message: str, miss: Miss) -> None:
        location = miss.location or user_location()
        warnings.warn_explicit(f"{message} ({location})", RecompileWarning, location.file, location.line)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """A report on the program for these arguments, or without arguments on the one used last. Nothing is run."""
        with tracing_lock, journal.closed():
            is_latest = self._programs and not args and not kwargs
            program = self._programs[0] if is_latest else self._capture(args, kwargs)
        return explanation(self._name, program, self.compile_count, self._causes)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _BoundFunction(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A decorated function has lost its name to this object, which is therefore what pickle must look up.
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return type(self), (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"<compiled {self._name}>"


def _ties(trace: Trace) -> set[Location]:
    """The lines that froze a value, branched on data, gave a size to `min` or `max`, or looped on a size."""
    decisions = trace.tracer.decisions
    counts = collections.Counter(decision.location for decision in decisions)
    return {
        each.location
        for each in decisions
        if each.is_from_data or each.is_in_call or not each.is_branch or counts[each.location] > 1
    }


def _attempt(program: Program, args: Any, kwargs: Any) -> Any:
    journal.rewind()
    try:
        return program.run(args, kwargs)
    except GuardMiss as failure:
        return program.miss_for(failure)


class _BoundFunction(functools.partial):
    """A compiled method of one object."""

    func: CompiledFunction

    @property
    def compile_count(self) -> int:
        """How many programs the method has captured, for all objects."""
        return self.func.compile_count

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """A report on the program for these arguments."""
        return self.func.explain(*self.args, *args, **kwargs) if args or kwargs else self.func.explain()


def _compiled_module(module: Watched, compiled: CompiledFunction) -> Any:
    """Another handle on `module`, with the same attributes and of a subclass, whose calls go to `compiled`."""
    kind = type(module)
    members = {
        "__call__": staticmethod(compiled),
        "__module__": kind.__module__,
        "__reduce_ex__": lambda self, protocol: (public_form, (compiled,)),
        "_compiled": staticmethod(compiled),
        "_orig_mod": property(lambda self: module),
        "compile_count": property(lambda self: compiled.compile_count),
        "explain": staticmethod(compiled.explain),
    }
    handle: Any = object.__new__(types.new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(members)))
    object.__setattr__(handle, "__dict__", vars(module))
    return handle


def public_form(compiled: CompiledFunction) -> Any:
    """What the user gets: a module if a module was compiled, else the function itself."""
    function = compiled.__wrapped__
    return _compiled_module(function, compiled) if isinstance(function, Watched) else compiled


def compiled_function_of(value: Any) -> CompiledFunction | None:
    """The inverse of `public_form`, or `None` for something that has not been compiled."""
    compiled = getattr(type(value), "_compiled", value)
    return compiled if isinstance(compiled, CompiledFunction) else None


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Any = None,
    mode: str | None = None,
    options: Any = None,
    disable: bool = False,
) -> Any:
    """Compile a function or a module, once for all sizes. Also a decorator.

    The result takes the same arguments and gives the same answers. It has `compile_count` and `explain(*args)`.
    With `disable` it is `model` itself. PyTorch's other keywords are speed hints, and have no effect.
    """
    if disable:
        return (lambda function: function) if model is None else model
    return compile if model is None else public_form(CompiledFunction(model))
