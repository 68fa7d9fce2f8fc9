"""Work beside PyTorch, which stays optional: call Pliant from a PyTorch model."""

from pliant.interop.torch_function import as_torch

__all__ = ["as_torch"]
