"""Load a state dict into a module.

The modules are visited in PyTorch's order, but their writes wait until every entry has been checked. Only a module's
own code, a hook or an override of `_load_from_state_dict`, makes earlier writes happen, since it may read them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from pliant.autograd.grad_mode import no_grad
from pliant.core.location import warn
from pliant.core.tensor import Tensor
from pliant.nn.parameter import Parameter

if TYPE_CHECKING:
    from pliant.nn.modules.module import Module

EXTRA_STATE = "_extra_state"
# PyTorch's `compile` wraps a module in another, and so puts this into the keys.
_COMPILED = "_orig_mod"

Write = Callable[[], object]


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` did not find, and what it had no use for."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


@no_grad()
def load_state(root: Module, state: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    """What `Module.load_state_dict` does."""
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict: expected a dict of tensors, not {type(state).__name__}")
    entries, metadata = dict(state), getattr(state, "_metadata", None) or {}
    if not any(_COMPILED in module._modules for module in root.modules()):
        entries = _without_wrappers(entries)
        # The wrapper's own entry comes first, and gives way to that of the module inside it.
        metadata = {_unwrapped(path): entry for path, entry in metadata.items()}
    keys, errors = IncompatibleKeys([], []), list[str]()
    waiting: list[Write] = []

    def write() -> None:
        for each in waiting:
            each()
        waiting.clear()

    def visit(module: Module, entries: dict[str, Any], prefix: str) -> None:
        own_metadata = {**metadata.get(prefix[:-1], {}), **({"assign_to_params_buffers": True} if assign else {})}
        if module._adapts_loaded_state():
            write()
            module._load_from_state_dict(entries, prefix, own_metadata, True, *keys, errors)
        else:
            waiting.extend(planned_writes(module, entries, prefix, assign, keys, errors))
        below: dict[str, dict[str, Any]] = {}
        for key, value in entries.items():
            if isinstance(key, str) and key.startswith(prefix) and "." in (rest := key[len(prefix) :]):
                below.setdefault(rest.partition(".")[0], {})[key] = value
        for name, child in module._modules.items():
            if child is not None:
                visit(child, below.get(name, {}), f"{prefix}{name}.")
        for hook in module._hooks_around_calls.at("after_loading"):
            write()
            hook.function(module, keys)

    visit(root, entries, "")
    problems = [f"{kind} key(s): {names}" for kind, names in zip(("Missing", "Unexpected"), keys) if strict and names]
    if problems or errors:
        heading = f"load_state_dict: the state does not fit {type(root).__name__}:"
        raise RuntimeError("\n  ".join([heading, *problems, *errors]))
    write()
    return keys


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != _COMPILED) if isinstance(key, str) else key


def _without_wrappers(entries: dict[str, Any]) -> dict[str, Any]:
    renamed = {_unwrapped(key): value for key, value in entries.items()}
    return renamed if len(renamed) == len(entries) else entries


def planned_writes(
    module: Module, entries: Mapping[str, Any], prefix: str, assign: bool, keys: IncompatibleKeys, errors: list[str]
) -> list[Write]:
    """The writes that load `module` itself, without its submodules. What does not fit goes to `keys` and `errors`."""
    tensors = module._persistent_tensors()
    names = dict.fromkeys([*tensors, *([EXTRA_STATE] if hasattr(module, "set_extra_state") else [])])
    writes: list[Write] = []
    for name in names:
        key = prefix + name
        if key not in entries:
            keys.missing_keys.extend([] if name in module._optional_state else [key])
        elif name not in tensors:
            writes.append(functools.partial(module.set_extra_state, entries[key]))
        elif misfit := _misfit(key, entries[key], tensors[name], assign):
            errors.append(misfit)
        else:
            writes.append(functools.partial(_load, module, name, tensors[name], entries[key], assign))
    for key in entries:
        name, dot, _ = str(key).removeprefix(prefix).partition(".")
        is_known = module._modules.get(name) is not None if dot else name in names
        if str(key).startswith(prefix) and not (is_known and isinstance(key, str)):
            keys.unexpected_keys.append(key)
    return writes


def _misfit(key: str, value: object, tensor: Tensor, assign: bool) -> str | None:
    """Why `value` cannot be loaded into `tensor`, if it cannot."""
    if not isinstance(value, Tensor):
        remedy = "pliant.from_dlpack(value.detach())" if hasattr(value, "detach") else "pliant.tensor()"
        return f"{key!r} is a {type(value).__module__}.{type(value).__name__}; convert it with {remedy}"
    # PyTorch had no tensors without dimensions before its release 0.4.
    if value.shape != tensor.shape and (value.shape, tensor.shape) != ((1,), ()):
        return f"size mismatch for {key}: got shape {tuple(value.shape)}, expected {tuple(tensor.shape)}"
    if value.is_meta and not (assign or tensor.is_meta):
        return f"{key!r} is on the meta device, and has no data to copy"
    if assign and isinstance(tensor, Parameter) and tensor.requires_grad and not value.dtype.is_inexact:
        return f"{key!r} is {value.dtype}, which cannot have a gradient; convert it, or freeze the parameter"
    return None


def _load(module: Module, name: str, tensor: Tensor, value: Tensor, assign: bool) -> None:
    """Copy `value` into `tensor`, or with `assign` put it in that one's place."""
    value = value if value.ndim == tensor.ndim else value[0]
    if not assign:
        if tensor.is_meta and not value.is_meta:
            warn(f"load_state_dict: {name!r} is on the meta device, so copying to it does nothing; pass assign=True")
        tensor.copy_(value)
    elif name in module._parameters:
        parameter = value if isinstance(value, Parameter) else Parameter(value, False)
        setattr(module, name, parameter.requires_grad_(tensor.requires_grad))
    else:
        module.register_buffer(name, value)
