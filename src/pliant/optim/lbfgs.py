"""L-BFGS: steps that allow for the curvature which recent changes of the gradient have shown."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import pliant
from pliant.autograd.grad_mode import enable_grad, no_grad
from pliant.core.tensor import Tensor
from pliant.optim.line_search import Trial, strong_wolfe
from pliant.optim.optimizer import Optimizer, Parameters

__all__ = ["LBFGS"]

Loss = TypeVar("Loss", bound=float | Tensor)

# A step along which the loss curves upward by less than this would spoil the estimate of the curvature.
_LEAST_CURVATURE = 1e-10


def _as_real(tensor: Tensor) -> Tensor:
    return pliant.view_as_real(tensor) if tensor.dtype.is_complex else tensor


def _largest(vector: Tensor) -> float:
    return float(vector.abs().max())


def _remember(state: dict[str, Any], grad: Tensor, history_size: int) -> None:
    """Add the last step, and the change of the gradient over it, to the history."""
    change, step = grad - state["prev_flat_grad"], state["d"] * state["t"]
    curvature = change.dot(step)
    if curvature > _LEAST_CURVATURE:
        for name, entry in (("old_dirs", change), ("old_stps", step), ("ro", 1 / curvature)):
            state[name] = [*state[name], entry][max(len(state[name]) + 1 - history_size, 0) :]
        state["H_diag"] = curvature / change.dot(change)


def _direction(state: dict[str, Any], grad: Tensor) -> Tensor:
    """Minus the gradient times the estimated inverse Hessian, by the two-loop recursion."""
    history = list(zip(state["old_dirs"], state["old_stps"], state["ro"]))
    direction, shares = -grad, []
    for change, step, inverse_curvature in reversed(history):
        shares.append(step.dot(direction) * inverse_curvature)
        direction = direction - change * shares[-1]
    direction = direction * state["H_diag"]
    for change, step, inverse_curvature in history:
        direction = direction + step * (shares.pop() - change.dot(direction) * inverse_curvature)
    return direction


class LBFGS(Optimizer):
    """Limited-memory BFGS over one group. Each `step(closure)` iterates up to `max_iter` times.

    `line_search_fn` is `None`, for steps of the length `lr`, or "strong_wolfe". The iteration always runs as Python, so
    compile the closure, not the step.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if not lr >= 0:
            raise ValueError(f"LBFGS: lr must be 0 or more, not {lr}")
        limits = {"max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        super().__init__(
            params, {"lr": lr, **limits, **tolerances, "history_size": history_size, "line_search_fn": line_search_fn}
        )
        self._only_group()

    def _only_group(self) -> dict[str, Any]:
        if len(self.param_groups) != 1:
            raise ValueError(f"LBFGS: got {len(self.param_groups)} parameter groups; put all the parameters in one")
        return self.param_groups[0]

    def _flat_grad(self) -> Tensor:
        grads = (pliant.zeros_like(x) if x.grad is None else x.grad for x in self._only_group()["params"])
        return pliant.cat([_as_real(grad).reshape(-1) for grad in grads])

    def _move(self, step: Tensor) -> None:
        parameters = [_as_real(parameter) for parameter in self._only_group()["params"]]
        for parameter, part in zip(parameters, step.split([parameter.numel() for parameter in parameters])):
            parameter.add_(part.reshape(parameter.shape))

    def _search(
        self, closure: Callable[[], Loss], start: Trial, direction: Tensor, length: float, retries: int
    ) -> tuple[Trial, int]:
        parameters = self._only_group()["params"]
        origins = [parameter.clone() for parameter in parameters]

        def attempt(length: float) -> Trial:
            self._move(direction * length)
            try:
                loss, grad = float(closure()), self._flat_grad()
            finally:
                for parameter, origin in zip(parameters, origins):
                    parameter.copy_(origin)
            return Trial(length, loss, float(grad.dot(direction)), grad)

        return strong_wolfe(attempt, start, length, _largest(direction), retries)

    @no_grad()
    def step(self, closure: Callable[[], Loss]) -> Loss:
        """Iterate. `closure` computes the loss and its gradients, and returns the loss. The first is the result."""
        group, closure = self._only_group(), enable_grad()(closure)
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise RuntimeError(f"LBFGS: line_search_fn must be None or 'strong_wolfe', not {group['line_search_fn']!r}")
        first_loss = closure()
        loss, grad, evaluations = float(first_loss), self._flat_grad(), 1
        state = self.state[group["params"][0]]
        state.setdefault("n_iter", 0)
        for remaining in reversed(range(group["max_iter"])):
            if _largest(grad) <= group["tolerance_grad"]:
                break
            state["n_iter"] += 1
            length = float(group["lr"])
            if state["n_iter"] == 1:
                state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
                length /= max(1.0, float(grad.abs().sum()))
            else:
                _remember(state, grad, group["history_size"])
            direction = _direction(state, grad)
            start = Trial(0.0, loss, float(grad.dot(direction)), grad)
            state.update(d=direction, t=length, prev_flat_grad=grad, prev_loss=loss)
            if start.slope > -group["tolerance_change"]:
                break
            if group["line_search_fn"] is not None:
                best, count = self._search(closure, start, direction, length, group["max_eval"] - evaluations)
                state["t"], loss, grad, evaluations = best.length, best.loss, best.grad, evaluations + count
            self._move(direction * state["t"])
            if group["line_search_fn"] is None and remaining:
                loss, grad, evaluations = float(closure()), self._flat_grad(), evaluations + 1
            change = _largest(direction) * state["t"]
            is_stuck = change <= group["tolerance_change"] or abs(loss - start.loss) < group["tolerance_change"]
            if is_stuck or evaluations >= group["max_eval"]:
                break
        state["func_evals"] = state.get("func_evals", 0) + evaluations
        return first_loss
