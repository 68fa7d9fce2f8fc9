"""What the access log keeps of an object from outside, and of what an arm or a step has done."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from pliant.capture.log.effects import Entry
from pliant.capture.log.forms import Form
from pliant.capture.log.places import Place
from pliant.capture.log.values import (
    Pending,
    Site,
    as_resolved,
)
from pliant.capture.structures import is_same
from pliant.core.location import Location


class Layer(enum.Enum):
    """What an overlay holds besides places."""

    # Whether the container's own items are all gone.
    CLEARED = enum.auto()
    # The items that have been appended to a list or a deque.
    TAIL = enum.auto()
    # The entries that have been deleted at some point, and so have lost their position.
    MOVED = enum.auto()


@dataclass(eq=False)
class Record:
    """An object from outside."""

    origin: Pending
    loaded: dict[Place, object] = field(default_factory=dict)
    overlay: dict[Place | Layer, Any] = field(default_factory=dict)
    # Unlike the overlay, these also hold what an arm did that has since been undone.
    written: set[Place | Layer] = field(default_factory=set)
    is_read_whole: bool = False
    is_key: bool = False
    # What `__dict__` gives, a tensor over an array, and so on.
    derived: dict[Hashable, Any] = field(default_factory=dict)


class Loss(NamedTuple):
    """Why the state of an object is no longer known. If a `site` is to blame, guarding it would avoid that."""

    target: object
    reason: str
    site: Site | None = None
    location: Location | None = None


class Change(NamedTuple):
    """An object, and a state of it."""

    target: Any
    form: Form
    parts: list[object]

    def as_overlay(self) -> dict[Place | Layer, object]:
        """The state, if the object is the overlay of a record."""
        return dict(zip(cast("tuple[Place | Layer, ...]", self.form.keys), self.parts))


@dataclass(eq=False)
class Watch:
    """Whether some code has had an effect, or has changed an object that it did not make."""

    made: dict[int, object] = field(default_factory=dict)
    has_changes: bool = False
    # What the known places of outside objects held before it assigned them. Putting that back is no change.
    replaced: dict[tuple[Record, Place], object] = field(default_factory=dict)

    def has_restored(self) -> bool:
        """Whether each of those places holds the same again."""
        pairs = ((record.overlay.get(place, before), before) for (record, place), before in self.replaced.items())
        return all(is_same(as_resolved(now), as_resolved(before)) for now, before in pairs)


@dataclass(eq=False)
class Trial:
    """What the code of an arm or of a loop's step did."""

    before: dict[int, Change] = field(default_factory=dict)
    after: dict[int, Change] = field(default_factory=dict)
    made: dict[int, object] = field(default_factory=dict)
    effects: list[Entry] = field(default_factory=list)
    lost: dict[int, Loss] = field(default_factory=dict)
    # The thread's modes, such as grad mode, when it ended.
    modes: dict[str, object] = field(default_factory=dict)
