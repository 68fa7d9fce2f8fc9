"""What `import torch` finds under `pliant.run`. It makes `torch` and its submodules other names for Pliant's.

It is a file on `sys.path`, because `multiprocessing` hands that list, and nothing else of the import system, to the
processes that it starts afresh.
"""

import importlib.util
import sys

import pliant
from pliant._aliases import AliasFinder


def _own_path(name: str) -> str | None:
    """The path of the module of Pliant that stands for one of PyTorch's."""
    root, dot, rest = name.partition(".")
    own = f"pliant{dot}{rest}"
    return own if root == "torch" and (own in sys.modules or importlib.util.find_spec(own)) else None


sys.meta_path.insert(0, AliasFinder(_own_path))
sys.modules[__name__] = pliant
