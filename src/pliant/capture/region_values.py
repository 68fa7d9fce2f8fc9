"""How Python values cross the border of a region: containers are taken apart, and numbers travel as 0-d tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pliant.autograd.regions import Branches
from pliant.capture.structures import Layout, is_container, is_same, map_leaves, take_apart
from pliant.core import dtypes
from pliant.core.number import SymFloat, read_number
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.graph.region_tracer import CaptureError, Region
from pliant.ops.promotion import as_tensor_of
from pliant.primitives.creation import full
from pliant.primitives.views import reshape
from pliant.sizes import SymBool, SymInt, require, sym_ite, sym_max, sym_not
from pliant.sizes.symbolic import unwrap, wrap

# From narrow to wide. A variable that holds two of these at different times is carried as the wider.
_NUMBER_DTYPES = {bool: dtypes.bool, int: dtypes.int64, float: dtypes.float64}
_KINDS = (*_NUMBER_DTYPES, Tensor)


class _Nothing:
    def __repr__(self) -> str:
        return "nothing"


# The value of a variable that will not be read on this path. It joins with any other.
NOTHING: Any = _Nothing()


def can_capture() -> bool:
    """Whether control flow becomes part of a graph. In eager and lazy mode Python decides it."""
    return state.interpreter is not None and not state.interpreter.keeps_tape


def truth(value: Any) -> Any:
    """`bool(value)`, as a plain or a symbolic bool."""
    if not can_capture():
        return bool(value)
    if isinstance(value, Tensor):
        dense = value._unwrap()
        template = "the truth of a tensor of shape {} is ambiguous; it must have one element, so use any() or all()"
        require(dense.shape.numel() == 1, template, tuple(dense.shape))
        return read_number(reshape(dense if dense.dtype is dtypes.bool else dense != 0, shape=()))
    if isinstance(value, SymBool):
        return value.for_branch()
    return truth(value != 0) if isinstance(value, SymInt | SymFloat) else bool(value)


def kind_of(value: Any) -> type | None:
    """`Tensor`, `bool`, `int` or `float` for a value that a graph can compute, else `None`."""
    return Tensor if isinstance(value, Tensor) else value.__class__ if value.__class__ in _NUMBER_DTYPES else None


def summary(value: Any) -> str:
    """A value, for an error message."""
    if isinstance(value, Tensor):
        return f"a {value.dtype.name} tensor of rank {value.ndim}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return f"a value of type {value.__class__.__name__}" if kind_of(value) or opened(value) else repr(value)[:40]


def opened(value: Any) -> tuple[Layout, list[Any]] | None:
    """The layout and the parts of a container, or `None` for anything else."""
    return take_apart(value) if is_container(value) else None


def rebuilt(container: Any, parts: list[Any]) -> Any:
    """`container` itself if it holds `parts`, else one of the same layout that does."""
    layout, old_parts = take_apart(container)
    return container if all(map(is_same, old_parts, parts)) else layout.build(parts)


def leaves_of(value: Any, like: Any, name: str) -> list[Any]:
    """The innermost parts of `value`, a loop's variable, at the places where `like`, its first value, has leaves."""
    if (expected := opened(like)) is None:
        return [value]
    if value is NOTHING:
        return [leaf for part in expected[1] for leaf in leaves_of(NOTHING, part, name)]
    if (found := opened(value)) is None or found[0] != expected[0]:
        raise ChangesType(name, like, value)
    return [leaf for part, part_like in zip(found[1], expected[1]) for leaf in leaves_of(part, part_like, name)]


def with_leaves(like: Any, leaves: Iterator[Any]) -> Any:
    """`like`, with the next of `leaves` in the place of each of its own."""
    return map_leaves(lambda _: next(leaves), like)


class ChangesType(CaptureError):
    """A step of a loop leaves in a variable something that cannot take the place of what it found there."""

    def __init__(self, name: str, before: Any, after: Any) -> None:
        super().__init__(
            f"{name} is {summary(before)} before a step of the loop and {summary(after)} after it; "
            "a loop can carry tensors and numbers, each with one dtype and rank, so start it as it will go on"
        )


def wider(left: Any, right: Any) -> Any:
    """That one of two values to whose type both can be converted, or `None` if there is none."""
    if kind_of(left) is None or kind_of(right) is None:
        return None
    narrow, wide = sorted((right, left), key=lambda value: _KINDS.index(kind_of(value)))
    if isinstance(narrow, Tensor):
        return (
            wide
            if (narrow.dtype, narrow.ndim, narrow._is_wrapper) == (wide.dtype, wide.ndim, wide._is_wrapper)
            else None
        )
    if isinstance(wide, Tensor):
        return wide if wide.ndim == 0 and _NUMBER_DTYPES[narrow.__class__].kind <= wide.dtype.kind else None
    return wide


def to_tensor(value: Any, like: Any) -> Tensor:
    """`value` as the dense tensor that stands for something of the type of `like`."""
    if isinstance(value, Tensor):
        return like._align(value) if like._is_wrapper else value
    return as_tensor_of(value, like.dtype if isinstance(like, Tensor) else _NUMBER_DTYPES[like.__class__])


def from_tensor(tensor: Tensor, like: Any) -> Any:
    """The inverse of `to_tensor`."""
    return like._rewrap(tensor) if isinstance(like, Tensor) else read_number(tensor)


def placeholder(like: Tensor, region: Region) -> Tensor:
    """Something of the dtype and rank of a tensor from `region`, for a path on which it will not be read."""
    shape = tuple(sym_max(wrap(size), 0) if region.is_outer(size) else 0 for size in like._data.shape)
    return full(shape=shape, value=0, dtype=like.dtype)


# Builds a joined value from the results of the branch.
Joined = Callable[[Sequence[Tensor]], Any]


class Join:
    """Pairs up what the two arms of a branch computed, and makes the branch yield whatever differs."""

    def __init__(self, branches: Branches) -> None:
        self.branches = branches
        self._outputs: tuple[list[Tensor], list[Tensor]] = [], []

    def finish(self) -> list[Tensor]:
        """Record the branch. Its results are what each `Joined` takes."""
        return self.branches.finish(*self._outputs)

    def tensors(self, if_true: Tensor, if_false: Tensor) -> int:
        """Add a result, and return its position."""
        self._outputs[0].append(if_true)
        self._outputs[1].append(if_false)
        return len(self._outputs[0]) - 1

    def values(self, left: Any, right: Any, name: str) -> Joined:
        """Join what `name` is in the first arm with what it is in the second."""
        if is_same(left, right):
            return lambda results: left
        known = right if left is NOTHING else left
        if (apart := opened(known)) is not None:
            pairs = [(apart[0], [NOTHING] * len(apart[1])) if x is NOTHING else opened(x) for x in (left, right)]
            if pairs[0] is not None and pairs[1] is not None and pairs[0][0] == pairs[1][0]:
                parts = [self.values(*pair, name) for pair in zip(pairs[0][1], pairs[1][1])]
                return lambda results: rebuilt(known, [part(results) for part in parts])
        elif left is NOTHING or right is NOTHING:
            return (lambda results: known) if self._is_outer(known) else self._leaves(left, right, known)
        elif (like := wider(left, right)) is not None:
            return self._leaves(left, right, like)
        raise CaptureError(
            f"{name} is {summary(left)} in one arm of a branch and {summary(right)} in the other; "
            "give it the same structure, dtype and rank in both"
        )

    def _is_outer(self, value: Any) -> bool:
        """Whether a leaf means something after the branch."""
        regions = self.branches.regions
        if isinstance(value, SymInt | SymBool):
            size = value.expression if isinstance(value, SymInt) else value.margin
            return all(region.is_outer(size) for region in regions)
        tensor = value.tensor if isinstance(value, SymFloat) else value
        return not isinstance(tensor, Tensor) or not any(region.owns(tensor._unwrap()) for region in regions)

    def _leaves(self, left: Any, right: Any, like: Any) -> Joined:
        condition = self.branches.condition
        if kind_of(like) in (bool, int) and self._is_outer(left) and self._is_outer(right):
            # A choice between sizes stays a size, of which more can be proved than of a result.
            if kind_of(like) is int:
                return lambda results: sym_ite(condition, wrap(unwrap(left)), wrap(unwrap(right)))
            return lambda results: _choose_bool(condition, left, right)
        regions = self.branches.regions
        tensors: list[Any] = [None, None]
        for arm, value in sorted(enumerate((left, right)), key=lambda pair: pair[1] is NOTHING):
            with regions[arm].recording():
                tensors[arm] = (
                    placeholder(tensors[1 - arm], regions[1 - arm]) if value is NOTHING else to_tensor(value, like)
                )
        position = self.tensors(*tensors)
        return lambda results: from_tensor(results[position], like)


def _choose_bool(condition: Any, if_true: Any, if_false: Any) -> Any:
    if if_true is True or if_false is True:
        return (condition | if_false) if if_true is True else (sym_not(condition) | if_true)
    return (condition & if_true) | (sym_not(condition) & if_false)
