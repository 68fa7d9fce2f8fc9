"""LLVM IR to PTX, which the driver compiles for whichever GPU is present."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from pliant.backends.llvm import code_cache
from pliant.backends.llvm.library import binding, once, versions

if TYPE_CHECKING:
    from llvmlite.binding import ModulePassManager, TargetMachine

_TRIPLE, _PROCESSOR, _FEATURES = "nvptx64-nvidia-cuda", "sm_80", "+ptx80"
OLDEST_CAPABILITY = (8, 0)


def fetch(form: str, write: Callable[[], str]) -> str:
    """The PTX of the module that `write` gives, which is called only if the disk cache has nothing for `form`."""
    return code_cache.fetch(f"{versions()}\n{_PROCESSOR}\n{form}", lambda: emit(write()).encode()).decode()


def emit(text: str) -> str:
    """Compile the text of a module."""
    with binding() as llvm, ExitStack() as cleanup:
        machine = _machine()
        context = cleanup.enter_context(llvm.create_context())
        header = f'target datalayout = "{machine.target_data}" target triple = "{_TRIPLE}" '
        module = cleanup.enter_context(llvm.parse_assembly(header + text, context))
        module.verify()
        options = cleanup.enter_context(llvm.create_pipeline_tuning_options(speed_level=2))
        _passes().run(module, cleanup.enter_context(llvm.create_pass_builder(machine, options)))
        return str(machine.emit_assembly(module))


@once
def _machine() -> TargetMachine:
    with binding() as llvm:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(_TRIPLE).create_target_machine(cpu=_PROCESSOR, features=_FEATURES, opt=2)


@once
def _passes() -> ModulePassManager:
    with binding() as llvm:
        passes = llvm.create_new_module_pass_manager()
        # The driver optimises PTX again, so this only has to turn variables into registers and tidy up.
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        return passes
