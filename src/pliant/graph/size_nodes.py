"""The two primitives that exist only in graphs: one turns data into a size, and the other tests sizes."""

from __future__ import annotations

from typing import Any

import numpy as np

from pliant.core.primitive import Primitive


class GuardMiss(Exception):
    """A program does not fit this call: something that its trace assumed is not so. Nothing has been changed."""

    def __init__(self, reason: str, location: Any = None) -> None:
        super().__init__(reason if location is None else f"{reason}, as assumed at {location}")
        self.reason = reason
        self.location = location


class Item(Primitive):
    """Give the symbol that the node defines the value of a 0-d int64 tensor."""

    is_differentiable = False
    has_many_results = True

    def infer(self, value: Any) -> tuple[()]:
        return ()

    def evaluate(self, value: np.ndarray) -> tuple[()]:
        return ()


class Check(Primitive):
    """Stop unless `margin >= 0`: with `error` for a requirement, or with a `GuardMiss` if `error` is `None`."""

    is_differentiable = False
    has_effect = True
    has_many_results = True

    def infer(self, **params: Any) -> tuple[()]:
        return ()

    def evaluate(self, *, margin: int, error: type[Exception] | None, template: str, values: Any) -> tuple[()]:
        if margin < 0:
            raise (error or GuardMiss)(template.format(*values))
        return ()


item = Item("item")
check = Check("check")
