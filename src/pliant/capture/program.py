"""Trace one call of a function into a program: a graph, its guards, and the code that runs it."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pliant.autograd.anomalies import is_anomaly_check_nan_enabled
from pliant.backends.executables import Executable, executable_for
from pliant.capture.boundary.calling import Invocation
from pliant.capture.boundary.inputs import ProgramTracer
from pliant.capture.boundary.source import Miss, Source, as_tuple
from pliant.capture.control.branches import Capturing, present_modes
from pliant.capture.dialects import Dialect, MissingOp, OtherDialect, Run, dialect_of
from pliant.capture.interpreter.machine import Machine
from pliant.capture.log.closing import add_last_guards
from pliant.capture.log.heap import Heap
from pliant.capture.log.paths import Paths
from pliant.capture.log.values import Lessons, Pending, Retrace, Unsupported, Variation
from pliant.capture.models import iteration, prelude
from pliant.capture.origins import Origin
from pliant.capture.rebuilding import Rebuilder
from pliant.core import dtypes, journal
from pliant.core.arrays import contiguous
from pliant.core.location import Location
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.graph.errors import CaptureError
from pliant.graph.ir import Graph, Node
from pliant.graph.size_nodes import GuardMiss, check
from pliant.sizes.symbolic import DataDependentError

Arguments = tuple[object, ...]
Keywords = dict[str, object]

# Each pass learns something new, so only a function with very many things to learn gets this far.
_MOST_PASSES = 64


@dataclass(eq=False)
class CapturedProgram:
    """One variant of a compiled function."""

    # Takes `args` and `kwargs`. Gives the result or a `Miss`, or raises `GuardMiss`.
    run: Callable[[Arguments, Keywords], Any]
    graph: Graph
    executable: Executable | None = None
    # The Python values that are constants of the graph, with the lines that read them.
    static_values: dict[str, Location | None] = field(default_factory=dict)
    symbol_labels: dict[str, str] = field(default_factory=dict)
    # The lines at which Python took the value of something that data decides.
    frozen_at: set[Location | None] = field(default_factory=set)
    # If set, all that `run` does is to tell the calls that have to run as Python, for this reason.
    refusal: Miss | None = None

    def miss_for(self, failure: GuardMiss) -> Miss:
        """A guard of the graph that has failed, in the user's terms."""
        names = dict.fromkeys(re.findall(r"\w+", failure.reason))
        legend = " and ".join(f"{name} is {self.symbol_labels[name]}" for name in names if name in self.symbol_labels)
        if not legend and failure.location in self.frozen_at:
            return Miss("a number that Python took from a tensor has changed", failure.location)
        reason = f"{failure.reason}, where {legend}" if legend else failure.reason
        return Miss(f"a size or value is not as assumed: {reason}", failure.location)


class ExampleFails(BaseException):
    """The graph so far raises on the example. That happened at an earlier line, so no handler here may see it."""


class _Tracer(ProgramTracer):
    def _run_example(self) -> bool:
        with _as_example_failure():
            return super()._run_example()

    def _run_host_part(self) -> None:
        with _as_example_failure():
            super()._run_host_part()

    def _run_scalars(self, node: Node, depth: int = 0) -> bool:
        with _as_example_failure():
            return super()._run_scalars(node, depth)


@contextlib.contextmanager
def _as_example_failure() -> Iterator[None]:
    try:
        yield
    except DataDependentError:
        raise
    except Exception as error:
        raise ExampleFails from error


class Trace:
    """One call of `function`, recorded. Nothing outside it is changed."""

    def __init__(
        self,
        function: Callable[..., object],
        lessons: Lessons,
        capturing: Capturing,
        dialect: type[Dialect] | None = None,
    ) -> None:
        self.function = function
        self.source = Source()
        self.tracer: ProgramTracer = _Tracer(self.source)
        self.heap = Heap(Paths(self.tracer, lessons, dialect))
        self.dialect = self.heap.paths.dialect
        self.machine = Machine(self.heap, capturing, _rehearse)
        self.result: object = None
        # What ended it, if it did not get to the end.
        self.error: BaseException | None = None
        self.location: Location | None = None
        # The thread's modes before the call, and those that it leaves changed.
        self._modes = present_modes() | (self.dialect.modes() if self.dialect else {})
        self.changed_modes: dict[str, object] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Let the trace go on."""
        modes = self._modes | (self.dialect.trace_modes() if self.dialect else {})
        with self.tracer.recording(), setting(**modes, follower=self.machine.follow, location=None):
            yield

    def record(
        self, args: Arguments, kwargs: Keywords, prepare: Callable[[Trace, Sequence[Pending]], None] | None = None
    ) -> None:
        """Run the call, after `prepare` has seen the arguments. Only a `Retrace` is raised."""
        machine = self.machine
        self._guard_modes()
        with self.recording(), self._closing_managers():
            try:
                positional, named = self._arguments(args, kwargs)
                if prepare is not None:
                    prepare(self, [*positional, *named.values()])
                call = self.heap.paths.fixed(self.function, "self"), positional, named
                self.result = machine.interpret(prelude.invoke, Origin.FRAMEWORK, call, {})  # type: ignore[arg-type]
                for generator in list(machine.generators):
                    iteration.abandon(machine, generator)
                self.heap.check_promises()
            except (Retrace, KeyboardInterrupt):
                raise
            except BaseException as error:
                if not isinstance(error, Exception | Unsupported | ExampleFails) and not machine.is_thrown(error):
                    raise
                self.error, self.location = error, getattr(error, "location", None) or machine.last_location
            self.changed_modes = {name: mode for name, mode in present_modes().items() if mode != self._modes[name]}

    @contextlib.contextmanager
    def _closing_managers(self) -> Iterator[None]:
        """A trace or an arm that is given up leaves Pliant's own `with` blocks open.

        Their generators would restore the thread's modes whenever Python came to collect them.
        """
        try:
            yield
        finally:
            for value in reversed(list(self.heap.natives.values())):
                if inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_SUSPENDED:
                    value.close()

    @property
    def has_failed(self) -> bool:
        """Whether the call itself raises, as opposed to the trace being unable to follow it."""
        return isinstance(self.error, ExampleFails) or (self.error is not None and self.machine.is_thrown(self.error))

    def exception(self) -> BaseException:
        """The error, for a caller that cannot leave the call to Python."""
        error: Any = self.error
        if isinstance(error, MissingOp):
            return NotImplementedError(
                f"the call cannot be compiled, because {error.reason}, at {self.location}; write that line with other "
                "ops, or let its function run as Python with pliant.compiler.disable"
            )
        if isinstance(error, Unsupported):
            return CaptureError(f"the call cannot be captured, because {error.reason}, at {self.location}")
        error = error.__cause__ if isinstance(error, ExampleFails) else error
        if self.has_failed or isinstance(error, DataDependentError):
            # The interpreter's frames would tell the user nothing.
            error.__traceback__, error.__suppress_context__ = None, True
        error.add_note(f"This happened while the call was being traced, at {self.location}")
        return error

    def _guard_modes(self) -> None:
        source, default = self.source, dtypes.get_default_dtype()
        for name in ("grad_enabled", "autocast", "default_device", "forward"):
            mode = self._modes[name]
            reason = f"grad mode is now {'off' if mode else 'on'}" if name == "grad_enabled" else f"{name} has changed"
            condition = f"{source.constant(state)}.{name} {'==' if type(mode) is str else 'is'} {source.literal(mode)}"
            source.guard(condition, Miss(reason, is_circumstance=True))
        is_checked = is_anomaly_check_nan_enabled()
        condition = f"{source.call(is_anomaly_check_nan_enabled)} is {is_checked}"
        miss = Miss(f"anomaly detection is now {'off' if is_checked else 'on'}", is_circumstance=True)
        source.guard(
            condition if is_checked else f"{source.constant(state)}.node_observer is None or {condition}", miss
        )
        miss = Miss(f"the default dtype is no longer {default.name}")
        source.guard(f"{source.call(dtypes.get_default_dtype)} is {source.constant(default)}", miss)

    def _arguments(self, args: Arguments, kwargs: Keywords) -> tuple[tuple[Pending, ...], dict[str, Pending]]:
        source = self.source
        keywords = f"tuple(kwargs) == {source.constant(tuple(kwargs))}" if kwargs else "not kwargs"
        source.guard(f"len(args) == {len(args)} and {keywords}", Miss("other arguments are passed"))

        def argument(value: object, name: str, label: str, position: int | None = None) -> Pending:
            # The object of a method stays the same, as a module does.
            is_fixed = label == "argument self" or position in self.machine.lessons.fixed_arguments
            variation = Variation.NONE if is_fixed else Variation.ALL
            return self.heap.paths.entered(Pending(value, name, (None, label), label, variation))

        labels = argument_labels(self.function, len(args))
        return (
            tuple(map(argument, args, source.unpack("args", len(args)), labels, range(len(args)))),
            {
                key: argument(x, source.assign(f"kwargs[{source.literal(key)}]"), f"argument {key}")
                for key, x in kwargs.items()
            },
        )

    def written_tensors(self) -> list[Tensor]:
        """The tensors from outside that the call has written so far."""
        return [known.original for known in self.tracer.tensors.values() if known.is_target]

    def compile(self) -> CapturedProgram:
        """The program that does what the call did."""
        source, machine, effects = self.source, self.machine, self.heap.trials[0].effects
        with self.recording():
            results = Rebuilder(self.heap, machine.forced, lambda steps: iteration.settled(machine, steps))
            call = Invocation(self.tracer, results)
            returned = results.write(effects, self.result)
            if self.dialect is not None:
                self.dialect.check(self.changed_modes)
            graph = call.close()
        add_last_guards(self.heap)
        start = len(source.lines)
        call.write(graph)
        if effects or self.changed_modes or machine.needs_python_on_failure:
            self._leave_failures_to_python(start)
        source.lines += results.statements()
        source.lines += [
            f"{source.constant(state)}.{name} = {source.literal(x)}" for name, x in self.changed_modes.items()
        ]
        source.add(f"return {returned}")
        frozen_at = {each.location for each in machine.decisions if each.is_from_data and not each.is_branch}
        labels = self.tracer.symbol_labels
        return CapturedProgram(self._built(), graph, call.executable, self.heap.paths.static_values, labels, frozen_at)

    def _built(self) -> Run:
        run = self.heap.paths.lookups.build(self.heap.paths.is_lasting)
        return run if self.dialect is None else self.dialect.around(run)

    def _leave_failures_to_python(self, start: int) -> None:
        """A program that fails has changed nothing, so Python can run the statements that come before the error."""
        source, inputs = self.source, self.tracer.tensors.values()
        written = as_tuple(known.name for known in inputs if known.is_target)
        tracked = as_tuple(known.name for known in inputs if known.entrance is not None)
        source.lines[start:] = ["try:", *(f"    {line}" for line in source.lines[start:])]
        source.add(f"except {source.constant(GuardMiss)}: raise")
        source.add(f"except Exception: return {source.call(Miss.of_failure, written, tracked)}")

    def refusal(self, miss: Miss) -> CapturedProgram:
        """What recognises the calls that would get as far as this trace did."""
        source, tracer = self.source, self.tracer
        add_last_guards(self.heap)
        guards = [node for node in tracer.graph.nodes if node.primitive is check and node.params["error"] is None]
        graph = tracer.finish([]) if guards else Graph()
        # A collective must not run only to find out that Python has to run it.
        if guards and not any(node.primitive.is_collective for node in graph.nodes):
            tensors = {known.value: f"{known.name}._data" for known in tracer.tensors.values()}
            for known in (each for each in tracer.tensors.values() if each.is_captured):
                array, like = tensors[known.value], known.original._data
                kind = source.constant((type(like), like.shape, like.dtype))
                same = f"(type({array}), {array}.shape, {array}.dtype) == {kind}"
                source.guard(same, Miss(f"{known.label} has another shape, dtype or device"))
            arrays = (source.call(contiguous, tensors.get(value) or tracer.arrays[value]) for value in graph.inputs)
            source.add(f"try: {source.call(executable_for(graph, {}), as_tuple(arrays), as_tuple(tracer.integers))}")
            source.add(f"except {source.constant(GuardMiss)}: raise")
            source.add("except Exception: pass")
        source.add(f"return {source.constant(miss)}")
        return CapturedProgram(self._built(), graph, symbol_labels=tracer.symbol_labels, refusal=miss)


def _rehearse(function: Callable[..., object], args: Arguments, kwargs: Keywords) -> Heap | None:
    """What a call would read and change, if a trace can tell."""
    with setting(interpreter=None):
        trace = traced(function, args, kwargs, Lessons(), Capturing.NEEDED)
    return trace.heap if trace.error is None else None


def traced(
    function: Callable[..., object],
    args: Arguments,
    kwargs: Keywords,
    lessons: Lessons,
    capturing: Capturing,
    prepare: Callable[[Trace, Sequence[Pending]], None] | None = None,
) -> Trace:
    """A trace that has nothing left to learn from itself. It may have ended with an error."""
    dialect = dialect_of(function.__self__ if inspect.ismethod(function) else function)
    for _ in range(_MOST_PASSES):
        journal.rewind()
        trace = Trace(function, lessons, capturing, dialect)
        try:
            trace.record(args, kwargs, prepare)
        except Retrace as lesson:
            dialect = lesson.dialect if isinstance(lesson, OtherDialect) else dialect
            continue
        machine = trace.machine
        if trace.heap.paths.learn_replaced() and not trace.has_failed:
            continue
        if trace.error is None and capturing is Capturing.NEEDED and machine.has_regions and machine.has_guarded_sizes:
            # With control flow in the graph anyway, one more branch costs little, and saves a program.
            capturing = Capturing.ALL
            continue
        return trace
    trace.error = Unsupported("too many of its branches and calls have to be traced again")
    return trace


def argument_labels(function: Any, count: int) -> list[str]:
    """What messages call the first `count` positional arguments of a function or a module."""
    try:
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [f"argument {names[position] if position < len(names) else position}" for position in range(count)]
