import contextlib

import pytest

import pliant


@pytest.fixture(autouse=True)
def gpu():
    """A real GPU if there is one and `PLIANT_CUDA=1`, or else the simulated one."""
    with contextlib.nullcontext() if pliant.cuda.is_available() else pliant.testing.simulated_gpu():
        yield
