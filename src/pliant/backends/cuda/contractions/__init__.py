"""Matrix products."""

from __future__ import annotations

from pliant.backends.cuda.frame import Plan
from pliant.backends.cuda.kernels import plan_kernel
from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Kernel, Store
from pliant.scalar import reduce_over


def plan_contraction(step: Contraction) -> Plan:
    """A dense product, with a sum of its own for each element."""
    if step.is_ragged or step.chain is not None:
        raise NotImplementedError(f"cuda: ragged and chained products do not run on the GPU yet (at {step.location})")
    (product,) = step.products
    store = Store(product.buffer, product.address, reduce_over("add", product.depth, product.left * product.right))
    return plan_kernel(Kernel((*step.groups, step.row, step.column), (store,), step.location))
