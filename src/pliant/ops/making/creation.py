"""Make tensors from data, or from a shape and a value."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from pliant.core import dtypes
from pliant.core.lending import borrow
from pliant.core.number import SymFloat, read_array
from pliant.core.tensor import Size, Tensor, from_data
from pliant.ops.arguments import dtype_of, expect_cpu, expect_tensor, shape_of, size_of
from pliant.ops.placing import moved
from pliant.ops.promotion import Operand, common_dtype, inexact, kind_of_number, refuse_kinds
from pliant.ops.scalars import assigned_value, require_fit, scalar_tensor_of
from pliant.ops.shaping.joining import stack
from pliant.ops.types import DeviceLike, DTypeLike, Sizes
from pliant.primitives import creation as primitive
from pliant.primitives.elementwise import cast, convert, copy, where
from pliant.primitives.views import expand
from pliant.sizes import SymBool, SymInt, require, sym_max

__all__ = [
    "arange",
    "as_tensor",
    "empty",
    "empty_like",
    "eye",
    "from_numpy",
    "full",
    "full_like",
    "linspace",
    "logspace",
    "ones",
    "ones_like",
    "tensor",
    "zeros",
    "zeros_like",
]


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A tensor that shares the memory of a NumPy array."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy: expected np.ndarray, got {type(ndarray).__name__}; use tensor() instead")
    dtypes.from_numpy_dtype(ndarray.dtype)
    if any(stride % ndarray.itemsize for stride in ndarray.strides) or not ndarray.flags.aligned:
        raise ValueError(f"from_numpy: the array with strides {ndarray.strides} is not aligned; copy it first")
    return from_data(borrow(ndarray))


_OWN_DATA = (Tensor, SymFloat, SymInt, SymBool, np.ndarray, np.generic)


def _is_sequence(data: object) -> TypeGuard[Sequence[object]]:
    return isinstance(data, (list, tuple)) or (isinstance(data, Sequence) and not isinstance(data, str | bytes))


def _leaves(data: object) -> list[object]:
    if not _is_sequence(data):
        return [data]
    return list(data) if set(map(type, data)) <= {int, float, bool} else [x for item in data for x in _leaves(item)]


def _is_foreign(kind: type) -> bool:
    return hasattr(kind, "__array__") and not issubclass(kind, _OWN_DATA)


def _with_numpy_arrays(data: object) -> Any:
    """`data`, with NumPy's arrays in place of those of other libraries."""
    if not _is_foreign(type(data)):
        return [_with_numpy_arrays(item) for item in data] if _is_sequence(data) else data
    if not hasattr(data, "detach"):
        return np.asarray(data)
    # PyTorch gives NumPy neither bfloat16 nor a pending conjugation. That module needs this one.
    from pliant.ops.making.dlpack import from_dlpack

    return read_array(from_dlpack(data.detach()))


def _inferred_dtype(leaves: Sequence[Any]) -> dtypes.DType:
    found = set()
    has_own_dtype = any(issubclass(kind, np.ndarray | Tensor | SymFloat) for kind in set(map(type, leaves)))
    for leaf in leaves if has_own_dtype else dict(zip(map(type, leaves), leaves)).values():
        is_numpy = isinstance(leaf, np.ndarray | np.generic)
        if not (is_numpy or isinstance(leaf, Tensor) or kind_of_number(leaf) is not None):
            raise TypeError(f"tensor: the data must be numbers, arrays or tensors, but holds a {type(leaf).__name__}")
        if is_numpy:
            found.add(dtypes.from_numpy_dtype(leaf.dtype if leaf.dtype.isnative else leaf.dtype.newbyteorder()))
        else:
            found.add(common_dtype("tensor", leaf))
    return functools.reduce(dtypes.promote_types, found) if found else dtypes.get_default_dtype()


def _assembled(data: Any, dtype: dtypes.DType) -> Tensor:
    """`tensor` for numbers that NumPy cannot read: symbolic ones, and tensors of one element."""
    if _is_sequence(data):
        return stack([_assembled(item, dtype) for item in data]) if len(data) else zeros(0, dtype=dtype)
    if isinstance(data, np.ndarray):
        return tensor(data, dtype=dtype)
    if not isinstance(data, Tensor):
        return copy(assigned_value("tensor", data, dtype))
    template = "tensor: a tensor inside a sequence must have one element, not shape {}; use stack()"
    require(data.numel() == 1, template, tuple(data.shape), error=ValueError)
    return cast(data.detach().reshape(()), dtype=dtype)


def tensor(data: object, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """A new tensor from a number, nested sequences, or any library's array or tensor. It is always a copy."""
    expect_cpu("tensor", device)
    if isinstance(data, Tensor):
        return cast(data.detach(), dtype=dtype_of("tensor", dtype, data.dtype)).requires_grad_(requires_grad)
    leaves = _leaves(data)
    kinds = set(map(type, leaves))
    if any(map(_is_foreign, kinds)):
        return tensor(_with_numpy_arrays(data), dtype=dtype, requires_grad=requires_grad)
    # An array is converted by NumPy, which also knows dtypes that Pliant lacks, such as longdouble.
    is_numeric_array = isinstance(data, np.ndarray) and data.dtype.kind in "biufc"
    given = dtype_of("tensor", dtype)
    dtype = given if given and is_numeric_array else dtype_of("tensor", given, _inferred_dtype(leaves))
    if any(issubclass(kind, Tensor | SymFloat | SymInt | SymBool) for kind in kinds):
        return _assembled(data, dtype).requires_grad_(requires_grad)
    if dtype.is_floating_point and dtype.itemsize == 1:
        # NumPy would round to these in its own way.
        return cast(tensor(data, dtype=dtypes.float32), dtype=dtype).requires_grad_(requires_grad)
    try:
        array = np.array(data, dtype.numpy, order="C")
    except OverflowError:
        for leaf in leaves:
            require_fit("tensor", leaf, dtype)
        # What is left are negative integers, which NumPy does not take for an unsigned dtype.
        array = np.array(data).astype(dtype.numpy, order="C")
    except ValueError as error:
        remedy = "rows of different lengths go to jagged.from_list()"
        raise ValueError(f"tensor: the data is not an array of {dtype} ({error}); {remedy}") from None
    return primitive.literal(array=array).requires_grad_(requires_grad)


def as_tensor(data: object, dtype: DTypeLike = None, device: DeviceLike = None) -> Tensor:
    """`data` as a tensor. A tensor or a NumPy array that has the dtype already is not copied."""
    if (
        isinstance(data, np.ndarray)
        and data.flags.aligned
        and data.dtype.isnative
        and data.dtype.name in dtypes.BY_NAME
    ):
        data = from_numpy(data)
    if isinstance(data, Tensor):
        return moved("as_tensor", convert(data, dtype_of("as_tensor", dtype, data.dtype)), device)
    return moved("as_tensor", tensor(data, dtype=dtype), device)


def constructed(op: str, data: Sequence[Any], dtype: dtypes.DType, device: DeviceLike) -> Tensor:
    """What the older constructors make of their arguments, which are either one piece of data or sizes."""
    expect_cpu(op, device)
    if len(data) == 1 and isinstance(data[0], Tensor):
        if data[0].dtype is not dtype:
            raise TypeError(f"{op}: expected a tensor of {dtype}, not {data[0].dtype}; convert it with to()")
        return data[0].view(data[0].shape)
    if len(data) == 1 and isinstance(data[0], list | tuple | range | np.ndarray) and not isinstance(data[0], Size):
        return as_tensor(data[0], dtype)
    return empty(*(data or (0,)), dtype=dtype)


def new(self: Tensor, *data: object, device: DeviceLike = None) -> Tensor:
    """`Tensor(*data)` with this tensor's dtype."""
    return constructed("new", data, self.dtype, device)


def __init__(self: Tensor, *data: Any, device: DeviceLike = None) -> None:
    """`Tensor(data)` holds sequences or an array in the default dtype, and `Tensor(n, m)` is `empty(n, m)`."""
    is_tensor = len(data) == 1 and isinstance(data[0], Tensor)
    made = constructed("Tensor", data, data[0].dtype if is_tensor else dtypes.get_default_dtype(), device)
    self._initialize(made._data, made._storage)
    self._view, self._node, self._output_index = made._view, made._node, made._output_index


def _filled(
    op: str, size: Sequence[Sizes], value: Operand, dtype: DTypeLike, device: DeviceLike, requires_grad: bool
) -> Tensor:
    """What every factory of a constant tensor does."""
    expect_cpu(op, device)
    shape, dtype = shape_of(op, size), dtype_of(op, dtype, dtypes.default_of(common_dtype(op, value).kind))
    if type(value) is float or type(value) is int or type(value) is bool:
        require_fit(op, value, dtype)
        made = primitive.full(shape=shape, value=float(value) if dtype.is_inexact else value, dtype=dtype)
    else:
        made = copy(expand(scalar_tensor_of(op, value, dtype).detach(), shape=shape))
    return made.requires_grad_() if requires_grad else made


def full(
    size: Sizes, fill_value: Operand, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of `size` filled with `fill_value`."""
    return _filled("full", (size,), fill_value, dtype, device, requires_grad)


def zeros(*size: Sizes, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """A tensor of zeros."""
    return _filled("zeros", size, 0.0, dtype, device, requires_grad)


def ones(*size: Sizes, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """A tensor of ones."""
    return _filled("ones", size, 1.0, dtype, device, requires_grad)


def empty(*size: Sizes, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """A tensor whose elements are yet to be written. They start as zeros, so that every mode gives one answer."""
    return _filled("empty", size, 0.0, dtype, device, requires_grad)


def full_like(
    input: Tensor,
    fill_value: Operand,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor with the shape and dtype of `input`, filled with `fill_value`."""
    dense = expect_tensor("full_like", input)._unwrap()
    return input._rewrap(_filled("full_like", (dense.shape,), fill_value, dtype or input.dtype, device, requires_grad))


def zeros_like(
    input: Tensor, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Zeros with the shape and dtype of `input`."""
    return full_like(input, 0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones_like(
    input: Tensor, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Ones with the shape and dtype of `input`."""
    return full_like(input, 1, dtype=dtype, device=device, requires_grad=requires_grad)


def empty_like(
    input: Tensor, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """`empty` with the shape and dtype of `input`."""
    return full_like(input, 0, dtype=dtype, device=device, requires_grad=requires_grad)


def new_full(
    self: Tensor,
    size: Sizes,
    fill_value: Operand,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`full` with this tensor's dtype."""
    return _filled("new_full", (size,), fill_value, dtype or self.dtype, device, requires_grad)


def new_zeros(
    self: Tensor, *size: Sizes, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """`zeros` with this tensor's dtype."""
    return _filled("new_zeros", size, 0, dtype or self.dtype, device, requires_grad)


def new_ones(
    self: Tensor, *size: Sizes, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """`ones` with this tensor's dtype."""
    return _filled("new_ones", size, 1, dtype or self.dtype, device, requires_grad)


def new_empty(
    self: Tensor, *size: Sizes, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """`empty` with this tensor's dtype."""
    return _filled("new_empty", size, 0, dtype or self.dtype, device, requires_grad)


def new_tensor(
    self: Tensor, data: object, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """`tensor` with this tensor's dtype."""
    return tensor(data, dtype=dtype or self.dtype, device=device, requires_grad=requires_grad)


def eye(
    n: int, m: int | None = None, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """The `n` by `m` matrix with ones on its diagonal. It is square if `m` is left out."""
    expect_cpu("eye", device)
    rows, columns = shape_of("eye", (n, n if m is None else m))
    on_diagonal = primitive.iota(length=rows).unsqueeze(1) == primitive.iota(length=columns)
    return convert(on_diagonal, dtype_of("eye", dtype, dtypes.get_default_dtype())).requires_grad_(requires_grad)


def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """The values from `start` up to, but not including, `end`. With one argument, that is `end`."""
    expect_cpu("arange", device)
    if end is None:
        start, end = 0, start
    common_dtype("arange", start, end, step)
    start, end, step = (x.item() if isinstance(x, Tensor | np.generic) else x for x in (start, end, step))
    is_whole = all(isinstance(value, int) for value in (start, end, step))
    dtype = dtype_of("arange", dtype, dtypes.int64 if is_whole else dtypes.get_default_dtype())
    refuse_kinds("arange", dtype, dtypes.BOOLEAN, dtypes.COMPLEX)
    if not is_whole:
        require(abs(end - start) < math.inf, "arange: the range from {} to {} is not finite", start, end)
    if dtype is dtypes.int64 and not is_whole:
        start, end, step = map(math.trunc, (start, end, step))
        is_whole = True
    require(step != 0, "arange: step must be nonzero")
    require((end - start) * step >= 0, "arange: the step {} leads away from the end, from {} to {}", step, start, end)
    if is_whole:
        # The size itself, unlike arithmetic on it, says whether it is the batch of a jagged tensor.
        is_count = type(start) is type(step) is int and (start, step) == (0, 1)
        values = primitive.iota(length=size_of(end) if is_count else -((start - end) // step))
    else:
        values = convert(primitive.iota(length=math.ceil((end - start) / step)), dtypes.float64)
        start, step = (x if dtype.is_inexact else math.trunc(x) for x in (start, step))
    if type(step) is not int or step != 1:
        values = values * step
    if type(start) is not int or start != 0:
        values = values + start
    return convert(values, dtype).requires_grad_(requires_grad)


def _spacing_dtype(op: str, start: Operand, end: Operand, dtype: DTypeLike) -> dtypes.DType:
    is_complex = common_dtype(op, start, end).is_complex
    dtype = dtype_of(op, dtype, dtypes.default_of(dtypes.COMPLEX if is_complex else dtypes.FLOATING))
    refuse_kinds(op, dtype, dtypes.BOOLEAN)
    if is_complex and not dtype.is_complex:
        raise RuntimeError(f"{op}: complex ends cannot give a result of dtype {dtype}; pass a complex dtype")
    return dtype


def _evenly_spaced(op: str, start: Operand, end: Operand, steps: int, dtype: dtypes.DType) -> Tensor:
    """The points of `linspace` in double precision. For an integer `dtype`, the ends are truncated first."""
    (count,) = shape_of(op, (size_of(steps),))
    wide = dtypes.complex128 if dtype.is_complex else dtypes.float64
    first, last = (scalar_tensor_of(op, value, wide).detach() for value in (start, end))
    if not dtype.is_inexact:
        first, last = first.trunc(), last.trunc()
    positions = primitive.iota(length=count)
    step = (last - first) / sym_max(count - 1, 1)
    # Each half counts from its own end, so that both ends are exact.
    from_start = first + step * convert(positions, wide)
    from_end = last - step * convert(count - 1 - positions, wide)
    return where(positions < sym_max(count // 2, 1), from_start, from_end)


def linspace(
    start: Operand,
    end: Operand,
    steps: int,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`steps` evenly spaced values from `start` to `end`, both included."""
    expect_cpu("linspace", device)
    dtype = _spacing_dtype("linspace", start, end, dtype)
    return convert(_evenly_spaced("linspace", start, end, steps, dtype), dtype).requires_grad_(requires_grad)


def logspace(
    start: Operand,
    end: Operand,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`base` to the power of each value of `linspace(start, end, steps)`."""
    expect_cpu("logspace", device)
    dtype = _spacing_dtype("logspace", start, end, dtype)
    exponents = _evenly_spaced("logspace", start, end, steps, inexact(dtype))
    return convert(base**exponents, dtype).requires_grad_(requires_grad)
