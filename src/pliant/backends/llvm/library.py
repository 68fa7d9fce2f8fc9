"""The one door to llvmlite: imported on first use, and never forked in the middle of a call."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from pliant.core.locks import fork_safe_lock

if TYPE_CHECKING:
    from llvmlite.binding import ModulePassManager, ModuleRef, TargetMachine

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


@contextmanager
def optimized(text: str, triple: str, machine: TargetMachine) -> Iterator[ModuleRef]:
    """Hold the lock and yield the module that `text` describes, verified and tidied for `machine`."""
    with binding() as llvm, ExitStack() as cleanup:
        # The global context keeps every type and constant that it has ever seen.
        context = cleanup.enter_context(llvm.create_context())
        header = f'target datalayout = "{machine.target_data}" target triple = "{triple}" '
        module = cleanup.enter_context(llvm.parse_assembly(header + text, context))
        module.verify()  # Invalid IR can hang the optimiser.
        options = cleanup.enter_context(llvm.create_pipeline_tuning_options(speed_level=2))
        _passes().run(module, cleanup.enter_context(llvm.create_pass_builder(machine, options)))
        yield module


@once
def _passes() -> ModulePassManager:
    """One manager serves every module, since closing one frees nothing."""
    with binding() as llvm:
        passes = llvm.create_new_module_pass_manager()
        # The CPU's code is vectorised and unrolled already, and the GPU's driver optimises again. Only tidying pays.
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        return passes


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
