"""Jagged tensors."""
