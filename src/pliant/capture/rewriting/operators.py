"""Subscripts and comparisons in rewritten code, for the operands that Python's own would freeze."""

from __future__ import annotations

import functools
import operator
from typing import Any

from pliant.capture.region_values import can_capture
from pliant.capture.rewriting import lists
from pliant.capture.rewriting.branches import choose
from pliant.capture.rewriting.iterables import Range, Steps
from pliant.capture.rewriting.lists import Run, as_one_run, expand, has_run
from pliant.capture.rewriting.replacements import plain
from pliant.core.tensor import Tensor
from pliant.primitives.creation import iota
from pliant.sizes import SymInt, is_symbolic, sym_not


def indexable(value: Any) -> Any:
    """What to subscript in place of `value`."""
    if isinstance(value, Tensor) and can_capture():
        return _TensorSubscripts(value)
    return _ListSubscripts(value) if has_run(value) else value


class _TensorSubscripts:
    """Lets a range or a list of unknown length index a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __getitem__(self, key: Any) -> Any:
        return self.tensor[_as_index(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tensor[_as_index(key)] = plain(value)


def _as_index(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_as_index, key))
    if isinstance(key, Range):
        return iota(length=key.length) * key.step + key.start
    run = as_one_run(key) if has_run(key) else None
    return run.tensors[0] if run is not None and run.tensors[0].ndim == 1 else plain(key)


class _ListSubscripts:
    """Subscripts a list of unknown length."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items
        self._runs = [position for position, item in enumerate(items) if isinstance(item, Run)]

    def _is_clear_of_runs(self, index: Any, is_bound: bool = False) -> bool:
        """Whether `index`, or a slice's bound, means the same with the runs as with their items."""
        return type(index) is int and self._runs[-1] - len(self.items) < index < self._runs[0] + is_bound

    def __getitem__(self, key: Any) -> Any:
        items, last = self.items, self.items[-1]
        if isinstance(key, slice):
            if key.start is None and key.stop is None and type(key.step) is int and key.step == -1:
                return lists.reverse(items)
            if key.step is None and all(x is None or self._is_clear_of_runs(x, True) for x in (key.start, key.stop)):
                return items[key]
        elif self._is_clear_of_runs(key):
            return items[key]
        elif type(key) is int and key == -1 and len(items) > 1 and last.axis is None:
            return choose(last.count > 0, lambda: last.item(-1), lambda: indexable(items[:-1])[-1])
        run = as_one_run(items) if isinstance(key, int | slice) else None
        if run is None or (isinstance(key, slice) and key.step is not None):
            return expand(items)[key]
        return [run.holding([run.tensors[0][key]])] if isinstance(key, slice) else Steps(run.count, run.item)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        (self.items if self._is_clear_of_runs(key) else expand(self.items))[key] = value

    def __delitem__(self, key: Any) -> None:
        del expand(self.items)[key]


def _are_shapes(*values: Any) -> bool:
    """Whether `values` are sequences of ints, of one type, and some size in them is symbolic."""
    if not any(all(isinstance(value, kind) for value in values) for kind in (tuple, list)):
        return False
    sizes = [size for value in values for size in value]
    return all(type(size) in (int, SymInt) for size in sizes) and any(map(is_symbolic, sizes))


def equal(left: Any, right: Any) -> Any:
    """`left == right`."""
    if not _are_shapes(left, right):
        return plain(left) == plain(right)
    return len(left) == len(right) and functools.reduce(operator.and_, map(operator.eq, left, right))


def not_equal(left: Any, right: Any) -> Any:
    """`left != right`."""
    return sym_not(equal(left, right)) if _are_shapes(left, right) else plain(left) != plain(right)


def is_in(item: Any, container: Any) -> Any:
    """`item in container`."""
    if type(container) in (tuple, list, set, frozenset) and container and _are_shapes((item,), tuple(container)):
        return functools.reduce(operator.or_, (item == other for other in container))
    return item in plain(container)


def is_not_in(item: Any, container: Any) -> Any:
    """`item not in container`."""
    return sym_not(is_in(item, container))
