"""The functions that stand in for the C library on the GPU, over the whole range of each type."""

import numpy as np
import pytest
from backend.test_vector_math import reference, samples, ulps

import pliant
from pliant.backends.llvm.vector_math import ULP_BOUNDS

# In units in the last place. The float32 results are rounded from float64.
BOUNDS = {np.float32: 1, np.float64: 4}
CASES = [
    (name, dtype)
    for name, bounds in ULP_BOUNDS.items()
    for dtype, bound in zip(BOUNDS, bounds)
    if bound is None or (name, dtype) == ("sin", np.float32)
]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_error_stays_within_the_stated_bound(name, dtype):
    with np.errstate(all="ignore"):
        operands = samples(name, dtype, 100)
        if name == "fmod":
            # Long division takes the simulator a step for each digit.
            operands = [operand[::40] for operand in operands]
        actual = getattr(pliant, name)(*(pliant.from_numpy(operand).cuda() for operand in operands)).cpu().numpy()
        exact = reference(name, *operands)
        error = ulps(actual, exact)
        if name == "lgamma":
            # Between the negative poles, the zeros are differences of larger numbers.
            is_close = np.abs(actual - exact) < 16 * np.finfo(dtype).eps * np.maximum(np.abs(exact), 1)
            error[(operands[0] < 0) & is_close] = 0
    worst = error.argmax()
    bound = max(BOUNDS[dtype], ULP_BOUNDS[name][dtype is np.float64] or 0)
    assert error[worst] <= bound, [operand[worst] for operand in operands]


def test_results_that_are_whole_numbers_are_exact():
    bases = pliant.arange(2, 30, dtype=pliant.float64, device="cuda")
    for exponent in range(3, 10):
        assert bases.pow(pliant.full_like(bases, exponent)).tolist() == [base**exponent for base in range(2, 30)]
    powers = pliant.tensor([10.0**k for k in range(22)], dtype=pliant.float64, device="cuda")
    assert powers.log10().tolist() == list(range(22))
