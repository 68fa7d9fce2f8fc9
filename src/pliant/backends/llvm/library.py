"""The one door to llvmlite: imported on first use, and never forked in the middle of a call."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import ParamSpec, TypeVar

from pliant.core.locks import fork_safe_lock

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# A child forked while another thread is inside LLVM would wait for ever on llvmlite's own lock.
lock = fork_safe_lock()


def once(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Cache like `functools.cache`, but never run twice for threads that race.

    For what loads native code: the loser's code would be freed under whoever had its address.
    """
    results: dict[object, _Result] = {}

    @functools.wraps(function)
    def cached(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        key = (arguments, *keywords.items())
        if key not in results:
            with lock:
                if key not in results:
                    results[key] = function(*arguments, **keywords)
        return results[key]

    return cached


@once
def _initialized() -> ModuleType:
    import llvmlite.binding

    llvmlite.binding.initialize_native_target()
    llvmlite.binding.initialize_native_asmprinter()
    return llvmlite.binding


@contextmanager
def binding() -> Iterator[ModuleType]:
    """Hold the lock and yield `llvmlite.binding`. Close its objects before leaving."""
    with lock:
        yield _initialized()


def _digest_of(*packages: str) -> str:
    root = Path(__file__).parents[2]
    sources = sorted(path for package in packages for path in (root / package).rglob("*.py"))
    if not sources:
        # A frozen application has none, so nothing shows that another process's code is still right.
        return os.urandom(16).hex()
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


# The source that writes machine code. It is read now, in case it is upgraded while this process runs.
_GENERATOR = _digest_of("backends", "compiler", "scalar", "sizes")


@once
def versions() -> str:
    """Name all that stands between a description and its object code."""
    with binding() as llvm:
        return f"Pliant {_GENERATOR}, llvmlite {sys.modules['llvmlite'].__version__}, LLVM {llvm.llvm_version_info}"
