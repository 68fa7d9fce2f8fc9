"""Work beside PyTorch, which stays optional. `pliant.compile` takes its modules, and functions of its tensors, too."""

from pliant.interop.entrances import as_torch, without_padding

__all__ = ["as_torch", "without_padding"]
