"""The table of rules: what each primitive means when an input, or a size among its parameters, is jagged."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from pliant.autograd.grad_mode import is_grad_enabled
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.primitives.views import whole_view

Rule = TypeVar("Rule", bound=Callable[..., object])

_rules: dict[str | None, Callable[..., object]] = {}


def rule(name: str) -> Callable[[Rule], Rule]:
    """Register `function(primitive, *inputs, **params)` for the primitives whose `jagged_rule` is `name`."""

    def register(function: Rule) -> Rule:
        _rules[name] = function
        return function

    return register


def apply_rule(primitive: Primitive, inputs: Sequence[Tensor], params: Mapping[str, object]) -> object:
    """The result of `primitive` on each row alone."""
    if primitive.jagged_rule is None:
        raise unsupported(primitive.name, "this op has no meaning for jagged tensors")
    result = _rules[primitive.jagged_rule](primitive, *inputs, **params)
    if primitive.is_view and isinstance(result, Tensor) and not is_grad_enabled():
        values = result._unwrap()
        # A rule that only relabels the axes has passed on the values with their history.
        if values is inputs[0]._unwrap():
            return result._rewrap(whole_view(values))
    return result


def unsupported(op: str, reason: str) -> NotImplementedError:
    """The error for something that Pliant could do only by padding."""
    return NotImplementedError(f"{op}: {reason}; apply it to values(), to each row of unbind(), or to to_padded()")
