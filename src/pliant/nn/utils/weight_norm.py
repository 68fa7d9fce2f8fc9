"""Weight normalisation by a hook, with the state-dict keys `weight_g` and `weight_v`."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.nn.modules.module import Module
from pliant.nn.parameter import Parameter
from pliant.nn.utils.parametrizations import norm_except_dim, weight_of
from pliant.nn.utils.parametrize import Model
from pliant.nn.utils.weight_hooks import WeightHook


class WeightNorm(WeightHook):
    """The hook of `weight_norm`."""

    op = "weight_norm"

    def __init__(self, name: str, dim: int | None) -> None:
        super().__init__(name)
        self.dim = dim

    def compute_weight(self, module: Module) -> Tensor:
        length, direction = getattr(module, f"{self.name}_g"), getattr(module, f"{self.name}_v")
        return direction * (length / norm_except_dim(direction, self.dim))


def weight_norm(module: Model, name: str = "weight", dim: int | None = 0) -> Model:
    """Train a weight as a direction `weight_v` and, for each slice along `dim`, a length `weight_g`."""
    weight_of("weight_norm", module, name)
    weight, hook = WeightNorm.parameter_of(module, name), WeightNorm(name, dim)
    hook.install(module, {"_g": Parameter(norm_except_dim(weight, dim)), "_v": Parameter(weight)})
    hook(module, ())
    return module


def remove_weight_norm(module: Model, name: str = "weight") -> Model:
    """Undo `weight_norm`, and keep the weight's value."""
    WeightNorm.uninstall(module, name)
    return module
