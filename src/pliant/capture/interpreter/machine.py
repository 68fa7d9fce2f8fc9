"""The interpreter's core: frames, calls and exceptions, and the questions that code asks of a symbolic value."""

from __future__ import annotations

import collections
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from pliant.capture import control_flow
from pliant.capture.control import choices
from pliant.capture.control.branches import Capturing
from pliant.capture.interpreter import natives
from pliant.capture.interpreter.flow import END
from pliant.capture.interpreter.frames import (
    EXIT,
    GOES_ON,
    MOST_IDLE_INSTRUCTIONS,
    RESULT,
    SUSPENDED,
    CodeRange,
    Frame,
    Generator,
)
from pliant.capture.interpreter.instructions import OPERATIONS
from pliant.capture.log.heap import Heap
from pliant.capture.log.places import Field, Place
from pliant.capture.log.values import Choice, Condition, Deferred, Outcome, Pending, Site, Unsupported
from pliant.capture.models import attributes, calls, containers, operators, pure
from pliant.capture.origins import Origin
from pliant.capture.structures import MISSING
from pliant.core import dtypes
from pliant.core.location import Location
from pliant.core.number import SymFloat
from pliant.core.state import state
from pliant.graph.ir import Value, live_nodes
from pliant.sizes import SymBool, SymInt
from pliant.sizes.expression import Extent
from pliant.sizes.prover import depends_on_data
from pliant.sizes.symbolic import DataDependentError

# Each guard on data runs the graph so far, and is likely to fail for the next call.
_MOST_DECISIONS = 64
_COROUTINE = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_CODE, _DEFAULTS, _KEYWORD_DEFAULTS = (
    Field(vars(types.FunctionType)[name]) for name in ("__code__", "__defaults__", "__kwdefaults__")
)


class Decision(NamedTuple):
    """A guard on a symbolic value that the code asked for."""

    location: Location | None
    is_branch: bool
    is_from_data: bool


class Machine:
    """Runs Python for one trace."""

    def __init__(self, heap: Heap, capturing: Capturing, rehearse: Callable[..., Heap | None]) -> None:
        self.heap, self.paths, self.tracer = heap, heap.paths, heap.paths.tracer
        self.lessons = heap.paths.lessons
        self._capturing = capturing
        # Traces a call apart from this one, to learn what it reads and changes.
        self.rehearse = rehearse
        self.frames: list[Frame] = []
        # The user's line at which the latest exception was raised.
        self.last_location: Location | None = None
        self._last_error: BaseException | None = None
        # The exception that an `except` clause is handling.
        self.exception: BaseException | None = None
        self.decisions: list[Decision] = []
        self.generators: list[Generator] = []
        # Whether a program that fails leaves Python something to do: a handler, or an exception of the user's.
        self.needs_python_on_failure = False
        # Set while the arms of a branch are traced that is worth capturing only if they do no work on tensors.
        self.is_light = False
        self.has_regions = self.has_guarded_sizes = False
        # Whether code that is not Pliant's has asked if gradients are on.
        self.has_read_grad_mode = False
        # The branches that are being captured, how many have been tried, and how often each has failed.
        self.open_sites: list[Site] = []
        self.branch_count = 0
        self.failures: collections.Counter[Site] = collections.Counter()
        self.idle_instructions = 0
        # How many calls of `deepcopy` are running that have made their own memo.
        self.private_memos = 0
        # The code of the functions whose annotations have been dropped.
        self.annotated: set[int] = set()
        self.bridge = natives.Bridge(self)
        # The innermost `catch_warnings` block. It is in a cell, so that a trial can undo a change.
        self.warning_block = types.CellType(None)
        self.class_members: dict[tuple[type, str], object] = {}
        self.forced: dict[object, tuple[object, object]] = {}
        self._errors: dict[int, tuple[BaseException, bool]] = {}
        self._cells: dict[types.FunctionType, list[types.CellType]] = {}

    @property
    def capturing(self) -> Capturing:
        """What is captured in the running function. `cond` and `while_loop` ask for it themselves."""
        is_explicit = self.frames and self.frames[-1].code.co_filename == control_flow.__file__
        return Capturing.STRICT if is_explicit else self._capturing

    # Values

    def use(self, value: object) -> Any:
        """`value` itself, or what it stands for if it is lazy."""
        kind = type(value)
        if kind is Pending:
            value = self.heap.resolve(value)  # type: ignore[arg-type]
        elif kind is Choice:
            return self.use(choices.chosen(self, value))  # type: ignore[arg-type]
        elif kind is Deferred:
            return self.use(pure.forced(self, value))  # type: ignore[arg-type]
        elif kind is Outcome:
            raise Unsupported(f"it needs the result of {value.description}")  # type: ignore[attr-defined]
        if self.heap.lost and id(value) in self.heap.lost and id(value) not in self.heap.records:
            self.heap.give_up(self.heap.lost[id(value)])
        return value

    def load(self, owner: object, place: Place) -> Any:
        """The value in a place, or `MISSING`."""
        return self.present(self.heap.load(owner, place))

    def present(self, value: object) -> object:
        """What a place holds, decided just far enough to tell whether that is `MISSING`."""
        while type(value) is Choice and choices.may_be_missing(value):
            value = value.if_true if self.decide(value.condition) else value.if_false
        return value

    def truth(self, value: object) -> Condition:
        """`bool(value)`, as a plain or a symbolic bool."""
        return value if type(value) is bool else operators.truth(self, value)

    def key(self, value: object) -> Any:
        """`value` as something to hash."""
        return value if type(value) is str else containers.key(self, value)

    def decide(self, condition: Condition) -> bool:
        """Follow the example, under a guard."""
        return condition if type(condition) is bool else bool(self.freeze(condition, is_branch=True))

    def freeze(self, number: Any, is_branch: bool = False) -> Any:
        """The example's value of a number, under a guard if it is symbolic."""
        if not isinstance(number, SymInt | SymBool | SymFloat):
            return number
        if type(number) is SymFloat and self.is_from_data(number) and self.capturing:
            raise Unsupported("Python needs the value of a float that comes from a tensor")
        graph = state.interpreter.graph  # type: ignore[union-attr]
        count = len(graph.nodes)
        value = self.native(number.__class__, number)
        if len(graph.nodes) > count and type(number) in (SymInt, SymBool, SymFloat):
            self.decisions.append(Decision(state.location, is_branch, self.is_from_data(number)))
            if sum(each.is_from_data for each in self.decisions) > _MOST_DECISIONS:
                raise Unsupported("Python keeps asking for values that come from tensors")
        return value

    def is_from_data(self, number: SymInt | SymBool | SymFloat) -> bool:
        """Whether the elements of tensors decide a number, and not just sizes and other numbers."""
        root: Any
        if isinstance(number, SymFloat):
            root = number.tensor._data
            if root not in self.tracer.producers:
                return True
        else:
            size: Extent = number.margin if isinstance(number, SymBool) else number.expression
            if not depends_on_data(size):
                return False
            region: Any = state.interpreter
            while region is not self.tracer:
                if not region.is_outer(size):
                    return True
                region = region.parent
            root = Value((size,), dtypes.bool)
        nodes = live_nodes(self.tracer.graph.nodes, [root], keep_effects=False)
        used = {root, *(value for node in nodes for value in node.inputs)}
        return any(known.value in used for known in self.tracer.tensors.values())

    # Calls

    def call(self, function: object, /, *args: object, **kwargs: object) -> Any:
        """Do what calling `function` does."""
        return calls.call(self, function, args, kwargs)

    def native(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Call `function` itself. What it raises is what it would raise without a trace, so the code may handle it."""
        try:
            return function(*args, **kwargs)
        except (DataDependentError, NotImplementedError, RecursionError, MemoryError):
            raise
        except Exception as error:
            if not self.bridge.has_come_through(error):
                self.thrown(error)
            raise

    def enter(self, function: types.FunctionType, origin: Origin, args: Any, kwargs: dict[str, object]) -> Frame:
        """A frame for a call of a Python function."""
        heap, frame = self.heap, Frame(function, origin)
        if function.__code__.co_flags & _COROUTINE:
            raise Unsupported(f"it calls the coroutine {function.__qualname__}")
        if self.paths.dialect is not None and origin is Origin.LIBRARY:
            # The line that matters is the model's, and not one of a layer or a helper that it calls.
            package = str(function.__globals__.get("__name__")).partition(".")[0]
            frame.is_users = package != self.paths.dialect.package and package not in sys.stdlib_module_names
        is_watched = not heap.is_local(function) and (origin is not Origin.FRAMEWORK or bool(function.__closure__))

        def default(parameter: int | str) -> object:
            field = _DEFAULTS if type(parameter) is int else _KEYWORD_DEFAULTS
            defaults = self.use(heap.load(function, field) if is_watched else field.read(function)) or ()
            if type(parameter) is int:
                return defaults[parameter] if len(defaults) >= -parameter else MISSING
            return heap.load(defaults, heap.item(parameter)) if defaults != () else MISSING

        frame.bind(tuple(args), heap.made(dict(kwargs)), default)
        if cells := self._closure(function) if is_watched else function.__closure__:
            frame.variables[-3 - len(cells) : -3] = cells
        return frame

    def _closure(self, function: types.FunctionType) -> list[types.CellType]:
        """Guard the code of a function from outside, and find its cells."""
        if function not in self._cells:
            heap, paths = self.heap, self.paths
            origin = heap.record(function).origin  # type: ignore[union-attr]
            self.use(heap.load(function, _CODE))
            is_fixed = heap.source.is_constant(origin.name)
            if not is_fixed:
                same_globals = f"{origin.name}.__globals__ is {heap.source.constant(function.__globals__)}"
                paths.guard(origin, same_globals, "is another function")
            for position, (name, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__ or ())):
                if is_fixed:
                    heap.outside(cell, name)
                else:
                    heap.resolve(paths.child(origin, position, cell, f"{origin.name}.__closure__[{position}]", name))
            self._cells[function] = list(function.__closure__ or ())
        return self._cells[function]

    def interpret(self, function: types.FunctionType, origin: Origin, args: Any, kwargs: dict[str, object]) -> object:
        """Call a Python function."""
        frame = self.enter(function, origin, args, kwargs)
        if not frame.code.co_flags & inspect.CO_GENERATOR:
            return self.complete(frame)
        generator = Generator(frame)
        for part in (generator, frame, frame.variables, frame.stack):
            self.heap.iterators[id(self.heap.made(part))] = generator
        self.generators.append(generator)
        return generator

    def complete(self, frame: Frame, error: BaseException | None = None) -> object:
        """Run a frame until it returns or yields."""
        location = state.location
        self.frames.append(frame)
        try:
            if error is not None and not self._find_handler(frame, error):
                raise error
            self.run(frame)
        except BaseException as raised:
            if raised is not self._last_error and self._is_to_blame(frame):
                self._last_error, self.last_location = raised, frame.location
            raise
        finally:
            self.frames.pop()
            state.location = location
        return frame.variables[RESULT]

    def _is_to_blame(self, frame: Frame) -> bool:
        """Whether errors should name the lines of a frame. Another library's models are usually installed."""
        return frame.origin is Origin.USER or (self.paths.dialect is not None and frame.is_users)

    def resume(self, generator: Generator, sent: object = None, error: BaseException | None = None) -> object:
        """The next item of a generator, or `MISSING` if it has ended."""
        frame = self.use(generator).frame
        if frame in self.frames:
            raise Unsupported("it resumes a generator that is running")
        if frame.position == END:
            frame.variables[RESULT] = None
            return MISSING if error is None else self.throw(error)
        for part in (frame, frame.variables, frame.stack):
            self.heap.touch(part)
        if frame.position == SUSPENDED:
            if error is not None and frame.flow.instructions[frame.at - 1].operation == "send":
                raise Unsupported("it throws into a generator that is in `yield from`")
            frame.position = frame.at + 1
            frame.stack.append(sent)
        handled = self.exception
        try:
            item = self.complete(frame, error)
        except BaseException as raised:
            frame.position = END
            if isinstance(raised, StopIteration) and raised is not error:
                raise Unsupported("a generator raises StopIteration") from None
            raise
        finally:
            self.exception = handled
        return MISSING if frame.position == END else item

    # Running

    def run(self, frame: Frame, is_step: bool = False) -> None:
        """Run instructions to the end of the frame's extent. A step of a loop starts where steps end."""
        instructions, extent, line = frame.flow.instructions, frame.extent, None
        while (position := frame.position) >= 0:
            if extent is not None and not is_step and self._has_ended(frame, extent):
                return
            is_step = False
            operation, argument, number, _ = instructions[position]
            frame.at, frame.position = position, position + 1
            if number != line and frame.is_users:
                state.location = Location(frame.code.co_filename, line := number)
            self.idle_instructions += 1
            if self.idle_instructions > MOST_IDLE_INSTRUCTIONS:
                raise Unsupported("it runs for a long time without using a tensor")
            try:
                OPERATIONS[operation](self, frame, argument)
            except BaseException as error:
                if not self._find_handler(frame, error):
                    raise
            if frame.at != position:
                line = None

    def _has_ended(self, frame: Frame, extent: CodeRange) -> bool:
        position, cycle = frame.position, extent.cycle
        if position == extent.meeting:
            frame.forget_dead(position)
            return True
        if cycle is None or not cycle.ends_step(position):
            return False
        if len(frame.stack) != len(extent.stack) or not all(map(operator.is_, frame.stack, extent.stack)):
            return False
        frame.forget_dead(position)
        frame.variables[GOES_ON] = position == cycle.header
        if position != cycle.header:
            frame.variables[EXIT] = position
            extent.exits.add(position)  # type: ignore[union-attr]
        frame.position = END
        return True

    # Exceptions

    def throw(self, error: BaseException, is_deliberate: bool = False) -> NoReturn:
        """Raise what Python would raise here. Any other exception is the trace's own, and no handler sees it."""
        raise self.thrown(error, is_deliberate)

    def thrown(self, error: BaseException, is_deliberate: bool = False) -> BaseException:
        """Mark an exception as one that Python would raise."""
        self._errors.setdefault(id(error), (error, is_deliberate))
        return error

    def is_thrown(self, error: BaseException) -> bool:
        """Whether the code would raise `error` without a trace too."""
        return id(error) in self._errors

    def is_deliberate(self, error: BaseException) -> bool:
        """Whether a `raise` or an `assert` raised `error`."""
        return self._errors.get(id(error), (None, False))[1]

    def _find_handler(self, frame: Frame, error: BaseException) -> bool:
        handler = frame.flow.instructions[frame.at].handler
        if handler is None or not self.is_thrown(error) or (frame.extent and handler in frame.extent.handlers):
            return False
        if id(error) in self.bridge.errors:
            # It would show the sizes of this example, or their symbols.
            error.args = (Outcome("an op's error message"),)
        del frame.stack[handler.depth :]
        frame.stack += [None, error] if handler.pushes_offset else [error]
        frame.position = handler.target
        return True

    def handlers(self) -> Iterator[str]:
        """For each statement that would see an exception from the running instruction, `except` or `with`."""
        for frame in self.frames:
            instructions = frame.flow.instructions
            for handler in frame.flow.handlers(frame.at) if instructions[frame.at].handler else ():
                first, second = (each.operation for each in instructions[handler.target : handler.target + 2])
                if first == "begin_handling" and second != "exit_with_error":
                    yield "except"
                elif first == "begin_handling" and not attributes.is_own_manager(self, frame.stack[: handler.depth]):
                    yield "with"

    @property
    def is_handled(self) -> bool:
        """Whether any of the user's code would run if the running instruction raised."""
        return next(self.handlers(), None) is not None

    def follow(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A callable through which an op can call `function`."""
        return natives.Followed(self.bridge, function)
