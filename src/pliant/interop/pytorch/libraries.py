"""Helpers that need more than to be followed. They are known by name, since most programs never import them."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pliant.capture.log.values import Retrace, as_resolved
from pliant.capture.models import pure
from pliant.capture.origins import Origin
from pliant.capture.structures import MISSING
from pliant.interop.pytorch import followed, ops, padding
from pliant.jagged.size import JaggedSize

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

# The operators under `torch.ops` that Pliant has an op for.
OPERATORS = {("transformers", "grouped_mm_fallback"): ops.grouped_mm}

_COMPARISONS = {id(each) for each in (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)}
# These compare a length with a number only to find a shortcut. In a padded batch the longest row decides for all, so
# what they do for a long row is right for every row.
_TAKING_SHORTCUTS = ("transformers.masking_utils", "transformers.integrations.sdpa_attention")
_MASK_ARGUMENTS = ("attention_mask", "position_ids")


def call(machine: Machine, function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """The result of a call that needs more than to be followed, or `MISSING`."""
    paddings = machine.paths.dialect.paddings  # type: ignore[union-attr]
    if paddings and id(function) in _COMPARISONS:
        return _compare_as_long(machine, function, *args)
    if function is setattr and type(args[1]) is str and args[1] == "problem_type":
        _choose_loss(machine, args[0], args[2])
    if function is padding.take_out:
        rows, found = machine.native(padding.unpadded, *map(machine.bridge.outward, args))
        paddings.append(found)
        return machine.heap.made([*rows, found.ones])
    if type(function) is functools._lru_cache_wrapper:
        function = function.__wrapped__
    if type(function) is not types.FunctionType:
        return MISSING
    module, name = function.__globals__.get("__name__"), function.__code__.co_name
    if module == "transformers.masking_utils" and name.startswith("create_") and paddings:
        mask = as_resolved(kwargs.get("attention_mask"))
        if any(mask is each.ones for each in paddings):
            # No position is masked. Beside a mask, the positions are not searched for several texts in one row.
            return machine.call(function, *args, **kwargs | dict.fromkeys(kwargs.keys() & _MASK_ARGUMENTS))
    model = _MODELS.get((module, name))
    return MISSING if model is None else model(machine, function, *args, **kwargs)


def _compare_as_long(machine: Machine, compare: Callable[[int, int], bool], left: object, right: object) -> object:
    if machine.frames[-1].function.__globals__.get("__name__") not in _TAKING_SHORTCUTS:
        return MISSING
    is_jagged = [isinstance(side, JaggedSize) for side in (left, right)]
    other = right if is_jagged[0] else left
    return compare(*is_jagged) if sum(is_jagged) == 1 and type(machine.use(other)) is int else MISSING


def _install_hooks(machine: Machine, function: types.FunctionType, model: object) -> object:
    """The hooks that collect hidden states are installed once for good, much as a module is imported."""
    model = machine.use(model)
    before = dict(vars(model))
    machine.bridge.aside(function, model, is_thrown=False)
    if vars(model).keys() != before.keys():
        raise Retrace
    return machine.interpret(function, Origin.LIBRARY, (model,), {})


def _choose_loss(machine: Machine, config: object, choice: object) -> None:
    """A classifier notes its kind of loss on its first call, and goes on as if it had known it before."""
    config = machine.use(config)
    is_lasting = len(machine.heap.trials) == 1 and id(config) in machine.heap.records and type(choice) is str
    is_librarys = str(machine.frames[-1].function.__globals__.get("__name__")).startswith("transformers.")
    if is_lasting and is_librarys and getattr(config, "problem_type", "") is None:
        machine.bridge.aside(setattr, config, "problem_type", choice)
        raise Retrace


def _log_once(
    machine: Machine, function: types.FunctionType, logger: object, /, *args: object, **kwargs: object
) -> None:
    """A message that is shown only once is shown by the trace."""
    if len(machine.heap.trials) == 1:
        args, keywords = pure.frozen(machine, pure.Snapshot(machine, is_text=True).of((args, tuple(kwargs.items()))))
        method = getattr(machine.use(logger), function.__name__)
        machine.bridge.aside(method, *args, **dict(keywords))


def _untagged(machine: Machine, function: types.FunctionType, /, *args: object, **kwargs: object) -> object:
    """Once `torch.compile` has been used, each new module is noted for it by a wrapper of `Module.__init__`."""
    return machine.call(inspect.getclosurevars(function).nonlocals["init"], *args, **kwargs)


def _scan(machine: Machine, function: types.FunctionType, /, *args: object, **kwargs: object) -> object:
    return machine.call(followed.associative_scan, *args, **kwargs)


_MODELS: dict[tuple[object, str], Callable[..., object]] = {
    ("torch._higher_order_ops.associative_scan", "associative_scan"): _scan,
    ("torch._dynamo.mutation_guard", "patched_init"): _untagged,
    ("transformers.utils.output_capturing", "maybe_install_capturing_hooks"): _install_hooks,
    ("transformers.utils.logging", "warning_once"): _log_once,
    ("transformers.utils.logging", "info_once"): _log_once,
}
