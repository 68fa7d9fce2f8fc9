"""Graph to kernel IR, one pass a file. This layer knows no LLVM.

To a user, `pliant.compiler` is PyTorch's `torch.compiler`. The names listed here are defined in `compat/compiler.py`.
"""

import importlib as _importlib
from typing import Any as _Any

from pliant._aliases import aliased_submodule as _aliased_submodule

__all__ = [
    "allow_in_graph",
    "assume_constant_result",
    "compile",
    "cudagraph_mark_step_begin",
    "disable",
    "is_compiling",
    "is_dynamo_compiling",
    "is_exporting",
    "list_backends",
    "nested_compile_region",
    "reset",
    "set_stance",
    "substitute_in_graph",
]


def __getattr__(name: str) -> _Any:
    if name in __all__:
        return getattr(_importlib.import_module("pliant.compat.compiler"), name)
    return _aliased_submodule(__name__, name)


def __dir__() -> list[str]:
    return __all__
