"""The linear recurrence `result[i] = factors[i] * result[i - 1] + terms[i]`, in which a zero factor restarts it."""

from __future__ import annotations

from pliant.backends.cpu.builder import Module, Type
from pliant.backends.cpu.routines.scan_lines import build_scan
from pliant.backends.cpu.target import Target


def build(element: Type, target: Target) -> Module:
    """Write the routine for float32, float64 or int64."""
    return build_scan(
        element, 2, lambda total, factor, term: term.function.select(factor == 0, term, factor * total + term)
    )
