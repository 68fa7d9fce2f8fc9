"""Run a scheduler's step, which is Python code that changes a few numbers, as one node of a compiled program.

A schedule is any Python function of the step count: it branches, and calls `math`. Tracing it would freeze the count
and compile again for every step. So the trace only gathers the numbers that the code may change, and the program calls
back into Python with their values. The results are assigned as any other state is, so that later code in the same
step sees them, and a call that raises changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import pliant
from pliant.core import dtypes
from pliant.core.primitive import Primitive
from pliant.core.state import setting
from pliant.core.tensor import Tensor
from pliant.core.watching import Watched

Table = dict[str, Any]


def _is_numeric(value: Any, kinds: Any = int | float) -> bool:
    if type(value) in (tuple, list):
        return bool(value) and all(_is_numeric(item, kinds) for item in value)
    return isinstance(value, kinds) and not isinstance(value, bool)


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if type(value) in (tuple, list) else [value]


def _form(value: Any) -> Any:
    """`value` with each number replaced by its type."""
    if type(value) in (tuple, list):
        return type(value)(map(_form, value))
    return int if isinstance(value, int) else float


def _filled(form: Any, take: Callable[[type], Any]) -> Any:
    """The value of this form whose numbers `take` gives, in order."""
    return take(form) if isinstance(form, type) else type(form)(_filled(item, take) for item in form)


def assign(table: Table, key: str, value: Any) -> None:
    """Set a hyperparameter. One that is a tensor is written in place."""
    if isinstance(table.get(key), Tensor):
        table[key].fill_(value)
    else:
        table[key] = value


@dataclass(frozen=True, eq=False)
class _Transition:
    """`function`, as a pure map from some entries of `tables`, and its arguments, to those entries' new numbers."""

    function: Callable[..., None]
    tables: list[Table]
    places: list[tuple[Table, str]]
    forms: list[Any]  # of each place, and then of each argument

    def __call__(self, numbers: Iterator[float]) -> list[float]:
        values = _filled(self.forms, lambda kind: kind(next(numbers)))
        originals = [dict(table) for table in self.tables]
        try:
            for (table, key), value in zip(self.places, values):
                table[key] = value
            before = [dict(table) for table in self.tables]
            with setting(interpreter=None, watcher=None):
                self.function(*values[len(self.places) :])
            return self._collect(before)
        finally:
            for table, original in zip(self.tables, originals):
                for key in table.keys() - original.keys():
                    del table[key]
                table.update(original)

    def _collect(self, before: list[Table]) -> list[float]:
        carried = {(id(table), key): form for (table, key), form in zip(self.places, self.forms)}
        for table, old in zip(self.tables, before):
            for key, value in table.items():
                form = carried.get((id(table), key))
                if not (_fits(value, form) if form else key in old and value is old[key]):
                    raise RuntimeError(
                        "scheduler.step: inside a compiled function it may only change numbers, and an int must stay "
                        f"an int, but {key!r} became {value!r}; call it outside the function"
                    )
        return _leaves([table[key] for table, key in self.places])

    def __repr__(self) -> str:
        return self.function.__qualname__


def _fits(value: Any, form: Any) -> bool:
    if type(form) in (tuple, list):
        return type(value) in (tuple, list) and len(value) == len(form) and all(map(_fits, value, form))
    return isinstance(value, form | int)


class HostStep(Primitive):
    """The first `count` numbers of a vector, after `transition` has advanced them."""

    is_differentiable = False

    def infer(self, numbers: Any, *, transition: _Transition, count: int) -> Any:
        return numbers._replace(shape=(count,))

    def evaluate(self, numbers: np.ndarray, *, transition: _Transition, count: int) -> np.ndarray:
        return np.array(transition(iter(numbers.tolist())), np.float64)


host_step = HostStep("host_step")


def record(function: Callable[..., None], args: Sequence[Any], owners: Sequence[Watched], groups: list[Table]) -> None:
    """Trace `function(*args)`, which changes numeric attributes of `owners` and the floats of parameter `groups`."""
    attributes = [(owner, name) for owner in owners for name, value in vars(owner).items() if _is_numeric(value)]
    entries = [(group, key) for group in groups for key in group if key == "lr" or _is_numeric(group[key], float)]
    # Through `getattr`, so that the trace sees each read and makes the number a run-time value.
    values = [*(getattr(owner, name) for owner, name in attributes), *(group[key] for group, key in entries)]
    forms = _form([*values, *args])
    places = [*((vars(owner), name) for owner, name in attributes), *entries]
    transition = _Transition(function, [*map(vars, owners), *groups], places, forms)
    numbers = pliant.stack(
        [pliant.tensor(leaf, dtype=dtypes.float64).reshape(()) for leaf in _leaves([*values, *args])]
    )
    results = iter(host_step(numbers, transition=transition, count=len(_leaves(values))))
    news = _filled(forms[: len(values)], lambda kind: next(results).to(kind).item())
    for (owner, name), new in zip(attributes, news):
        setattr(owner, name, new)
    for (group, key), new in zip(entries, news[len(attributes) :]):
        assign(group, key, new)
