"""Transforms of functions: mapping over a batch, and derivatives in both modes. They compose in any order."""

from pliant.func.derivatives import grad, grad_and_value, jvp, linearize, vjp
from pliant.func.jacobians import hessian, jacfwd, jacrev
from pliant.func.mapping import vmap
from pliant.func.modules import functional_call, replace_all_batch_norm_modules_, stack_module_state

__all__ = [
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "linearize",
    "replace_all_batch_norm_modules_",
    "stack_module_state",
    "vjp",
    "vmap",
]
