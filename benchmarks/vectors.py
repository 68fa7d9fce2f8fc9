"""Hold every library to AVX2 on a processor that has AVX-512, to stand for the many that do not."""

import importlib
import os

# Each library reads its setting as it loads, so these reach only the processes that are started later.
SETTINGS = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def hold_peers():
    """Set that for the workers to come."""
    os.environ.update(SETTINGS)


def are_held():
    """Whether the peers are held to AVX2."""
    return SETTINGS.items() <= os.environ.items()


def hold_pliant():
    """Pliant has no such setting. Call this before it compiles anything."""
    target = importlib.import_module("pliant.backends.cpu.target")
    target.host_target = lambda: target.AVX2
