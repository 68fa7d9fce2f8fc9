"""Refuse a system that Pliant cannot run on, before anything fails there for a reason that is harder to read."""

import os

# Generated code calls POSIX threads, and a system that has those can also fork.
if not hasattr(os, "register_at_fork"):
    raise ImportError("Pliant needs a POSIX system such as Linux, and does not run on Windows; there, use it under WSL")
