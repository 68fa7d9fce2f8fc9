"""The `config` of PyTorch's compilers. Any switch can be set and read back, and none has an effect."""

from types import SimpleNamespace

__all__: list[str] = []

cpp, triton, trace = SimpleNamespace(), SimpleNamespace(), SimpleNamespace()
