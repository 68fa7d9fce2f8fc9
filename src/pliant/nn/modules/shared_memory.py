"""What `Module.share_memory` does to each tensor."""

from pliant.ops.shared_memory import share_memory_ as move_to_shared_memory

__all__ = ["move_to_shared_memory"]
