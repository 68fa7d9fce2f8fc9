"""`Variable`, from the time when only a wrapped tensor could have a gradient."""

from __future__ import annotations

from pliant.core.tensor import Tensor


class _VariableType(type):
    def __call__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Tensor:
        if not isinstance(data, Tensor):
            raise TypeError(f"Variable: the data must be a Tensor, not {type(data).__name__}; wrap it in tensor()")
        return data.detach().requires_grad_(requires_grad)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor)


class Variable(metaclass=_VariableType):
    """`Variable(x, requires_grad)` is `x.detach().requires_grad_(requires_grad)`. `volatile` has no effect."""
