"""Compiled functions that remember a call for each of their programs, so that `save` can trace them again."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pliant.capture.boundary.source import Miss
from pliant.capture.compiled import CompiledFunction
from pliant.capture.program import Arguments, CapturedProgram, Keywords
from pliant.capture.structures import map_leaves
from pliant.core.tensor import Tensor


class Example(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, inputs: Any, keyword_inputs: Mapping[str, Any] | None) -> Example:
        """The call that `example_inputs` and `example_kwarg_inputs` stand for."""
        args = () if inputs is None else inputs
        return cls(tuple(args) if isinstance(args, tuple | list) else (args,), dict(keyword_inputs or {}))


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of nested containers, with `function` applied to every dense tensor and part of a jagged one."""

    def mapped(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if not leaf._is_wrapper:
            return function(leaf)
        parts, structure = leaf._flatten()
        return structure.unflatten(list(map(function, parts)))

    return map_leaves(mapped, value)


class ExampleKeeper(CompiledFunction):
    """A compiled function that knows a call of the program that it used last."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._examples: weakref.WeakKeyDictionary[CapturedProgram, Example] = weakref.WeakKeyDictionary()

    def _added(
        self, program: CapturedProgram, misses: list[Miss], args: Arguments, kwargs: Keywords, seconds: float
    ) -> None:
        super()._added(program, misses, args, kwargs, seconds)
        # Without their histories, so that the example keeps no tape alive.
        example = Example(args, kwargs)
        self._examples[program] = map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), example)

    def latest_example(self) -> Example | None:
        """The call from which the program used last was captured, if there is a program."""
        return self._examples.get(self._programs[0]) if self._programs else None
