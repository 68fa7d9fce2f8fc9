"""Loading data, saving state, and saving memory. Each submodule loads on first use."""

import importlib
from types import ModuleType

from pliant._aliases import aliased_submodule

__all__ = ["checkpoint", "data"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    return aliased_submodule(__name__, name)
