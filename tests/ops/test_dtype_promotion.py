"""Result dtypes, values and refusals agree with PyTorch over every dtype and kind of operand."""

import itertools
import warnings

import numpy as np
import pytest
import torch

import pliant
from pliant.core.dtypes import BY_NAME

# PyTorch has almost no arithmetic on the dtypes that only store. `test_storage_dtypes.py` checks those.
DTYPES = [name for name in BY_NAME if not name.startswith(("float8", "uint16", "uint32", "uint64"))]
OPERANDS = [*itertools.product(DTYPES, ([3, 1], 2)), *((None, number) for number in (True, 3, 2.5, 2 + 1j))]
BINARY = "add sub mul div floor_divide remainder fmod pow eq lt bitwise_and bitwise_left_shift copysign xlogy clamp_min"
BINARY_ON_TENSORS = "maximum fmax atan2 hypot logaddexp logical_and"
UNARY = """abs neg sign sgn square sqrt rsqrt reciprocal exp sigmoid erf logit floor round frac deg2rad isnan
    isinf isfinite signbit nan_to_num logical_not bitwise_not sum prod mean nansum amax argmax any all
    count_nonzero var norm"""
ALONG_DIMENSION = "cumsum cumprod cummax logcumsumexp logsumexp softmax max"

# The answer is plain but PyTorch has no kernel, or it is meaningless but PyTorch returns a 0-d input unchecked.
REFUSED_BY_ONE = {
    ("pow", "bool"),
    ("clamp_min", "bool"),
    *itertools.product(("nansum", "cummax"), ("complex64", "complex128")),
}


def make(T, dtype, value):
    return value if dtype is None else T.tensor(value).to(getattr(T, dtype))


def outcome(T, name, operands, *rest):
    """The dtype's name and the values, or `None` if the call is refused."""
    try:
        with warnings.catch_warnings(action="ignore"):
            result = getattr(T, name)(*(make(T, *operand) for operand in operands), *rest)
    except (RuntimeError, TypeError):
        return None
    result = result[0] if isinstance(result, tuple) else result
    return str(result.dtype).partition(".")[2], result.to(T.complex128).tolist()


def disagreements(name, cases, *rest):
    found = []
    for operands in cases:
        got, want = (outcome(T, name, operands, *rest) for T in (pliant, torch))
        if got is None or want is None:
            agrees = got is want or (name, operands[0][0]) in REFUSED_BY_ONE
        else:
            tolerance = 1e-2 if want[0] in ("float16", "bfloat16") else 1e-5
            agrees = got[0] == want[0] and np.allclose(got[1], want[1], tolerance, equal_nan=True)
        if not agrees:
            found.append((operands, got, want))
    return found


def pairs(with_numbers):
    for left, right in itertools.product(OPERANDS, OPERANDS):
        # PyTorch may promote these to complex32, which Pliant does not have.
        has_half = "float16" in (left[0], right[0])
        has_complex = any(isinstance(value, complex) or "complex" in str(dtype) for dtype, value in (left, right))
        if left[0] and (right[0] or with_numbers) and not (has_half and has_complex):
            yield left, right


@pytest.mark.parametrize("name", [*BINARY.split(), *BINARY_ON_TENSORS.split()])
def test_binary_ops(name):
    assert disagreements(name, pairs(with_numbers=name in BINARY.split())) == []


@pytest.mark.parametrize("name", [*UNARY.split(), *ALONG_DIMENSION.split()])
def test_ops_of_one_tensor(name):
    rest = (0,) if name in ALONG_DIMENSION.split() else ()
    assert disagreements(name, [(operand,) for operand in OPERANDS if operand[0]], *rest) == []
