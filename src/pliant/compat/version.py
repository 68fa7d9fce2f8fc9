"""`pliant.version`: Pliant's own version, and those of the GPU toolkits that it was built with, which are none."""

import importlib.metadata

__all__ = ["cuda", "hip"]

__version__ = importlib.metadata.version("pliant")
cuda = hip = None
