"""LLVM IR to PTX, which the driver compiles for whichever GPU is present."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from pliant.backends.llvm import code_cache
from pliant.backends.llvm.library import binding, once, optimized, versions

if TYPE_CHECKING:
    from llvmlite.binding import TargetMachine

_TRIPLE, _PROCESSOR, _FEATURES = "nvptx64-nvidia-cuda", "sm_80", "+ptx80"
OLDEST_CAPABILITY = (8, 0)


def fetch(form: str, write: Callable[[], str]) -> str:
    """The PTX of the module that `write` gives, which is called only if the disk cache has nothing for `form`."""
    return code_cache.fetch(f"{versions()}\n{_PROCESSOR}\n{form}", lambda: emit(write()).encode()).decode()


def emit(text: str) -> str:
    """Compile the text of a module."""
    with optimized(text, _TRIPLE, _machine()) as module:
        return str(_machine().emit_assembly(module))


@once
def _machine() -> TargetMachine:
    with binding() as llvm:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(_TRIPLE).create_target_machine(cpu=_PROCESSOR, features=_FEATURES, opt=2)
