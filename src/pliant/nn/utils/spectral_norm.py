"""Spectral normalisation by a hook, with the state-dict keys `weight_orig`, `weight_u` and `weight_v`."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.nn.modules.module import Module
from pliant.nn.utils import parametrizations
from pliant.nn.utils.parametrize import Model
from pliant.nn.utils.weight_hooks import WeightHook


class SpectralNorm(WeightHook):
    """The hook of `spectral_norm`."""

    op = "spectral_norm"

    def __init__(self, name: str = "weight", n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        super().__init__(name)
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps

    def compute_weight(self, module: Module, do_power_iteration: bool = False) -> Tensor:
        weight, left, right = (getattr(module, self.name + suffix) for suffix in ("_orig", "_u", "_v"))
        matrix = parametrizations.as_matrix(weight, self.dim)
        if do_power_iteration:
            # Unlike the parametrization, this form updates the right vector first.
            parametrizations.iterate_power(matrix.mH, right, left, self.n_power_iterations, self.eps)
        return weight / parametrizations.largest_singular_value(matrix, left, right)

    def __call__(self, module: Module, inputs: tuple[object, ...]) -> None:
        setattr(module, self.name, self.compute_weight(module, module.training))


def spectral_norm(
    module: Model, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Model:
    """Divide a weight by its largest singular value. Each call in training improves the estimate of that."""
    parametrizations.weight_of("spectral_norm", module, name)
    weight = SpectralNorm.parameter_of(module, name)
    axis = parametrizations.output_axis(module, weight, dim, n_power_iterations)
    left, right = parametrizations.random_directions(parametrizations.as_matrix(weight, axis), eps)
    SpectralNorm(name, n_power_iterations, axis, eps).install(module, {"_orig": weight, "_u": left, "_v": right})
    # Until the first call the attribute shares the original's memory, so that initialising it has an effect.
    setattr(module, name, weight.data)
    return module


def remove_spectral_norm(module: Model, name: str = "weight") -> Model:
    """Undo `spectral_norm`, and keep the weight's value."""
    SpectralNorm.uninstall(module, name)
    return module
