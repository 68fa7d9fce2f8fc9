import pytest

from pliant.testing import simulated_gpu


@pytest.fixture(autouse=True)
def report():
    with simulated_gpu(count_traffic=True) as report:
        yield report
