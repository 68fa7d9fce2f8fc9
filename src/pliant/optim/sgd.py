"""Stochastic gradient descent."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.optim.elementwise import ElementwiseOptimizer, Numbers, Options, State
from pliant.optim.optimizer import Parameters

__all__ = ["SGD"]


class SGD(ElementwiseOptimizer):
    """Steps against the gradient, or against a decaying sum of past gradients if there is `momentum`."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        self._refuse_negative(lr=lr, momentum=momentum, weight_decay=weight_decay)
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError(f"SGD: nesterov needs momentum > 0 and dampening = 0, got {momentum} and {dampening}")
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        if not options.has("momentum"):
            return {}
        # Dampening spares the first gradient, so only then does the step count matter.
        count = {"step": float(present.get("momentum_buffer") is not None)} if options.has("dampening") else {}
        return {"momentum_buffer": 0.0, **count}

    def _skips_unused(self, options: Options) -> bool:
        return not (options.has("momentum") or options.has("weight_decay"))

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        if options.has("weight_decay"):
            grad = grad + value * options["weight_decay"]
        if options.has("momentum"):
            fresh = grad * (1 - options["dampening"] * (numbers["step"] > 1)) if options.has("dampening") else grad
            velocity = state["momentum_buffer"] = state["momentum_buffer"] * options["momentum"] + fresh
            grad = grad + velocity * options["momentum"] if options.has("nesterov") else velocity
        return value - grad * options["lr"]
