"""Values that stand for others until the code looks at them, and the two ways in which a trace ends early."""

from __future__ import annotations

import enum
import pathlib
import re
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from pliant.capture.structures import MISSING
from pliant.core.dtypes import DType
from pliant.core.location import Location
from pliant.core.number import SymFloat
from pliant.ops.placement import Device
from pliant.sizes import SymBool, SymInt

# An instruction of some code.
Site: TypeAlias = tuple[types.CodeType, int]
# How a value is reached: an argument or a fixed object, or the path of a container and a step from there.
Path: TypeAlias = tuple["Path | None", Hashable]
Condition: TypeAlias = bool | SymBool

SYMBOLS = (SymInt, SymBool, SymFloat)
# Immutable, with nothing mutable inside, and as good as any equal one.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)})
_OTHER_ATOMS = (np.number, np.bool_, np.str_, np.dtype, DType, Device, Fraction, re.Pattern, pathlib.PurePath)


def is_atom(value: object) -> bool:
    """Whether `value` is a plain number, a string or another such constant."""
    kind = type(value)
    return (
        kind in ATOMS or issubclass(kind, _OTHER_ATOMS) or (issubclass(kind, int) and kind.__module__[:7] == "pliant.")
    )


class _Nothing:
    def __repr__(self) -> str:
        return "nothing"


# The value of a variable that will not be read on this path. It joins with any other.
NOTHING = _Nothing()


class Unsupported(BaseException):
    """The code does something that no program could repeat, so it must run as Python. No `except` clause sees this."""

    def __init__(self, reason: str, location: Location | None = None, is_passing: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.location = location
        # Whether running as Python once removes the cause.
        self.is_passing = is_passing


class Retrace(BaseException):
    """The trace has learned something that it should have known from its start."""


class Variation(enum.Enum):
    """Which of the values under a path are expected to differ from call to call."""

    NONE = enum.auto()
    FLOATS = enum.auto()
    ALL = enum.auto()


class Lazy:
    """A value that can be stored, passed on and returned without being known. `Machine.use` gives the real one."""


@dataclass(eq=False)
class Pending(Lazy):
    """Something from outside, which each call fetches into the variable `name`. Nothing about it is guarded yet."""

    example: object
    name: str
    path: Path
    label: str
    variation: Variation = Variation.NONE
    location: Location | None = None
    # What the trace has in its place, once it has been used.
    value: object = MISSING
    # What it was converted from, if the code has another library's object here. See `dialects`.
    foreign: Pending | None = None


@dataclass(eq=False)
class Deferred(Lazy):
    """A pure call on symbolic values, such as the making of text. Each call of the program makes it afterwards."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: tuple[tuple[str, object], ...] = ()
    # The class of the result, if that is known.
    kind: type | None = None


@dataclass(eq=False)
class Choice(Lazy):
    """One of two values that the arms of a branch left, and that are too unlike to be one result of it."""

    condition: Condition
    if_true: object
    if_false: object


@dataclass(eq=False)
class Outcome(Lazy):
    """The result of an effect. Only later effects and the caller can have it."""

    description: str
    is_file: bool = False
    # Whether it is an array over a tensor, which even a function that counts as pure may write to.
    is_memory: bool = False


@dataclass(eq=False)
class Unloaded(Lazy):
    """In a `Choice`, what a place of an outside object held before the call, if anything."""

    load: Callable[[], object]


@dataclass(eq=False)
class View:
    """What `keys`, `values` or `items` of a mapping gives."""

    mapping: object
    method: str


@dataclass
class Lessons:
    """What the traces of one function have found out, for those that follow."""

    # The last value under each path that was taken as a constant, or a weak reference to it.
    seen: dict[Path, object] = field(default_factory=dict)
    varying: set[Path] = field(default_factory=set)
    # The branches and loops that are to be guarded, with the reasons why they were not captured.
    refused: dict[Site, str] = field(default_factory=dict)
    # The calls that cannot be followed, and are left for the program's end.
    deferred: set[Site] = field(default_factory=set)
    # The positions of the arguments that are expected to stay the same, as the parameters of a module do.
    fixed_arguments: frozenset[int] = frozenset()


def as_resolved(value: object) -> object:
    """`value`, or what stands for it if it is from outside and has been used."""
    return value.value if type(value) is Pending and value.value is not MISSING else value
