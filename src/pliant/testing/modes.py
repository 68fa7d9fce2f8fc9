"""The ways to run a function other than eagerly. Each is built from the first sample, and then given them all."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pliant.testing.trials import Levels, differentiate

MODES = ("compile", "compile_backward", "trace", "script", "reload", "lazy")


class Runner(NamedTuple):
    """A function in some mode, and the object that counts its compiles if there is one."""

    run: Callable[[Sequence[Any], Levels], Levels]
    program: Any = None


def _from_outside(program: Any, is_counted: bool = True) -> Runner:
    return Runner(lambda arguments, seeds: differentiate(program, arguments, seeds), program if is_counted else None)


def runner(mode: str, function: Callable[..., object], example: Sequence[object]) -> Runner:
    """`function` in one of `MODES`. Each imports what it needs, so that `assert_close` alone loads no compiler."""
    from pliant.capture.compiled import compile

    if mode == "compile":
        return _from_outside(compile(function))
    if mode == "compile_backward":
        program = compile(lambda arguments, seeds: differentiate(function, arguments, seeds))
        return Runner(program, program)
    if mode == "lazy":
        from pliant.capture.lazy_mode import lazy

        def run(arguments: Sequence[object], seeds: Levels) -> Levels:
            with lazy():
                return differentiate(function, arguments, seeds)

        return Runner(run)

    from pliant import jit

    program = jit.script(function) if mode == "script" else jit.trace(function, tuple(example))
    if mode != "reload":
        return _from_outside(program)
    file = io.BytesIO()
    jit.save(program, file)
    return _from_outside(jit.load(io.BytesIO(file.getvalue())), is_counted=False)
