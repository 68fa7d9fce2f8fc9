"""Run a PyTorch program with `torch` standing for Pliant.

usage: python -m pliant.run script.py [arguments]
       python -m pliant.run -m module [arguments]
"""

from __future__ import annotations

import importlib.util
import os
import runpy
import sys
from types import ModuleType, TracebackType

from pliant._aliases import COVERAGE_NOTE, AliasFinder

__all__: list[str] = []


def _own_path(name: str) -> str | None:
    """The path of the module of Pliant that stands for one of PyTorch's."""
    root, dot, rest = name.partition(".")
    own = f"pliant{dot}{rest}"
    return own if root == "torch" and (own in sys.modules or importlib.util.find_spec(own)) else None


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
    sys.meta_path.insert(0, AliasFinder(_own_path))
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            # As for `python script.py`, the script's folder takes the place of the working one.
            sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(sys.argv[0]))]
            runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        _explain(error)
        traceback = _from_program(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
