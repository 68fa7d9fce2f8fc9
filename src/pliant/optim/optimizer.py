"""`Optimizer`: parameter groups, per-parameter state, and their state dict."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pliant.autograd.hooks import RemovableHandle
from pliant.core.location import warn
from pliant.core.tensor import Tensor
from pliant.optim.hooks import HookedLoading, HookedSaving, HookedStep

__all__ = ["Optimizer"]

Parameters = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
ParamsT = Parameters

# The default of a hyperparameter that each group must set, in optimizers that are written for PyTorch.
required = object()


class Optimizer:
    """The base of all optimizers.

    `params` lists tensors, pairs of a name and a tensor, or groups. A group is a dict with its own `"params"`, and with
    those hyperparameters in which it differs from `defaults`. A subclass defines `step`.
    """

    def __init__(self, params: Parameters, defaults: dict[str, Any]) -> None:
        name = type(self).__name__
        if isinstance(params, Tensor):
            raise TypeError(f"{name}: params must be an iterable of tensors or dicts, not one tensor; put it in a list")
        listed: list[Any] = list(params)
        if not listed:
            raise ValueError(f"{name}: got an empty parameter list")
        self.defaults = defaults
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[dict[str, Any]] = []
        for group in listed if isinstance(listed[0], dict) else [{"params": listed}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Start to optimize more parameters."""
        name = type(self).__name__
        if not isinstance(param_group, dict):
            raise TypeError(f"{name}: a parameter group must be a dict, not {type(param_group).__name__}")
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError(f"{name}: the order of a set changes from run to run; give the parameters in a list")
        entries = [given] if isinstance(given, Tensor) else list(given)
        parameters = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
        names = [entry[0] for entry in entries if isinstance(entry, tuple)]
        if names and len(names) != len(parameters):
            raise ValueError(f"{name}: either all the parameters of a group have names, or none has")
        known = {id(parameter) for group in self.param_groups for parameter in group["params"]}
        for parameter in parameters:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"{name}: only tensors can be optimized, not a {type(parameter).__name__}")
            if not parameter.is_leaf:
                raise ValueError(f"{name}: can't optimize a non-leaf tensor; use detach().requires_grad_() to make one")
            if id(parameter) in known:
                raise ValueError(f"{name}: a parameter of shape {tuple(parameter.shape)} is in more than one group")
        if len(set(map(id, parameters))) < len(parameters):
            warn(f"{name}: a group has duplicate parameters, which each step will update twice; list each once")
        if missing := [key for key, value in self.defaults.items() if value is required and key not in param_group]:
            raise ValueError(f"{name}: a parameter group needs a value for {', '.join(missing)}")
        # The caller's dict becomes the group, so that a hyperparameter can still be changed through it.
        param_group |= {"params": parameters, **({"param_names": names} if names else {})}
        param_group |= {key: value for key, value in self.defaults.items() if key not in param_group}
        self._complete_states([param_group], self.state)
        self.param_groups.append(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters from their gradients. A `closure` first computes those, and gives the result."""
        raise NotImplementedError(f"{type(self).__name__} has no step method; define one")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradient of every parameter, or replace it with zeros."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if set_to_none:
                    parameter.grad = None
                elif parameter.grad is not None:
                    parameter.grad = parameter.grad.detach().zero_()

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, with each parameter replaced by its position. It shares the state's tensors."""
        positions: dict[Tensor, int] = {}
        groups = [
            {**group, "params": [positions.setdefault(parameter, len(positions)) for parameter in group["params"]]}
            for group in self.param_groups
        ]
        state = {positions.get(key, key): dict(entry) for key, entry in self.state.items()}
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take a copy of the state and the hyperparameters that `state_dict()` gave."""
        saved_groups = state_dict["param_groups"]
        own_sizes, saved_sizes = ([len(g["params"]) for g in groups] for groups in (self.param_groups, saved_groups))
        if own_sizes != saved_sizes:
            raise ValueError(
                f"load_state_dict: the saved groups have {saved_sizes} parameters, but these have {own_sizes}"
            )
        owners: dict[Any, Tensor] = {}
        for group, saved in zip(self.param_groups, saved_groups):
            owners.update(zip(saved["params"], group["params"]))
        states = {owners.get(key, key): _copied(entry, owners.get(key)) for key, entry in state_dict["state"].items()}
        groups = [
            group | _copied(saved, None) | {"params": group["params"]}
            for group, saved in zip(self.param_groups, saved_groups)
        ]
        self._complete_states(groups, states)
        for group, loaded in zip(self.param_groups, groups):
            group.update(loaded)
        _load_in_place(self.state, states)
        # This is where an optimizer that is written for PyTorch brings the states of its older releases up to date.
        self.__setstate__({"state": self.state, "param_groups": self.param_groups})

    def register_step_pre_hook(self, hook: Callable[..., object]) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before each step. It may return new `args` and `kwargs`."""
        return HookedStep.register(self, "step", "before", hook, False)

    def register_step_post_hook(self, hook: Callable[..., object]) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after each step."""
        return HookedStep.register(self, "step", "after", hook, False)

    def register_state_dict_pre_hook(self, hook: Callable[..., object], prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` before `state_dict`."""
        return HookedSaving.register(self, "state_dict", "before", hook, prepend)

    def register_state_dict_post_hook(self, hook: Callable[..., object], prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` after `state_dict`. It may return another."""
        return HookedSaving.register(self, "state_dict", "after", hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: Callable[..., object], prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` before `load_state_dict`. It may return another."""
        return HookedLoading.register(self, "load_state_dict", "before", hook, prepend)

    def register_load_state_dict_post_hook(self, hook: Callable[..., object], prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` after `load_state_dict`."""
        return HookedLoading.register(self, "load_state_dict", "after", hook, prepend)

    def _complete_states(self, groups: list[dict[str, Any]], states: dict[Any, Any]) -> None:
        """Check `states`, and add what the parameters of `groups` should have before their first step."""

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        # Optimizers that are written for PyTorch extend this method.
        vars(self).update(attributes)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for position, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {position}")
            lines += (f"    {key}: {group[key]}" for key in sorted(group) if key != "params")
        return "\n".join([*lines, ")"])


def _load_in_place(target: dict[Any, Any], source: dict[Any, Any]) -> None:
    """Make `target` equal to `source`. It keeps what dicts and tensors it can, since compiled steps hold them."""
    for key in target.keys() - source.keys():
        del target[key]
    for key, new in source.items():
        old = target.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            _load_in_place(old, new)
        elif isinstance(old, Tensor) and isinstance(new, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype):
            old.detach().copy_(new)
        else:
            target[key] = new


def _copied(value: Any, parameter: Tensor | None) -> Any:
    """A copy of saved state, whose floating-point tensors, other than a step count, have the dtype of `parameter`."""
    if isinstance(value, Tensor):
        dtype = value.dtype if parameter is None else parameter.dtype
        return value.detach().to(dtype if dtype.is_inexact and value.dtype.is_inexact else value.dtype, copy=True)
    if isinstance(value, dict):
        return {key: _copied(item, None if key == "step" else parameter) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied(item, parameter) for item in value)
    return copy.deepcopy(value)
