"""Loading data, saving state, and saving memory. Each submodule loads on first use."""

import importlib
from types import ModuleType

__all__ = ["checkpoint", "data"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
