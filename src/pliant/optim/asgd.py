"""Averaged stochastic gradient descent."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.optim.elementwise import ElementwiseOptimizer, Numbers, Options, State, choose, larger
from pliant.optim.optimizer import Parameters

__all__ = ["ASGD"]


class ASGD(ElementwiseOptimizer):
    """SGD at a falling rate. From step `t0` on, the state `"ax"` holds the mean of a parameter's values."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        self._refuse_negative(lr=lr, weight_decay=weight_decay)
        numbers = {"lr": lr, "lambd": lambd, "alpha": alpha, "t0": t0, "weight_decay": weight_decay}
        super().__init__(
            params, **numbers, foreach=foreach, maximize=maximize, differentiable=differentiable, capturable=capturable
        )

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        return {"step": 0.0, "eta": options.group["lr"], "mu": 1.0, "ax": 0.0}

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        lr, step = options["lr"], numbers["step"]
        if options.has("weight_decay"):
            grad = grad + value * options["weight_decay"]
        # A scheduler may have changed the rate since the state was made.
        rate = choose(step == 1, lr, numbers["eta"])
        value = value * (1 - options["lambd"] * rate) - grad * rate
        state["ax"] = state["ax"] * (1 - numbers["mu"]) + value * numbers["mu"]
        numbers["eta"] = lr / (1 + options["lambd"] * lr * step) ** options["alpha"]
        numbers["mu"] = 1 / larger(step - options["t0"], 1.0)
        return value
