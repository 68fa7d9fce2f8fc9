"""Updates whose iterations may store to the same address."""

from __future__ import annotations

from pliant.backends.cuda.frame import Plan
from pliant.backends.cuda.kernels import plan_kernel
from pliant.compiler.kernel_ir import Kernel


def plan_scatter(kernel: Kernel) -> Plan:
    """Each thread runs the ordered loops in turn."""
    return plan_kernel(kernel)
