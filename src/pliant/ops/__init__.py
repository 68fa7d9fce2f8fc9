"""Friendly functions: each promotes, broadcasts and validates its arguments, and then calls primitives.

A function that a module lists in `__all__` is public. `methods.py` says which functions also become methods.
"""
