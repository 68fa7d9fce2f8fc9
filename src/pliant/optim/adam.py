"""Adam, and AdamW, which differs from it in how weights decay."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pliant.core.tensor import Tensor
from pliant.optim.elementwise import ElementwiseOptimizer, Numbers, Options, State
from pliant.optim.optimizer import Parameters

__all__ = ["Adam", "AdamW"]


def decayed(value: Tensor, grad: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """A parameter and its gradient, with weight decay applied to the one or the other."""
    if options.has("decoupled_weight_decay"):
        return value * (1 - options["lr"] * options["weight_decay"]), grad
    return value, grad + value * options["weight_decay"] if options.has("weight_decay") else grad


def advance_moments(grad: Tensor, state: State, options: Options) -> tuple[Tensor, Tensor]:
    """Add a gradient to the running means of gradients and of their squares, and return those."""
    beta1, beta2 = options["betas", 0], options["betas", 1]
    state["exp_avg"] = state["exp_avg"] + (grad - state["exp_avg"]) * (1 - beta1)
    state["exp_avg_sq"] = state["exp_avg_sq"] * beta2 + grad * (1 - beta2) * grad
    return state["exp_avg"], state["exp_avg_sq"]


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
        super().__init__(
            params,
            lr=lr,
            betas=self._checked_betas(betas),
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

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        peak = ["max_exp_avg_sq"] if options.has("amsgrad") else []
        return dict.fromkeys(["step", "exp_avg", "exp_avg_sq", *peak], 0.0)

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        lr, beta1, beta2 = options["lr"], options["betas", 0], options["betas", 1]
        value, grad = decayed(value, grad, options)
        mean, square = advance_moments(grad, state, options)
        if options.has("amsgrad"):
            square = state["max_exp_avg_sq"] = state["max_exp_avg_sq"].maximum(square)
        # Both averages start from zero, and dividing by `1 - beta**step` takes that bias out.
        spread = square.sqrt() * (1 - beta2 ** numbers["step"]) ** -0.5 + options["eps"]
        return value - mean * (lr / (1 - beta1 ** numbers["step"])) / spread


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
