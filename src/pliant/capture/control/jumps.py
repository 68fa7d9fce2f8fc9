"""Jumps on symbolic conditions.

Both arms run until they meet again. If one may leave a loop, they run to the end of the step instead, and note in two
extra variables whether the loop goes on and where it was left. The remaining steps are then captured as a loop, or each
as the arm of a branch, and the code goes on at whichever exit was taken.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pliant.autograd.regions import CarryMismatch, loop
from pliant.capture.control import branches
from pliant.capture.control.branches import FAILURES, ArmRaises, Capturing, ControlFlowError
from pliant.capture.control.carrying import ChangesType, LoopCapture
from pliant.capture.control.joining import changes_too_much
from pliant.capture.control.steps import Cursor
from pliant.capture.interpreter.flow import END, Cycle
from pliant.capture.interpreter.frames import EXIT, GOES_ON, MOST_IDLE_INSTRUCTIONS, CodeRange, Frame
from pliant.capture.log.records import Loss
from pliant.capture.log.values import NOTHING, Condition, Unsupported
from pliant.core.state import state
from pliant.graph.errors import CaptureError
from pliant.sizes import SymBool, is_symbolic

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

Targets = tuple[int, ...]

# How many steps may run under guards before the variables have settled on their types.
_MOST_ATTEMPTS = 3
# How many steps of a loop that cannot be captured are traced one by one.
_MOST_STEPS = 1000
# How often a branch may be inside itself, as that of a helper that takes a function can be.
_DEEPEST_RECURSION = 3
_MOST_RAISING_INSTRUCTIONS = 500
_MOST_CHECKED_STEPS = 32


def branch(
    machine: Machine,
    frame: Frame,
    condition: Condition,
    if_true: Targets,
    if_false: Targets,
    exit: Any = None,
    cycles: Sequence[Cycle] | None = None,
) -> None:
    """Go on at `if_true` or at `if_false`. Among several positions, `exit` says which.

    `cycles` are the loops that this may leave, if not all those around the running instruction.
    """
    if type(condition) is SymBool and machine.capturing:
        cycles = _open_cycles(frame) if cycles is None else cycles
        extent, others = _extent(frame, (*if_true, *if_false), cycles)
        arms = [functools.partial(_go, machine, frame, targets, exit, cycles) for targets in (if_true, if_false)]
        try:
            _fork(machine, frame, condition, arms, extent)
        except (ArmRaises, *FAILURES) as failure:
            if not (isinstance(failure, ArmRaises) and _may_only_end_by_raising(frame)):
                condition = branches.instead(machine, condition, failure)
        else:
            if others is not None:
                _finish_loop(machine, frame, extent, others)
            return
    _go(machine, frame, if_true if machine.decide(condition) else if_false, exit, cycles)


def _may_only_end_by_raising(frame: Frame) -> bool:
    """Whether a `while` keeps coming to the running `raise`. Assuming each time that it goes on would never end."""
    if all(_is_for(frame, cycle) for cycle in frame.flow.cycles_around(frame.at)):
        return False
    frame.checks[frame.at] += 1
    return frame.checks[frame.at] > _MOST_CHECKED_STEPS


def _go(machine: Machine, frame: Frame, targets: Targets, exit: Any, cycles: Sequence[Cycle] | None) -> None:
    if len(targets) == 1:
        frame.position = targets[0]
    else:
        branch(machine, frame, machine.truth(exit == targets[0]), targets[:1], targets[1:], exit, cycles)


def _open_cycles(frame: Frame) -> list[Cycle]:
    """The loops around the running instruction that Python is running, from the innermost."""
    captured = frame.extent and frame.extent.cycle
    return [each for each in frame.flow.cycles_around(frame.at) if not captured or captured.header not in each.inside]


def _extent(frame: Frame, starts: Targets, cycles: Sequence[Cycle]) -> tuple[CodeRange, Sequence[Cycle] | None]:
    """How far the arms run. If that is to the end of a step of a loop that is new, also the loops around that one."""
    flow, outer, handlers = frame.flow, frame.extent or CodeRange(), tuple(frame.flow.handlers(frame.at))
    entered = flow.cycle_entered_from(frame.at) if len(starts) == 2 and frame.at + 1 in starts else None
    if entered and not entered.inside.issuperset(starts) and not (outer.cycle and outer.cycle.header == entered.header):
        return _step_extent(frame, entered), cycles
    if not cycles:
        return outer._replace(meeting=flow.meeting(starts, outer.cycle), handlers=handlers), None
    cycle = cycles[0]
    meeting = flow.meeting(starts, cycle)
    if meeting != END or not flow.may_exit(starts, cycle):
        return outer._replace(meeting=cycle.header if meeting == END else meeting, handlers=handlers), None
    staying = [start for start in starts if start in cycle.inside]
    if len(staying) == 1 and not _is_for(frame, cycle):
        cycle = flow.rotated(cycle, staying[0])
    return _step_extent(frame, cycle), cycles[1:]


def _step_extent(frame: Frame, cycle: Cycle) -> CodeRange:
    # Between statements, the stack holds only what the `for`, `with` and `try` statements around them keep there.
    handlers = tuple(frame.flow.handlers(cycle.header))
    depths = [frame.depths.get(each.header, 0) for each in frame.flow.cycles_around(cycle.header)]
    depth = max([*depths, *(handler.depth for handler in handlers)], default=0)
    return CodeRange(END, cycle, tuple(frame.stack[:depth]), set(), handlers)


def _is_for(frame: Frame, cycle: Cycle) -> bool:
    return frame.flow.instructions[cycle.header].operation == "next_item"


def _fork(
    machine: Machine,
    frame: Frame,
    condition: SymBool,
    starts: Sequence[Callable[[], object]],
    extent: CodeRange,
    advanced: dict[int, object] | None = None,
) -> None:
    """Capture two ways for a frame to go on. Each of `starts` sets its position, and may say that a step begins."""
    before = frame.at, frame.position, frame.extent, list(frame.variables), list(frame.stack)
    positions: set[int] = set()

    def restore() -> None:
        frame.at, frame.position, frame.extent, frame.variables[:], frame.stack[:] = before

    def arm(start: Callable[[], object]) -> object:
        frame.extent = extent
        try:
            _run_arm(machine, frame, is_step=bool(start()))
            positions.add(frame.position)
            if len(positions) > 1:
                raise CaptureError("its arms do not meet again, since one handles an exception")
            return tuple(frame.variables), tuple(frame.stack)
        finally:
            restore()

    if machine.open_sites.count(frame.site) >= _DEEPEST_RECURSION:
        raise CaptureError("a recursion ends on a symbolic condition; write it as a loop")
    machine.open_sites.append(frame.site)
    try:
        arms = functools.partial(arm, starts[0]), functools.partial(arm, starts[1])
        frame.variables[:], frame.stack[:] = branches.capture(machine, condition, arms, advanced)
    finally:
        machine.open_sites.pop()
    (frame.position,) = positions


def _run_arm(machine: Machine, frame: Frame, is_step: bool) -> None:
    must_raise = frame.position in frame.flow.raising and not frame.is_guarded
    idle = machine.idle_instructions
    if must_raise:
        # All that is wanted of it is its message.
        machine.idle_instructions = max(idle, MOST_IDLE_INSTRUCTIONS - _MOST_RAISING_INSTRUCTIONS)
    try:
        machine.run(frame, is_step)
    except FAILURES as failure:
        if not must_raise or machine.is_deliberate(failure):
            raise
        # What it does on its way to the `raise` is for Python to do, when a call gets there.
        machine.throw(RuntimeError(f"the code raises an exception, at {frame.location}"), is_deliberate=True)
    finally:
        machine.idle_instructions = idle if must_raise else machine.idle_instructions


def for_loop(machine: Machine, frame: Frame, cursor: Cursor) -> bool:
    """Capture the `for` loop at whose start the frame is, if its length is symbolic. Return whether it has been."""
    if cursor.has_ended or not is_symbolic(count := cursor.steps.count()) or (count > cursor.position) is False:
        return False
    cycle = frame.flow.cycle_at(frame.at)
    if cycle is not None and cursor.steps.is_indexable and machine.capturing:
        extent = CodeRange(END, cycle, tuple(frame.stack), set(), tuple(frame.flow.handlers(frame.at)))
        others = [each for each in _open_cycles(frame) if each != cycle]
        frame.forget_dead(frame.at)
        if (failure := _capture_loop(machine, frame, extent, True, others)) is None:
            return True
        if frame.attempts[cycle.header] < _MOST_ATTEMPTS:
            return False
        if machine.capturing is Capturing.STRICT and machine.is_from_data(count):
            branches.refuse("loop", failure)
    if cycle is not None and machine.freeze(count) > _MOST_STEPS:
        raise Unsupported(f"it has a loop of {machine.freeze(count)} steps that cannot be captured")
    return False


def _finish_loop(machine: Machine, frame: Frame, extent: CodeRange, others: Sequence[Cycle]) -> None:
    """Go on from the end of a step after which it may not be known whether there is another."""
    cycle: Any = extent.cycle
    iterator: Any = machine.use(frame.stack[-1]) if _is_for(frame, cycle) else None
    is_counted = type(iterator) is Cursor and iterator.steps.is_indexable
    is_endless = iterator is None or (is_counted and iterator.steps.count() is None)
    advanced: dict[int, object] = {}
    for steps_taken in range(_MOST_STEPS + 1):
        if type(goes := machine.truth(frame.variables[GOES_ON])) is not SymBool:
            break
        is_from_data = machine.is_from_data(goes)
        failure: BaseException = CaptureError("it is too long")
        if is_endless or (is_counted and not steps_taken and (is_from_data or is_symbolic(iterator.steps.count()))):
            if (obstacle := _capture_loop(machine, frame, extent, goes, others)) is None:
                return
            failure = obstacle
            if is_endless and is_from_data and frame.attempts[cycle.header] >= _MOST_ATTEMPTS:
                if machine.capturing is Capturing.STRICT:
                    branches.refuse("loop", failure)
                raise Unsupported(f"it has a loop on data that cannot be captured: {failure}")
        if not is_endless and steps_taken < _MOST_STEPS:
            try:
                starts = functools.partial(_begin_step, frame, cycle), functools.partial(_stay, frame)
                _fork(machine, frame, goes, starts, extent, advanced)
                continue
            except (ArmRaises, *FAILURES) as error:
                failure = error
        goes = machine.decide(goes) if is_endless else branches.instead(machine, goes, failure, "loop")
        break
    if goes:
        frame.variables[GOES_ON] = frame.variables[EXIT] = NOTHING
        frame.position = cycle.header
        return
    machine.heap.lost.update({key: Loss(each, changes_too_much(each), frame.site) for key, each in advanced.items()})
    _leave_loop(machine, frame, extent, False, others)


def _begin_step(frame: Frame, cycle: Cycle) -> bool:
    frame.variables[GOES_ON] = frame.variables[EXIT] = NOTHING
    frame.position = cycle.header
    return True


def _stay(frame: Frame) -> None:
    frame.variables[GOES_ON], frame.position = False, END


def _capture_loop(
    machine: Machine, frame: Frame, extent: CodeRange, goes: Condition, others: Sequence[Cycle]
) -> BaseException | None:
    """Capture the remaining steps and leave the loop, or change nothing and give the reason why not."""
    cycle: Any = extent.cycle
    cursor: Any = machine.use(frame.stack[-1]) if _is_for(frame, cycle) else None
    count = None if cursor is None else cursor.steps.count()
    before = frame.at, frame.position, frame.extent, list(frame.stack)

    def body(step: Any, variables: list[object]) -> Condition:
        frame.extent = extent
        try:
            _begin_step(frame, cycle)
            if cursor is not None:
                frame.stack.append(cursor.steps.item(cursor.position + step))
                frame.position += 1
            machine.run(frame, is_step=cursor is None)
            if cursor is not None and cursor.steps.is_list and machine.truth(cursor.steps.count() == count) is not True:
                raise CaptureError("it appends to the list that it loops over; write a `while` with an index")
            goes_on, variables[GOES_ON] = machine.truth(variables[GOES_ON]), NOTHING
            return goes_on
        finally:
            frame.at, frame.position, frame.extent, frame.stack[:] = before

    attempts = frame.attempts.setdefault(cycle.header, 0)
    names = [*(f"`{name}`" for name in frame.flow.names), "the exit", "", "the result"]
    went, frame.variables[GOES_ON] = frame.variables[GOES_ON], NOTHING
    nodes = state.interpreter.graph.nodes  # type: ignore[union-attr]
    recorded = len(nodes)
    try:
        if attempts >= _MOST_ATTEMPTS or frame.site in machine.lessons.refused:
            raise CaptureError(machine.lessons.refused.get(frame.site, "its variables keep changing their types"))
        limit = None if count is None else count - cursor.position
        goes = LoopCapture(machine, body, frame.variables, names).record(goes, limit)
    except (ControlFlowError, branches.TooHeavy):
        raise
    except BaseException as failure:
        if not isinstance(failure, FAILURES) and not machine.is_thrown(failure):
            raise
        if any(node.primitive is loop for node in nodes[recorded:]):
            machine.heap.give_up(Loss(None, str(failure), frame.site))
        frame.variables[GOES_ON] = went
        frame.attempts[cycle.header] = (
            attempts + 1 if isinstance(failure, ChangesType | CarryMismatch) else _MOST_ATTEMPTS
        )
        return failure
    machine.has_regions |= not machine.is_light
    del frame.attempts[cycle.header]
    if cursor is not None:
        machine.heap.touch(vars(cursor))
        cursor.has_ended = True
        if goes is not True:
            machine.heap.lost[id(cursor)] = Loss(cursor, changes_too_much(cursor), frame.site)
    _leave_loop(machine, frame, extent, False if count is None else goes, others)
    return None


def _leave_loop(
    machine: Machine, frame: Frame, extent: CodeRange, has_run_out: Condition, others: Sequence[Cycle]
) -> None:
    """Go to the exit that was taken, or to where the loop ends when its iterator has."""
    exit, exits = frame.variables[EXIT], tuple(sorted(extent.exits or ()))
    frame.variables[GOES_ON] = frame.variables[EXIT] = NOTHING
    if has_run_out is False:
        _go(machine, frame, (exit,) if type(exit) is int else exits, exit, others)
    else:
        ending = (frame.flow.instructions[extent.cycle.header].argument,)  # type: ignore[union-attr]
        branch(machine, frame, machine.truth(has_run_out), ending, exits, exit, others)
