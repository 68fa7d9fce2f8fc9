"""Muon."""

from __future__ import annotations

import pliant
from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.optim.elementwise import ElementwiseOptimizer, Numbers, Options, State
from pliant.optim.optimizer import Parameters

__all__ = ["Muon"]


def _orthogonalized(matrix: Tensor, options: Options) -> Tensor:
    """`matrix` with its singular values moved near 1, by Newton-Schulz steps in bfloat16."""
    linear, cubic, quintic = (options["ns_coefficients", position] for position in range(3))
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = (matrix.T if is_tall else matrix).to(dtypes.bfloat16)
    wide = wide / wide.norm().clamp(min=options["eps"])
    for _ in range(options.group["ns_steps"]):
        gram = (wide @ wide.T).float()
        factor = (gram * cubic + gram @ gram * quintic).to(dtypes.bfloat16).float()
        wide = (wide.float() * linear + factor @ wide.float()).to(dtypes.bfloat16)
    return (wide.T if is_tall else wide).to(matrix.dtype)


class Muon(ElementwiseOptimizer):
    """For matrices only: steps against the running mean of the gradient, made roughly orthogonal."""

    _takes_complex = False

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        numbers = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "eps": eps, "ns_steps": ns_steps}
        self._refuse_negative(**numbers)
        if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"Muon: adjust_lr_fn must be 'original' or 'match_rms_adamw', not {adjust_lr_fn!r}")
        if len(ns_coefficients) != 3 or ns_steps >= 100:
            raise ValueError(f"Muon: expected 3 ns_coefficients and ns_steps < 100, not {ns_coefficients}, {ns_steps}")
        super().__init__(
            params, **numbers, nesterov=nesterov, ns_coefficients=ns_coefficients, adjust_lr_fn=adjust_lr_fn
        )

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        return {"momentum_buffer": 0.0}

    def _state_shape(self, name: str, parameter: Tensor) -> tuple[int, ...]:
        if parameter.ndim != 2:
            raise ValueError(f"Muon: a parameter of shape {tuple(parameter.shape)} is no matrix; use AdamW for it")
        return parameter.shape

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        lr, momentum = options["lr"], options["momentum"]
        mean = state["momentum_buffer"] = state["momentum_buffer"] + (grad - state["momentum_buffer"]) * (1 - momentum)
        direction = _orthogonalized(grad + (mean - grad) * momentum if options.has("nesterov") else mean, options)
        longest = pliant.sym_max(*value.shape)
        ratio = 0.04 * longest if options.group["adjust_lr_fn"] == "match_rms_adamw" else longest / value.shape[1]
        return value * (1 - lr * options["weight_decay"]) - direction * (lr * ratio**0.5)
