"""Join tensors, and split them."""

from pliant.ops.shapes import cat, stack

__all__ = ["cat", "stack"]
