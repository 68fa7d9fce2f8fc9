"""The arguments and results of transformed functions: nested tuples, lists, dicts and dataclasses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pliant.capture.structures import is_container, take_apart
from pliant.core.tensor import Tensor


def _entries(container: object) -> dict[object, object]:
    """The items of a container by key, without attributes such as a state dict's metadata."""
    layout, items = take_apart(container)
    return dict(zip(layout.keys, items))


def leaves(tree: object) -> list[object]:
    """Everything in `tree` that is not a container, in order."""
    return [leaf for item in _entries(tree).values() for leaf in leaves(item)] if is_container(tree) else [tree]


def with_leaves(tree: object, replacements: Iterable[object]) -> object:
    """Containers like those of `tree` around other leaves."""
    return _filled(tree, iter(replacements))


def _filled(tree: object, replacements: Iterator[object]) -> object:
    if not is_container(tree):
        return next(replacements)
    layout, items = take_apart(tree)
    count = len(layout.keys)
    return layout.build([*[_filled(item, replacements) for item in items[:count]], *items[count:]])


def spread_over(prefix: object, tree: object) -> list[object] | None:
    """For each leaf of `tree`, the leaf of `prefix` at or above it. `None` if they are nested differently."""
    if not is_container(prefix):
        return [prefix] * len(leaves(tree))
    if not is_container(tree):
        return None
    given, own = _entries(prefix), _entries(tree)
    if given.keys() != own.keys():
        return None
    parts = [spread_over(given[key], item) for key, item in own.items()]
    return None if any(part is None for part in parts) else [leaf for part in parts for leaf in part or ()]


def outline(tree: object) -> object:
    """The nesting of `tree`, for an error message."""
    return with_leaves(tree, ["*"] * len(leaves(tree)))


def tensors_in(op: str, role: str, tree: object) -> list[Tensor]:
    """The leaves of `tree`, which must all be tensors."""
    tensors = []
    for leaf in leaves(tree):
        if not isinstance(leaf, Tensor):
            raise RuntimeError(f"{op}: the {role} must hold only tensors, not a {type(leaf).__name__}")
        tensors.append(leaf)
    return tensors


def matching_tensors(op: str, role: str, tree: object, model: object) -> list[Tensor]:
    """The tensors of `tree` in the order of their counterparts in `model`, which must be nested alike."""
    found = spread_over(tree, model)
    if found is None or spread_over(model, tree) is None:
        raise RuntimeError(f"{op}: the {role} are nested as {outline(tree)}, but must be nested as {outline(model)}")
    return tensors_in(op, role, found)
