"""One use of each library that Pliant leans on. CI runs these with the oldest versions that it allows too."""

import math
import subprocess
import sys

import pytest

import pliant
from pliant.core.blas import single_threaded_blas
from pliant.testing import assert_close


def test_importing_loads_none_of_the_heavy_libraries():
    program = "import sys, pliant; print(sorted({'llvmlite', 'mpi4py', 'scipy', 'torch'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


def test_special_functions_transforms_and_factorizations():
    x = pliant.tensor([[2.0, 0.5], [0.5, 3.0]])
    assert_close(x.lgamma()[1], pliant.tensor([math.lgamma(0.5), math.lgamma(3)]))
    assert_close(pliant.compile(lambda x: pliant.fft.irfft(pliant.fft.rfft(x)))(x), x)
    assert_close(pliant.linalg.solve(x, x), pliant.eye(2))
    assert pliant.nn.init.trunc_normal_(pliant.empty(100), a=0.5, b=1.0).min() >= 0.5


def test_numpys_blas_is_found_and_held_to_one_thread():
    import threadpoolctl

    with single_threaded_blas():
        counts = [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if "numpy" in pool["filepath"]]
    assert counts == [1] or sys.platform == "darwin"


@pytest.mark.parametrize("dtype", [pliant.bool, pliant.int64, pliant.bfloat16, pliant.float32, pliant.complex128])
def test_every_kind_of_dtype_is_saved_shared_and_computed(tmp_path, dtype):
    x = pliant.arange(6).view(2, 3).to(dtype)
    pliant.save({"x": x.T}, tmp_path / "state")
    assert_close(pliant.load(tmp_path / "state"), {"x": x.T})
    assert_close(pliant.from_dlpack(x), x)
    assert_close(pliant.compile(lambda x: x * x + x)(x), x * x + x)


def test_a_system_without_fork_is_named():
    program = "import os; del os.register_at_fork; import pliant"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()[-1]
    assert error.startswith("ImportError") and "Windows" in error and "WSL" in error
