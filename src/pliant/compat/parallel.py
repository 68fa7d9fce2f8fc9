"""`pliant.nn.parallel`: the wrappers that spread a model over devices, for the case of one CPU."""

from __future__ import annotations

from typing import Any

from pliant.nn.modules.module import Module

__all__ = ["DataParallel", "DistributedDataParallel"]


class DataParallel(Module):
    """Calls `module`, as PyTorch's does on a machine without GPUs. Keys of its state dict begin with "module."."""

    def __init__(self, module: Module, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class DistributedDataParallel(Module):
    """Can be imported and used in `isinstance`, but not built: it needs a group of processes."""

    def __init__(self, module: Module, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("DistributedDataParallel: Pliant trains in one process; use the module itself")
