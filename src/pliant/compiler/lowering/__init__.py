"""Graph to kernel IR. Each value becomes a formula, and is stored only where recomputing it would cost more.

Assumes a simplified graph. Guarantees that each kernel runs over the shape of one value, and that a buffer is written
only by the consecutive steps that define it.

`nodes.py` walks the graph. The kinds of node that need more than their primitive's element have a file each.
"""

from pliant.compiler.lowering.nodes import lower

__all__ = ["lower"]
