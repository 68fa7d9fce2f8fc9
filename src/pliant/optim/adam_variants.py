"""Relatives of Adam: Adamax, NAdam, RAdam and SparseAdam."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.ops.sparse.tensor import SparseTensor
from pliant.optim.adam import advance_moments, decayed
from pliant.optim.elementwise import ElementwiseOptimizer, Entry, Numbers, Options, State, larger
from pliant.optim.optimizer import Parameters

__all__ = ["Adamax", "NAdam", "RAdam", "SparseAdam"]

_MOMENTS = {"step": 0.0, "exp_avg": 0.0, "exp_avg_sq": 0.0}


class Adamax(ElementwiseOptimizer):
    """Steps against the running mean of the gradient, divided by a decaying maximum of its magnitude."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        numbers = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        self._refuse_negative(**numbers)
        switches = {"foreach": foreach, "maximize": maximize, "differentiable": differentiable}
        super().__init__(params, **numbers, betas=self._checked_betas(betas), **switches, capturable=capturable)

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        return dict.fromkeys(["step", "exp_avg", "exp_inf"], 0.0)

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        beta1, beta2 = options["betas", 0], options["betas", 1]
        value, grad = decayed(value, grad, options)
        mean = state["exp_avg"] = state["exp_avg"] + (grad - state["exp_avg"]) * (1 - beta1)
        peak = state["exp_inf"] = (state["exp_inf"] * beta2).maximum(grad.abs() + options["eps"])
        return value - mean * (options["lr"] / (1 - beta1 ** numbers["step"])) / peak


class NAdam(ElementwiseOptimizer):
    """Adam with Nesterov's momentum, which rises over the steps at the rate `momentum_decay`."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        numbers = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "momentum_decay": momentum_decay}
        self._refuse_negative(**numbers)
        super().__init__(
            params,
            **numbers,
            betas=self._checked_betas(betas),
            decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
        )

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        return {**_MOMENTS, "mu_product": 1.0}

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        lr, step = options["lr"], numbers["step"]
        value, grad = decayed(value, grad, options)
        mean, square = advance_moments(grad, state, options)
        momentum = options["betas", 0] * (1 - 0.96 ** (step * options["momentum_decay"]) / 2)
        upcoming = options["betas", 0] * (1 - 0.96 ** ((step + 1) * options["momentum_decay"]) / 2)
        product = numbers["mu_product"] = numbers["mu_product"] * momentum
        ahead = grad * (lr * (1 - momentum) / (1 - product)) + mean * (lr * upcoming / (1 - product * upcoming))
        return value - ahead / ((square / (1 - options["betas", 1] ** step)).sqrt() + options["eps"])


class RAdam(ElementwiseOptimizer):
    """Adam that needs no warm-up: it damps its steps while the gradient's variance rests on few samples."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        numbers = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        self._refuse_negative(**numbers)
        switches = {"decoupled_weight_decay": decoupled_weight_decay, "differentiable": differentiable}
        hints = {"foreach": foreach, "capturable": capturable}
        super().__init__(params, **numbers, betas=self._checked_betas(betas), maximize=maximize, **switches, **hints)

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        return _MOMENTS

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        beta1, beta2, step = options["betas", 0], options["betas", 1], numbers["step"]
        value, grad = decayed(value, grad, options)
        mean, square = advance_moments(grad, state, options)
        # How many samples the running mean of squares is worth in the limit, and now.
        limit = 2 / (1 - beta2) - 1
        samples = limit - 2 * step * beta2**step / (1 - beta2**step)
        is_adaptive = samples > 5
        limit, samples = larger(limit, 5.0), larger(samples, 5.0)
        damping = (samples - 4) * (samples - 2) * limit / ((limit - 4) * (limit - 2) * samples)
        scale = (damping * (1 - beta2**step)) ** 0.5 / (square.sqrt() + options["eps"])
        if isinstance(is_adaptive, Tensor):
            scale = scale.where(is_adaptive, 1.0)
        elif not is_adaptive:
            scale = 1.0
        return value - mean * (options["lr"] / (1 - beta1**step)) * scale


class SparseAdam(ElementwiseOptimizer):
    """Adam for tables with `sparse=True`. Rows that a step did not use keep their values and their running means."""

    _takes_complex = False

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        if not (lr > 0 and eps > 0):
            raise ValueError(f"SparseAdam: lr and eps must be positive, not {lr} and {eps}")
        super().__init__(params, lr=lr, betas=self._checked_betas(betas), eps=eps, maximize=maximize)

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        return _MOMENTS

    def _skips_unused(self, options: Options) -> bool:
        return True

    def _entry(self, parameter: Tensor, options: Options) -> Entry | None:
        entry = super()._entry(parameter, options)
        if entry is None or entry[1] is not None:
            return entry
        _, _, grad, exists, state = entry
        if isinstance(grad, SparseTensor):
            # Each stored entry is a row of the tensors with their sparse dimensions flattened.
            grad, last = grad.coalesce(), grad.sparse_dim() - 1
            rows = grad.indices()[0]
            for axis in range(1, last + 1):
                rows = rows * grad.shape[axis] + grad.indices()[axis]
            state = {name: x if name == "step" else x.view(-1, *x.shape[last + 1 :]) for name, x in state.items()}
            return parameter.view(state["exp_avg"].shape), rows, grad.values(), exists, state
        # Reading `.grad`, as clipping does, makes it dense. The rows that were used are those that are not zero.
        if grad.ndim != 2:
            raise RuntimeError(
                f"SparseAdam: a parameter of shape {tuple(grad.shape)} is not a table of embeddings; use Adam for it"
            )
        rows = (grad != 0).any(1).nonzero()[:, 0]
        return parameter, rows, grad[rows], exists, state

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        mean, square = advance_moments(grad, state, options)
        unbiased = (1 - options["betas", 1] ** numbers["step"]) ** 0.5 / (1 - options["betas", 0] ** numbers["step"])
        return value - mean * (options["lr"] * unbiased) / (square.sqrt() + options["eps"])
