"""Arithmetic that takes subnormal numbers as zero. Intel's processors spend some 150 cycles on each that they meet."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pliant.backends.cpu.target import Target
from pliant.backends.llvm.builder import I32, VOID, Function

# The bits of x86's MXCSR register for operands and for results.
_DENORMALS_ARE_ZERO, _FLUSH_TO_ZERO = 1 << 6, 1 << 15


@contextlib.contextmanager
def without_subnormals(function: Function, target: Target) -> Iterator[None]:
    """Let the calls in the body drop subnormals where that is faster. The body must not return.

    It is for calls alone, since LLVM may move inline arithmetic across the change of mode.
    """
    if not target.is_x86:
        yield
        return
    saved, changed = function.stack(I32), function.stack(I32)
    function.call("llvm.x86.sse.stmxcsr", VOID, saved)
    function.store(function.load(I32, saved) | _DENORMALS_ARE_ZERO | _FLUSH_TO_ZERO, changed)
    function.call("llvm.x86.sse.ldmxcsr", VOID, changed)
    yield
    function.call("llvm.x86.sse.ldmxcsr", VOID, saved)
