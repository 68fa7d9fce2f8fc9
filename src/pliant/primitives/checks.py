"""Preconditions on the elements of tensors. Those on sizes are `sizes.require`."""

from __future__ import annotations

from typing import Any

import numpy as np

from pliant.core.primitive import Primitive
from pliant.sizes.symbolic import recordable


class Ensure(Primitive):
    """Raise unless every element of `holds` is true. It has no results."""

    is_differentiable = False
    has_effect = True
    has_many_results = True

    def infer(self, *inputs: Any, **params: Any) -> tuple[()]:
        return ()

    def evaluate(
        self, holds: np.ndarray, *details: np.ndarray, error: type[Exception], template: str, values: tuple[Any, ...]
    ) -> tuple[()]:
        if not holds.all():
            first = np.unravel_index(holds.argmin(), holds.shape)
            shown = (np.broadcast_to(detail, holds.shape)[first].item() for detail in details)
            raise error(template.format(*shown, *values))
        return ()


ensure_all = Ensure("ensure")


def ensure(
    holds: Any, template: str, *details: Any, values: tuple[Any, ...] = (), error: type[Exception] = RuntimeError
) -> None:
    """Raise `error`, now or when the compiled program runs, unless the boolean tensor `holds` is true everywhere.

    The fields of `template` take each tensor in `details` at the first position that fails, and then `values`.
    """
    ensure_all(holds, *details, error=error, template=template, values=values and recordable(values))
