"""From Python to graphs: guards, variants, source rewriting and lazy mode."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pliant.capture.compiled import RecompileWarning, compile

__all__ = ["RecompileWarning", "compile"]


def __getattr__(name: str) -> Any:
    # Layers that use control flow import this package, and eager code should not pay for loading the compiler.
    if name in __all__:
        return getattr(importlib.import_module("pliant.capture.compiled"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
