"""Names for the values that flow between the layers.

Above the graph a size is annotated as `int`: a `SymInt` stands for one, and passes every test that an int does.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from pliant.core.dtypes import DType

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int, ...]
# A Python number, or a symbolic one.
Number: TypeAlias = bool | int | float | complex
# A primitive's parameters by name. Its `Signature` has their types.
Params: TypeAlias = Mapping[str, Any]
# Answers a question about sizes. `bool` records guards; `layout.Assumptions` puts that off.
Decide: TypeAlias = Callable[[object], bool]


class TensorType(NamedTuple):
    """What is known about a tensor without its elements."""

    shape: tuple[Any, ...]
    dtype: DType


class GpuTensorType(TensorType):
    """The type of a tensor that is on the GPU."""

    __slots__ = ()


class Blank:
    """The data of a meta tensor. A primitive that is given one infers its results, which are blank too."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
