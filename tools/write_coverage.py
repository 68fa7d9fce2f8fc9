"""Write docs/coverage.md from the op table.

A record may call several functions, so each is run once, and the public functions that it calls itself are noted.
"""

import contextlib
import functools
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import architectures
import left_out
import numpy as np

import pliant
from pliant.testing.trials import flattened

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "coverage.md"
sys.path.append(str(ROOT / "tests"))

from op_table.record import Op, families, records  # noqa: E402

COLUMNS = {
    "Eager": "eager",
    "Compiled": "compile_backward",
    "Traced": "trace",
    "Scripted": "script",
    "Loaded": "reload",
}
SECTIONS = {f"{name}.": name for name in ("nn.functional", "linalg", "fft", "special", "signal.windows", "masked")}
SECTIONS[""] = "Functions and methods"
INTRODUCTION = """\
# Coverage

What the test suite checks for each function. `python tools/write_coverage.py` writes this page from the
[op table](testing-ops.md#the-op-table). [Differences](differences.md) lists where Pliant departs from PyTorch.

A cell is the highest order of derivative that is checked: 2 is values and two derivatives, and 0 is values alone, as
for an integer result. Eager results are compared with PyTorch's, and those of the other modes with eager ones, at
several sizes with one compile. A dash means that the suite leaves that mode out; `OP_MODES` turns it on.

The random factories, `multinomial` and `Generator` are tested by their distributions, in `tests/ops/test_random.py`.
[API](api.md) lists every public name, and [the last section](#what-pliant-leaves-out) those of PyTorch's that are not
there.
"""

# For each function, the highest order in each mode.
Coverage = dict[str, dict[str, int]]


def _public_functions() -> Iterator[tuple[Any, str, str]]:
    """The owner, the attribute and the name in the table of each function and method."""
    for prefix in SECTIONS:
        module: Any = functools.reduce(getattr, prefix.split(".")[:-1], pliant)
        # Asking for a name loads it.
        yield from ((module, name, prefix + name) for name in module.__all__ if callable(getattr(module, name)))
    for name in vars(pliant.Tensor):
        if not name.startswith("_") or name in ("__getitem__", "__setitem__") or name.startswith("__r"):
            yield pliant.Tensor, name, name


@contextlib.contextmanager
def _noting(calls: list[tuple[str, bool]]) -> Iterator[None]:
    """Note each call that a record makes, and whether its result has a gradient."""

    def noted(function: Callable[..., Any], name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if sys._getframe(1).f_globals.get("__name__", "").startswith(("op_table.", __name__)):
                outputs = flattened(args[0] if result is None else result)
                calls.append((name, any(getattr(output, "requires_grad", False) for output in outputs)))
            return result

        return call

    with contextlib.ExitStack() as patches:
        for owner, attribute, name in list(_public_functions()):
            if isinstance(function := vars(owner)[attribute], types.FunctionType):
                patches.enter_context(mock.patch.object(owner, attribute, noted(function, name)))
        yield


def _run(op: Op) -> int:
    """Call a record on its first sample, and give the order that the table checks."""
    order = op.order if op.dtypes[0] in ("float64", "complex128") else 0
    function, samples = op.bind(op.dtypes[0])
    arguments = [pliant.from_numpy(np.array(x)) if isinstance(x, np.ndarray) else x for x in samples[0]]
    for argument, x in zip(arguments, samples[0]):
        if order and type(x) is np.ndarray and x.dtype.kind in "fc":
            argument.requires_grad_()
    function(pliant, *arguments)
    return order


def coverage() -> Coverage:
    """What the op table checks."""
    found: Coverage = {}
    calls: list[tuple[str, bool]] = []
    ops = [op for family in families() for op in records(family)]
    with _noting(calls), warnings.catch_warnings(action="ignore"):
        for op in ops:
            calls.clear()
            order = _run(op)
            for name, has_gradient in calls:
                orders = found.setdefault(name, {})
                for mode in ("eager", *op.modes):
                    orders[mode] = max(orders.get(mode, 0), order if has_gradient else 0)
    return found


def page(found: Coverage) -> str:
    """The text of the page."""
    lines, remaining = [INTRODUCTION], sorted(found, key=str.lower)
    for prefix, title in SECTIONS.items():
        lines += [f"## {title}\n", f"| Name | {' | '.join(COLUMNS)} |", "| --- " * (len(COLUMNS) + 1) + "|"]
        for name in (name for name in remaining if name.startswith(prefix)):
            cells = (str(found[name].get(mode, "-")) for mode in COLUMNS.values())
            lines.append(f"| `{name.removeprefix(prefix)}` | {' | '.join(cells)} |")
        lines.append("")
        remaining = [name for name in remaining if not name.startswith(prefix)]
    lines += architectures.section()
    lines += ["## What Pliant leaves out\n", "| Why | Names of PyTorch 2.13 |", "| --- | --- |"]
    for reason, names in left_out.by_reason().items():
        lines.append(f"| {reason} | {', '.join(f'`{name}`' for name in names)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(coverage()))
