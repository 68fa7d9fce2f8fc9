"""RMSprop."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.optim.elementwise import ElementwiseOptimizer, Numbers, Options, State
from pliant.optim.optimizer import Parameters

__all__ = ["RMSprop"]


class RMSprop(ElementwiseOptimizer):
    """Steps against the gradient, divided by its running root mean square, or by its deviation if `centered`."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        self._refuse_negative(**numbers)
        super().__init__(
            params,
            **numbers,
            centered=centered,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        optional = {"momentum_buffer": options.has("momentum"), "grad_avg": options.has("centered")}
        return dict.fromkeys(["step", "square_avg", *filter(optional.get, optional)], 0.0)

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        alpha = options["alpha"]
        if options.has("weight_decay"):
            grad = grad + value * options["weight_decay"]
        square = state["square_avg"] = state["square_avg"] * alpha + grad * (1 - alpha) * grad
        if options.has("centered"):
            mean = state["grad_avg"] = state["grad_avg"] + (grad - state["grad_avg"]) * (1 - alpha)
            square = square - mean * mean
        direction = grad / (square.sqrt() + options["eps"])
        if options.has("momentum"):
            direction = state["momentum_buffer"] = state["momentum_buffer"] * options["momentum"] + direction
        return value - direction * options["lr"]
