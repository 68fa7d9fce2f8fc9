"""The code that runs after a program: it makes the call's results and repeats its effects.

A local object that outlives the call is built anew by each call, as it was when the trace ended.
"""

from __future__ import annotations

import contextlib
import enum
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pliant.autograd.function import FunctionCtx
from pliant.capture.boundary.results import Results
from pliant.capture.boundary.source import as_tuple
from pliant.capture.control.runs import Run, expanded, has_run
from pliant.capture.control.steps import Steps
from pliant.capture.dialects import Dialect
from pliant.capture.log.effects import Conditional, Effect, Entry, Repeated, Store
from pliant.capture.log.heap import Heap, is_traced
from pliant.capture.log.places import CONTENTS, Item, Place
from pliant.capture.log.values import (
    NOTHING,
    Choice,
    Deferred,
    Outcome,
    Pending,
    Unsupported,
    View,
    as_resolved,
    is_atom,
)
from pliant.capture.structures import MISSING
from pliant.core.tensor import Tensor
from pliant.ops.making.generators import Generator, default_generator

# A statement, or statements that are skipped if another place has built the object in the variable that they name.
_Line = str | tuple[str, list["_Line"]]


class Rebuilder(Results):
    """Writes that code."""

    def __init__(
        self, heap: Heap, forced: dict[object, tuple[object, object]], settle: Callable[[Steps], object]
    ) -> None:
        super().__init__(heap.paths.tracer)
        self.heap = heap
        self._forced, self._settle = forced, settle
        # What the boundary asks for comes before the effects.
        self._first_lines: list[_Line] = []
        self._last_lines: list[_Line] = []
        self._lines, self._indent = self._first_lines, ""
        # The blocks around the statement that is being written, and around that which built each object.
        self._blocks: tuple[object, ...] = ()
        self._built: dict[int, tuple[object, str, tuple[object, ...]]] = {}
        self._shared: set[str] = set()
        self._outcomes: dict[Outcome, str] = {}
        self._dialect = heap.paths.dialect
        # The variable for each tensor that leaves as another library's, and then that for Pliant's own.
        self._exports: dict[Tensor, tuple[str, str]] = {}

    def write(self, effects: Sequence[Entry], result: object) -> str:
        """Write the effects, and give the expression for the result."""
        self._lines, self._blocks = self._last_lines, (object(),)
        self._write_effects(effects)
        expression = self.expression(result)
        self._lines, self._blocks = self._first_lines, (object(),)
        return expression

    def finish(self) -> list[str]:
        lines = super().finish()
        if self._dialect is not None:
            names, own = zip(*self._exports.values()) if self._exports else ((), ())
            lines.append(f"{as_tuple(names)} = {self._dialect.exports(own)}")
        return [*lines, *(f"{name} = None" for name in self._shared), *self._rendered(self._first_lines)]

    def statements(self) -> list[str]:
        """What `write` wrote. It runs after what `finish` gave."""
        return list(self._rendered(self._last_lines))

    def _rendered(self, lines: list[_Line]) -> Iterator[str]:
        for line in lines:
            if isinstance(line, str):
                yield line
            elif line[0].strip() in self._shared:
                yield f"{line[0].removesuffix(line[0].strip())}if {line[0].strip()} is None:"
                yield from (f"    {inner}" for inner in self._rendered(line[1]))
            else:
                yield from self._rendered(line[1])

    def _add(self, statement: str) -> None:
        self._lines.append(self._indent + statement)

    @contextlib.contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self._add(header)
        outer = self._indent, self._blocks
        self._indent, self._blocks = self._indent + "    ", (*self._blocks, object())
        self._add("pass")
        yield
        self._indent, self._blocks = outer

    # Effects

    def _write_effects(self, effects: Sequence[Entry]) -> None:
        for effect in self._without_overwritten(effects):
            if type(effect) is Store:
                self._write_store(effect)
            elif type(effect) is Effect:
                called = self._call(effect.function, effect.args, effect.kwargs)
                self._add(f"{self._outcome(effect.outcome)} = {called}" if effect.outcome else called)
            elif type(effect) is Conditional:
                with self._block(f"if {self.expression(effect.condition)}:"):
                    self._write_effects(effect.if_true)
                with self._block("else:"):
                    self._write_effects(effect.if_false)
            elif type(effect) is Repeated:
                with self._block(f"for {self._outcome(effect.step)} in range({self.expression(effect.steps)}):"):
                    self._write_effects(effect.effects)

    def _without_overwritten(self, effects: Sequence[Entry]) -> list[Entry]:
        """Nothing sees a value that is replaced before any other effect, so the program need not compute it."""
        kept: list[Entry] = []
        replaced: set[tuple[int, Place]] = set()
        for effect in reversed(effects):
            if type(effect) is not Store or effect.value is MISSING or getattr(effect.place, "expression", "") is None:
                replaced.clear()
            elif (key := (id(effect.owner), effect.place)) not in replaced:
                replaced.add(key)
            # The first store to an entry decides its position.
            elif self.heap.is_always_present(effect.owner, effect.place):
                continue
            kept.append(effect)
        return kept[::-1]

    def _write_store(self, store: Store) -> None:
        owner, value, place = self.expression(store.owner), self.expression(store.value), store.place
        if type(place) is not Item:
            self._add(
                f"{owner}.cell_contents = {value}"
                if place == CONTENTS and store.value is not MISSING
                else self.source.call(place.write, owner, value)
            )
            return
        key = str(place.expression) if place.is_run_time else self.expression(store.key)
        if type(store.owner) in (dict, list) and store.value is not MISSING:
            self._add(f"{owner}[{key}] = {value}")
        else:
            self._add(f"{self.source.call(Item, key, 'None')}.write({owner}, {value})")

    def _outcome(self, outcome: Outcome) -> str:
        if outcome not in self._outcomes:
            self._outcomes[outcome] = self.source.variable()
        return self._outcomes[outcome]

    def _call(self, function: object, args: Sequence[object], kwargs: Sequence[tuple[str, object]]) -> str:
        keywords = {name: self.expression(value) for name, value in kwargs}
        return self.heap.paths.call(function, list(map(self.expression, args)), keywords)  # type: ignore[arg-type]

    # Values

    def expression(self, value: Any) -> str:
        heap, kind = self.heap, type(value)
        if kind is Pending:
            return (value.foreign or value).name
        if self._dialect is not None and isinstance(value, Tensor):
            return self._exported(self._dialect, value)
        if id(original := heap.paths.original(value)) != id(value):
            return self.source.constant(original)
        if is_traced(value):
            return self._traced(value)
        if is_atom(value) or value is MISSING or value is NOTHING:
            return self.source.literal(value)
        if kind is Outcome:
            if value not in self._outcomes:
                raise Unsupported(f"it keeps or shows {value.description}")
            return self._outcomes[value]
        if id(value) in heap.originals:
            return self.expression(heap.originals[id(value)][1])
        if id(value) in heap.copies:
            return self.expression(heap.copies[id(value)][1])
        if id(value) in heap.records:
            return heap.records[id(value)].origin.name
        if not heap.is_local(value) or isinstance(value, enum.Enum) or value is default_generator:
            return self.source.constant(value)
        if id(value) in heap.lost and heap.lost[id(value)].site is not None:
            heap.give_up(heap.lost[id(value)])
        if kind is tuple:
            return as_tuple(map(self.expression, value))
        if kind is Deferred and self._forced.get(value, (None,))[0] is self.tracer and value.kind is not str:
            return self.expression(self._forced[value][1])
        return self._once(value)

    def _traced(self, value: Any) -> str:
        is_new = id(value) not in self._known
        name = super().expression(value)
        if is_new and isinstance(value, Tensor) and self.heap.origin(value) is None:
            self._write_attributes(value, name)
        return name

    def _write_attributes(self, tensor: Tensor, name: str) -> None:
        for key, attribute in vars(tensor).items():
            if key[0] != "_":
                self._add(f"{name}.__dict__[{self.source.literal(key)}] = {self.expression(attribute)}")

    def _exported(self, dialect: Dialect, tensor: Tensor) -> str:
        tensor = self.heap.stand_in(tensor)
        if (origin := self.heap.origin(tensor)) is not None and origin.foreign is not None:
            return origin.foreign.name
        if tensor not in self._exports:
            self._exports[tensor] = self.source.variable(), super().expression(dialect.leaving(tensor))
            self._write_attributes(tensor, self._exports[tensor][0])
        return self._exports[tensor][0]

    def _once(self, value: object) -> str:
        """The variable that holds a local object, which is built wherever it is first needed."""
        _, name, blocks = self._built.get(id(value)) or (None, self.source.variable(), None)
        if blocks is not None and blocks == self._blocks[: len(blocks)]:
            return name
        if blocks is not None and type(value) not in (Deferred, Choice):
            self._shared.add(name)
        self._built[id(value)] = value, name, self._blocks
        outer, self._lines = self._lines, []
        self._build(value, name)
        outer.append((self._indent + name, self._lines))
        self._lines = outer
        return name

    def _build(self, value: Any, name: str) -> None:
        source, kind = self.source, type(value)
        if kind is Choice:
            for header, alternative in (
                (f"if {self.expression(value.condition)}:", value.if_true),
                ("else:", value.if_false),
            ):
                with self._block(header):
                    self._add(f"{name} = {self.expression(alternative)}")
        elif kind is Deferred:
            self._add(f"{name} = {self._call(value.function, value.args, value.kwargs)}")
        elif kind is list:
            self._add(f"{name} = []")
            if self._dialect is not None and has_run(value):
                value = expanded(value)
            items = (
                f"*{self.expression(each)}.items()" if isinstance(each, Run) else self.expression(each)
                for each in value
            )
            self._add(f"{name} += [{', '.join(items)}]")
        elif kind is dict:
            self._add(f"{name} = {{}}")
            for key, item in value.items():
                self._add(f"{name}[{self.expression(key)}] = {self.expression(item)}")
        elif kind is View:
            self._add(f"{name} = {self.expression(value.mapping)}.{value.method}()")
        elif kind is np.ndarray and value.base is None and not value.dtype.hasobject:
            self._add(f"{name} = {source.constant(value)}.copy()")
        elif kind is types.FunctionType:
            self._build_function(value, name)
        elif kind is Steps:
            settled = self._settle(value) if value.run is None else Deferred(tuple, ([value.run],))
            self._add(f"{name} = {self.expression(settled)}")
        else:
            self._build_object(value, name)

    def _build_object(self, value: object, name: str) -> None:
        source = self.source
        is_hidden = self.heap.is_native(value) and not isinstance(value, FunctionCtx | Generator)
        if is_hidden or (apart := self.heap.parts(value)) is None or self.heap.is_local(type(value)):
            raise Unsupported(f"a {type(value).__name__} that it makes outlives the call")
        form, parts = apart
        if any(isinstance(part, Run) for part in parts):
            raise Unsupported(f"a {type(value).__name__} of unknown length outlives the call")
        if isinstance(value, tuple) and (original := self.heap.paths.original(form.kind)) is not form.kind:
            self._add(f"{name} = {source.call(original, as_tuple(map(self.expression, value)))}")
            return
        shape = source.constant(form)
        if not all(map(is_atom, form.keys)):
            shape = f"{shape}._replace(keys={self.expression(form.keys)})"
        if form.is_mutable:
            self._add(f"{name} = {shape}.shell()")
        items = as_tuple(
            self.expression(as_resolved(part) if callable(value) and not position else part)
            for position, part in enumerate(parts)
        )
        self._add(f"{shape}.fill({name}, {items})" if form.is_mutable else f"{name} = {shape}.build({items})")

    def _build_function(self, function: types.FunctionType, name: str) -> None:
        source, cells = self.source, function.__closure__ or ()
        # The function may be in one of its own cells, so they are filled last.
        unbuilt = [cell for cell in cells if self.heap.is_local(cell) and id(cell) not in self._built]
        for cell in unbuilt:
            self._built[id(cell)] = cell, source.variable(), self._blocks
            self._add(f"{self._built[id(cell)][1]} = {source.call(types.CellType)}")
        parts = (
            source.constant(function.__code__),
            source.constant(function.__globals__),
            source.literal(function.__name__),
        )
        made = source.call(types.FunctionType, *parts, self.expression(function.__defaults__), self.expression(cells))
        self._add(f"{name} = {made}")
        for attribute in ("__kwdefaults__", "__dict__", "__qualname__", "__doc__"):
            if value := getattr(function, attribute):
                self._add(f"{name}.{attribute} = {self.expression(value)}")
        for cell in unbuilt:
            self._add(source.call(CONTENTS.write, self._built[id(cell)][1], self.expression(CONTENTS.read(cell))))
