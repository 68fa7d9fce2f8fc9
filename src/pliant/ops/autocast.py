"""What ops do under `autocast`: products round their operands to 16 bits, and delicate ops widen theirs.

The rule is applied where a user's call enters an op. Inside the op autocast is off, so that it computes as it always
does, whatever ops it is written with. The tables are those of PyTorch's CPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from pliant.core import arrays, dtypes
from pliant.core.dtypes import DType
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.eager.device_calls import CROSSING, call_on_device, needs_device
from pliant.ops.arguments import tensors_in
from pliant.primitives.elementwise import convert

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_ROUNDING = """addbmm addmm baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d einsum inner linear matmul mm multi_dot prelu scaled_dot_product_attention tensordot
    vecdot"""
_WIDENING = """adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d fractional_max_pool2d fractional_max_pool3d
    grid_sample max_pool3d max_unpool2d max_unpool3d
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy ctc_loss
    hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
    bilinear cdist nanquantile polar prod quantile trace view_as_complex
    fft fft2 fftn hfft ifft ifft2 ifftn ihfft irfft irfft2 irfftn rfft rfft2 rfftn stft
    cholesky cholesky_ex cholesky_inverse cholesky_solve cond eig eigh eigvals eigvalsh geqrf householder_product inv
    inv_ex inverse lstsq lu_solve matrix_rank orgqr ormqr pinverse qr solve svd svdvals tensorinv tensorsolve
    triangular_solve"""
# For each op with a rule: the dtype for its operands, from the dtype of autocast and from theirs.
_RULES: dict[str, Callable[[DType, set[DType]], DType]] = {
    **dict.fromkeys(_ROUNDING.split(), lambda low, given: low),
    **dict.fromkeys(_WIDENING.split(), lambda low, given: dtypes.float32),
    "index_copy": lambda low, given: functools.reduce(dtypes.promote_types, given, low),
}


def _is_eligible(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype.is_floating_point and value.dtype is not dtypes.float64


def cast_eligible(value: Result, dtype: DType) -> Result:
    """`value` with its floating-point tensors, other than those of float64, in `dtype`. It looks inside containers."""
    if isinstance(value, Tensor):
        return convert(value, dtype) if _is_eligible(value) else value  # type: ignore[return-value]
    if isinstance(value, dict) and type(value) is dict:
        return {key: cast_eligible(item, dtype) for key, item in value.items()}  # type: ignore[return-value]
    if isinstance(value, tuple | list) and type(value) in (tuple, list):
        return type(value)(cast_eligible(item, dtype) for item in value)
    return value


def _multiplies_matrices(equation: object) -> bool:
    """Whether an `einsum` sums over a label that two operands share."""
    if not isinstance(equation, str):
        return True
    inputs, _, output = equation.partition("->")
    terms = inputs.split(",")
    return any(sum(label in term for term in terms) > 1 for label in set(inputs) - set(output) if label.isalpha())


def call_autocast(
    name: str, function: Callable[..., Result], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> Result:
    """Call the op of that name while autocast is on."""
    low, rule = state.autocast, _RULES.get(name)
    is_exempt = kwargs.get("out") is not None or (name == "einsum" and not (args and _multiplies_matrices(args[0])))
    if low is not None and rule is not None and not is_exempt:
        given = {tensor.dtype for tensor in tensors_in((*args, *kwargs.values())) if _is_eligible(tensor)}
        args, kwargs = cast_eligible((args, dict(kwargs)), rule(low, given))
    with setting(autocast=None):
        return function(*args, **kwargs)


def autocasting(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark an op that has a rule, or that is written with ops that have one, unless it has a `public_form`."""
    name = function.__name__

    @functools.wraps(function)
    def op(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if arrays.gpu_in_use and name not in CROSSING and needs_device(args, kwargs):
            return call_on_device(op, args, kwargs)
        return function(*args, **kwargs) if state.autocast is None else call_autocast(name, function, args, kwargs)

    return op
