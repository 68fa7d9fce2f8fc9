"""Fold a batch norm in evaluation mode into the layer before it."""

from __future__ import annotations

import copy

from pliant.core.tensor import Tensor
from pliant.nn.functional.operands import along
from pliant.nn.modules.module import Module
from pliant.nn.parameter import Parameter
from pliant.nn.utils.parametrize import Model


def fuse_conv_bn_weights(
    conv_w: Tensor,
    conv_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
    transpose: bool = False,
) -> tuple[Parameter, Parameter]:
    """The weight and the bias of one layer that does what a layer and then a batch norm do."""
    scale = (bn_rv + bn_eps).rsqrt() * (1 if bn_w is None else bn_w)
    weight = conv_w * along(scale, int(transpose), conv_w.ndim)
    bias = ((0 if conv_b is None else conv_b) - bn_rm) * scale + (0 if bn_b is None else bn_b)
    return Parameter(weight.to(conv_w.dtype), conv_w.requires_grad), Parameter(
        bias.to(conv_w.dtype), conv_w.requires_grad
    )


def fuse_conv_bn_eval(conv: Model, bn: Module, transpose: bool = False) -> Model:
    """A copy of `conv` that also does what `bn` does. Pass `transpose=True` for a transposed convolution."""
    if conv.training or bn.training or bn.running_mean is None:
        raise AssertionError("fuse: both modules must be in evaluation mode, and the norm must have running statistics")
    fused, statistics = copy.deepcopy(conv), (bn.running_mean, bn.running_var, bn.eps)
    fused.weight, fused.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, bn.weight, bn.bias, transpose)
    return fused


def fuse_linear_bn_eval(linear: Model, bn: Module) -> Model:
    """A copy of `linear` that also does what `bn` does."""
    return fuse_conv_bn_eval(linear, bn)
