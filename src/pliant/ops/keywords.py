"""The other spellings that PyTorch accepts for the names and keywords of ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from pliant.core import arrays
from pliant.core.dtypes import can_cast
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.eager.device_calls import CROSSING, call_on_device, needs_device
from pliant.ops.autocast import call_autocast
from pliant.ops.outputs import call_into
from pliant.ops.placement import Arrangement, strided
from pliant.ops.placing import placing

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
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "fix": "trunc",
    "ger": "outer",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "moveaxis": "movedim",
    "multiply": "mul",
    "ndimension": "dim",
    "negative": "neg",
    "not_equal": "ne",
    "row_stack": "vstack",
    "subtract": "sub",
    "swapaxes_": "transpose_",
    "swapdims": "transpose",
    "trapz": "trapezoid",
    "unsafe_chunk": "chunk",
    "unsafe_split": "split",
    "unsafe_split_with_sizes": "split_with_sizes",
}

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}

# Where an op's function, method and overloads have different names for one parameter in PyTorch, it takes them all.
_OTHER_KEYWORDS = {
    "copy_": {"other": "src"},
    "det": {"A": "input"},
    "inverse": {"A": "input"},
    "pinv": {"input": "A"},
    "random_": {"from": "from_"},
    "slogdet": {"A": "input"},
    "split": {"tensor": "input", "split_size": "split_size_or_sections"},
    "tensor_split": dict.fromkeys(("indices", "sections", "tensor_indices_or_sections"), "indices_or_sections"),
    "uniform_": {"from": "from_"},
    "vector_norm": {"input": "x"},
}

# Older programs give these ops their scale as an extra, second argument. Each has its keyword and its argument count.
_SCALES = {"add": ("alpha", 3), "sub": ("alpha", 3), "addcmul": ("value", 4), "addcdiv": ("value", 4)}

# These take a device, but make no elements.
_MOVES = ("cuda", "from_dlpack", "pin_memory", "to")


class _Parameters:
    """The parameters of an op, and what other keywords mean for it."""

    def __init__(self, function: Callable[..., object]) -> None:
        # `inspect.signature` for every op would slow `import pliant`.
        code = inspect.unwrap(function).__code__
        count = code.co_argcount + code.co_kwonlyargcount
        self.op = function.__name__
        self.positional = code.co_varnames[: code.co_argcount]
        self.names = frozenset(code.co_varnames[:count])
        self.variadic = code.co_varnames[count] if code.co_flags & inspect.CO_VARARGS else None

    def respelled(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        """The arguments of a call as the op takes them. A keyword that means nothing stays, for the op to refuse."""
        spellings = _NUMPY_KEYWORDS | _OTHER_KEYWORDS.get(self.op, {})
        own = {}
        for keyword, value in kwargs.items():
            name = keyword if keyword in self.names else spellings.get(keyword, "")
            if name in self.names and name not in kwargs and name not in own:
                own[name] = value
            elif not self._is_hint(keyword, value):
                own[keyword] = value
        skipped = self.positional[len(args) :]
        if self.variadic in own and len(args) <= len(self.positional) and own.keys() >= set(skipped):
            args = (*args, *map(own.pop, skipped), own.pop(self.variadic))
        # Factories and reductions work in the dtype of `out`, unless they are given another.
        out = own.get("out")
        if isinstance(out, Tensor) and "dtype" in self.names.difference(self.positional) and own.get("dtype") is None:
            sources = [value.dtype for value in (*args, *own.values()) if isinstance(value, Tensor)]
            own["dtype"] = out.dtype if all(can_cast(source, out.dtype) for source in sources) else None
        return args, own

    def _is_hint(self, keyword: str, value: object) -> bool:
        """Whether an argument says only how to store the result, or restates the default."""
        if keyword == "memory_format":
            return value is None or isinstance(value, Arrangement)
        is_for_factory = keyword == "pin_memory" or (keyword == "layout" and (value is None or value is strided))
        return is_for_factory and "device" in self.names


def public_form(
    function: Callable[..., object], module: str, path: str, takes_out: bool = True
) -> Callable[..., object]:
    """`function` as users get it at `path` in `module`, which is where pickle looks for it.

    It also takes `out=`, other spellings of keywords, `size=` for `*size`, and hints on memory, which it ignores.
    It heeds autocast and devices.
    """
    parameters = _Parameters(function)
    names = parameters.names
    if ("device" in names or "generator" in names) and function.__name__ not in _MOVES:
        function = placing(function, "device" in names)
    stays_on_device = "device" not in names and function.__name__ not in CROSSING
    scale, count_with_scale = _SCALES.get(function.__name__.removesuffix("_"), ("", -1))

    @functools.wraps(function)
    def op(*args: object, **kwargs: object) -> object:
        if arrays.gpu_in_use and stays_on_device and needs_device(args, kwargs):
            return call_on_device(op, args, kwargs)
        if state.autocast is not None:
            return call_autocast(op.__name__, op, args, kwargs)
        if len(args) == count_with_scale and scale not in kwargs:
            kwargs[scale], args = args[1], (args[0], *args[2:])
        if not kwargs or names.issuperset(kwargs):
            return function(*args, **kwargs)
        args, kwargs = parameters.respelled(args, kwargs)
        out = kwargs.pop("out", None) if takes_out else None
        return function(*args, **kwargs) if out is None else call_into(out, function, args, kwargs)

    op.__module__, op.__qualname__, op.__name__ = module, path, path.rpartition(".")[2]
    return op


def accept_other_keywords(namespace: dict[str, Any]) -> None:
    """Replace each public function of a module, given its globals, with its `public_form`."""
    for name in namespace["__all__"]:
        if inspect.isfunction(namespace[name]):
            namespace[name] = public_form(namespace[name], namespace["__name__"], name)
