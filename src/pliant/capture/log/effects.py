"""What each call of a program does after its native code has run."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from pliant.capture.log.places import Place
from pliant.capture.log.values import Condition, Outcome
from pliant.sizes import SymInt


class Store(NamedTuple):
    """An assignment to a place of an outside object, or with `MISSING` a deletion."""

    owner: object
    place: Place
    key: object
    value: object


class Effect(NamedTuple):
    """A call. If `function` is a string, it names a method of the first argument."""

    function: object
    args: tuple[object, ...]
    kwargs: tuple[tuple[str, object], ...] = ()
    outcome: Outcome | None = None


class Conditional(NamedTuple):
    """The effects of the two arms of a branch."""

    condition: Condition
    if_true: tuple[Entry, ...]
    if_false: tuple[Entry, ...]


class Repeated(NamedTuple):
    """The effects of the steps of a loop. What differs from step to step is an item of a run, at the index `step`."""

    steps: int | SymInt
    step: Outcome
    effects: tuple[Entry, ...]


Entry: TypeAlias = Store | Effect | Conditional | Repeated
