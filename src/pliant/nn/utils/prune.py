"""Pruning: a hook multiplies a parameter, kept as `<name>_orig`, by a mask of zeros and ones, `<name>_mask`."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import pliant
from pliant.autograd.grad_mode import no_grad
from pliant.core.tensor import Tensor
from pliant.nn.modules.module import Module
from pliant.nn.utils.parametrize import Model
from pliant.nn.utils.weight_hooks import WeightHook

__all__ = [
    "BasePruningMethod",
    "CustomFromMask",
    "Identity",
    "L1Unstructured",
    "LnStructured",
    "RandomStructured",
    "RandomUnstructured",
    "custom_from_mask",
    "global_unstructured",
    "identity",
    "is_pruned",
    "l1_unstructured",
    "ln_structured",
    "random_structured",
    "random_unstructured",
    "remove",
]


class _Masking(WeightHook):
    op = "prune"

    def compute_weight(self, module: Module) -> Tensor:
        original = getattr(module, f"{self.name}_orig")
        return original * getattr(module, f"{self.name}_mask").to(original.dtype)


class BasePruningMethod:
    """A way to choose what to prune. A subclass defines `compute_mask`, and says what that is given.

    With the `PRUNING_TYPE` "unstructured" it gets the elements that are left from earlier pruning, with "structured"
    the slices that are left along its `dim`, and with "global" the whole tensor.
    """

    PRUNING_TYPE: ClassVar[str]
    dim: int

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """`default_mask`, with zeros for what is to be pruned, given the importance `t` of each element."""
        raise NotImplementedError(f"{type(self).__name__} has no compute_mask method; define one")

    def _further(self, scores: Tensor, mask: Tensor) -> Tensor:
        """`mask` after this method has pruned what it leaves."""
        left: tuple[Tensor | slice, ...] = ()
        if self.PRUNING_TYPE == "unstructured" and not mask.all():
            left = (mask == 1,)
        elif self.PRUNING_TYPE == "structured":
            left = (*(slice(None),) * (self.dim % mask.ndim), _slices(mask, self.dim).any(1))
        mask = mask.clone()
        mask[left] = self.compute_mask(scores[left], default_mask=mask[left]).to(mask.dtype)
        return mask

    @classmethod
    def apply(
        cls, module: Module, name: str, *args: Any, importance_scores: Tensor | None = None, **kwargs: Any
    ) -> Self:
        """Prune the parameter `name` of `module`, by the method that is built from the other arguments."""
        method, hook = cls(*args, **kwargs), _Masking._find(module, name)
        weight = getattr(module, name)
        scores = weight if importance_scores is None else importance_scores
        if scores.shape != weight.shape:
            raise AssertionError(f"prune: scores of shape {tuple(scores.shape)} do not fit {tuple(weight.shape)}")
        with no_grad():
            mask = method._further(scores, _mask_of(module, name))
        if hook is None:
            hook = _Masking(name)
            hook.install(module, {"_orig": module.get_parameter(name), "_mask": mask})
        setattr(module, f"{name}_mask", mask)
        hook(module, ())
        return method

    def prune(self, t: Tensor, default_mask: Tensor | None = None, importance_scores: Tensor | None = None) -> Tensor:
        """`t` with zeros for what this method prunes."""
        mask = pliant.ones_like(t) if default_mask is None else default_mask
        return t * self.compute_mask(t if importance_scores is None else importance_scores, default_mask=mask)


def _mask_of(module: Module, name: str) -> Tensor:
    return getattr(module, f"{name}_mask") if _Masking._find(module, name) else pliant.ones_like(getattr(module, name))


def _slices(tensor: Tensor, dim: int) -> Tensor:
    if tensor.ndim < 2:
        raise ValueError(f"prune: structured pruning needs 2 dimensions or more, not shape {tuple(tensor.shape)}")
    return tensor.movedim(dim, 0).flatten(1)


class _OfTheLeast(BasePruningMethod):
    """Prunes an `amount` of units, which is a count or a share: those that rank lowest."""

    def __init__(self, amount: float) -> None:
        if not isinstance(amount, numbers.Real):
            raise TypeError(f"prune: amount must be an int or a float, not {amount!r}")
        if amount < 0 or (amount > 1 and not isinstance(amount, numbers.Integral)):
            raise ValueError(f"prune: amount must be a count, or a share between 0 and 1, not {amount}")
        self.amount: float = amount

    def _ranks(self, units: Tensor) -> Tensor:
        """A number for each row of `units`."""
        return pliant.rand(units.shape[0], device=units.device)

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        is_structured = self.PRUNING_TYPE == "structured"
        ranks = self._ranks(_slices(t, self.dim) if is_structured else t.reshape(-1, 1))
        count = int(self.amount if isinstance(self.amount, numbers.Integral) else round(self.amount * len(ranks)))
        if count > len(ranks):
            raise ValueError(f"prune: cannot prune {count} units of {len(ranks)}; lower the amount")
        kept = default_mask.new_ones(len(ranks)).index_fill(0, ranks.topk(count, largest=False).indices, 0)
        if is_structured:
            return (default_mask.movedim(self.dim, -1) * kept).movedim(-1, self.dim)
        return default_mask * kept.reshape(t.shape)


class RandomUnstructured(_OfTheLeast):
    """Prunes elements at random."""

    PRUNING_TYPE = "unstructured"


class L1Unstructured(_OfTheLeast):
    """Prunes the elements of least magnitude."""

    PRUNING_TYPE = "unstructured"

    def _ranks(self, units: Tensor) -> Tensor:
        return units[:, 0].abs()


class RandomStructured(_OfTheLeast):
    """Prunes slices along `dim` at random."""

    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, dim: int = -1) -> None:
        super().__init__(amount)
        self.dim = dim


class LnStructured(RandomStructured):
    """Prunes the slices along `dim` of least `n`-norm."""

    def __init__(self, amount: float, n: float, dim: int = -1) -> None:
        super().__init__(amount, dim)
        self.n = n

    def _ranks(self, units: Tensor) -> Tensor:
        return units.norm(self.n, 1)


class CustomFromMask(BasePruningMethod):
    """Prunes where `mask` is zero."""

    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if self.mask.shape != t.shape:
            raise AssertionError(f"prune: a mask of shape {tuple(self.mask.shape)} does not fit {tuple(t.shape)}")
        return default_mask * self.mask


class Identity(BasePruningMethod):
    """Prunes nothing."""

    PRUNING_TYPE = "global"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


def identity(module: Model, name: str) -> Model:
    """Give a parameter a mask of ones, as loading a pruned state dict needs."""
    Identity.apply(module, name)
    return module


def random_unstructured(module: Model, name: str, amount: float) -> Model:
    """Prune a count or a share of a parameter's remaining elements, at random."""
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(module: Model, name: str, amount: float, importance_scores: Tensor | None = None) -> Model:
    """Prune a count or a share of a parameter's remaining elements: those of least magnitude."""
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: Model, name: str, amount: float, dim: int) -> Model:
    """Prune a count or a share of a parameter's remaining slices along `dim`, at random."""
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(
    module: Model, name: str, amount: float, n: float, dim: int, importance_scores: Tensor | None = None
) -> Model:
    """Prune a count or a share of a parameter's remaining slices along `dim`: those of least `n`-norm."""
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def custom_from_mask(module: Model, name: str, mask: Tensor) -> Model:
    """Prune a parameter where `mask` is zero."""
    CustomFromMask.apply(module, name, mask)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type[BasePruningMethod],
    importance_scores: Mapping[tuple[Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prune several parameters, each given as a module and a name, as if they were one."""
    if pruning_method.PRUNING_TYPE != "unstructured":
        raise TypeError(f"global_unstructured: expected an unstructured method, not {pruning_method.__name__}")
    places = list(parameters)
    scores = [(importance_scores or {}).get((module, name), getattr(module, name)).detach() for module, name in places]
    masks = pliant.cat([_mask_of(*place).flatten() for place in places])
    masks = pruning_method(**kwargs)._further(pliant.cat([each.flatten() for each in scores]), masks)
    for place, each, mask in zip(places, scores, masks.split([each.numel() for each in scores])):
        custom_from_mask(*place, mask.reshape(each.shape))


def remove(module: Model, name: str) -> Model:
    """Make pruning permanent: the parameter gets its name back, and keeps its zeros."""
    _Masking.uninstall(module, name)
    return module


def is_pruned(module: Module) -> bool:
    """Whether any parameter of `module`, or of a module below it, has a mask."""
    return any(isinstance(hook.function, _Masking) for each in module.modules() for hook in each._hooks_around_calls)
