"""Assemble PTX with NVIDIA's `ptxas`, which needs no GPU, and say what the machine code takes."""

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

ARCHITECTURES = ("sm_80", "sm_90")


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int


def _ptxas():
    """The test extra's, or else that of a CUDA toolkit."""
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc-cu12"):
        return package.locate_file("nvidia/cuda_nvcc/bin/ptxas")
    if sys.platform != "linux" and not shutil.which("ptxas"):
        pytest.skip("the test extra has ptxas only on Linux")
    return "ptxas"


@functools.cache
def assemble(ptx, architecture):
    """Raises if `ptxas` refuses the module, which must have one kernel."""
    ptxas = _ptxas()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        command = [ptxas, "--verbose", "--gpu-name", architecture, "--output-file", os.devnull, source]
        run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    numbers = (re.search(pattern, run.stderr)[1] for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores"))
    return Usage(*map(int, numbers))


def assert_assembles(modules, may_spill=True):
    """Each module must assemble for each architecture."""
    assert modules
    for ptx in modules:
        for architecture in ARCHITECTURES:
            usage = assemble(ptx, architecture)
            assert may_spill or not usage.spilled_bytes, f"a kernel spills on {architecture}: {usage}"
