"""LLVM IR text to machine code in this process."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from pliant.backends.cpu.target import Target, host_target
from pliant.backends.llvm import code_cache
from pliant.backends.llvm.builder import Module
from pliant.backends.llvm.library import binding, lock, once, optimized, versions
from pliant.backends.llvm.narrow_floats import float16_helpers

if TYPE_CHECKING:
    from llvmlite.binding import LLJIT, ModuleRef, ResourceTracker, TargetMachine


class Library:
    """Loaded code. It is freed with this object, so keep the object while the code may run."""

    def __init__(self, engine: LLJIT, tracker: ResourceTracker) -> None:
        self._engine = engine
        self._tracker = tracker
        # At exit, a daemon thread may still be running the code.
        self._finalizer = weakref.finalize(self, _unload, engine, tracker)
        self._finalizer.atexit = False

    def address(self, name: str) -> int:
        """Return the address of an exported symbol."""
        return int(self._tracker[name])

    def keep_for_ever(self, *imported: object) -> None:
        """Keep the code, and the owners of data that it imports, alive even while the interpreter shuts down."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, imported)))
        self._finalizer.detach()


def load(
    description: str,
    build: Callable[[], Module],
    exports: Iterable[str],
    imports: Mapping[str, int] | None = None,
    target: Target | None = None,
) -> Library:
    """Link into the process the module that `build` writes. It is called only if the disk cache misses.

    `description` must name all that the module depends on, other than the target and the code generator's source.
    Undefined symbols resolve to `imports`, and then to the process: libc, libm and Python's C API.
    `target` defaults to the host, and must be one that the host can run.
    """
    chosen = target or host_target()
    code = code_cache.fetch(f"{versions()}\n{chosen}\n{description}", lambda: emit_object(build().text(), chosen))
    return _link(code, exports, imports or {})


def _link(code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> Library:
    with binding() as llvm:
        linker = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            linker.import_symbol(name, address)
        for name in exports:
            linker.export_symbol(name)
        # An engine never forgets a library's name and tables, so each library has its own.
        # JITLink maps a library in one piece. The older linker aborts when sections land over 2 GB apart.
        engine = llvm.create_lljit_compiler(_machine(host_target()), use_jit_link=True, suppress_errors=True)
        try:
            return Library(engine, linker.link(engine, "pliant"))
        except RuntimeError:
            engine.close()
            raise


def emit_object(text: str, target: Target) -> bytes:
    """Compile a module to an object file for any target."""
    with _optimized(text, target) as module:
        return bytes(_machine(target).emit_object(module))


def emit_assembly(text: str, target: Target) -> str:
    """Compile a module to assembly, for reading."""
    with _optimized(text, target) as module:
        return str(_machine(target).emit_assembly(module))


def _unload(engine: LLJIT, tracker: ResourceTracker) -> None:
    with lock:
        tracker.close()
        engine.close()


@once
def _machine(target: Target) -> TargetMachine:
    with binding() as llvm:
        if target.triple != llvm.get_process_triple():
            # These take ten megabytes, and serve only to look at code for other processors.
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
        )


def _optimized(text: str, target: Target) -> AbstractContextManager[ModuleRef]:
    helpers = "" if target.converts_float16 or "half" not in text else float16_helpers()
    return optimized(text + helpers, target.triple, _machine(target))
