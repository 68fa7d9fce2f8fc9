"""Traced and scripted programs, under the names that TorchScript gave them."""

from pliant.jit.loading import load
from pliant.jit.saving import save
from pliant.jit.scripting import script
from pliant.jit.tracing import trace

__all__ = ["load", "save", "script", "trace"]
