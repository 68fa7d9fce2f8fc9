"""Automatic differentiation, to any order."""

from pliant.autograd.engine import backward, grad
from pliant.autograd.grad_mode import enable_grad, is_grad_enabled, no_grad, set_grad_enabled

__all__ = ["backward", "enable_grad", "grad", "is_grad_enabled", "no_grad", "set_grad_enabled"]
