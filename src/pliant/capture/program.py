"""Trace one call of a function into a program: a graph, its guards, and the code that runs it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pliant.autograd.anomalies import is_anomaly_check_nan_enabled
from pliant.backends.cpu.executable import Executable
from pliant.capture.bytecode import has_except_clause
from pliant.capture.calling import Call
from pliant.capture.environment import Environment
from pliant.capture.executed import Executed
from pliant.capture.inputs import ProgramTracer
from pliant.capture.object_state import ObjectState, RunTimeSlots, Write
from pliant.capture.results import Results
from pliant.capture.rewriting import rewrite
from pliant.capture.source import MISSING, Miss, Source, as_tuple
from pliant.capture.structures import take_apart
from pliant.core import dtypes
from pliant.core.location import Location
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.core.watching import watching
from pliant.graph.ir import Graph


@dataclass(eq=False)
class Program:
    """One variant of a compiled function."""

    # Takes `args` and `kwargs`. Gives the result or a `Miss`, or raises `GuardMiss`.
    run: Callable[[tuple[Any, ...], dict[str, Any]], Any]
    graph: Graph
    executable: Executable | None
    # The Python values that are constants of the graph, with the lines that read them.
    static_values: dict[str, Location | None]
    # The containers that were there before the trace and whose entries could be fetched at run time, by identity.
    state_containers: set[int]


@dataclass
class Varying:
    """What has been seen to change between calls, so that later programs fetch it instead of guarding it."""

    slots: RunTimeSlots = field(default_factory=dict)
    # Cells and dicts of globals, by their identity and the variable's name.
    variables: dict[tuple[int, str], Any] = field(default_factory=dict)

    def learn(self, program: Program, miss: Miss) -> None:
        """A tensor, or a module's float such as a temperature, that has been replaced once is likely to be again."""
        if miss.variable is not None:
            container, name = miss.variable
            self.variables[id(container), name] = container
        elif miss.slot is not None and id(miss.slot[0]) in program.state_containers:
            container, key = miss.slot
            if isinstance(container, dict) and type(container.get(key)) in (float, Tensor):
                self.slots[id(container), key] = container


class Trace:
    """One call of `function`, recorded. If it `rewrites`, Python's control flow is captured too."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        varying: Varying,
        rewrites: bool,
    ) -> None:
        self.function = function
        self.source = Source()
        self.tracer = ProgramTracer(self.source)
        self.objects = ObjectState(self.tracer, varying.slots)
        self.executed = Executed()
        self._guard_modes()
        # Restoring the grad mode undoes a bare `set_grad_enabled`, which the program then does on each call.
        with self.tracer.recording(), setting(grad_enabled=state.grad_enabled):
            args, kwargs = self._admit_arguments(args, kwargs)
            for (_, name), container in varying.variables.items():
                self.tracer.admit_variable(container, name)
            try:
                with watching(self.objects), self.executed.noting():
                    self.result = (rewrite(function) if rewrites else function)(*args, **kwargs)
            finally:
                self.writes = self.objects.roll_back()
            self.grad_enabled = state.grad_enabled

    def _guard_modes(self) -> None:
        source, default = self.source, dtypes.get_default_dtype()
        miss = Miss(f"grad mode is now {'off' if state.grad_enabled else 'on'}", is_circumstance=True)
        source.guard(f"{source.constant(state)}.grad_enabled is {state.grad_enabled}", miss)
        is_checked = is_anomaly_check_nan_enabled()
        condition = f"{source.call(is_anomaly_check_nan_enabled)} is {is_checked}"
        miss = Miss(f"anomaly detection is now {'off' if is_checked else 'on'}", is_circumstance=True)
        source.guard(
            condition if is_checked else f"{source.constant(state)}.node_observer is None or {condition}", miss
        )
        miss = Miss(f"the default dtype is no longer {default.name}")
        source.guard(f"{source.call(dtypes.get_default_dtype)} is {source.constant(default)}", miss)

    def _admit_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        source, admit = self.source, self.tracer.admit
        keywords = f"tuple(kwargs) == {tuple(kwargs)!r}" if kwargs else "not kwargs"
        source.guard(f"len(args) == {len(args)} and {keywords}", Miss("other arguments are passed"))
        labels = argument_labels(self.function, len(args))
        return (
            tuple(map(admit, args, source.unpack("args", len(args)), labels)),
            {key: admit(value, f"kwargs[{key!r}]", f"argument {key}") for key, value in kwargs.items()},
        )

    def compile(self) -> Program:
        """The program that does what the call did."""
        source = self.source
        with self.tracer.recording():
            results = Results(self.tracer, self.objects.existing)
            may_catch = any(has_except_clause(code) for code, _ in self.executed.code.values())
            call = Call(self.tracer, results, may_catch)
            returned = results.expression(self.result)
            effects = [self._state_write(write, results) for write in self.writes]
            effects += self._argument_writes(results)
            graph = call.close()
        environment = Environment(self.tracer, self.objects, self.executed)
        environment.guard(self.function)
        call.write(graph)
        source.lines += effects
        if self.grad_enabled != state.grad_enabled:
            source.add(f"{source.constant(state)}.grad_enabled = {self.grad_enabled}")
        source.add(f"return {returned}")
        return Program(source.build(), graph, call.executable, environment.watched, set(self.objects.existing))

    def _state_write(self, write: Write, results: Results) -> str:
        container, key = self.source.constant(write.container), self.source.constant(write.key)
        if write.value is MISSING:
            return f"{container}.pop({key}, None)"
        return f"{container}[{key}] = {results.expression(write.value)}"

    def _argument_writes(self, results: Results) -> list[str]:
        """Statements that change the caller's lists, dicts and dataclasses as the trace changed its copies."""
        statements = []
        for known in self.tracer.containers.values():
            if known.is_changed:
                layout, items = take_apart(known.copy)
                statements.append(self.source.call(layout.fill, known.name, as_tuple(map(results.expression, items))))
        return statements


def argument_labels(function: Any, count: int) -> list[str]:
    """What messages call the first `count` positional arguments of a function or a module."""
    try:
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [f"argument {names[position] if position < len(names) else position}" for position in range(count)]
