"""Tensors whose rows differ in length. An op on one equals the dense op on each row alone, and nothing is padded."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from pliant.jagged.arrow import from_arrow, to_arrow
from pliant.jagged.construction import from_lengths, from_list, from_offsets, from_padded, positions
from pliant.jagged.tensor import JaggedTensor

# Importing a module of rules registers them.
for _name in (
    "elementwise",
    "end_to_end",
    "factorizations",
    "fourier",
    "indexing",
    "products",
    "reductions",
    "reshaping",
    "scans",
    "selection",
    "windows",
):
    _importlib.import_module(f"pliant.jagged.{_name}")

__all__ = [
    "JaggedTensor",
    "from_arrow",
    "from_lengths",
    "from_list",
    "from_offsets",
    "from_padded",
    "ops",
    "positions",
    "to_arrow",
]


def __getattr__(name: str) -> _ModuleType:
    if name == "ops":
        return _importlib.import_module("pliant.jagged.ops")
    raise AttributeError(f"module 'pliant.jagged' has no attribute {name!r}")
