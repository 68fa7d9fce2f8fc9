"""`pliant.version`: Pliant's own version, and those of the GPU toolkits that it was built with, which are none."""

from __future__ import annotations

import importlib.metadata
import operator
import re
from collections.abc import Callable

__all__ = ["cuda", "hip"]

__version__ = importlib.metadata.version("pliant")
cuda = hip = None


def _release(version: object) -> tuple[int, ...]:
    text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
    return (*map(int, re.findall(r"\d+", re.sub(r"[^\d.].*", "", text))), 0, 0, 0)[:3]


def _comparison(compare: Callable[[tuple[int, ...], tuple[int, ...]], bool]) -> Callable[[str, object], bool]:
    return lambda self, other: compare(_release(self), _release(other))


class PyTorchVersion(str):
    """`torch.__version__` under `pliant.run`. It is ordered by its numbers, against a string or a tuple."""

    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
