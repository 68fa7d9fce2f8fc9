"""Keep the weights of linear layers in 8 or 4 bits, for inference.

Unpacking is plain tensor code. The compiler makes it part of the product, so a weight is never widened in memory.
"""

from __future__ import annotations

from typing import TypeVar

from pliant.autograd.grad_mode import no_grad
from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large
from pliant.nn import functional as F
from pliant.nn.modules.layer import Layer
from pliant.nn.modules.linear import Linear
from pliant.nn.modules.module import Module
from pliant.ops.making.creation import arange
from pliant.primitives.elementwise import convert

Model = TypeVar("Model", bound=Module)

# In 4 bits, this many weights share a scale. Byte `i` of a group holds its weights `i` and `i + _GROUP // 2`.
_GROUP = 32
# The levels, out of -8 to 7, at which a group's extreme weight is tried. Clipping it a little often serves the rest.
_EXTREME_LEVELS = (-7.0, -7.5, -8.0, -8.5, -9.0)


def _in_8_bits(weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = weight.abs().amax(1) / 127
    return (weight / scales.where(scales != 0, 1)[:, None]).round().clamp(-127, 127).to(dtypes.int8), scales


def _in_4_bits(weight: Tensor) -> tuple[Tensor, Tensor]:
    groups = F.pad(weight, (0, -weight.shape[1] % _GROUP)).unflatten(1, (-1, _GROUP))
    extremes = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    # With the extreme at 1, no square below overflows or vanishes.
    groups = groups / extremes.where(extremes != 0, 1)
    best: list[Tensor] = []
    for extreme_level in _EXTREME_LEVELS:
        levels = (groups * extreme_level).round().clamp(-8, 7)
        scales = (levels * groups).sum(2, keepdim=True) / levels.square().sum(2, keepdim=True).clamp(min=1)
        tried = [(groups - levels * scales).square().sum(2, keepdim=True), levels, scales]
        best = [new.where(tried[0] < best[0], old) for new, old in zip(tried, best)] or tried
    low, high = best[1].to(dtypes.int8).chunk(2, 2)
    return ((high << 4) | (low & 15)).flatten(1), (best[2] * extremes).squeeze(2)


def _unpacked(values: Tensor, scales: Tensor, features: int) -> Tensor:
    if scales.ndim == 1:
        return convert(values, scales.dtype) * scales[:, None]
    # Shifting half a byte to the top and back extends its sign.
    shifts = (28 - 4 * arange(2))[:, None].to(dtypes.int32)
    levels = (values.unflatten(1, (scales.shape[1], 1, _GROUP // 2)).to(dtypes.int32) << shifts) >> 28
    return (convert(levels, scales.dtype) * scales[:, :, None, None]).flatten(1)[:, :features]


@compiled_when_large
def _linear(input: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, features: int) -> Tensor:
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"a quantized linear layer needs a floating-point input, not {input.dtype}")
    wide = dtypes.computation_dtype(input.dtype)
    x, scales = convert(input, wide), convert(scales, wide)
    if scales.ndim == 1:
        result = F.linear(x, convert(values, wide)) * scales
    else:
        result = F.linear(x, _unpacked(values, scales, features))
    return convert(result if bias is None else result + convert(bias, wide), input.dtype)


class QuantizedLinear(Layer):
    """What `quantize` makes of a `Linear`. The buffers `values` and `scales` hold its weight."""

    @property
    def weight(self) -> Tensor:
        """The weight that the layer stands for, as a new tensor."""
        return _unpacked(self.values, self.scales, self.in_features)

    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.values, self.scales, self.bias, self.in_features)

    def extra_repr(self) -> str:
        bits = 8 if self.scales.ndim == 1 else 4
        return f"{super().extra_repr()}, bias={self.bias is not None}, format=int{bits}"


_FORMATS = {"int8": _in_8_bits, "int4": _in_4_bits}


def quantize(model: Model, format: str) -> Model:
    """Turn each `Linear` in `model` into a `QuantizedLinear`, in place, and return `model`.

    With "int8" each output feature has a scale, and with "int4" each 32 weights have one. Inputs and sums keep their
    precision. The weights can no longer be trained. To load a quantized state, quantize the model first.
    """
    if format not in _FORMATS:
        raise ValueError(f"quantize: the format must be 'int8' or 'int4', not {format!r}")
    if not isinstance(model, Module):
        raise TypeError(f"quantize: expected a module, not a {type(model).__name__}")
    # A subclass may do anything with its weight.
    layers = {name: each for name, each in model.named_modules() if type(each) is Linear and each.weight.numel()}
    for name, layer in layers.items():
        if "weight" not in layer._parameters or not layer.weight.is_floating_point():
            raise ValueError(f"quantize: the weight of layer {name!r} is not a floating-point parameter of its own")
        if not layer.weight.isfinite().all():
            raise ValueError(f"quantize: the weight of layer {name!r} holds NaN or infinity; load or repair it first")
    for layer in layers.values():
        with no_grad():
            values, scales = _FORMATS[format](convert(layer.weight, dtypes.computation_dtype(layer.weight.dtype)))
        del layer.weight
        # The same object keeps its hooks, and its place in every module that holds it.
        layer.__class__ = QuantizedLinear  # type: ignore[assignment]
        layer.register_buffer("values", values)
        layer.register_buffer("scales", scales)
    return model
