"""The other spellings that PyTorch accepts for the names and keywords of ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from pliant.core.dtypes import can_cast
from pliant.core.tensor import Tensor
from pliant.ops.outputs import call_into
from pliant.ops.placement import strided

# An alias gets whichever of the function, method and in-place forms its op has.
ALIASES = {
    "absolute": "abs",
    "arccos": "acos",
    "arccosh": "acosh",
    "arcsin": "asin",
    "arcsinh": "asinh",
    "arctan": "atan",
    "arctan2": "atan2",
    "arctanh": "atanh",
    "clip": "clamp",
    "divide": "div",
    "fix": "trunc",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "multiply": "mul",
    "ndimension": "dim",
    "negative": "neg",
    "nelement": "numel",
    "not_equal": "ne",
    "subtract": "sub",
}

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}

# Older programs give these ops their scale as an extra, second argument. Each has its keyword and its operand count.
_SCALES = {"add": ("alpha", 2), "sub": ("alpha", 2), "addcmul": ("value", 3), "addcdiv": ("value", 3)}


def _respelled(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    code = inspect.unwrap(function).__code__
    count = code.co_argcount + code.co_kwonlyargcount
    names = code.co_varnames[:count]
    own = {}
    for keyword, value in kwargs.items():
        if keyword not in names:
            if _NUMPY_KEYWORDS.get(keyword) in names and _NUMPY_KEYWORDS[keyword] not in kwargs:
                keyword = _NUMPY_KEYWORDS[keyword]
            elif code.co_flags & inspect.CO_VARARGS and keyword == code.co_varnames[count] == "size":
                args = (*args, value)
                continue
            elif keyword == "memory_format" or ("device" in names and _is_hint(keyword, value)):
                continue
        own[keyword] = value
    # Factories and reductions work in the dtype of `out`, unless they are given another.
    out = own.get("out")
    if isinstance(out, Tensor) and "dtype" in names[code.co_argcount :] and own.get("dtype") is None:
        sources = [value.dtype for value in (*args, *own.values()) if isinstance(value, Tensor)]
        own["dtype"] = out.dtype if all(can_cast(source, out.dtype) for source in sources) else None
    return args, own


def _is_hint(keyword: str, value: Any) -> bool:
    """Whether an argument of a factory says only how to store the result, or restates the default."""
    return keyword == "pin_memory" or (keyword == "layout" and (value is None or value is strided))


def accepting_other_keywords(function: Callable[..., Any], takes_out: bool = True) -> Callable[..., Any]:
    """`function`, taking also `out=`, NumPy's keywords, `size=` for `*size`, and hints on memory, which it ignores."""
    code = inspect.unwrap(function).__code__
    names = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])

    scale, operand_count = _SCALES.get(function.__name__.removesuffix("_"), ("", 0))

    @functools.wraps(function)
    def op(*args: Any, **kwargs: Any) -> Any:
        if not kwargs or names.issuperset(kwargs):
            # The older form is tried only after the usual one fails, which costs other calls nothing.
            try:
                return function(*args, **kwargs)
            except TypeError:
                if kwargs or not scale or len(args) != operand_count + 1:
                    raise
            return function(args[0], *args[2:], **{scale: args[1]})
        args, kwargs = _respelled(function, args, kwargs)
        out = kwargs.pop("out", None) if takes_out else None
        return function(*args, **kwargs) if out is None else call_into(out, function, args, kwargs)

    return op


def accept_other_keywords(namespace: dict[str, Any]) -> None:
    """Apply `accepting_other_keywords` to each public function of a module, given its globals."""
    for name in namespace["__all__"]:
        if inspect.isfunction(namespace[name]):
            namespace[name] = accepting_other_keywords(namespace[name])
