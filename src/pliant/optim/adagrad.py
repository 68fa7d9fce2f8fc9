"""Adagrad."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.optim.elementwise import ElementwiseOptimizer, Numbers, Options, State
from pliant.optim.optimizer import Parameters

__all__ = ["Adagrad"]


class Adagrad(ElementwiseOptimizer):
    """Steps against the gradient, divided by the root of the sum of all its squares so far."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        numbers = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
        }
        self._refuse_negative(**numbers)
        super().__init__(
            params, **numbers, foreach=foreach, maximize=maximize, differentiable=differentiable, fused=fused
        )

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        return {"step": 0.0, "sum": options.group["initial_accumulator_value"]}

    def _skips_unused(self, options: Options) -> bool:
        return not options.has("weight_decay")

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        if options.has("weight_decay"):
            grad = grad + value * options["weight_decay"]
        total = state["sum"] = state["sum"] + grad * grad
        lr = options["lr"] / (1 + (numbers["step"] - 1) * options["lr_decay"])
        return value - grad * lr / (total.sqrt() + options["eps"])
