"""Preconditions on the elements of tensors. Those on sizes are `sizes.require`."""

from __future__ import annotations

import re
import string

import numpy as np

from pliant.core.contract import NUMBER, TEXT, Conditions, ParameterType, Signature, spreads_to, tuple_of
from pliant.core.primitive import Primitive, TensorType
from pliant.core.tensor import Tensor
from pliant.sizes.symbolic import recordable


def _is_shown(param: object) -> bool:
    return all(map(_is_shown, param)) if isinstance(param, tuple) else TEXT(param) or NUMBER(param)


def _is_error(param: object) -> bool:
    return isinstance(param, type) and issubclass(param, Exception)


# The parameters that describe a failure.
FAILURE: dict[str, ParameterType] = {"error": _is_error, "template": TEXT, "values": tuple_of(_is_shown)}


def can_fill(template: str, count: int) -> bool:
    """Whether the fields of `template` only show `count` values, and reach no attribute or item of them."""
    fields = [field[1:] for field in string.Formatter().parse(template) if field[1] is not None]
    is_numbered = any(name for name, _, _ in fields)
    for position, (name, style, conversion) in enumerate(fields):
        if not re.fullmatch("[0-9]{1,4}" if is_numbered else "", name or "") or int(name or position) >= count:
            return False
        if conversion not in (None, "r", "s") or not re.fullmatch(r"(\.[0-9]{1,2})?[defg]?", style or ""):
            return False
    return True


class Ensure(Primitive):
    """Raise unless every element of `holds` is true. It has no results."""

    signature = Signature("ba*", **FAILURE)
    jagged_rule = "ensure"
    is_differentiable = False
    has_many_results = True

    def requires(
        self, holds: TensorType, *details: TensorType, template: str, values: tuple[object, ...], **_: object
    ) -> Conditions:
        yield can_fill(template, len(details) + len(values))
        for detail in details:
            yield from spreads_to(detail.shape, holds.shape)

    def can_fail(self, **_: object) -> bool:
        return True

    def infer(self, *inputs: TensorType, **params: object) -> tuple[()]:
        return ()

    def evaluate(
        self, holds: np.ndarray, *details: np.ndarray, error: type[Exception], template: str, values: tuple[object, ...]
    ) -> tuple[()]:
        if not holds.all():
            first = np.unravel_index(holds.argmin(), holds.shape)
            shown = (np.broadcast_to(detail, holds.shape)[first].item() for detail in details)
            raise error(template.format(*shown, *values))
        return ()


ensure_all = Ensure("ensure")


def ensure(
    holds: Tensor,
    template: str,
    *details: Tensor,
    values: tuple[object, ...] = (),
    error: type[Exception] = RuntimeError,
) -> None:
    """Raise `error`, now or when the compiled program runs, unless the boolean tensor `holds` is true everywhere.

    The fields of `template` take each tensor in `details` at the first position that fails, and then `values`.
    """
    ensure_all(holds, *details, error=error, template=template, values=values and recordable(values))
