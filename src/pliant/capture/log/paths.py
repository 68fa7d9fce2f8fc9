"""The code that runs before a program: it fetches what the trace read from outside, and guards what it assumed.

Everything is fetched by the path on which the trace found it, so another object of the same shape fits too. A number or
a tensor that no argument leads to is taken as a constant until it has been seen to change.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from pliant.capture.boundary.inputs import ProgramTracer
from pliant.capture.boundary.source import Miss, as_tuple
from pliant.capture.dialects import Dialect, OtherDialect, dialect_of
from pliant.capture.log.steady import DICTS, Lookups
from pliant.capture.log.values import Lessons, Path, Pending, Variation, is_atom
from pliant.capture.origins import is_built_in
from pliant.capture.structures import is_same
from pliant.core.location import Location
from pliant.core.number import SymFloat
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.ops.making.creation import from_numpy
from pliant.sizes import SymBool, SymInt
from pliant.sizes.expression import Extent, Symbol, symbols_of

# A run-time int stays below this, so that the sum of two fits in 64 bits.
LARGEST_INTEGER = 2**62 - 1


def brief(value: object) -> str:
    """A value in a few words, for the reason of a recompile."""
    return repr(value)[:60] if is_atom(value) or type(value) is tuple else f"the same {type(value).__name__}"


class Paths:
    """Writes that code, and turns numbers and tensors from outside into constants or inputs of the graph."""

    def __init__(self, tracer: ProgramTracer, lessons: Lessons, dialect: type[Dialect] | None = None) -> None:
        self.tracer = tracer
        self.source = tracer.source
        self.lessons = lessons
        self.lookups = Lookups(self.source)
        # What is a constant of the graph, with the lines that read it.
        self.static_values: dict[str, Location | None] = {}
        self._constants: list[Path] = []
        self._replaced: set[Path] = set()
        self._symbol_names: dict[Extent, str] = {}
        self._floats: dict[int, Pending] = {}
        self._derived: dict[str, Pending] = {}
        self.dialect = None if dialect is None else dialect(self)

    def entered(self, pending: Pending) -> Pending:
        """A value that has just been fetched, as the trace is to see it."""
        if self.dialect is not None:
            return self.dialect.translated(pending)
        if (dialect := dialect_of(pending.example)) is not None:
            raise OtherDialect(dialect)
        return pending

    def original(self, constant: object) -> object:
        """A constant of the trace, as the code has it."""
        return constant if self.dialect is None else self.dialect.original(constant)

    def fixed(self, value: object, label: str) -> Pending:
        """An object that is the same on every call."""
        return Pending(value, self.source.constant(value), (None, id(value)), label, location=state.location)

    def child(self, parent: Pending, step: Hashable, example: object, expression: str, label: str) -> Pending:
        """What `expression` gives, which is part of `parent`. If it raises, the program does not fit."""
        path = (parent.path, step)
        is_varying = path in self.lessons.varying
        variation = Variation.ALL if is_varying else parent.variation
        name = self.source.attempt(expression, Miss(f"{label} is no longer there", state.location))
        return self.entered(Pending(example, name, path, label, variation, state.location))

    def derived(self, example: object, expression: str, label: str, step: Hashable, varies: bool) -> Pending:
        """The result of a pure call that each call of the program makes first."""
        if expression not in self._derived or not is_atom(example):
            root = Pending(None, "", (None, None), "", Variation.ALL if varies else Variation.NONE)
            found = self._derived[expression] = self.child(root, step, example, expression, label)
            if varies and type(example) is bool:
                # A flag is worth a program for each value, but a test on a number that keeps changing may not be.
                self.guard_type(found)
                as_int = Pending(
                    int(example), self.source.assign(f"int({found.name})"), found.path, label, Variation.ALL
                )
                found.value = self.number(as_int) != 0
        return self._derived[expression]

    def guard(self, pending: Pending, condition: str, change: str) -> None:
        """The program does not fit unless `condition` holds. The reason is the label, and then `change`."""
        self.source.guard(condition, Miss(f"{pending.label.rstrip('.')} {change}", state.location or pending.location))

    def guard_type(self, pending: Pending) -> type:
        """Rely on the class of a value."""
        kind, start = type(pending.example), len(self.source.lines)
        if not self.source.is_constant(pending.name):
            self.guard(
                pending, f"type({pending.name}) is {self.source.constant(kind)}", f"is no longer a {kind.__name__}"
            )
        if kind in DICTS:
            self.lookups.implied(start, pending.name)
        return kind

    def pin(self, pending: Pending) -> None:
        """Rely on a value itself."""
        if not self.source.is_constant(pending.name):
            change, start = f"is no longer {brief(pending.example)}", len(self.source.lines)
            self.guard(pending, self.source.sameness(pending.name, pending.example), change)
            self.lookups.implied(start, pending.name)
            self.lookups.pinned.add(pending.name)

    def is_lasting(self, pending: Pending) -> bool:
        """Whether a value is a flag, a dict or an object of a Python class, and has not been seen to be replaced."""
        kind = type(pending.example)
        is_data = is_built_in(kind) or issubclass(kind, tuple) or hasattr(kind, "__array__")
        is_of_that_kind = kind in (*DICTS, bool, type(None)) or not is_data
        return is_of_that_kind and pending.variation is Variation.NONE and pending.path not in self._replaced

    def constant(self, pending: Pending) -> object:
        """A value that the graph has built in, although it need not have if the value keeps changing."""
        self.pin(pending)
        # A flag stays a constant however often it changes, so no later trace could do better.
        if pending.example is not None and type(pending.example) is not bool:
            self._constants.append(pending.path)
        if not isinstance(pending.example, Tensor) and not callable(pending.example):
            self.static_values[f"{pending.label} = {brief(pending.example)}"] = state.location
        return pending.example

    def varies(self, pending: Pending) -> bool:
        """Whether a value is expected to differ from call to call. Asking is what lets a later trace tell."""
        example, seen = pending.example, self.lessons.seen
        if pending.variation is Variation.ALL or (pending.variation is Variation.FLOATS and type(example) is float):
            return True
        if self.source.is_constant(pending.name):
            return False
        is_weak = isinstance(example, Tensor) or callable(example)
        if pending.path in seen:
            before = seen[pending.path]
            before = before() if type(before) is weakref.ref else before
            if not is_same(before, example):
                self.lessons.varying.add(pending.path)
                pending.variation = Variation.ALL
                return True
        seen[pending.path] = weakref.ref(example) if is_weak else example
        return False

    def note_replaced(self, pending: Pending) -> None:
        """The call changes a value that it has read."""
        self._replaced.add(pending.path)

    def learn_replaced(self) -> bool:
        """Let later traces fetch what this one both built in and changed. Return whether there is any such thing."""
        news = set()
        for path in self._constants:
            outer: Path | None = path
            while outer is not None:
                if outer in self._replaced and outer not in self.lessons.varying:
                    news.add(outer)
                outer = outer[0]
        self.lessons.varying |= news
        return bool(news)

    def number(self, pending: Pending) -> object:
        """A number from outside, as a constant or as a symbol."""
        example: Any = pending.example
        is_integer = isinstance(example, int | np.signedinteger)
        if (is_integer and abs(int(example)) >= LARGEST_INTEGER) or not self.varies(pending):
            return self.constant(pending)
        with self.tracer.recording():
            if is_integer:
                size = self.tracer.admit_integer(example, pending.name, pending.label)
                self._symbol_names[size.expression] = f"int({pending.name})"
                return size
            number = self.tracer.admit_float(example, pending.name, pending.label)
        self._floats[id(number)] = pending
        return number

    def tensor(self, pending: Pending) -> Tensor:
        """The stand-in for a tensor from outside. Its sizes are symbols, unless it is a parameter or a fixed object."""
        example: Any = pending.example
        if example.is_meta and pending.variation is not Variation.ALL:
            # It cannot be an input, but `functional_call` only sets it aside and puts it back.
            self.pin(pending)
            return example
        # Parameters are replaced by others of their shape, and kernels that know it are faster.
        is_parameter = type(example) is not Tensor and not example._is_wrapper
        shape = self._fixed_shape(pending, example._data.shape) if is_parameter else None
        with self.tracer.recording():
            if example._is_wrapper or self.varies(pending):
                if shape is not None:
                    self.guard_type(pending)
                    self.guard(pending, f"{pending.name}._data.shape == {shape}", f"no longer has shape {shape}")
                return self.tracer.admit_tensor(example, pending.name, pending.label, shape)
            stand_in = self.tracer.adopt(self.constant(pending))  # type: ignore[arg-type]
        stand_in.__class__ = type(example)
        return stand_in

    def array(self, pending: Pending) -> Tensor:
        """The stand-in for a tensor over a NumPy array from outside."""
        example, label = from_numpy(np.asarray(pending.example)), pending.label
        name = self.source.attempt(self.source.call(from_numpy, pending.name), Miss(f"{label} has another dtype"))
        if (shape := self._fixed_shape(pending, tuple(example.shape))) is not None:
            self.guard(pending, f"{pending.name}.shape == {shape}", f"no longer has shape {shape}")
        with self.tracer.recording():
            return self.tracer.admit_tensor(example, name, label, shape)

    def _fixed_shape(self, pending: Pending, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        is_passed = pending.variation is Variation.ALL and pending.path not in self.lessons.varying
        return None if is_passed or self.varies(Pending(shape, "", (pending.path, "shape"), "")) else shape

    def early_number(self, number: SymInt | SymBool | SymFloat) -> tuple[str, object] | None:
        """An expression and the example's value for a symbolic number, if it is known before the program runs."""
        if type(number) is SymInt:
            return self._early_size(number.expression)
        if type(number) is SymBool:
            margin = self._early_size(number.margin)
            return margin and (f"({margin[0]} >= 0)", margin[1] >= 0)
        pending = self._floats.get(id(number))
        return None if pending is None else (pending.name, pending.example)

    def _early_size(self, size: Extent) -> tuple[str, int] | None:
        names = self._symbol_names
        if not names.keys() >= symbols_of(size):
            for known in self.tracer.tensors.values():
                axes = ((axis, each) for axis, each in enumerate(known.value.shape) if type(each) is Symbol)
                names.update({each: f"{known.array}.shape[{axis}]" for axis, each in axes if each not in names})
        if not names.keys() >= symbols_of(size) or (example := self.tracer.hint(size)) is None:
            return None
        by_name = {symbol.name: names[symbol] for symbol in symbols_of(size)}
        return "(" + re.sub(r"\bs[0-9]+\b", lambda match: by_name[match[0]], str(size)) + ")", example

    def call(self, function: Callable[..., object], args: list[str], kwargs: dict[str, str]) -> str:
        """An expression for a call with keywords, which may be any text."""
        pairs = as_tuple(as_tuple((self.source.literal(name), value)) for name, value in kwargs.items())
        return self.source.call(function, *args, *([f"**dict({pairs})"] if kwargs else []))
