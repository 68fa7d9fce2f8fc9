"""The one door to llvmlite: imported on first use, and never forked in the middle of a call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
