"""Linear and bilinear maps of the last dimension."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large, weighted
from pliant.nn.functional.operands import expect_rank, matching
from pliant.ops.autocast import autocasting
from pliant.ops.promotion import broadcast_shape
from pliant.primitives.elementwise import convert
from pliant.sizes import require_equal, require_shape


@autocasting
@compiled_when_large(work=weighted(4))
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, for a weight of shape `(out_features, in_features)`."""
    expect_rank("linear", "input", input, 1)
    expect_rank("linear", "weight", weight, 1, 2)
    template = (
        "linear: an input of shape {} cannot be multiplied by a weight of shape {}; their last sizes must be equal"
    )
    require_equal(input.shape[-1], weight.shape[-1], template, tuple(input.shape), tuple(weight.shape))
    weight = matching("linear", "weight", weight, input.dtype)
    result = convert(input, weight.dtype) @ weight.t()
    if bias is not None:
        bias = matching("linear", "bias", bias, input.dtype)
        shape = broadcast_shape("linear", result.shape, bias.shape)
        require_shape(result.shape, shape, "linear: the bias would widen the result from shape {} to {}")
        result = result + bias
    return convert(result, input.dtype)


@autocasting
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[k] @ input2 + bias[k]` for each `k`, for a weight of shape `(out, in1, in2)`."""
    op = "bilinear"
    expect_rank(op, "input1", input1, 1)
    expect_rank(op, "input2", input2, 1)
    expect_rank(op, "weight", weight, 3, 3)
    require_shape(input1.shape[:-1], input2.shape[:-1], "bilinear: the inputs' leading sizes {} and {} must be equal")
    features = (input1.shape[-1], input2.shape[-1])
    require_shape(features, weight.shape[1:], "bilinear: the inputs have {} features, but the weight takes {}")
    rows = matching(op, "weight", weight, input1.dtype).flatten(0, 1)
    halfway = linear(matching(op, "input2", input2, input1.dtype), rows).unflatten(-1, tuple(weight.shape[:2]))
    result = (halfway * convert(input1, rows.dtype).unsqueeze(-2)).sum(-1, dtype=rows.dtype)
    if bias is not None:
        bias = matching(op, "bias", bias, input1.dtype)
        require_shape(bias.shape, weight.shape[:1], "bilinear: the bias has shape {}, but the weight asks for {}")
        result = result + bias
    return convert(result, weight.dtype)
