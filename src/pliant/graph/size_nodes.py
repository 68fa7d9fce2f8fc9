"""The two primitives that exist only in graphs: one turns data into a size, and the other tests sizes."""

from __future__ import annotations

import numpy as np

from pliant.core.contract import SIZE, Conditions, Signature
from pliant.core.location import Location
from pliant.core.primitive import Primitive, TensorType
from pliant.primitives.checks import FAILURE, can_fill
from pliant.sizes.expression import Extent
from pliant.sizes.scope import Failure, describe


class GuardMiss(Exception):
    """A program does not fit this call: something that its trace assumed is not so. Nothing has been changed."""

    def __init__(self, reason: str, location: Location | None = None) -> None:
        super().__init__(reason if location is None else f"{reason}, as assumed at {location}")
        self.reason = reason
        self.location = location


class Item(Primitive):
    """Give the symbol that the node defines the value of a 0-d int64 tensor."""

    signature = Signature("i")
    is_differentiable = False
    has_many_results = True

    def requires(self, value: TensorType) -> Conditions:
        yield not value.shape

    def infer(self, value: TensorType) -> tuple[()]:
        return ()

    def evaluate(self, value: np.ndarray) -> tuple[()]:
        return ()


class Check(Primitive):
    """Stop unless `margin >= 0`: with `error` for a requirement, or with a `GuardMiss` if `error` is `None`."""

    signature = Signature("", margin=SIZE, **FAILURE)
    is_differentiable = False
    has_many_results = True

    def requires(self, *, template: str, values: tuple[object, ...], **_: object) -> Conditions:
        yield can_fill(template, len(values))

    def can_fail(self, **_: object) -> bool:
        return True

    def infer(self, **params: object) -> tuple[()]:
        return ()

    def evaluate(
        self, *, margin: int, error: type[Exception] | None, template: str, values: tuple[object, ...]
    ) -> tuple[()]:
        if margin < 0:
            raise (error or GuardMiss)(template.format(*values))
        return ()


item = Item("item")
check = Check("check")


def check_parameters(margin: Extent, failure: Failure | None) -> dict[str, object]:
    """The parameters of a requirement that raises `failure`, or of a guard if that is `None`."""
    if failure is None:
        return {"margin": margin, "error": None, "template": f"expected {describe(margin)}", "values": ()}
    return {"margin": margin, "error": failure.error, "template": failure.template, "values": failure.values}
