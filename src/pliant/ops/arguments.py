"""Read the arguments that many ops share: tensors, dimensions, shapes, dtypes and devices."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, overload

from pliant.core import dtypes
from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.sizes import BatchSize, SymBool, SymInt, require

Dims = int | Sequence[int] | None
Item = TypeVar("Item")

_PYTHON_TYPES = {bool: dtypes.bool, int: dtypes.int64, float: dtypes.float64, complex: dtypes.complex128}


def expect_tensor(op: str, value: object, name: str = "input") -> Tensor:
    """`value`, which must be a tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: argument '{name}' must be a Tensor, not {type(value).__name__}; wrap it in tensor()")
    return value


def expect_same_dtype(op: str, input: Tensor, other: object, name: str) -> Tensor:
    """`other`, which must be a tensor of the dtype of `input`."""
    other = expect_tensor(op, other, name)
    if other.dtype is not input.dtype:
        raise RuntimeError(f"{op}: the input is {input.dtype} but '{name}' is {other.dtype}; convert one with to()")
    return other


def expect_mask(op: str, mask: object, name: str = "mask") -> Tensor:
    """`mask`, which must be a boolean tensor."""
    mask = expect_tensor(op, mask, name)
    if mask.dtype is not dtypes.bool:
        raise RuntimeError(f"{op}: '{name}' must be a bool tensor, not {mask.dtype}; compare it with 0 first")
    return mask


def listed(value: Item | Sequence[Item]) -> tuple[Item, ...]:
    """An argument that is one value or a sequence of them, as a tuple."""
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)  # type: ignore[return-value]


def tensors_of(op: str, arguments: Sequence[object]) -> list[Tensor]:
    """Tensors that were given either one by one or as one sequence."""
    return [expect_tensor(op, x, "tensors") for x in (listed(arguments[0]) if len(arguments) == 1 else arguments)]


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """The tensors among the arguments of a call, also inside tuples and lists."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (tuple, list)):
            tensors += tensors_in(value)
    return tensors


def axis_of(op: str, dim: int, rank: int) -> int:
    """A dimension counted from the front. A 0-d tensor accepts 0 and -1."""
    if type(dim) is not int:
        if isinstance(dim, bool):
            raise TypeError(f"{op}: a dimension must be an int, not the bool {dim}; pass flags by keyword")
        dim = operator.index(dim)
    limit = rank or 1
    if not -limit <= dim < limit:
        raise IndexError(f"{op}: dimension out of range (expected to be in [{-limit}, {limit - 1}], but got {dim})")
    return dim % limit


def existing_axis_of(op: str, input: Tensor, dim: int) -> int:
    """`axis_of` for an op that has no meaning for a 0-d tensor."""
    rank = expect_tensor(op, input).ndim
    if not rank:
        raise RuntimeError(f"{op}: expected a tensor with at least one dimension, but got a 0-d one")
    return axis_of(op, dim, rank)


def axes_of(op: str, dims: Dims, rank: int) -> tuple[int, ...]:
    """Distinct dimensions in ascending order. `None` and an empty sequence mean all of them."""
    if dims is None:
        return tuple(range(rank))
    if type(dims) is int and rank:
        return (axis_of(op, dims, rank),)
    axes = [axis_of(op, dim, rank) for dim in listed(dims)]
    if len(set(axes)) != len(axes):
        raise RuntimeError(f"{op}: a dimension appears more than once in {listed(dims)}")
    return tuple(sorted(axes)) if axes and rank else tuple(range(rank))


def one_axis_of(op: str, input: Tensor, dim: int) -> tuple[int, ...]:
    """`axes_of` for an op that works along exactly one dimension. A 0-d tensor has no axis to reduce."""
    axis = axis_of(op, dim, expect_tensor(op, input).ndim)
    return (axis,) if input.ndim else ()


def size_of(value: Any) -> int:
    """An argument that stands for an integer, as a plain or symbolic int. Nothing is frozen."""
    if type(value) is int or isinstance(value, SymInt | BatchSize):
        return value  # type: ignore[return-value]
    if isinstance(value, SymBool):
        return value.as_int()
    if isinstance(value, Tensor) and not value.dtype.is_inexact:
        return size_of(value.item())
    return int(operator.index(value))


def sizes_of(arguments: Sequence[object]) -> tuple[int, ...]:
    """Integers that were given either one by one or as one sequence."""
    if len(arguments) == 1 and isinstance(arguments[0], (tuple, list)):
        arguments = arguments[0]
    return tuple(map(size_of, arguments))


def given_sizes(op: str, arguments: Sequence[object]) -> tuple[int, ...]:
    """`sizes_of` for a parameter such as `*shape`, which may be an empty sequence but may not be left out."""
    if not arguments:
        raise TypeError(f"{op}: expected integers, one by one or as one sequence, but got none")
    return sizes_of(arguments)


def shape_of(op: str, arguments: Sequence[object]) -> tuple[int, ...]:
    """Like `sizes_of`, for sizes that may not be negative."""
    shape = sizes_of(arguments)
    for size in shape:
        require(size >= 0, op + ": cannot make a tensor with the negative dimension {} in {}", size, shape)
    return shape


def require_nonempty(op: str, input: Tensor, axis: int, error: type[Exception] = IndexError) -> None:
    """Check that an op that picks elements along `axis` has some to pick from."""
    template, shape = op + ": dimension {} of shape {} is empty, and at least one element is needed", tuple(input.shape)
    require(shape[axis] > 0, template, axis, shape, error=error)


@overload
def dtype_of(op: str, dtype: object, default: DType) -> DType: ...
@overload
def dtype_of(op: str, dtype: object, default: DType | None = None) -> DType | None: ...
def dtype_of(op: str, dtype: object, default: DType | None = None) -> DType | None:
    """A `dtype` argument, which may also be one of Python's number types, or `None` for the default."""
    if dtype is None or isinstance(dtype, DType):
        return dtype or default
    if isinstance(dtype, type) and dtype in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype]
    raise TypeError(f"{op}: dtype must be one of Pliant's, such as pliant.float32, not {dtype!r}")


def expect_inexact(op: str, dtype: DType) -> DType:
    """`dtype`, which must be a floating-point or complex one."""
    if not dtype.is_inexact:
        raise RuntimeError(f"{op}: the dtype must be floating-point or complex, not {dtype}; use one such as float32")
    return dtype


def expect_cpu(op: str, device: object) -> None:
    """Check a `device` argument that `placing` has not taken, as it does from every public factory."""
    if device is not None and str(device).partition(":")[0] != "cpu":
        raise RuntimeError(f"{op}: this makes tensors on the CPU only, not on {device!r}; move its result with to()")
