"""Load a state dict into a module. Every entry is checked before the first is written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from pliant.autograd.grad_mode import no_grad
from pliant.core.tensor import Tensor
from pliant.nn.parameter import Parameter

if TYPE_CHECKING:
    from pliant.nn.modules.module import Module


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` did not find, and what it had no use for."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


class _Place(NamedTuple):
    """Where one entry of a state dict goes."""

    module: Module
    name: str
    tensor: Tensor | None  # `None` for the module's extra state

    def misfit(self, key: str, value: Any, assign: bool) -> str | None:
        """Why `value` cannot be loaded here, if it cannot."""
        if self.tensor is None:
            return None
        if not isinstance(value, Tensor):
            return f"{key!r} is a {type(value).__module__}.{type(value).__name__}; convert it with pliant.tensor()"
        if value.shape != self.tensor.shape:
            return f"size mismatch for {key}: got shape {tuple(value.shape)}, expected {tuple(self.tensor.shape)}"
        if assign and isinstance(self.tensor, Parameter) and self.tensor.requires_grad and not value.dtype.is_inexact:
            return f"{key!r} is {value.dtype}, which cannot have a gradient; convert it, or freeze the parameter"
        return None

    def load(self, value: Any, assign: bool) -> None:
        """Copy `value` here, or with `assign` put it here."""
        if self.tensor is None:
            self.module.set_extra_state(value)
        elif not assign:
            self.tensor.copy_(value)
        elif self.name in self.module._parameters:
            parameter = value if isinstance(value, Parameter) else Parameter(value, False)
            setattr(self.module, self.name, parameter.requires_grad_(self.tensor.requires_grad))
        else:
            self.module.register_buffer(self.name, value)


def _places(root: Module) -> Iterator[tuple[str, _Place]]:
    """Each key of the state dict of `root`, with its place."""
    for path, module in root.named_modules(remove_duplicate=False):
        extra = {"_extra_state": None} if hasattr(module, "set_extra_state") else {}
        for name, tensor in (module._persistent_tensors() | extra).items():
            yield f"{path}.{name}" if path else name, _Place(module, name, tensor)


@no_grad()
def load_state(root: Module, state: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    """What `Module.load_state_dict` does."""
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict: expected a dict of tensors, not {type(state).__name__}")
    places = dict(_places(root))
    found = {key: place for key, place in places.items() if key in state}
    needed = (key for key, place in places.items() if place.name not in place.module._optional_state)
    keys = IncompatibleKeys([key for key in needed if key not in state], [key for key in state if key not in places])
    problems = [f"{kind} key(s): {names}" for kind, names in zip(("Missing", "Unexpected"), keys) if strict and names]
    problems += filter(None, (place.misfit(key, state[key], assign) for key, place in found.items()))
    if problems:
        raise RuntimeError("\n  ".join([f"load_state_dict: the state does not fit {type(root).__name__}:", *problems]))
    for key, place in found.items():
        place.load(state[key], assign)
    return keys
