"""Trace one call of a function into a program: a graph, its guards, and the code that runs it."""

from __future__ import annotations

import inspect
import re
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from pliant.autograd.anomalies import is_anomaly_check_nan_enabled
from pliant.backends.cpu.executable import Executable
from pliant.capture.boundary.calling import Call
from pliant.capture.boundary.source import Miss, Source, as_tuple
from pliant.capture.bytecode import has_except_clause
from pliant.capture.environment import Environment
from pliant.capture.executed import Executed
from pliant.capture.object_state import ObjectState, RunTimeSlots, SlotKey, Write
from pliant.capture.rewriting import rewrite
from pliant.capture.snapshot import WHOLE, store
from pliant.capture.structures import MISSING, take_apart
from pliant.capture.values import CallResults, CallTracer, tags_of
from pliant.core import dtypes
from pliant.core.location import Location, warn
from pliant.core.locks import fork_safe_lock
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.core.watching import watching
from pliant.graph.ir import Graph
from pliant.graph.region_tracer import CaptureError
from pliant.graph.size_nodes import GuardMiss

# A trace works on the real objects, so one thread traces at a time, and meanwhile no program assigns to them.
tracing_lock = fork_safe_lock()


@dataclass(eq=False)
class Program:
    """One variant of a compiled function."""

    # Takes `args` and `kwargs`. Gives the result or a `Miss`, or raises `GuardMiss`.
    run: Callable[[tuple[Any, ...], dict[str, Any]], Any]
    graph: Graph
    executable: Executable | None
    # The Python values that are constants of the graph, with the lines that read them.
    static_values: dict[str, Location | None]
    # The containers under modules, whose entries could be fetched at run time, by identity.
    state_containers: set[int]
    symbol_labels: dict[str, str]
    # The lines at which Python took the value of something that data decides.
    frozen_at: set[Location]

    def miss_for(self, failure: GuardMiss) -> Miss:
        """A guard of the graph that has failed, in the user's terms."""
        names = dict.fromkeys(re.findall(r"\w+", failure.reason))
        legend = " and ".join(f"{name} is {self.symbol_labels[name]}" for name in names if name in self.symbol_labels)
        if not legend and failure.location in self.frozen_at:
            return Miss("a number that Python took from a tensor has changed", failure.location)
        reason = f"{failure.reason}, where {legend}" if legend else failure.reason
        return Miss(f"a size or value is not as assumed: {reason}", failure.location)


@dataclass
class Varying:
    """What has been seen to change between calls, so that later programs fetch it instead of guarding it."""

    slots: RunTimeSlots = field(default_factory=dict)
    # Cells and dicts of globals, by their identity and the variable's name.
    variables: dict[tuple[int, str], Any] = field(default_factory=dict)
    # The code that changed some of the slots, with its globals. Through it a later trace finds them from the start.
    code: dict[tuple[int, int], tuple[types.CodeType, dict[str, Any]]] = field(default_factory=dict)

    def extended_by(self, trace: Trace) -> Varying | None:
        """A copy with the slots that a trace both read and replaced, or `None` if none of them is news."""
        if trace.objects.evolving.keys() <= self.slots.keys():
            return None
        return Varying(self.slots | trace.objects.evolving, self.variables, self.code | trace.executed.code)

    def learn_from_miss(self, program: Program, miss: Miss) -> None:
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
        self.tracer = CallTracer(self.source)
        self.objects = ObjectState(self.tracer, varying.slots)
        self.executed = Executed(self.objects.entering)
        self._guard_modes()
        # Restoring the grad mode undoes a bare `set_grad_enabled`, which the program then does on each call.
        with self.tracer.recording(), setting(grad_enabled=state.grad_enabled):
            args, kwargs = self._admit_arguments(args, kwargs)
            for (_, name), container in varying.variables.items():
                self.tracer.admit_variable(container, name)
            try:
                self.objects.include((function, "self"), *self.tracer.static_arguments)
                for code, variables in varying.code.values():
                    self.objects.entering(code, variables)
                with watching(self.objects), self.executed.noting():
                    self.result = (rewrite(function) if rewrites else function)(*args, **kwargs)
            finally:
                self.objects.roll_back(lambda: self._environment(Source()).slots_read)
            self.grad_enabled = state.grad_enabled
        if (misled := self.executed.misled) is not None:
            raise CaptureError(
                f"{misled.co_name} ({Location(misled.co_filename, misled.co_firstlineno)}) is not rewritten, and may "
                "read a list that a captured loop or branch has filled; make it a plain function or method, or stack "
                "the list first"
            )

    def _environment(self, source: Source) -> Environment:
        environment = Environment(source, self.tracer, self.objects, self.executed)
        environment.guard(self.function)
        return environment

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
            results = CallResults(self.tracer, self.objects.reached, self.executed.constructed)
            may_catch = any(has_except_clause(code) for code, _ in self.executed.code.values())
            call = Call(self.tracer, results, may_catch)
            returned = results.expression(self.result)
            effects = [f"    {self._state_write(write, results)}" for write in self.objects.writes]
            if effects:
                effects.insert(0, f"with {source.constant(tracing_lock)}:")
            effects += self._argument_writes(results)
            graph = call.close()
        environment = self._environment(source)
        self._guard_containers(environment.slots_read)
        if self.objects.generators_used:
            reason = f"it draws from {self.objects.generators_used[0]}; draw with Pliant's functions, or outside it"
            source.add(f"return {source.constant(Miss(reason, needs_eager=True))}")
        else:
            self._warn_of_side_effects(environment)
            call.write(graph)
            source.lines += effects
            if self.grad_enabled != state.grad_enabled:
                source.add(f"{source.constant(state)}.grad_enabled = {self.grad_enabled}")
            source.add(f"return {returned}")
        return Program(
            source.build(),
            graph,
            call.executable,
            environment.watched,
            set(self.objects.module_containers),
            self.tracer.symbol_labels,
            {each.location for each in self.tracer.decisions if each.is_from_data and not each.is_branch},
        )

    def _warn_of_side_effects(self, environment: Environment) -> None:
        for name in self.objects.side_effects:
            warn(
                f"{name} changes only while the function is being traced, and not on later calls; return the value "
                "and store it outside, or assign it to an attribute"
            )
        for name in environment.iterators:
            warn(
                f"`{name}` advances only while the function is being traced, so later calls see one value; take its "
                "items outside, and pass them as arguments"
            )

    def _guard_containers(self, slots_read: Collection[SlotKey]) -> None:
        """The trace got copies of the containers that were passed, so it cannot see a change under another name."""
        source, passed = self.source, self.tracer.containers.values()
        others = {id(write.container): write.container for write in self.objects.writes}
        identities = as_tuple(f"id({known.name})" for known in passed)
        if any(known.is_changed for known in passed):
            reached = self.objects.reached
            others.update((identity, reached[identity]) for identity, _ in slots_read if identity in reached)
            if len(passed) > 1:
                miss = Miss("two containers that were distinct are now the same one")
                source.guard(f"len(set({identities})) == {len(passed)}", miss)
        if passed and others:
            miss = Miss("it changes a container that it is passed and also reaches in another way", needs_eager=True)
            source.guard(f"{source.constant(others)}.keys().isdisjoint({identities})", miss)

    def _state_write(self, write: Write, results: CallResults) -> str:
        container, key = self.source.constant(write.container), self.source.constant(write.key)
        value = results.expression(write.value)
        if isinstance(write.container, dict) and write.key is not WHOLE and write.value is not MISSING:
            return f"{container}[{key}] = {value}"
        return self.source.call(store, container, key, value)

    def _argument_writes(self, results: CallResults) -> list[str]:
        """Statements that change the caller's containers, and its tensors' attributes, as the trace changed copies."""
        statements = []
        for known in self.tracer.containers.values():
            if known.is_changed:
                layout, items = take_apart(known.copy)
                statements.append(self.source.call(layout.fill, known.name, as_tuple(map(results.expression, items))))
        for tensor in list(self.tracer.tensors.values()):
            for name, value in tags_of(tensor.stand_in).items():
                if value is not vars(tensor.original).get(name, MISSING):
                    statements.append(f"{tensor.name}.__dict__[{name!r}] = {results.expression(value)}")
        return statements


def argument_labels(function: Any, count: int) -> list[str]:
    """What messages call the first `count` positional arguments of a function or a module."""
    try:
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [f"argument {names[position] if position < len(names) else position}" for position in range(count)]
