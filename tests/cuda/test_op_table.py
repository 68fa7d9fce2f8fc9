"""The records of the op table on the GPU, eager and compiled, against the CPU.

The suite takes every 40th record. `GPU_OPS_EVERY=1` takes all, and `OP_FAMILY=products,spectral` only those files.
"""

import functools
import os

import numpy as np
import pytest
from op_table.record import Constant, families, records

import pliant
from pliant.testing import assert_close
from pliant.testing.trials import Trial, as_arrays, differentiate, flattened

TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-7}
FAMILIES = os.environ["OP_FAMILY"].split(",") if "OP_FAMILY" in os.environ else families()
CASES = [
    pytest.param(op, id="-".join(filter(None, (family, op.name, op.variant))))
    for family in FAMILIES
    for op in records(family)
][:: int(os.environ.get("GPU_OPS_EVERY", 40))]


def on_gpu(value):
    if isinstance(value, list):
        return list(map(on_gpu, value))
    return value.detach().cuda().requires_grad_(value.requires_grad) if isinstance(value, pliant.Tensor) else value


@pytest.mark.parametrize("op", CASES)
def test_the_gpu_agrees_with_the_cpu(op):
    function, samples = op.bind(op.dtypes[0])
    function = functools.partial(function, pliant)
    compiled = pliant.compile(lambda arguments, seeds: differentiate(function, arguments, seeds))
    for sample in samples[:3]:
        trial = Trial(sample, [position for position, x in enumerate(sample) if isinstance(x, Constant)])
        trial.choose_seeds(function, min(op.order, 1), None)
        expected = flattened(as_arrays(differentiate(function, *trial.operands())))
        for run in (functools.partial(differentiate, function), compiled):
            with pliant.device("cuda"):
                results = run(*map(on_gpu, trial.operands()))
            for got, want in zip(flattened(as_arrays(results)), expected, strict=True):
                tolerance = TOLERANCES[want.real.dtype.itemsize] if want.dtype.kind in "fc" else 0
                atol = tolerance and tolerance / 10 * np.abs(want[np.isfinite(want)]).max(initial=1)
                assert_close(got, want, rtol=tolerance, atol=atol, equal_nan=True)
            assert all(x.is_cuda for x in flattened(results[1:]))
    assert compiled.compile_count <= op.compiles
