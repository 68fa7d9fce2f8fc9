"""Run a PyTorch program with `torch` standing for Pliant.

usage: python -m pliant.run script.py [arguments]
       python -m pliant.run -m module [arguments]
"""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from types import ModuleType, TracebackType

from pliant._aliases import COVERAGE_NOTE
from pliant.distributed.transport import launch_variables

__all__: list[str] = []

_STAND_IN = os.path.join(os.path.dirname(__file__), "compat", "stand_in")


def _home_of(value: object) -> str:
    return value.__name__ if isinstance(value, ModuleType) else type(value).__module__


def _explain(error: Exception) -> None:
    """If `error` is about a name that Pliant lacks, say so."""
    if isinstance(error, ImportError | AttributeError):
        home = error.name if isinstance(error, ImportError) else _home_of(error.obj)
        if str(home).partition(".")[0] in ("pliant", "torch"):
            pointer = "" if COVERAGE_NOTE in str(error) else f" {COVERAGE_NOTE}."
            error.add_note(f"Here `torch` stands for Pliant, which lacks this name.{pointer}")


def _from_program(traceback: TracebackType | None) -> TracebackType | None:
    """`traceback` without the frames that started the program."""
    while traceback is not None and traceback.tb_frame.f_globals in (globals(), vars(runpy)):
        traceback = traceback.tb_next
    return traceback


def _main(arguments: list[str]) -> int:
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[is_module:]
    if not sys.argv or sys.argv[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        return 0 if sys.argv in (["-h"], ["--help"]) else 2
    if not is_module:
        # As for `python script.py`, the script's folder takes the place of the working one.
        sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(sys.argv[0]))]
    os.environ.update(launch_variables())
    sys.path.insert(0, _STAND_IN)
    importlib.import_module("torch")
    # Programs read the first entry to find their own files.
    sys.path.insert(1, sys.path.pop(0))
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        _explain(error)
        traceback = _from_program(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
