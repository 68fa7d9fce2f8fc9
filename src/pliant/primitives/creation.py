"""Primitives without inputs."""

from __future__ import annotations

import numpy as np

from pliant import scalar
from pliant.core import arrays, dtypes
from pliant.core.contract import ARRAY, DTYPE, NUMBER, SIZE, SIZES, Signature
from pliant.core.devices import is_on_gpu
from pliant.core.dispatch import apply
from pliant.core.dtypes import DType
from pliant.core.primitive import Index, Primitive, TensorType
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.core.types import Number
from pliant.primitives.sized import SizedPrimitive
from pliant.primitives.transfer import placed
from pliant.scalar import Element
from pliant.sizes import SymBool, SymInt
from pliant.sizes.expression import Expression, Extent


class Full(SizedPrimitive):
    """A tensor whose elements are all `value`: a Python number, or a size."""

    signature = Signature("", shape=SIZES, value=NUMBER, dtype=DTYPE)
    jagged_rule = "full"
    is_differentiable = False

    def infer(self, *, shape: Index, value: Number | Expression, dtype: DType) -> TensorType:
        return TensorType(shape, dtype)

    def evaluate(self, *, shape: tuple[int, ...], value: Number | Expression, dtype: DType) -> np.ndarray:
        element = scalar.converted(np.asarray(value), dtype.numpy)
        return np.full(shape, element) if shape else element

    def element(self, index: Index, *, shape: Index, value: Number | Expression, dtype: DType) -> Element:
        if isinstance(value, Expression):
            return scalar.cast(scalar.from_size(value), dtype.numpy)
        return scalar.literal(value, dtype.numpy)


class Iota(SizedPrimitive):
    """The int64 vector 0, 1, ..., length - 1."""

    signature = Signature("", length=SIZE)
    jagged_rule = "iota"
    is_differentiable = False

    def infer(self, *, length: Extent) -> TensorType:
        return TensorType((length,), dtypes.int64)

    def evaluate(self, *, length: int) -> np.ndarray:
        return np.arange(length, dtype=np.int64)

    def element(self, index: Index, *, length: Extent) -> Element:
        return scalar.from_size(index[0])


class Literal(Primitive):
    """A copy of `array`, which nothing else may change. It is how `tensor([...])` enters a graph."""

    signature = Signature("", array=ARRAY)
    is_differentiable = False

    def infer(self, *, array: np.ndarray) -> TensorType:
        return TensorType(array.shape, dtypes.from_numpy_dtype(array.dtype))

    def evaluate(self, *, array: np.ndarray) -> np.ndarray:
        return array.copy()


full = Full("full")
iota = Iota("iota")
literal = Literal("literal")


def zeros_like(described: Tensor | TensorType) -> Tensor:
    """Zeros of the shape, dtype and device of a tensor, or of its description."""
    if not (arrays.gpu_in_use and is_on_gpu(described)):
        return full(shape=tuple(described.shape), value=0, dtype=described.dtype)
    with setting(device=state.device or "cuda"):
        return placed(full(shape=tuple(described.shape), value=0, dtype=described.dtype), on_gpu=True)


def number(value: Number | SymInt | SymBool, dtype: DType) -> Tensor:
    """A 0-d tensor from a Python number or a size."""
    params = {"shape": (), "value": value, "dtype": dtype}
    return apply(full, (), params) if type(value) in (float, int) else full(**params)
