"""The running maximum, which is NaN from the first NaN on."""

from __future__ import annotations

from pliant.backends.cpu.builder import Module, Type
from pliant.backends.cpu.routines.scan_lines import build_scan
from pliant.backends.cpu.target import Target


def build(element: Type, target: Target) -> Module:
    """Write the routine for float32, float64 or int64."""
    return build_scan(element, 1, lambda total, x: x.function.select((x > total) | (x != x), x, total))
