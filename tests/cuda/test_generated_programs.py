"""Random programs, dense and jagged, on the GPU against eager code on the CPU. `GPU_PROGRAMS` says how many of each."""

import os

import pytest
from fuzz import jagged_programs, random_programs

SEEDS = range(int(os.environ.get("GPU_PROGRAMS", 2)))


@pytest.mark.parametrize("seed", SEEDS)
def test_dense(seed):
    random_programs.compare(seed, device="cuda")


@pytest.mark.parametrize("seed", SEEDS)
def test_jagged(seed):
    jagged_programs.compare(seed, device="cuda")
