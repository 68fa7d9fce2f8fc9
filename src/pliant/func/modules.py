"""Modules as functions of their parameters and buffers. This is plain Python, which capture follows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pliant.core.tensor import Tensor
from pliant.nn.modules.batch_norm import _BatchNorm
from pliant.nn.modules.module import Module
from pliant.ops.shaping.joining import stack

__all__ = ["functional_call", "replace_all_batch_norm_modules_", "stack_module_state"]

Tensors = Mapping[str, Tensor]


def _merged(given: Tensors | Sequence[Tensors]) -> dict[str, Tensor]:
    if isinstance(given, Mapping):
        return dict(given)
    if not isinstance(given, tuple | list) or not all(isinstance(part, Mapping) for part in given):
        raise ValueError(
            f"functional_call: expected a dict of tensors, or a tuple of dicts, not {type(given).__name__}"
        )
    merged: dict[str, Tensor] = {}
    for part in given:
        for name, tensor in part.items():
            if name in merged:
                raise ValueError(f"functional_call: {name!r} is in several of the dicts; give it once")
            merged[name] = tensor
    return merged


def _named_tensors(module: Module) -> dict[str, Tensor]:
    """Every name of each parameter and buffer."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _with_ties(module: Module, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """`given`, under all the names that each tensor has in `module`."""
    own = _named_tensors(module)
    first_names: dict[int, str] = {}
    for name, tensor in given.items():
        first = first_names.setdefault(id(own[name]), name) if name in own else name
        if given[first] is not tensor:
            raise ValueError(
                f"functional_call: {first!r} and {name!r} are tied, but got different values; give only one of them, "
                "or pass tie_weights=False"
            )
    return given | {name: given[first_names[id(tensor)]] for name, tensor in own.items() if id(tensor) in first_names}


def _place_of(module: Module, name: str) -> tuple[dict[str, object], str]:
    """The dict that holds the tensor with a dotted name, and its key there."""
    path, _, key = name.rpartition(".")
    attributes = vars(module.get_submodule(path))
    for registry in ("_parameters", "_buffers"):
        if key in attributes[registry]:
            return attributes[registry], key
    if key in attributes["_modules"]:
        raise TypeError(f"functional_call: {name!r} is a module; name its parameters instead")
    return attributes, key


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Tensors | Sequence[Tensors],
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> object:
    """Call `module` with other tensors in the place of some of its parameters and buffers, by dotted name.

    With `tie_weights`, a tensor that has several names is replaced under all. With `strict`, the names must be exactly
    the module's. What the module assigns to one of those names goes into the dict, not into the module.
    """
    given = _merged(parameter_and_buffer_dicts)
    replacements = _with_ties(module, given) if tie_weights else given
    for name, tensor in replacements.items():
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(f"functional_call: {name!r} must be a tensor or None, not {type(tensor).__name__}")
    if strict:
        own = _named_tensors(module)
        unexpected = [name for name in replacements if name not in own]
        missing = [name for name in own if name not in replacements]
        if unexpected or missing:
            raise RuntimeError(
                f"functional_call: with strict=True, unexpected keys {unexpected}, missing keys {missing}"
            )
    places = {name: _place_of(module, name) for name in replacements}
    originals = [(holder, key, key in holder, holder.get(key)) for holder, key in places.values()]
    try:
        for name, (holder, key) in places.items():
            holder[key] = replacements[name]
        result = module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
        for name in given if isinstance(parameter_and_buffer_dicts, dict) else ():
            holder, key = places[name]
            if holder.get(key) is not given[name]:
                parameter_and_buffer_dicts[name] = holder.get(key)  # type: ignore[index]
        return result
    finally:
        for holder, key, was_there, original in originals:
            if was_there:
                holder[key] = original
            else:
                holder.pop(key, None)


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of like modules, each stacked along a new first dimension, as new leaves."""
    if not models:
        raise RuntimeError("stack_module_state: expected at least one module")
    if any(type(model) is not type(models[0]) or model.training != models[0].training for model in models):
        raise RuntimeError("stack_module_state: the modules must have one class, and all be in training mode or none")
    parameters = _stacked([dict(model.named_parameters()) for model in models])
    return parameters, _stacked([dict(model.named_buffers()) for model in models])


def _stacked(states: Sequence[Tensors]) -> dict[str, Tensor]:
    stacks = {}
    if any(state.keys() != states[0].keys() for state in states):
        raise RuntimeError("stack_module_state: the modules must have parameters and buffers of the same names")
    for name, first in states[0].items():
        if any(state[name].requires_grad != first.requires_grad for state in states):
            raise RuntimeError(f"stack_module_state: {name!r} must require a gradient in all modules or in none")
        stacks[name] = stack([state[name].detach() for state in states]).requires_grad_(first.requires_grad)
    return stacks


def replace_all_batch_norm_modules_(root: Module) -> Module:
    """Make each batch norm in `root` keep no running statistics, which the rows of a `vmap` could not all write to."""
    for module in root.modules():
        if isinstance(module, _BatchNorm):
            module.running_mean = module.running_var = module.num_batches_tracked = None
            module.track_running_stats = False
    return root
