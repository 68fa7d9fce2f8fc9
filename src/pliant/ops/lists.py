"""The `_foreach_*` ops: an op applied to each tensor of a list. Compiled code fuses them as it does any others.

A list among the arguments has an entry for each tensor. Any other argument serves all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pliant.core.tensor import Tensor
from pliant.ops import copying, in_place
from pliant.ops.arguments import dtype_of
from pliant.ops.matrices import products
from pliant.ops.pointwise import arithmetic, functions, logic
from pliant.ops.promotion import Operand
from pliant.ops.reducing import extremes, statistics
from pliant.ops.types import DTypeLike
from pliant.primitives.elementwise import convert

_Op = Callable[..., Tensor]
_ListOp = Callable[..., Sequence[Tensor]]


def _columns(op: str, arguments: Sequence[object]) -> list[Sequence[object]]:
    """For each argument, its value for each tensor."""
    lists = [x for x in arguments if isinstance(x, list | tuple)]
    if not lists or not all(isinstance(entry, Tensor) for entry in lists[0]):
        raise TypeError(f"{op}: expected a list or tuple of tensors")
    if not lists[0] or any(len(other) != len(lists[0]) for other in lists):
        lengths = list(map(len, lists))
        raise RuntimeError(f"{op}: the lists must have one length, of at least 1, but have lengths {lengths}")
    return [x if isinstance(x, list | tuple) else [x] * len(lists[0]) for x in arguments]


def _for_each(name: str, function: _Op) -> _ListOp:
    op, writes = f"_foreach_{name}", name.endswith("_")

    def each(tensors: Sequence[Tensor], *args: object, **kwargs: object) -> Sequence[Tensor]:
        if name.startswith("addc"):
            # Their factors may also come as one vector.
            args = tuple(x.unbind() if isinstance(x, Tensor) and x.ndim else x for x in args)
        rows, count = zip(*_columns(op, (tensors, *args, *kwargs.values()))), 1 + len(args)
        results = tuple(function(*row[:count], **dict(zip(kwargs, row[count:]))) for row in rows)
        return tensors if writes else results

    each.__name__ = each.__qualname__ = op
    each.__doc__ = f"`{name}` for each tensor of a list."
    return each


def _with_factor(function: _Op) -> _Op:
    def op(
        input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Operand = 1, scalars: Operand | None = None
    ) -> Tensor:
        return function(input, tensor1, tensor2, value=value if scalars is None else scalars)

    return op


def _norm(input: Tensor, ord: float = 2, dtype: DTypeLike = None) -> Tensor:
    return statistics.vector_norm(input, ord, dtype=dtype)


def _sum_of_powers(input: Tensor, ord: float = 2, dtype: DTypeLike = None) -> Tensor:
    return (convert(input, dtype_of("_foreach_powsum", dtype, input.dtype)).abs() ** ord).sum()


def _copy(input: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    return in_place.copy_(input, src)


_FUNCTIONS = (
    *("acos", "asin", "atan", "ceil", "cos", "cosh", "erf", "erfc", "exp", "expm1", "floor", "frac", "lgamma", "log"),
    *(
        "log10",
        "log1p",
        "log2",
        "reciprocal",
        "round",
        "rsqrt",
        "sigmoid",
        "sin",
        "sinh",
        "sqrt",
        "tan",
        "tanh",
        "trunc",
    ),
)
_ARITHMETIC = ("abs", "add", "div", "lerp", "mul", "neg", "pow", "sign", "sub")
_WITH_IN_PLACE_FORMS: dict[str, _Op] = {
    **{name: getattr(functions, name) for name in _FUNCTIONS},
    **{name: getattr(arithmetic, name) for name in _ARITHMETIC},
    "addcdiv": _with_factor(arithmetic.addcdiv),
    "addcmul": _with_factor(arithmetic.addcmul),
    "clamp_max": logic.clamp_max,
    "clamp_min": logic.clamp_min,
    "maximum": logic.clamp_min,
    "minimum": logic.clamp_max,
}
_OPS: dict[str, _Op] = {
    **_WITH_IN_PLACE_FORMS,
    **{f"{name}_": in_place.in_place(op, f"_foreach_{name}") for name, op in _WITH_IN_PLACE_FORMS.items()},
    "clone": copying.clone,
    "copy_": _copy,
    "max": extremes.amax,
    "mm": products.mm,
    "norm": _norm,
    "powsum": _sum_of_powers,
    "zero_": in_place.zero_,
}

__all__ = [f"_foreach_{name}" for name in _OPS]
globals().update({f"_foreach_{name}": _for_each(name, op) for name, op in _OPS.items()})
