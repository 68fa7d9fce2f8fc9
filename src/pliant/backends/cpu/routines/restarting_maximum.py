"""The running maximum, begun anew wherever the first operand is zero."""

from __future__ import annotations

from pliant.backends.cpu.builder import Module, Type, Value
from pliant.backends.cpu.routines.scan_lines import build_scan
from pliant.backends.cpu.target import Target


def _step(peak: Value, continues: Value, x: Value) -> Value:
    return x.function.select((continues == 0) | (x > peak) | (x != x), x, peak)


def build(element: Type, target: Target) -> Module:
    """Write the routine for float32, float64 or int64."""
    return build_scan(element, 2, _step)
