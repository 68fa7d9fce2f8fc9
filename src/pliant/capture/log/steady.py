"""Check together the lookups that find the same objects on every call, as those in modules and classes do.

They are most of a model's guards. While they all hold, a shorter function runs, which has those objects as constants.
Otherwise the whole function does. So what counts as steady is only a matter of speed.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pliant.backends.cpu.lookups import ABSENT, Row, Table
from pliant.capture.boundary.source import Miss, Source
from pliant.capture.log.places import Item
from pliant.capture.log.values import Pending
from pliant.capture.structures import is_value

Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]

# Python checks fewer than this about as fast as it calls native code.
_FEWEST_ROWS = 16
DICTS = (dict, collections.defaultdict)


@dataclass(eq=False)
class _Lookup:
    """Some lines that read `key` from the variable `owner`. They fetch `found`, or guard that there is nothing."""

    lines: range
    owner: str
    example: object
    key: object
    found: Pending | None
    is_attribute: bool = False
    # The variable that holds the key, unless that is a string.
    key_name: str | None = None


class Lookups:
    """The lines of a generated function that a table could stand for."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._lookups: list[_Lookup] = []
        # The guards that hold as long as a variable is the same object, and the variables that have to be.
        self._implied: list[tuple[range, str]] = []
        self.pinned: set[str] = set()

    def _since(self, start: int) -> range:
        return range(start, len(self._source.lines))

    def entry(self, start: int, owner: str, example: object, place: Item, found: Pending | None) -> None:
        """Note that the lines from `start` on begin by looking up a key."""
        if type(example) in DICTS:
            key, lines = place.real_key, self._own_lines(start, found)
            key_name = None if type(key) is str else str(place.expression)
            self._lookups.append(_Lookup(lines, owner, example, key, found, key_name=key_name))

    def attribute(self, start: int, owner: Pending, name: str, found: Pending) -> None:
        """Note that the lines from `start` on begin by fetching an attribute that a built-in descriptor keeps."""
        self._lookups.append(_Lookup(self._own_lines(start, found), owner.name, owner.example, name, found, True))

    def _own_lines(self, start: int, found: Pending | None) -> range:
        return self._since(start) if found is None else range(start, start + Source.LINES_OF_AN_ATTEMPT)

    def implied(self, start: int, name: str) -> None:
        """Note that the lines from `start` on ask something of a variable that its identity settles."""
        self._implied.append((self._since(start), name))

    def build(self, is_lasting: Callable[[Pending], bool]) -> Run:
        """The function. `is_lasting` tells the objects that are unlikely to be replaced, although they may be."""
        source, dropped = self._source, set[int]()
        known: dict[str, object] = {}
        rows: tuple[list[Row], list[Row]] = [], []
        for lookup in self._lookups:
            found = lookup.found
            is_steady = found is None or found.name in self.pinned or is_lasting(found)
            is_steady &= lookup.key_name is None or (lookup.key_name in self.pinned and not is_value(lookup.key))
            if is_steady and (lookup.owner in known or source.is_constant(lookup.owner)):
                rows[lookup.is_attribute].append((lookup.example, lookup.key, found.example if found else ABSENT))
                known.update({found.name: found.example} if found else {})
                dropped.update(lookup.lines)
        if sum(map(len, rows)) < _FEWEST_ROWS:
            return source.build()
        dropped.update(line for lines, name in self._implied if name in known for line in lines)
        return _either(Table(*rows), source.build(dropped, known), functools.cache(source.build))


def _either(table: Table, short: Run, whole: Callable[[], Run]) -> Run:
    shortcut: tuple[Table, Run] | None = table, short

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal shortcut
        if (taken := shortcut) is not None and taken[0].is_unchanged():
            return taken[1](args, kwargs)
        if type(outcome := whole()(args, kwargs)) is not Miss:
            # Something has been replaced by an object that fits as well. The table would keep the old one alive.
            shortcut = None
        return outcome

    return run
