"""Read the arguments that many ops share: dimensions, shapes, dtypes and devices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from pliant.core import dtypes
from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.sizes import SymBool, SymInt, require, require_equal

Dims = int | Sequence[int] | None

_PYTHON_TYPES = {bool: dtypes.bool, int: dtypes.int64, float: dtypes.float64, complex: dtypes.complex128}


def expect_tensor(op: str, value: Any, name: str = "input") -> Tensor:
    """`value`, which must be a tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: argument '{name}' must be a Tensor, not {type(value).__name__}; wrap it in tensor()")
    return value


def axis_of(op: str, dim: Any, rank: int) -> int:
    """A dimension counted from the front. A 0-d tensor accepts 0 and -1."""
    dim, limit = operator.index(dim), max(rank, 1)
    if not -limit <= dim < limit:
        raise IndexError(f"{op}: dimension out of range (expected to be in [{-limit}, {limit - 1}], but got {dim})")
    return dim % limit


def axes_of(op: str, dims: Dims, rank: int) -> tuple[int, ...]:
    """Distinct dimensions in ascending order. `None` and an empty sequence mean all of them."""
    if dims is None:
        return tuple(range(rank))
    if type(dims) is int and rank:
        return (axis_of(op, dims, rank),)
    listed = dims if isinstance(dims, tuple | list) else (dims,)
    axes = [axis_of(op, dim, rank) for dim in listed]
    if len(set(axes)) != len(axes):
        raise RuntimeError(f"{op}: a dimension appears more than once in {tuple(listed)}")
    return tuple(sorted(axes)) if axes and rank else tuple(range(rank))


def size_of(value: Any) -> Any:
    """An argument that stands for an integer, as a plain or symbolic int. Nothing is frozen."""
    if type(value) is int or isinstance(value, SymInt):
        return value
    if isinstance(value, SymBool):
        return value.as_int()
    if isinstance(value, Tensor) and not value.dtype.is_inexact:
        return size_of(value.item())
    return int(operator.index(value))


def sizes_of(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Integers that were given either one by one or as one sequence."""
    if len(arguments) == 1 and isinstance(arguments[0], tuple | list):
        arguments = arguments[0]
    return tuple(map(size_of, arguments))


def shape_of(op: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Like `sizes_of`, for sizes that may not be negative."""
    shape = sizes_of(arguments)
    for size in shape:
        require(size >= 0, op + ": cannot make a tensor with the negative dimension {} in {}", size, shape)
    return shape


def are_same_ints(shape: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two shapes are equal and hold nothing but plain ints. Asking records no guard."""
    for size, other_size in zip(shape, other):
        if type(size) is not int or type(other_size) is not int or size != other_size:
            return False
    return len(shape) == len(other)


def require_shape(shape: Sequence[Any], expected: Sequence[Any], template: str, error: Any = RuntimeError) -> None:
    """Check that two shapes are equal. The two fields of `template` take them."""
    if are_same_ints(shape, expected):
        return
    shapes = tuple(shape), tuple(expected)
    require(len(shape) == len(expected), template, *shapes, error=error)
    for size, expected_size in zip(shape, expected):
        require_equal(size, expected_size, template, *shapes, error=error)


def dtype_of(op: str, dtype: Any, default: Any = None) -> Any:
    """A `dtype` argument, which may also be one of Python's number types, or `None` for the default."""
    if dtype is None or isinstance(dtype, DType):
        return dtype or default
    if isinstance(dtype, type) and dtype in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype]
    raise TypeError(f"{op}: dtype must be one of Pliant's, such as pliant.float32, not {dtype!r}")


def expect_cpu(op: str, device: Any) -> None:
    """Check a `device` argument."""
    if device is not None and str(device).partition(":")[0] != "cpu":
        raise RuntimeError(f"{op}: Pliant runs on the CPU only, so it cannot use device {device!r}; pass 'cpu'")
