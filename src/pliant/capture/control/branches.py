"""Capture two alternatives as one branch of the graph, with everything that each does to Python's state."""

from __future__ import annotations

import contextlib
import enum
import functools
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from pliant.autograd.regions import Branches
from pliant.capture.control.joining import Join
from pliant.capture.log.records import Loss, Trial
from pliant.capture.log.values import Condition, Deferred, Unsupported, as_resolved
from pliant.capture.origins import Origin
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.graph.errors import CaptureError
from pliant.sizes import SymBool, SymInt, as_template, sym_not
from pliant.sizes.expression import symbols_of
from pliant.sizes.prover import depends_on_data
from pliant.sizes.scope import Failure, current_scope

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

Arm = Callable[[], Any]

# What ends the capture of a region. A guard may still do in its place.
FAILURES = (Exception, Unsupported)
# The modes of a thread that code may change.
MODES = ("grad_enabled", "autocast", "default_device", "forward", "dual_level", "tangents_only")

# Code after a branch whose arms do not meet is traced in both, so these keep the work in bounds.
_MOST_BRANCHES = 4000
_MOST_FAILURES = 3
_DEEPEST = 24

_OTHER_MODES = "a mode such as `no_grad` would depend on the path that is taken; set it outside, or in a `with` block"


class Capturing(enum.IntEnum):
    """Which branches and loops on symbolic values become part of the graph. The others are guarded."""

    NONE = 0
    # Those on data, all loops, and those branches on sizes whose arms do no work on tensors.
    NEEDED = 1
    # Also the user's other branches on sizes.
    ALL = 2
    # The same, and one on data that cannot be captured is an error.
    STRICT = 3


class TooHeavy(CaptureError):
    """An arm of a branch on a size works on tensors. A program for each arm is then faster than one for both."""


class ControlFlowError(CaptureError):
    """A script has a branch or a loop on data that cannot be captured."""


class ArmRaises(BaseException):
    """One arm of a branch is certain to raise."""

    def __init__(self, error: BaseException, is_first: bool) -> None:
        self.error = error
        self.is_first = is_first


def present_modes() -> dict[str, object]:
    """The modes of the running thread."""
    return {name: getattr(state, name) for name in MODES}


@contextlib.contextmanager
def inside_region(machine: Machine, may_change_modes: bool = False) -> Iterator[Trial]:
    """Run an arm or a step, and undo it."""
    modes, exception, location = present_modes(), machine.exception, state.location
    try:
        with machine.heap.trial() as trial:
            yield trial
        trial.modes = present_modes()
        if trial.modes != modes and not may_change_modes:
            raise CaptureError(_OTHER_MODES)
    finally:
        vars(state).update(modes, location=location)
        machine.exception = exception


def capture(
    machine: Machine, condition: SymBool, arms: tuple[Arm, Arm], advanced: dict[int, object] | None = None
) -> Any:
    """The value of the arm that `condition` chooses. If that raises, nothing has changed."""
    frame, heap = machine.frames[-1], machine.heap
    site, was_light = frame.site, machine.is_light
    machine.branch_count += 1
    if not machine.capturing or machine.branch_count > _MOST_BRANCHES or len(heap.trials) > _DEEPEST:
        raise CaptureError("there are too many branches, or they nest too deeply; write a recursion as a loop")
    if site in machine.lessons.refused or machine.failures[site] >= _MOST_FAILURES:
        raise CaptureError(machine.lessons.refused.get(site, "it has failed before"))
    is_heavy = machine.capturing >= Capturing.ALL and (
        frame.origin is Origin.USER or frame.code.co_name in ("cond", "while_loop")
    )
    is_light = was_light or not (is_heavy or machine.is_from_data(condition))

    def run(position: int) -> tuple[object, Trial]:
        try:
            with inside_region(machine, may_change_modes=True) as trial:
                value = arms[position]()
        except BaseException as error:
            if machine.is_deliberate(error):
                raise ArmRaises(error, position == 0) from None
            raise
        return value, trial

    machine.is_light = is_light
    try:
        branches = Branches(condition, functools.partial(run, 0), functools.partial(run, 1))
        (left, first), (right, second) = branches.outcomes
        if first.modes != second.modes:
            raise CaptureError(_OTHER_MODES)
        join = Join(heap, branches, (first, second), site)
        result = join.values(left, right)
        join.state(advanced)
        is_on_shapes = any(str(symbol) in _axis_names(machine) for symbol in symbols_of(condition.margin))
        if is_light and (any(output.ndim for output in join.outputs[0]) or (join.has_sizes and is_on_shapes)):
            raise TooHeavy("its arms give tensors or sizes")
    except FAILURES as failure:
        machine.failures[site] += 1
        machine.has_guarded_sizes |= type(failure) is TooHeavy and frame.origin is Origin.USER
        raise
    finally:
        machine.is_light = was_light
    with recording_region(machine):
        join.finish()
    # Both arms may have left a `with` block.
    vars(state).update(first.modes)
    machine.has_regions |= not is_light and any(output.ndim for output in join.outputs[0])
    return result()


def _axis_names(machine: Machine) -> set[str]:
    return {name for name, label in machine.tracer.symbol_labels.items() if label.startswith("size ")}


@contextlib.contextmanager
def recording_region(machine: Machine) -> Iterator[None]:
    """A failure while a region enters the graph cannot be undone, so the trace starts again."""
    try:
        yield
    except FAILURES as error:
        machine.heap.give_up(Loss(None, str(error), machine.frames[-1].site))


def either(machine: Machine, condition: Condition, if_true: Arm, if_false: Arm) -> Any:
    """`if_true() if condition else if_false()`, as a branch, a check or a guard."""
    if type(condition) is SymBool:
        try:
            return capture(machine, condition, (if_true, if_false))
        except (ArmRaises, *FAILURES) as error:
            failure = error
        condition = instead(machine, condition, failure)
    return if_true() if machine.decide(condition) else if_false()


def instead(machine: Machine, condition: SymBool, failure: BaseException, construct: str = "branch") -> bool:
    """Decide a condition whose branch could not be captured: by a check if one arm raises, or else by a guard."""
    if isinstance(failure, ArmRaises):
        holds: Any = sym_not(condition) if failure.is_first else condition
        is_outermost = state.interpreter is machine.tracer
        raises_now = is_outermost and not depends_on_data(holds.margin) and current_scope().hint(holds.margin) < 0  # type: ignore[operator]
        if not raises_now and not (is_outermost and "except" in machine.handlers()):
            # Python raises the real exception, after the statements that come before it.
            machine.needs_python_on_failure = True
            current_scope().check(holds.margin, _failure_for(failure.error))
            return not failure.is_first
    elif isinstance(failure, ControlFlowError):
        raise failure
    elif machine.capturing is Capturing.STRICT and machine.is_from_data(condition):
        refuse(construct, failure)
    return machine.decide(condition)


def refuse(construct: str, failure: BaseException) -> NoReturn:
    """Raise the error of a script whose control flow cannot be captured."""
    cause = failure if isinstance(failure, CaptureError | Unsupported) else f"it raises {failure!r}"
    raise ControlFlowError(
        f"cannot capture the {construct} at {state.location}: {cause}. Or use pliant.compile, which makes a program "
        "for each path that is taken"
    )


def _failure_for(error: BaseException) -> Failure:
    """What a saved program raises in place of `error`."""
    is_plain = isinstance(error, Exception) and type(type(error).__init__) is types.WrapperDescriptorType
    values: list[object] = []

    def template(text: Any) -> str:
        text = as_resolved(text)
        if type(text) is Deferred and text.function is str.join:
            return template(text.args[0]).join(map(template, text.args[1]))  # type: ignore[call-overload]
        if type(text) is Deferred and text.function in (format, str, repr) and _is_outer_shape(text.args[0]):
            values.append(tuple(text.args[0]) if isinstance(text.args[0], tuple) else text.args[0])
            return "{}"
        return as_template(text) if type(text) is str else "..."

    text = template(error.args[0]) if error.args else ""
    return Failure(type(error) if is_plain else RuntimeError, text, tuple(values))  # type: ignore[arg-type]


def message_of(error: BaseException) -> str:
    """The text of an exception that traced code has raised, whose symbolic parts only a real call could fill in."""
    if all(type(argument) is str for argument in error.args):
        return str(error)
    failure = _failure_for(error)
    return failure.template.format(*failure.values)


def _is_outer_shape(value: object) -> bool:
    if isinstance(value, tuple) and not isinstance(value, Tensor):
        return all(map(_is_outer_shape, value))
    return type(value) is int or (
        type(value) is SymInt and not any(each.from_data for each in value.expression.symbols)
    )
