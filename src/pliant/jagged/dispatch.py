"""The table of rules: what each primitive means when an input, or a size among its parameters, is jagged."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor

Rule = TypeVar("Rule", bound=Callable[..., Any])

_rules: dict[Any, Callable[..., Any]] = {}


def rule(*keys: Primitive | type[Primitive]) -> Callable[[Rule], Rule]:
    """Register `function(primitive, *inputs, **params)` for some primitives, or for whole classes of them."""

    def register(function: Rule) -> Rule:
        _rules.update(dict.fromkeys(keys, function))
        return function

    return register


def apply_rule(primitive: Primitive, inputs: Sequence[Tensor], params: Mapping[str, Any]) -> Any:
    """The result of `primitive` on each row alone."""
    for key in (primitive, *type(primitive).__mro__):
        if key in _rules:
            return _rules[key](primitive, *inputs, **params)
    raise unsupported(primitive.name, "this op has no meaning for jagged tensors")


def unsupported(op: str, reason: str) -> NotImplementedError:
    """The error for something that Pliant could do only by padding."""
    return NotImplementedError(f"{op}: {reason}; apply it to values(), to each row of unbind(), or to to_padded()")
