"""Resilient backpropagation."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.optim.elementwise import ElementwiseOptimizer, Numbers, Options, State, choose
from pliant.optim.optimizer import Parameters

__all__ = ["Rprop"]


class Rprop(ElementwiseOptimizer):
    """Each element steps against its gradient's sign, by a size that grows while the sign holds, and else shrinks."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        self._refuse_negative(lr=lr)
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"Rprop: etas must be a factor between 0 and 1 and a factor above 1, not {etas}")
        switches = {"foreach": foreach, "maximize": maximize, "differentiable": differentiable}
        super().__init__(params, lr=lr, etas=etas, step_sizes=step_sizes, **switches, capturable=capturable)

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        return {"step": 0.0, "prev": 0.0, "step_size": 0.0}

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        # The sizes start from the rate of the first step, which a scheduler may have set after the state was made.
        size = state["step_size"] + choose(numbers["step"] == 1, options["lr"], 0.0)
        agreement = grad * state["prev"]
        size = (size * options["etas", 1]).where(agreement > 0, (size * options["etas", 0]).where(agreement < 0, size))
        size = state["step_size"] = size.clamp(options["step_sizes", 0], options["step_sizes", 1])
        grad = state["prev"] = grad.masked_fill(agreement < 0, 0)
        return value - grad.sign() * size
