"""Python that the interpreter follows in place of some of PyTorch's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import pliant
from pliant.core.tensor import Tensor
from pliant.interop.pytorch import ops, padding


def no_effect(*args: object, **kwargs: object) -> contextlib.nullcontext[None]:
    """A call, or a context, that only chooses among PyTorch's kernels."""
    return contextlib.nullcontext()


def check(condition: object, message: object = None) -> None:
    """`torch._check` and its kin."""
    check_with(RuntimeError, condition, message)


def check_with(error: type[Exception], condition: object, message: object = None) -> None:
    """`torch._check_with`. A call that fails it goes to PyTorch, which raises with the whole message."""
    if not (condition.all() if isinstance(condition, Tensor) else condition):
        raise error("a check in the model has failed")


def make_autocast(
    self: Any, device_type: str, dtype: object = None, enabled: bool = True, cache_enabled: bool | None = None
) -> None:
    """`torch.autocast.__init__`. The attributes have PyTorch's names, as have those of one that was made outside."""
    self.device, self.fast_dtype, self._enabled = device_type, dtype or pliant.get_autocast_dtype(device_type), enabled


def enter_autocast(self: Any) -> object:
    """`torch.autocast.__enter__`."""
    self._in_trace = pliant.autocast("cpu", self.fast_dtype, self._enabled) if self.device == "cpu" else no_effect()
    self._in_trace.__enter__()
    return self


def leave_autocast(self: Any, *exception: object) -> None:
    """`torch.autocast.__exit__`."""
    self._in_trace.__exit__(*exception)
    self._in_trace = None


def update_flat_weights(self: Any) -> None:
    """`RNNBase._update_flat_weights`, which tells by weak references whether the weights have been replaced."""
    weights = [getattr(self, name, None) for name in self._flat_weights_names]
    if not all([weight is known for weight, known in zip(weights, self._flat_weights)]):  # noqa: C419
        self._init_flat_weights()


def associative_scan(
    combine_fn: Callable[..., Any], xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> object:
    """PyTorch's, for a tensor or a flat sequence of them."""
    if isinstance(xs, Tensor):
        return ops.scan(lambda left, right: (combine_fn(left[0], right[0]),), (xs,), dim, reverse)[0]
    return type(xs)(ops.scan(combine_fn, xs, dim, reverse))


class _Context:
    """The `ctx` of a `Function` whose derivative is not needed."""

    def __init__(self, count: int) -> None:
        self.needs_input_grad = (False,) * count

    save_for_backward = save_for_forward = mark_dirty = mark_non_differentiable = set_materialize_grads = no_effect


def forward_of(kind: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """`Function.apply`, when no gradient is required."""
    takes_context = kind.setup_context is torch.autograd.Function.setup_context
    with pliant.no_grad():
        return kind.forward(_Context(len(args)), *args, **kwargs) if takes_context else kind.forward(*args, **kwargs)


# The arguments that have an entry for each position, by the mask that says which positions are real.
_SEQUENCES = {
    "attention_mask": ("input_ids", "inputs_embeds", "token_type_ids", "position_ids", "bbox", "langs"),
    "decoder_attention_mask": ("decoder_input_ids", "decoder_inputs_embeds", "decoder_position_ids"),
}
# With one of these the mask also covers positions from an earlier call.
_EARLIER_CALLS = ("cache", "past_key_values", "cache_params", "mems", "encoder_outputs")


class OnRows:
    """Calls a model on the rows of a padded batch, as a jagged one. `names` are those of its parameters, in order."""

    def __init__(self, model: Any, function: Callable[..., object], names: Sequence[str]) -> None:
        self.model, self.function, self.names = model, function, tuple(names)
        # What the call gets unless the user passes it.
        self.defaults: Mapping[str, object] = {}

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        given: dict[str, Any] = {**dict(zip(self.names, args)), **kwargs}
        mask = given.get("attention_mask")
        if mask is None or mask.ndim != 2 or any([given.get(name) is not None for name in _EARLIER_CALLS]):  # noqa: C419
            return self.function(*args, **kwargs)
        changed: dict[str, object] = {}
        for mask_name, names in self._sequences(given).items():
            mask = given.get(mask_name)
            *rows, ones = padding.take_out(mask, {name: given[name] for name in names})
            changed.update(zip(names, rows))
            if mask is not None:
                changed[mask_name] = ones
        positional = [changed.pop(name, value) for name, value in zip(self.names, args)]
        defaults = {name: value for name, value in self.defaults.items() if name not in given}
        return self.function(*positional, *args[len(positional) :], **{**defaults, **kwargs, **changed})

    def _sequences(self, given: Mapping[str, Any]) -> dict[str, list[str]]:
        found = {mask: [x for x in names if given.get(x) is not None] for mask, names in _SEQUENCES.items()}
        if not found["attention_mask"]:
            found["attention_mask"] = [self.names[0]]
        labels = given.get("labels")
        # One label for each token, as opposed to one for the row or a score for each class.
        if labels is not None and labels.ndim == 2 and not labels.is_floating_point():
            has_decoder = "decoder_input_ids" in self.names
            found["decoder_attention_mask" if has_decoder else "attention_mask"].append("labels")
        return {mask: names for mask, names in found.items() if names}
