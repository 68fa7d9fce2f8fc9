"""The state of one running function."""

from __future__ import annotations

import collections
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from pliant.capture.interpreter.decoding import Handler
from pliant.capture.interpreter.flow import END, Cycle, flow_of
from pliant.capture.log.values import NOTHING, Site
from pliant.capture.origins import Origin
from pliant.capture.structures import MISSING
from pliant.core.location import Location, is_internal

# Python itself is many times faster, so code that runs this many instructions without using a tensor is left to it.
MOST_IDLE_INSTRUCTIONS = 1_000_000
# The position of a generator that has yielded.
SUSPENDED = -2
# After its own variables a frame has these, so that branches and loops join them like any other: what it returns,
# whether the loop that is being captured goes on, and if not, where it was left.
RESULT, GOES_ON, EXIT = -1, -2, -3


class CodeRange(NamedTuple):
    """How far an arm or a step runs."""

    meeting: int = END
    cycle: Cycle | None = None
    # The stack at the start of each step of `cycle`.
    stack: tuple[object, ...] = ()
    # Where steps have left `cycle` so far.
    exits: set[int] | None = None
    # An exception that goes to one of these has left the arm.
    handlers: tuple[Handler, ...] = ()


class Frame:
    """A call of a Python function."""

    __slots__ = (
        *("at", "attempts", "checks", "code", "consumer", "depths", "extent", "flow", "function", "is_users"),
        *("keywords", "namespace", "origin", "position", "stack", "variables"),
    )

    def __init__(self, function: types.FunctionType, origin: Origin) -> None:
        self.function, self.code, self.origin = function, function.__code__, origin
        self.flow = flow_of(self.code)
        self.is_users = not is_internal(self.code.co_filename)
        self.variables: list[Any] = [MISSING] * len(self.flow.names) + [NOTHING] * 3
        self.stack: list[Any] = []
        # The running instruction, and the next.
        self.at = self.position = 0
        self.keywords: tuple[str, ...] = ()
        self.extent: CodeRange | None = None
        # What a class body defines.
        self.namespace: dict[str, object] = {}
        # If set, a generator gives its items to this instead of suspending, so that its loops can be captured.
        self.consumer: Callable[[object], object] | None = None
        # How often the capture of each loop has failed.
        self.attempts: dict[int, int] = {}
        # How often each jump has become a check, since one of its arms raises.
        self.checks: collections.Counter[int] = collections.Counter()
        # The height of the stack at the start of each `for` loop.
        self.depths: dict[int, int] = {}

    @property
    def site(self) -> Site:
        """The running instruction."""
        return self.code, self.at

    @property
    def location(self) -> Location:
        """The running line."""
        return Location(self.code.co_filename, self.flow.instructions[self.at].line)

    @property
    def is_guarded(self) -> bool:
        """Whether a `with` or a `try` is around the running instruction."""
        return any(
            self.flow.instructions[each.target].operation == "begin_handling" for each in self.flow.handlers(self.at)
        )

    def forget_dead(self, position: int) -> None:
        """Drop the variables that the code from `position` on does not read."""
        live = self.flow.live[position]
        for index in range(len(self.flow.names)):
            if not live >> index & 1:
                self.variables[index] = NOTHING

    def bind(self, args: tuple[object, ...], kwargs: dict[str, object], default: Callable[[int | str], object]) -> None:
        """Assign the parameters. `default` takes a keyword-only name or a negative position, and may give `MISSING`."""
        code, variables = self.code, self.variables
        count, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
        variables[: min(count, len(args))] = args[:count]
        rest = named
        if code.co_flags & inspect.CO_VARARGS:
            variables[rest] = args[count:]
            rest += 1
        elif len(args) > count:
            raise TypeError(f"{code.co_qualname}() takes {count} positional arguments but {len(args)} were given")
        keywords = code.co_varnames[code.co_posonlyargcount : named]
        for name in [name for name in kwargs if name in keywords]:
            if variables[index := code.co_varnames.index(name)] is not MISSING:
                raise TypeError(f"{code.co_qualname}() got multiple values for argument {name!r}")
            variables[index] = kwargs.pop(name)
        if code.co_flags & inspect.CO_VARKEYWORDS:
            variables[rest] = kwargs
        elif kwargs:
            raise TypeError(f"{code.co_qualname}() got an unexpected keyword argument {next(iter(kwargs))!r}")
        for index in range(min(count, len(args)), named):
            if variables[index] is MISSING:
                variables[index] = default(index - count if index < count else code.co_varnames[index])
                if variables[index] is MISSING:
                    raise TypeError(f"{code.co_qualname}() is missing the argument {code.co_varnames[index]!r}")


class Generator:
    """A generator whose code the interpreter runs."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
