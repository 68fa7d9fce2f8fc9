"""Build a module without drawing its parameters."""

from __future__ import annotations

import inspect
from typing import Any

from pliant.nn.modules.module import Module
from pliant.nn.utils.parametrize import Model
from pliant.ops.types import DeviceLike


def skip_init(module_cls: type[Model], *args: Any, device: DeviceLike = "cpu", **kwargs: Any) -> Model:
    """`module_cls(*args, **kwargs)` with tensors of zeros, for a class whose constructor takes `device`."""
    if not issubclass(module_cls, Module) or "device" not in inspect.signature(module_cls).parameters:
        raise RuntimeError(f"skip_init: expected a subclass of Module that takes a device argument, not {module_cls}")
    return module_cls(*args, **kwargs, **{"device": "meta"}).to_empty(device=device)
