"""Adam, and AdamW, which differs from it in how weights decay."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pliant.core.tensor import Tensor
from pliant.optim.elementwise import ElementwiseOptimizer, Options
from pliant.optim.optimizer import Parameters

__all__ = ["Adam", "AdamW"]


class Adam(ElementwiseOptimizer):
    """Steps against the running mean of the gradient, divided by its running root mean square."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        self._refuse_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{type(self).__name__}: betas must be two numbers, at least 0 and below 1, not {betas}")
        super().__init__(
            params,
            lr=lr,
            betas=tuple(betas),
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _first_state(self, options: Options, present: dict[str, Any]) -> dict[str, float]:
        peak = ["max_exp_avg_sq"] if options.has("amsgrad") else []
        return dict.fromkeys(["step", "exp_avg", "exp_avg_sq", *peak], 0.0)

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: dict[str, Any], options: Options) -> Tensor:
        lr, beta1, beta2 = options["lr"], options["betas", 0], options["betas", 1]
        if options.has("decoupled_weight_decay"):
            value = value * (1 - lr * options["weight_decay"])
        elif options.has("weight_decay"):
            grad = grad + value * options["weight_decay"]
        mean = state["exp_avg"] = state["exp_avg"] + (grad - state["exp_avg"]) * (1 - beta1)
        square = state["exp_avg_sq"] = state["exp_avg_sq"] * beta2 + grad * (1 - beta2) * grad
        if options.has("amsgrad"):
            square = state["max_exp_avg_sq"] = state["max_exp_avg_sq"].maximum(square)
        # Both averages start from zero, and dividing by `1 - beta**step` takes that bias out.
        spread = square.sqrt() * (1 - beta2 ** state["step"]) ** -0.5 + options["eps"]
        return value - mean * (lr / (1 - beta1 ** state["step"])) / spread


class AdamW(Adam):
    """Adam, with weight decay applied to the parameters themselves instead of through the gradient."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        # The state may be Adam's, whose way of decaying must not come with it.
        groups = [{**group, "decoupled_weight_decay": True} for group in state_dict["param_groups"]]
        super().load_state_dict({**state_dict, "param_groups": groups})
