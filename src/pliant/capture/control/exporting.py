"""Bring a value out of a region: each tensor and number in it that the region computed becomes a result."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from pliant.capture.control.leaves import is_inside, kind_of
from pliant.capture.control.steps import Steps
from pliant.capture.log.heap import Heap, is_traced
from pliant.capture.log.records import Loss, Trial
from pliant.capture.log.values import Site
from pliant.core.tensor import Tensor
from pliant.graph.errors import CaptureError
from pliant.graph.region_tracer import Region

# Gives a value as it is after a region, once that has been recorded.
Later = Callable[[], Any]


def now(value: object) -> Later:
    """A value that a region leaves as it is."""
    return lambda: value


class Export:
    """Plans that for the values of one trial. `leaf` does it for a dense tensor or a number."""

    def __init__(self, heap: Heap, trial: Trial, region: Region, site: Site, leaf: Callable[[Any], Later]) -> None:
        self.heap, self.trial, self.region, self.site, self.leaf = heap, trial, region, site, leaf
        self.planned: dict[int, tuple[object, Later]] = {}
        # The objects that the region made keep their identity, and get other contents.
        self.refills: list[Callable[[], None]] = []

    def plan(self, value: object) -> Later:
        """What `value` is afterwards."""
        if id(value) not in self.planned:
            self.planned[id(value)] = value, now(value)
            self.planned[id(value)] = value, functools.cache(self._plan(value))
        return self.planned[id(value)][1]

    def _plan(self, value: Any) -> Later:
        if is_traced(value):
            return self._traced(value)
        is_made = id(value) in self.trial.made
        if is_made and (type(value) is Steps or id(value) in self.heap.iterators):
            self.trial.lost[id(value)] = Loss(value, "an iterator or a range is made inside, and used after", self.site)
            return now(value)
        if is_made and type(value) is types.FunctionType:
            for part in (*(value.__closure__ or ()), value.__kwdefaults__):
                self.plan(part)
            defaults = self.plan(value.__defaults__)
            self.refills.append(lambda: setattr(value, "__defaults__", defaults()))
        if type(value) is Steps or (apart := self.heap.parts(value)) is None or (apart[0].is_mutable and not is_made):
            return now(value)
        form, parts = apart
        laters = list(map(self.plan, parts))
        if form.is_mutable:
            self.refills.append(lambda: form.fill(value, [later() for later in laters]))
            return now(value)

        def rebuilt() -> object:
            news = [later() for later in laters]
            return value if all(a is b for a, b in zip(news, parts)) else form.build(news)

        return rebuilt

    def _traced(self, value: Any) -> Later:
        if kind_of(value) is None:
            raise CaptureError(f"a {value.__class__.__name__} that is symbolic or jagged leaves a branch or a loop")
        if not is_inside(value, self.region):
            return now(value)
        if isinstance(value, Tensor) and value._is_wrapper:
            parts, structure = value._flatten()
            laters = list(map(self.plan, parts))
            options = {"is_checked": False} if value.is_nested else {}
            return lambda: structure.unflatten([later() for later in laters], **options)
        refuse_attributes(value)
        return self.leaf(value)


def refuse_attributes(value: object) -> None:
    """A result of a region is a plain tensor."""
    if isinstance(value, Tensor) and not value._is_wrapper and any(name[0] != "_" for name in vars(value)):
        raise CaptureError("a tensor that has attributes leaves a branch or a loop; set them afterwards")
