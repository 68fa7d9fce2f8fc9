"""Adadelta."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.optim.elementwise import ElementwiseOptimizer, Numbers, Options, State
from pliant.optim.optimizer import Parameters

__all__ = ["Adadelta"]


class Adadelta(ElementwiseOptimizer):
    """Scales the gradient by the running root mean square of earlier steps, over that of the gradients."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        numbers = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        self._refuse_negative(**numbers)
        if rho > 1:
            raise ValueError(f"Adadelta: rho must be between 0 and 1, not {rho}")
        super().__init__(
            params, **numbers, maximize=maximize, capturable=capturable, foreach=foreach, differentiable=differentiable
        )

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        return dict.fromkeys(["step", "square_avg", "acc_delta"], 0.0)

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        rho, eps = options["rho"], options["eps"]
        if options.has("weight_decay"):
            grad = grad + value * options["weight_decay"]
        state["square_avg"] = state["square_avg"] * rho + grad * (1 - rho) * grad
        delta = (state["acc_delta"] + eps).sqrt() / (state["square_avg"] + eps).sqrt() * grad
        state["acc_delta"] = state["acc_delta"] * rho + delta * (1 - rho) * delta
        return value - delta * options["lr"]
