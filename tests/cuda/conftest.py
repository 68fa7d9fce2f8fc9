import os

import pytest

import pliant
from pliant.backends.cuda.driver import DriverError


@pytest.fixture(autouse=True)
def gpu():
    """A real GPU if there is one and `PLIANT_CUDA=1`, or else the simulated one."""
    if not pliant.cuda.is_available():
        with pliant.testing.simulated_gpu():
            yield
        return
    yield
    try:
        pliant.cuda.synchronize()
    except DriverError:
        # After a kernel's fault every call of the process fails. xdist blames this test and starts another process.
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        raise
