"""Element types and PyTorch's rules for promoting them."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable

import numpy as np

# Kinds, in the order in which they promote.
BOOLEAN, INTEGER, FLOATING, COMPLEX = range(4)


class DType:
    """The type of a tensor's elements. There is one instance of each."""

    __slots__ = ("is_complex", "is_floating_point", "is_inexact", "is_signed", "itemsize", "kind", "name", "numpy")
    # What the framework uses, and the public API leaves out.
    _internal = ("__init__", "is_inexact", "kind", "name", "numpy")

    def __init__(self, name: str, kind: int, itemsize: int) -> None:
        self.name = name
        self.kind = kind
        self.itemsize = itemsize
        self.is_floating_point = kind == FLOATING
        self.is_complex = kind == COMPLEX
        self.is_inexact = kind >= FLOATING
        self.is_signed = kind != BOOLEAN and not name.startswith("u") and not name.endswith("fnu")
        if type(self) is DType:
            self.numpy = np.dtype(name)
        BY_NAME[name] = self

    def to_real(self) -> DType:
        """The dtype of this one's real part."""
        return float32 if self is complex64 else float64 if self is complex128 else self

    def to_complex(self) -> DType:
        """The narrowest complex dtype that holds this one."""
        return complex128 if self in (float64, complex128) else complex64

    def __reduce__(self) -> tuple[Callable[[str], DType], tuple[str]]:
        return _named, (self.name,)

    def __repr__(self) -> str:
        return f"pliant.{self.name}"


class _BeyondNumpy(DType):
    """A dtype that NumPy lacks. `ml_dtypes`, which has it, is slow to import, so that waits for its first use."""

    __slots__ = ()

    @property
    def numpy(self) -> np.dtype:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.name))


class _ByNumpy(dict[np.dtype, DType]):
    """Pliant's dtype for each of NumPy's that has one. It fills as they are met, so index it and never use `in`."""

    def __missing__(self, numpy_dtype: np.dtype) -> DType:
        dtype = BY_NAME[numpy_dtype.name]
        if dtype.numpy != numpy_dtype:
            raise KeyError(numpy_dtype)
        return self.setdefault(numpy_dtype, dtype)


BY_NUMPY = _ByNumpy()
BY_NAME: dict[str, DType] = {}

bool = DType("bool", BOOLEAN, 1)
uint8 = DType("uint8", INTEGER, 1)
uint16 = DType("uint16", INTEGER, 2)
uint32 = DType("uint32", INTEGER, 4)
uint64 = DType("uint64", INTEGER, 8)
int8 = DType("int8", INTEGER, 1)
int16 = DType("int16", INTEGER, 2)
int32 = DType("int32", INTEGER, 4)
int64 = DType("int64", INTEGER, 8)
float8_e4m3fn = _BeyondNumpy("float8_e4m3fn", FLOATING, 1)
float8_e4m3fnuz = _BeyondNumpy("float8_e4m3fnuz", FLOATING, 1)
float8_e5m2 = _BeyondNumpy("float8_e5m2", FLOATING, 1)
float8_e5m2fnuz = _BeyondNumpy("float8_e5m2fnuz", FLOATING, 1)
float8_e8m0fnu = _BeyondNumpy("float8_e8m0fnu", FLOATING, 1)
float16 = DType("float16", FLOATING, 2)
bfloat16 = _BeyondNumpy("bfloat16", FLOATING, 2)
float32 = DType("float32", FLOATING, 4)
float64 = DType("float64", FLOATING, 8)
complex64 = DType("complex64", COMPLEX, 8)
complex128 = DType("complex128", COMPLEX, 16)

dtype = DType  # its public name, as in PyTorch

_default = float32


def _named(name: str) -> DType:
    return BY_NAME[name]


def get_default_dtype() -> DType:
    """The dtype that Python floats and the factories use."""
    return _default


def set_default_dtype(dtype: DType) -> None:
    """Choose the dtype that Python floats and the factories use."""
    global _default
    if not isinstance(dtype, DType) or not dtype.is_floating_point or dtype.itemsize == 1:
        raise TypeError(f"set_default_dtype: expected a floating-point dtype of 16 bits or more, got {dtype!r}")
    _default = dtype


def default_of(kind: int) -> DType:
    """The dtype that a Python number of this kind gets."""
    return _default.to_complex() if kind == COMPLEX else (bool, int64, _default)[kind]


def from_numpy_dtype(numpy_dtype: np.dtype) -> DType:
    """The dtype that stands for a NumPy one."""
    try:
        return BY_NUMPY[numpy_dtype]
    except KeyError:
        names = ", ".join(BY_NAME)
        raise TypeError(f"NumPy's {numpy_dtype} has no Pliant dtype; convert it to one of {names}") from None


def float_limits(dtype: DType) -> np.finfo:
    """NumPy's `finfo` for a floating-point or complex dtype."""
    if type(dtype) is DType:
        return np.finfo(dtype.numpy)
    import ml_dtypes

    return ml_dtypes.finfo(dtype.numpy)


def computation_dtype(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done: 8 and 16-bit floats are computed in float32."""
    return float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


@functools.cache
def promote_types(type1: DType, type2: DType) -> DType:
    """The narrowest dtype of the higher kind that can stand for both."""
    higher, lower = (type2, type1) if type1.kind < type2.kind else (type1, type2)
    if higher.is_complex:
        return complex128 if float64 in (higher.to_real(), lower.to_real()) else complex64
    if higher is lower or higher.kind != lower.kind:
        return higher
    if higher.kind == INTEGER:
        both = BY_NUMPY[np.promote_types(higher.numpy, lower.numpy)]
        if both.kind != INTEGER:
            raise RuntimeError(f"no dtype holds both {type1} and {type2}; convert one of them with .to(dtype) first")
        return both
    return float64 if float64 in (higher, lower) else float32


def can_cast(from_: DType, to: DType) -> builtins.bool:
    """Whether a result of dtype `from_` may be stored in a tensor of dtype `to`."""
    return from_.kind <= to.kind
