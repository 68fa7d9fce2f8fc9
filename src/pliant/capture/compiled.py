"""`compile`: a function together with the programs that have been captured from it."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import inspect
import operator
import sys
import time
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pliant.backends.cpu.executable import without_collections
from pliant.capture.boundary.source import Miss
from pliant.capture.control.branches import Capturing, ControlFlowError
from pliant.capture.dialects import MissingOp, dialect_of
from pliant.capture.explaining import Explanation, explanation
from pliant.capture.log.values import Lessons, Retrace, Unsupported
from pliant.capture.models.registry import models, models_instances
from pliant.capture.origins import FOLLOWED, Origin, is_model, origin_of
from pliant.capture.program import Arguments, CapturedProgram, ExampleFails, Keywords, Trace, traced
from pliant.capture.statistics import count
from pliant.capture.structures import MISSING
from pliant.core import journal
from pliant.core.location import Location, user_location
from pliant.core.locks import fork_safe_lock
from pliant.core.state import followed, setting, state
from pliant.core.tensor import Tensor
from pliant.graph.errors import CaptureError, NeedsGuards
from pliant.graph.size_nodes import GuardMiss
from pliant.graph.tracer import NeedsRealCall
from pliant.sizes.scope import using_scope
from pliant.sizes.symbolic import DataDependentError

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine
    from pliant.capture.uncompiled import Redirection

_COMPILES_BEFORE_WARNING = 8
# A line that has caused this many programs will go on doing so, and Python is faster than compiling for every call.
_MOST_PROGRAMS_FOR_A_LINE = 32
# Beyond this many variants, the one that has gone unused longest is dropped, along with what it keeps alive.
_MOST_PROGRAMS = 64
_MOST_CALLEES = 1024

# Held while a finished trace is compiled, and never while the user's code runs.
_compiling = fork_safe_lock()


class RecompileWarning(UserWarning):
    """A compiled function keeps being compiled again, or runs as Python."""


class CompiledFunction:
    """A function that runs as compiled programs. Each call takes the first program whose guards hold."""

    __wrapped__: Callable[..., Any]
    _capturing = Capturing.NEEDED

    def __init__(self, function: Callable[..., Any], fullgraph: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"only a function or a module can be compiled, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.compile_count = 0
        self._fullgraph = fullgraph
        self._name = getattr(function, "__name__", type(function).__name__)
        # Most recently used first, and refusals last. It is replaced whole, and never changed.
        self._programs: tuple[CapturedProgram, ...] = ()
        self._lessons = Lessons()
        self._causes: list[Miss] = []
        self._blame: collections.Counter[object] = collections.Counter()
        # Once set, why a call that fits no program runs as Python.
        self._surrender: Miss | None = None
        # The one that the user called, which the callees of its uncompiled frames share these with.
        self._root = self
        self._gaps: dict[object, Miss] = {}
        self._callees: dict[object, _Callee] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if state.interpreter is not None:
            return followed(self.__wrapped__)(*args, **kwargs)
        if journal.is_needed:
            with journal.attempts():
                return self._call(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: Arguments, kwargs: Keywords) -> Any:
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
                return self._run_as_python(outcome, args, kwargs)
            misses.append(outcome)
            journal.rewind()
        return self._compile_and_run(programs, misses, args, kwargs)

    def _prefer(self, program: CapturedProgram) -> None:
        # Another thread may be adding a program. The order is only a matter of speed, so it is not worth a wait.
        if _compiling.acquire(blocking=False):
            self._keep(program)
            _compiling.release()

    def _keep(self, program: CapturedProgram) -> None:
        programs = (program, *(other for other in self._programs if other is not program))[:_MOST_PROGRAMS]
        self._programs = tuple(sorted(programs, key=lambda each: each.refusal is not None))

    # Making programs

    def _compile_and_run(
        self, tried: tuple[CapturedProgram, ...], misses: list[Miss], args: Arguments, kwargs: Keywords
    ) -> Any:
        if state.forward is not None:
            # Tangents pass through `no_grad`, which a program could not tell from `detach`.
            return self.__wrapped__(*args, **kwargs)
        if self._surrender is not None:
            return self._run_as_python(self._surrender, args, kwargs)
        self._expect_new_program(misses)
        start = time.perf_counter()
        trace, program = self._capture(args, kwargs, unless_added_to=tried)
        if trace.error is not None:
            return self._after_error(trace, misses, args, kwargs)
        if program is None:
            return self._call(args, kwargs)
        self._added(program, misses, args, kwargs, time.perf_counter() - start)
        journal.rewind()
        try:
            outcome = program.run(args, kwargs)
        except GuardMiss as failure:
            outcome = program.miss_for(failure)
        if type(outcome) is not Miss:
            return outcome
        if not outcome.needs_eager:
            # Another thread has changed a value since the trace, or an int from a tensor needs more than 64 bits.
            self._programs = tuple(other for other in self._programs if other is not program)
            reason = f"the program that was just made for it does not fit: {outcome.reason}"
            outcome = Miss(reason, outcome.location, needs_eager=True)
            self._count_against(outcome, _MOST_PROGRAMS_FOR_A_LINE // 4)
        return self._run_as_python(outcome, args, kwargs)

    @without_collections()
    def _capture(
        self, args: Arguments, kwargs: Keywords, unless_added_to: tuple[CapturedProgram, ...] | None = None
    ) -> tuple[Trace, CapturedProgram | None]:
        """A trace of this call, and its program, unless it has an error or another thread has added one meanwhile."""
        capturing = self._capturing
        while True:
            trace = traced(self.__wrapped__, args, kwargs, self._lessons, capturing)
            if trace.error is None:
                self._inspect(trace)
                try:
                    with _compiling:
                        if unless_added_to is not None and not set(self._programs) <= set(unless_added_to):
                            return trace, None
                        program = trace.compile()
                        if unless_added_to is not None:
                            self._keep(program)
                        return trace, program
                except Retrace:
                    continue
                except (Unsupported, ExampleFails, Exception) as error:
                    trace.error = error
            # A script refuses what it cannot capture, but not what later code would see through.
            may_guard = capturing is Capturing.NEEDED or (capturing and isinstance(trace.error, NeedsGuards))
            if not isinstance(trace.error, CaptureError) or not may_guard:
                return trace, None
            # Something that was captured has turned out to be wrong for what came later. Guards are always right.
            capturing = Capturing.NONE

    def _inspect(self, trace: Trace) -> None:
        """Raise if a finished trace should not become a program."""

    def _expect_new_program(self, misses: list[Miss]) -> None:
        """Raise if these misses should not lead to another program."""

    def _prepare(self, args: Arguments, kwargs: Keywords) -> None:
        """Capture a program for these arguments without running it."""
        start = time.perf_counter()
        with setting(interpreter=None), using_scope(None), journal.closed():
            trace, program = self._capture(args, kwargs, unless_added_to=self._programs)
        if program is not None:
            self._added(program, [], args, kwargs, time.perf_counter() - start)
        elif trace.error is not None and not isinstance(trace.error, Unsupported):
            raise trace.exception()

    def _added(
        self, program: CapturedProgram, misses: list[Miss], args: Arguments, kwargs: Keywords, seconds: float
    ) -> None:
        count(compiles=1, compile_seconds=seconds)
        self.compile_count += 1
        if self._root is not self:
            self._root.compile_count += 1
        if not misses:
            return
        self._causes.append(misses[0])
        self._count_against(misses[0])
        if len(self._causes) + 1 == _COMPILES_BEFORE_WARNING:
            _warn(
                f"{self._name} has been compiled {_COMPILES_BEFORE_WARNING} times, last because {misses[0].reason}. "
                "Pass a value that changes as an argument or keep it in a tensor, keep sizes symbolic with sym_min, "
                "sym_max, cond and while_loop, and call explain() to see every cause",
                misses[0].location,
            )

    def _count_against(self, miss: Miss, weight: int = 1) -> None:
        self._blame[miss.location] += weight
        if self._blame[miss.location] >= _MOST_PROGRAMS_FOR_A_LINE and not self._fullgraph:
            self._surrender = Miss(
                f"it would be compiled again and again: {miss.reason}", miss.location, needs_eager=True
            )

    # Running as Python

    def _after_error(self, trace: Trace, misses: list[Miss], args: Arguments, kwargs: Keywords) -> Any:
        error = trace.error
        is_refused = isinstance(error, ControlFlowError if self._capturing is Capturing.NEEDED else DataDependentError)
        is_refused &= not isinstance(error, NeedsGuards)
        is_refused |= isinstance(error, MissingOp) and self._root is self
        if is_refused or (self._fullgraph and not trace.has_failed and isinstance(error, Exception)):
            raise trace.exception()
        miss = _miss_for(trace)
        # An op raises these for its arguments, but a trace also does for what it cannot hold.
        if trace.has_failed or isinstance(error, NotImplementedError | OverflowError):
            tracked = [known.original for known in trace.tracer.tensors.values() if known.entrance is not None]
            miss.failure = trace.written_tensors(), tracked
            result = self._run_as_python(miss, args, kwargs)
            # Python has not raised, so the error was the trace's own after all.
            self._refuse(trace, _miss_for(trace), misses)
            return result
        if not getattr(error, "is_passing", False):
            self._refuse(trace, miss, misses)
        return self._run_as_python(miss, args, kwargs)

    def _refuse(self, trace: Trace, miss: Miss, misses: list[Miss]) -> None:
        """Let later calls like this one run as Python without another trace."""
        with _compiling:
            self._keep(trace.refusal(miss))
        if misses:
            self._count_against(miss, _MOST_PROGRAMS_FOR_A_LINE // 8)

    def _run_as_python(self, miss: Miss, args: Arguments, kwargs: Keywords) -> Any:
        # Imported here, since most processes never need it.
        from pliant.capture.uncompiled import run_to_failure

        journal.rewind()
        if miss.failure is not None:
            result = run_to_failure(lambda: self.__wrapped__(*args, **kwargs), *miss.failure)
            self._report(miss)
            return result
        if self._fullgraph:
            raise CaptureError(
                f"{self._name} cannot be compiled whole, because {miss}; change that line, or drop fullgraph=True to "
                "let it run as Python"
            )
        self._report(miss)
        return self._redirected(args, kwargs)

    def _redirected(self, args: Arguments, kwargs: Keywords) -> Any:
        return self._redirection.of(self.__wrapped__)(*args, **kwargs)

    def _report(self, miss: Miss) -> None:
        if self._root is self:
            count(eager_calls=1)
        gaps, key = self._root._gaps, miss.location or miss.reason
        if key not in gaps:
            gaps[key] = miss
            _warn(f"part of {self._root._name} runs uncompiled, because {miss.reason}", miss.location)

    @functools.cached_property
    def _redirection(self) -> Redirection:
        from pliant.capture.uncompiled import Redirection

        return Redirection(self._compiled_callee)

    def _compiled_callee(self, callee: Any) -> object:
        """What a frame that runs as Python calls in place of `callee`."""
        receiver = callee.__self__ if type(callee) is types.MethodType else None
        function = callee if receiver is None else callee.__func__
        if type(function) is not types.FunctionType:
            receiver, function = callee, inspect.getattr_static(type(callee), "__call__", None)
        if type(function) is not types.FunctionType or isinstance(receiver, type):
            return callee
        if not getattr(function, "is_recursive", True):
            return self._redirection.of(callee)
        origin, code = origin_of(function), function.__code__
        if origin not in FOLLOWED or code.co_flags & (
            inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
        ):
            return callee
        has_model = is_model(type(receiver))
        key = code, id(getattr(function, "__wrapped__", None)), id(receiver) if has_model else None
        if key not in self._callees and len(self._callees) < _MOST_CALLEES:
            self._callees[key] = _Callee(self, function.__qualname__, origin is Origin.USER or has_model)
        return functools.partial(self._callees[key].call, callee) if key in self._callees else callee

    # As an object

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """A report on the program for these arguments, or without arguments on the one used last. Nothing is run."""
        gaps = list(self._gaps.values())
        program = self._programs[0] if self._programs and not args and not kwargs else None
        if program is None and (args or kwargs or not gaps):
            with journal.closed():
                trace, program = self._capture(args, kwargs)
            if program is None and (trace.has_failed or isinstance(trace.error, ControlFlowError | NeedsRealCall)):
                raise trace.exception()
            gaps += [] if program else [_miss_for(trace)]
        callees = {each._name: each._programs[0] for each in self._callees.values() if each.compile_count}
        return explanation(self._name, program, self.compile_count, self._causes, gaps, callees)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _BoundFunction(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A decorated function has lost its name to this object, which is therefore what pickle must look up.
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return type(self), (self.__wrapped__, *((True,) if self._fullgraph else ()))

    def __repr__(self) -> str:
        return f"<compiled {self._name}>"


def _miss_for(trace: Trace) -> Miss:
    error = trace.error
    error = error.__cause__ if isinstance(error, ExampleFails) else error
    reason = error.reason if isinstance(error, Unsupported) else f"its trace ends with {type(error).__name__}: {error}"
    return Miss(reason, trace.location, needs_eager=True)


def _warn(message: str, location: Location | None) -> None:
    location = location or user_location()
    warnings.warn_explicit(f"{message} ({location})", RecompileWarning, location.file, location.line)


def _invoke(self: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return self(*args, **kwargs)


@models(_invoke)
def _follow_invoked(machine: Machine, /, *args: object, **kwargs: object) -> object:
    return machine.call(*args, **kwargs)


class _Callee(CompiledFunction):
    """The programs for the functions of one definition that uncompiled frames call. The function is an argument."""

    def __init__(self, root: CompiledFunction, name: str, is_promising: bool) -> None:
        super().__init__(_invoke)
        self._root, self._name = root, name
        # A library's function is worth a trace only if it is given a tensor.
        self._is_promising = is_promising
        self._uses_tensors = True

    def call(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Call one of the functions."""
        if state.interpreter is not None or not (self._is_promising or _has_tensor(*args, *kwargs.values())):
            return function(*args, **kwargs)
        return self(function, *args, **kwargs) if self._uses_tensors else self._redirected((function, *args), kwargs)

    def _inspect(self, trace: Trace) -> None:
        if not self._programs and not any(value.shape for node in trace.tracer.graph.nodes for value in node.outputs):
            raise _UsesNoTensors

    def _compile_and_run(
        self, tried: tuple[CapturedProgram, ...], misses: list[Miss], args: Arguments, kwargs: Keywords
    ) -> Any:
        with contextlib.suppress(_UsesNoTensors):
            return super()._compile_and_run(tried, misses, args, kwargs)
        self._uses_tensors = False
        return self._redirected(args, kwargs)

    def _report(self, miss: Miss) -> None:
        """The warning for the outermost frame has named the first line that cannot be compiled."""
        self._root._gaps.setdefault(miss.location or miss.reason, miss)

    def _redirected(self, args: Arguments, kwargs: Keywords) -> Any:
        return self._root._redirection.of(args[0])(*args[1:], **kwargs)


class _UsesNoTensors(Exception):
    """A callee has nothing to compile."""


def _has_tensor(*values: object) -> bool:
    return any(isinstance(value, Tensor) or is_model(type(value)) or dialect_of(value) for value in values)


@models_instances(CompiledFunction)
def _inline(machine: Machine, compiled: CompiledFunction, /, *args: object, **kwargs: object) -> object:
    if (record := machine.heap.records.get(id(compiled))) is not None:
        machine.paths.pin(record.origin)
    return machine.call(machine.paths.fixed(compiled.__wrapped__, "self"), *args, **kwargs)


@models(CompiledFunction.__get__)
def _bind(machine: Machine, compiled: CompiledFunction, instance: object) -> object:
    return compiled if instance is MISSING else types.MethodType(compiled, instance)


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


def _is_module(value: object) -> bool:
    return is_model(type(value)) and callable(value)


def handle_on(module: object, members: dict[str, object]) -> Any:
    """Another object with the same attributes as `module`, of a subclass that has `members`."""
    kind = type(module)
    members = {"__module__": kind.__module__, "_orig_mod": property(lambda self: module), **members}
    handle: Any = object.__new__(types.new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(members)))
    object.__setattr__(handle, "__dict__", vars(module))
    return handle


def public_form(compiled: CompiledFunction) -> Any:
    """What the user gets: a module if a module was compiled, else the function itself."""
    if not _is_module(module := compiled.__wrapped__):
        return compiled
    reduction = compiled.__reduce__()
    assert not isinstance(reduction, str), "only a decorated function is pickled by name"
    remake, (_, *options) = reduction
    members = {
        "__call__": staticmethod(compiled),
        "__copy__": lambda self: public_form(remake(copy.copy(module), *options)),
        "__reduce_ex__": lambda self, protocol: (public_form, (compiled,)),
        "_compiled": staticmethod(compiled),
        "compile_count": property(lambda self: compiled.compile_count),
        "explain": staticmethod(compiled.explain),
    }
    dialect = dialect_of(module)
    return handle_on(module, members | (dialect.members_for(compiled) if dialect else {}))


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

    The result takes the same arguments and does the same. It has `compile_count` and `explain(*args)`. With `fullgraph`
    it raises instead of running any part as Python, and with `disable` it is `model` itself. PyTorch's other keywords
    are speed hints, and have no effect.
    """
    if model is None:
        return functools.partial(compile, fullgraph=fullgraph, disable=disable)
    return model if disable else public_form(CompiledFunction(model, fullgraph))


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """A function or a module that runs as Python when compiled code calls it. Also a decorator.

    Unless `recursive`, what it calls is compiled.
    """
    if fn is None:
        return functools.partial(disable, recursive=recursive)
    if isinstance(fn, type):
        fn.__call__ = disable(fn.__call__, recursive)  # type: ignore[method-assign]
        return fn

    def uncompiled(*args: object, **kwargs: object) -> object:
        return fn(*args, **kwargs)

    uncompiled.is_recursive = recursive  # type: ignore[attr-defined]
    return handle_on(fn, {"__call__": staticmethod(uncompiled)}) if _is_module(fn) else functools.wraps(fn)(uncompiled)
