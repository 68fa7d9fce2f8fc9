"""Make tensors from data, or from a shape and a value."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pliant.core import dtypes
from pliant.core.number import SymFloat
from pliant.core.tensor import Tensor, from_data
from pliant.ops.arguments import dtype_of, expect_cpu, expect_tensor, shape_of
from pliant.ops.promotion import Operand, as_tensor_of, common_dtype
from pliant.ops.shapes import stack
from pliant.primitives import creation as primitive
from pliant.primitives.elementwise import cast, convert, copy
from pliant.primitives.views import expand
from pliant.sizes import SymBool, SymInt, require

__all__ = ["arange", "from_numpy", "full", "full_like", "ones", "ones_like", "tensor", "zeros", "zeros_like"]


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A tensor that shares the memory of a NumPy array."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy: expected np.ndarray, got {type(ndarray).__name__}; use tensor() instead")
    dtypes.from_numpy_dtype(ndarray.dtype)
    if any(stride % ndarray.itemsize for stride in ndarray.strides) or not ndarray.flags.aligned:
        raise ValueError(f"from_numpy: the array with strides {ndarray.strides} is not aligned; copy it first")
    # A view of our own, so that a later change to the array's shape attribute cannot reach the tensor.
    return from_data(ndarray.view(np.ndarray))


def _leaves(data: Any) -> list[Any]:
    if not isinstance(data, list | tuple | range):
        return [data]
    return list(data) if set(map(type, data)) <= {int, float, bool} else [x for item in data for x in _leaves(item)]


def _inferred_dtype(leaves: Sequence[Any]) -> dtypes.DType:
    found = set()
    for leaf in {type(leaf) if type(leaf) in (int, float) else id(leaf): leaf for leaf in leaves}.values():
        is_numpy = isinstance(leaf, np.ndarray | np.generic)
        found.add(dtypes.from_numpy_dtype(leaf.dtype) if is_numpy else common_dtype("tensor", leaf))
    return functools.reduce(dtypes.promote_types, found) if found else dtypes.get_default_dtype()


def _assembled(data: Any, dtype: dtypes.DType) -> Tensor:
    if isinstance(data, list | tuple):
        return stack([_assembled(item, dtype) for item in data])
    return cast(data.detach(), dtype=dtype) if isinstance(data, Tensor) else copy(as_tensor_of(data, dtype))


def tensor(data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """A new tensor from a number, nested sequences, an array or a tensor. The data is always copied."""
    expect_cpu("tensor", device)
    leaves = _leaves(data)
    dtype = dtype_of("tensor", dtype) or _inferred_dtype(leaves)
    if any(issubclass(kind, Tensor | SymFloat | SymInt | SymBool) for kind in set(map(type, leaves))):
        return _assembled(data, dtype).requires_grad_(requires_grad)
    return primitive.literal(array=np.array(data, dtype.numpy, order="C")).requires_grad_(requires_grad)


def filled(op: str, size: Sequence[Any], value: Operand, dtype: Any, device: Any, requires_grad: bool) -> Tensor:
    """What every factory of a constant tensor does."""
    expect_cpu(op, device)
    filler = as_tensor_of(value, dtype_of(op, dtype, common_dtype(op, value))).detach()
    return copy(expand(filler.reshape(()), shape=shape_of(op, size))).requires_grad_(requires_grad)


def full(
    size: Any, fill_value: Operand, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of `size` filled with `fill_value`."""
    return filled("full", (size,), fill_value, dtype, device, requires_grad)


def zeros(*size: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """A tensor of zeros."""
    return filled("zeros", size, 0.0, dtype, device, requires_grad)


def ones(*size: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """A tensor of ones."""
    return filled("ones", size, 1.0, dtype, device, requires_grad)


def full_like(
    input: Tensor, fill_value: Operand, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """A tensor with the shape and dtype of `input`, filled with `fill_value`."""
    dense = expect_tensor("full_like", input)._unwrap()
    return input._rewrap(filled("full_like", (dense.shape,), fill_value, dtype or input.dtype, device, requires_grad))


def zeros_like(input: Tensor, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """Zeros with the shape and dtype of `input`."""
    return full_like(input, 0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones_like(input: Tensor, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """Ones with the shape and dtype of `input`."""
    return full_like(input, 1, dtype=dtype, device=device, requires_grad=requires_grad)


def arange(
    start: Any = 0,
    end: Any = None,
    step: Any = 1,
    *,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """The values from `start` up to, but not including, `end`. With one argument, that is `end`."""
    expect_cpu("arange", device)
    if end is None:
        start, end = 0, start
    start, end, step = (x.item() if isinstance(x, Tensor | np.generic) else x for x in (start, end, step))
    require(step != 0, "arange: step must be nonzero")
    require((end - start) * step >= 0, "arange: the step {} leads away from the end, from {} to {}", step, start, end)
    if all(isinstance(value, int) for value in (start, end, step)):
        values, default = primitive.iota(length=-((start - end) // step)), dtypes.int64
    else:
        values = convert(primitive.iota(length=math.ceil((end - start) / step)), dtypes.float64)
        default = dtypes.get_default_dtype()
    return convert(values * step + start, dtype_of("arange", dtype, default)).requires_grad_(requires_grad)
