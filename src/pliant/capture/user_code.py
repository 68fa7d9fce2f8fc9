"""Tell the user's code from that of libraries. Only the user's is watched and rewritten."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import threading
import types
from typing import Any

from pliant.core.location import is_internal

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_LIBRARIES = tuple(f"site-packages{os.sep}{name}{os.sep}" for name in ("numpy", "scipy", "ml_dtypes", "llvmlite"))


@functools.cache
def is_users_file(file: str) -> bool:
    """Whether code from `file` is the user's, rather than Pliant's or that of Python and the libraries under it."""
    is_standard = file.startswith("<frozen") or (file.startswith(_STANDARD_LIBRARY) and "-packages" not in file)
    return not (is_standard or is_internal(file) or any(library in file for library in _LIBRARIES))


def is_users_code(code: types.CodeType, variables: dict[str, Any]) -> bool:
    """Whether code that runs with these globals is the user's. That of a library's dataclass comes from no file."""
    return is_users_file(code.co_filename) and is_users_file(variables.get("__file__") or "")


def is_users_function(value: Any) -> bool:
    """Whether `value` is a function that the user wrote."""
    return type(value) is types.FunctionType and is_users_code(value.__code__, value.__globals__)


def is_users_module(module: Any) -> bool:
    """Whether a Python module is the user's."""
    name = getattr(module, "__name__", "")
    file = vars(module).get("__file__") if module is not None else None
    return is_users_file(file) if file else name.partition(".")[0] not in sys.stdlib_module_names


def is_users_class(kind: type) -> bool:
    """Whether a class was defined by the user."""
    return is_users_module(sys.modules.get(kind.__module__))


def is_plain_object(value: Any) -> bool:
    """Whether the attributes of `value` are the user's: it is of the user's class, or of one made to hold them."""
    kind = type(value)
    return kind.__name__.endswith("Namespace") or kind is threading.local or is_users_class(kind)
