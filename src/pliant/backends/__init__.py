"""Code generators, one package for each kind of processor. PyTorch's switches for GPUs are reached from here too."""

from types import ModuleType

from pliant._aliases import aliased_submodule

__all__: list[str] = []


def __getattr__(name: str) -> ModuleType:
    return aliased_submodule(__name__, name)
