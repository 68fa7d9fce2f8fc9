"""Traced and scripted programs, under the names that TorchScript gave them."""

from pliant.jit.scripting import script
from pliant.jit.tracing import trace

__all__ = ["script", "trace"]
