"""Code generators, one package for each kind of processor. PyTorch's switches for GPUs are reached from here too."""

import importlib
from types import ModuleType

from pliant._aliases import aliased_submodule

__all__ = ["cuda"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    return aliased_submodule(__name__, name)
