"""Signal processing."""

from pliant.signal import windows

__all__ = ["windows"]
