"""The values that can cross the border of a region: tensors, and numbers, which travel as 0-d tensors."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from pliant.capture.log.paths import LARGEST_INTEGER
from pliant.core import dtypes
from pliant.core.batch_axes import BatchAxis
from pliant.core.number import SymFloat, read_number
from pliant.core.state import builds_program
from pliant.core.tensor import Tensor
from pliant.graph.region_tracer import Region
from pliant.jagged.tensor import JaggedTensor
from pliant.ops.promotion import as_tensor_of
from pliant.primitives.creation import full
from pliant.primitives.views import reshape
from pliant.sizes import SymBool, SymInt, require, sym_max
from pliant.sizes.symbolic import wrap

_NUMBER_DTYPES = {bool: dtypes.bool, int: dtypes.int64, float: dtypes.float64}


def truth(value: Any) -> Any:
    """`bool(value)` of a tensor or a number, as a plain or a symbolic bool."""
    if not builds_program():
        return bool(value)
    if isinstance(value, Tensor):
        if value._is_wrapper:
            return bool(value)
        template = "the boolean value of a tensor of shape {} is ambiguous; use any() or all()"
        require(value.shape.numel() == 1, template, tuple(value.shape))
        return read_number(reshape(value if value.dtype is dtypes.bool else value != 0, shape=()))
    if isinstance(value, SymInt | SymFloat):
        value = value != 0
    return value.for_branch() if isinstance(value, SymBool) else bool(value)


def kind_of(value: Any) -> type | None:
    """`Tensor`, `bool`, `int` or `float` for a value that a graph can compute, else `None`."""
    if isinstance(value, Tensor):
        return Tensor
    if type(value) in (SymInt, SymBool, SymFloat):
        return value.__class__ if value.__class__ in _NUMBER_DTYPES else None
    is_too_large = type(value) is int and abs(value) > LARGEST_INTEGER
    return type(value) if type(value) in _NUMBER_DTYPES and not is_too_large else None


def _batch_axes(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(known.axis for known in tensor._batch if known.is_alone))


def leaf_form(value: Any) -> Hashable:
    """What two tensors or numbers must share to be one result of a region. `None` for any other value."""
    if not isinstance(value, Tensor):
        return kind_of(value)
    if not value._is_wrapper:
        return value.dtype, value.ndim, _batch_axes(value)
    # Jagged tensors are alike if they have the very same rows.
    return (value.dtype, value.ndim, value._packing) if isinstance(value, JaggedTensor) else None


def summary(value: Any) -> str:
    """A value, for an error message."""
    if isinstance(value, Tensor):
        return f"a {value.dtype.name} tensor of rank {value.ndim}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a value of type {value.__class__.__name__}"


def to_tensor(value: Any, like: Any) -> Tensor:
    """`value` as the dense tensor that stands for something of the type of `like`."""
    if isinstance(value, Tensor):
        return value._unwrap()
    return as_tensor_of(value, like.dtype if isinstance(like, Tensor) else _NUMBER_DTYPES[like.__class__])


def from_tensor(tensor: Tensor, like: Any) -> Any:
    """The inverse of `to_tensor`."""
    if not isinstance(like, Tensor):
        return read_number(tensor)
    if like._batch:
        tensor._batch = tuple(map(BatchAxis, _batch_axes(like)))
    return like._rewrap(tensor)


def is_inside(value: Any, region: Region) -> bool:
    """Whether a tensor or a number means nothing outside `region`."""
    if isinstance(value, SymInt | SymBool):
        return not region.is_outer(value.expression if isinstance(value, SymInt) else value.margin)
    tensor = value.tensor if isinstance(value, SymFloat) else value
    return isinstance(tensor, Tensor) and region.owns(tensor._unwrap())


def placeholder(like: Tensor, region: Region, is_empty: bool = False) -> Tensor:
    """Something of the dtype and rank of a tensor from `region`, for a path on which it will not be read."""
    sizes = like._data.shape
    shape = tuple(sym_max(wrap(size), 0) if region.is_outer(size) and not is_empty else 0 for size in sizes)
    return full(shape=shape, value=0, dtype=like.dtype)
