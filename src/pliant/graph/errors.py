"""The ways in which capturing control flow can fail."""

from __future__ import annotations

from pliant.sizes.symbolic import DataDependentError


class CaptureError(DataDependentError):
    """Some control flow cannot become part of a graph."""


class NeedsGuards(CaptureError):
    """A captured branch or loop would hide something from later code, as a view that it chooses. Guards do not."""
