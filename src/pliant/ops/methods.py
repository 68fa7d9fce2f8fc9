"""Bind the ops to `Tensor`. This is the one place where a lower layer is given something from a higher one.

From every module of this package, a tensor gets:

- each function in `__all__` whose first parameter is `input`, unless PyTorch has it only as a function;
- the in-place form of each of those that is marked with `has_in_place_form`;
- each property, and each function whose first parameter is `self`, that has a public or a special name.

Public functions and methods also answer to the other names and keywords of `keywords.py`.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from types import ModuleType

import numpy as np

from pliant import ops
from pliant.core import arrays
from pliant.core.devices import device_of
from pliant.core.tensor import Tensor
from pliant.eager.device_calls import call_on_device, needs_device
from pliant.ops.autocast import autocasting
from pliant.ops.in_place import in_place
from pliant.ops.keywords import ALIASES, public_form
from pliant.ops.making import creation
from pliant.ops.matrices import products
from pliant.ops.placement import DEVICES
from pliant.ops.pointwise import arithmetic, complex_parts, logic, special
from pliant.ops.promotion import Operand, kind_of_number
from pliant.ops.shaping import copies

_ONLY_FUNCTIONS = {
    *("empty_like", "full_like", "ones_like", "rand_like", "randint_like", "randn_like", "zeros_like"),
    *("bucketize", "rsub", "std_mean", "var_mean", "view_as_complex", "view_as_real"),
    *("combinations", "fill", "gradient", "histogramdd", "poisson", "as_strided_copy"),
    *(name for name in copies.__all__ if name.endswith("_copy") and name != "narrow_copy"),
}

# The in-place forms that PyTorch also has as functions.
_IN_PLACE_FUNCTIONS = (
    *("abs", "acos", "acosh", "addmv", "asin", "asinh", "atan", "atanh", "ceil", "clamp", "clamp_max", "clamp_min"),
    *(
        "cos",
        "cosh",
        "deg2rad",
        "erf",
        "erfc",
        "exp",
        "exp2",
        "expm1",
        "fill",
        "gcd",
        "i0",
        "lcm",
        "sinc",
        "floor",
        "frac",
        "index_put",
        "ldexp",
    ),
    *("log", "log10", "log1p", "log2", "logit", "nan_to_num", "neg", "rad2deg", "reciprocal", "round", "rsqrt"),
    *("sigmoid", "sin", "sinh", "sqrt", "square", "tan", "tanh", "trunc", "xlogy"),
)

_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "add": arithmetic.add,
    "sub": arithmetic.sub,
    "mul": arithmetic.mul,
    "truediv": arithmetic.div,
    "floordiv": arithmetic.floor_divide,
    "mod": arithmetic.remainder,
    "pow": arithmetic.pow,
    "and": logic.bitwise_and,
    "or": logic.bitwise_or,
    "xor": logic.bitwise_xor,
    "lshift": logic.bitwise_left_shift,
    "rshift": logic.bitwise_right_shift,
    "matmul": autocasting(products.matmul),
}
_COMPARISONS = {"eq": logic.eq, "ne": logic.ne, "lt": logic.lt, "le": logic.le, "gt": logic.gt, "ge": logic.ge}


def _operator(function: Callable[..., object], reflected: bool = False) -> Callable[[Tensor, object], object]:
    def method(self: Tensor, other: object) -> object:
        if not isinstance(other, (Tensor, int, float)) and kind_of_number(other) is None:
            if not isinstance(other, np.ndarray):
                return NotImplemented
            other = creation.tensor(other)
        if arrays.gpu_in_use and needs_device((self, other), {}):
            return call_on_device(function, (other, self) if reflected else (self, other), {})
        return function(other, self) if reflected else function(self, other)

    return method


def _where(self: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """This tensor where `condition` holds and `other` elsewhere."""
    return logic.where(condition, self, other)


def _polygamma(self: Tensor, n: int) -> Tensor:
    """Derivative number `n` of `digamma`."""
    return special.polygamma(n, self)


def _part(get: Callable[[Tensor], Tensor]) -> property:
    def assign(self: Tensor, value: object) -> None:
        get(self).copy_(value)

    return property(get, assign, doc=get.__doc__)


def _operators() -> Iterator[tuple[str, object]]:
    for name, function in _ARITHMETIC.items():
        yield f"__{name}__", _operator(function)
        yield f"__r{name}__", _operator(function, reflected=True)
        if name != "matmul":
            yield f"__i{name}__", _operator(in_place(function))
    for name, function in _COMPARISONS.items():
        yield f"__{name}__", _operator(function)
    yield from {"__neg__": arithmetic.neg, "__abs__": arithmetic.abs, "__invert__": logic.bitwise_not}.items()
    yield "__pos__", arithmetic.positive
    yield "__div__", _operator(arithmetic.div)
    yield "__rdiv__", _operator(arithmetic.div, reflected=True)
    yield "where", _where
    yield "polygamma", _polygamma
    yield "device", property(lambda self: DEVICES[device_of(self)], doc="Where the elements are stored.")
    yield "real", _part(complex_parts.real)
    yield "imag", _part(complex_parts.imag)


def _first_parameter(function: object) -> str | None:
    code = inspect.unwrap(function).__code__ if inspect.isfunction(function) else None
    return code.co_varnames[0] if code is not None and code.co_argcount else None


def _members(module: ModuleType) -> Iterator[tuple[str, object]]:
    exported = getattr(module, "__all__", ())
    for name, member in vars(module).items():
        if name.startswith("_") and not name.endswith("__"):
            continue
        if isinstance(member, property) or _first_parameter(member) == "self":
            yield name, member
        elif name in exported and _first_parameter(member) == "input" and name not in _ONLY_FUNCTIONS:
            yield name, member
            if getattr(member, "has_in_place_form", False):
                yield name + "_", in_place(member, name)


def op_modules() -> list[ModuleType]:
    """Every other module of this package and of its families."""
    found = pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")
    return [importlib.import_module(module.name) for module in found if not module.ispkg and module.name != __name__]


def _with_other_spellings(members: dict[str, object], prefix: str, takes_out: bool) -> dict[str, object]:
    spelled: dict[str, object] = {
        name: public_form(member, "pliant", prefix + name, takes_out)
        for name, member in members.items()
        if inspect.isfunction(member) and not name.startswith("_")
    }
    spelled = members | spelled
    names = ((alias + suffix, name + suffix) for alias, name in ALIASES.items() for suffix in ("", "_"))
    return spelled | {alias: spelled[name] for alias, name in names if name in spelled}


def public_functions() -> dict[str, object]:
    """Everything that this package gives the `pliant` namespace, by name."""
    exported = {name: getattr(module, name) for module in op_modules() for name in getattr(module, "__all__", ())}
    in_place_forms = {f"{name}_": in_place(exported[name], name) for name in _IN_PLACE_FUNCTIONS}
    functions = _with_other_spellings(exported | in_place_forms, "", takes_out=True)
    del functions["absolute_"]  # PyTorch has this one only as a method
    return functions


def tensor_members() -> dict[str, object]:
    """Every method, operator and property that this package gives `Tensor`, by name."""
    members = dict(member for module in op_modules() for member in _members(module))
    return _with_other_spellings(members | dict(_operators()), "Tensor.", takes_out=False)


for _name, _member in tensor_members().items():
    setattr(Tensor, _name, _member)
