"""Adafactor."""

from __future__ import annotations

import pliant
from pliant.core.tensor import Tensor
from pliant.optim.elementwise import ElementwiseOptimizer, Numbers, Options, State, choose
from pliant.optim.optimizer import Parameters

__all__ = ["Adafactor"]


def _root_mean_square(tensor: Tensor) -> Tensor:
    return tensor.square().mean().sqrt()


class Adafactor(ElementwiseOptimizer):
    """Like RMSprop, in steps relative to a parameter's size. For a matrix it keeps a mean square per row and column."""

    _takes_complex = False

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        self._refuse_negative(lr=lr, weight_decay=weight_decay, eps=min(eps[0] or 0, eps[1]))
        if not (beta2_decay <= 0 and d >= 1):
            raise ValueError(f"Adafactor: beta2_decay must be 0 or less and d 1 or more, not {beta2_decay} and {d}")
        numbers = {"lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d, "weight_decay": weight_decay}
        super().__init__(params, **numbers, foreach=foreach, maximize=maximize)

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        return dict.fromkeys(["step", "row_var", "col_var", "variance"], 0.0)

    def _state_shape(self, name: str, parameter: Tensor) -> tuple[int, ...] | None:
        if parameter.ndim < 2:
            return parameter.shape if name == "variance" else None
        *batch, rows, columns = parameter.shape
        return {"row_var": (*batch, rows, 1), "col_var": (*batch, 1, columns)}.get(name)

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        lr, step, square = options["lr"], numbers["step"], grad * grad
        floor = pliant.finfo(value.dtype).eps if options.group["eps"][0] is None else options["eps", 0]
        fresh = step ** options["beta2_decay"]
        if "variance" in state:
            variance = state["variance"] = state["variance"] + (square - state["variance"]) * fresh
        else:
            for name, axis in (("row_var", -1), ("col_var", -2)):
                state[name] = state[name] + (square.mean(axis, keepdim=True) - state[name]) * fresh
            variance = state["row_var"] * state["col_var"] / state["row_var"].mean(-2, keepdim=True).clamp(min=floor)
        direction = grad * variance.clamp(min=floor * floor).rsqrt()
        size = _root_mean_square(value).clamp(min=options["eps", 1]) * choose(lr < step**-0.5, lr, step**-0.5)
        clipping = (_root_mean_square(direction) / options["d"]).clamp(min=1)
        return value * (1 - lr * options["weight_decay"]) - direction * (size / clipping)
