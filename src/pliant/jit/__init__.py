"""Traced and scripted programs, under the names that TorchScript gave them."""

from pliant.jit.annotations import Final, annotate, export, ignore, is_scripting, is_tracing, unused
from pliant.jit.loading import load
from pliant.jit.saving import save
from pliant.jit.scripting import script
from pliant.jit.tracing import trace

__all__ = [
    "Final",
    "annotate",
    "export",
    "ignore",
    "is_scripting",
    "is_tracing",
    "load",
    "save",
    "script",
    "trace",
    "unused",
]
