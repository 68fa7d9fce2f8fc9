"""`FloatTensor` and its kin: constructors for one dtype, which also serve in `isinstance` and `Tensor.type`."""

from __future__ import annotations

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.ops.making.creation import constructed
from pliant.ops.types import DeviceLike


class _TensorType(type):
    dtype: dtypes.DType

    def __call__(cls, *data: object, device: DeviceLike = None) -> Tensor:
        return constructed(cls.__name__, data, cls.dtype, device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.dtype is cls.dtype


def _tensor_type(name: str, dtype: dtypes.DType) -> _TensorType:
    doc = f"`{name}(data)` or `{name}(*sizes)` makes a tensor of {dtype.name}."
    return _TensorType(name, (), {"dtype": dtype, "is_cuda": False, "__doc__": doc, "__module__": "pliant"})


BoolTensor = _tensor_type("BoolTensor", dtypes.bool)
ByteTensor = _tensor_type("ByteTensor", dtypes.uint8)
CharTensor = _tensor_type("CharTensor", dtypes.int8)
ShortTensor = _tensor_type("ShortTensor", dtypes.int16)
IntTensor = _tensor_type("IntTensor", dtypes.int32)
LongTensor = _tensor_type("LongTensor", dtypes.int64)
HalfTensor = _tensor_type("HalfTensor", dtypes.float16)
BFloat16Tensor = _tensor_type("BFloat16Tensor", dtypes.bfloat16)
FloatTensor = _tensor_type("FloatTensor", dtypes.float32)
DoubleTensor = _tensor_type("DoubleTensor", dtypes.float64)
