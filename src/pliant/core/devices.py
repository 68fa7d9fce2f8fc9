"""The three devices: "cpu", "cuda", and "meta", whose tensors have a shape and a dtype but no elements."""

from __future__ import annotations

import importlib
from typing import Protocol

from pliant.core.arrays import Gpu
from pliant.core.dtypes import DType
from pliant.core.types import Blank, GpuTensorType, Shape, TensorType


class Placed(Protocol):
    """What this module needs of a tensor."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    def _unwrap(self) -> object: ...


def is_meta(tensor: Placed) -> bool:
    """Whether `tensor` is on the meta device."""
    return type(getattr(tensor._unwrap(), "_data", None)) is Blank


def is_on_gpu(tensor: Placed | TensorType) -> bool:
    """Whether `tensor` is on the GPU. A traced tensor is where it would be in eager code."""
    if isinstance(tensor, TensorType):
        return type(tensor) is GpuTensorType
    return getattr(getattr(tensor._unwrap(), "_data", None), "on_gpu", False)


def device_of(tensor: Placed) -> str:
    """The name of a tensor's device."""
    return "cuda" if is_on_gpu(tensor) else "meta" if is_meta(tensor) else "cpu"


def type_of(tensor: Placed) -> TensorType:
    """The type of a dense tensor, which also says where its gradient belongs."""
    return (GpuTensorType if is_on_gpu(tensor) else TensorType)(tensor.shape, tensor.dtype)


def current_gpu() -> Gpu:
    """The GPU that new tensors go to. Raises if none may be used. The backend is loaded by the first call."""
    return importlib.import_module("pliant.backends.cuda.gpu").current()


def has_gpu() -> bool:
    """Whether `current_gpu` gives one."""
    try:
        current_gpu()
    except RuntimeError:
        return False
    return True
