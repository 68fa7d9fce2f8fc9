"""The copy of a tensor from the CPU to the GPU, or back."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pliant.core.contract import OneOf, Signature
from pliant.core.devices import is_meta, is_on_gpu
from pliant.core.primitive import Index, Operand, Primitive, TensorType
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.core.types import Params
from pliant.scalar import Element


class Transfer(Primitive):
    """The same elements on `device`. Inside a program it moves nothing, and only says where a result belongs."""

    signature = Signature("T", device=OneOf("cpu", "cuda"))
    jagged_rule = "on_values"

    def replay(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        return (_transferred(inputs[0], params["device"]),)

    def infer(self, x: TensorType, *, device: str) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray, *, device: str) -> np.ndarray:
        return x.copy()

    def derivative(self, position: int, grad: Tensor, result: TensorType, x: TensorType, *, device: str) -> Tensor:
        # The engine takes each gradient to the device of its tensor.
        return grad

    def element(self, index: Index, x: Operand, *, device: str) -> Element:
        return x[index]


transfer = Transfer("transfer")


def _transferred(x: Tensor, device: str) -> Tensor:
    # An operand on the CPU would not by itself bring the call to the GPU's backend.
    with setting(device=state.device or (None if device == "cpu" else device)):
        return transfer(x, device=device)


def placed(x: Tensor, on_gpu: bool) -> Tensor:
    """`x` itself if it is on the GPU just when it should be, and else a copy that is."""
    if is_on_gpu(x) == on_gpu or is_meta(x):
        return x
    if x._is_wrapper:
        parts, structure = x._flatten()
        # Jagged offsets may stay on the host. Left on the GPU, they would draw every later op back there.
        if not x.is_nested or (not on_gpu and any(map(is_on_gpu, parts[1:]))):
            return structure.unflatten([placed(part, on_gpu) for part in parts])
    return _transferred(x, "cuda" if on_gpu else "cpu")
