"""How a saved program's arguments and results are nested: as JSON, and as the objects of a call.

A description is `["tuple" | "list", items...]`, `["dict", [key, item]...]`, `["named_tuple" | "record", name,
[field, item]...]`, `["jagged", axes, depths, parts...]`, `["constant", value]`, or a leaf `[kind, position]`.
"""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pliant.capture.structures import is_container, leaves, take_apart
from pliant.core.tensor import Tensor
from pliant.graph.saved.encoding import decode_constant, encode_constant, unknown
from pliant.jagged.tensor import JaggedTensor, Structure

_LEAVES = ("tensor", "input", "int", "float")


def describe(value: Any, label: str, leaf: Callable[[Any, str], list[Any] | None]) -> list[Any]:
    """The description of `value`. `leaf` gives that of what changes from call to call, and `None` for a constant."""
    if isinstance(value, JaggedTensor):
        parts, structure = value._flatten()
        names = [f"{label}.values()", *[f"{label}.offsets()"] * (len(parts) - 1)]
        return ["jagged", list(structure.axes), list(structure.origin_depths), *map(leaf, parts, names)]
    if isinstance(value, Tensor) and value._is_wrapper:
        raise TypeError(f"{label} is sparse; use its indices and values, and make the tensor inside the function")
    if not is_container(value):
        return leaf(value, label) or ["constant", _constant(value, label)]
    layout, items = take_apart(value)
    if any(isinstance(leaf, Tensor) for leaf in leaves(items[len(layout.keys) :])):
        raise TypeError(f"{label} is a {layout.kind.__name__} that has tensors among its attributes")
    items = [describe(item, label + layout.label(key), leaf) for key, item in zip(layout.keys, items)]
    if isinstance(value, dict):
        return ["dict", *([_constant(key, f"a key of {label}"), item] for key, item in zip(layout.keys, items))]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["named_tuple", layout.kind.__name__, *map(list, zip(value._fields, items))]
    if isinstance(value, tuple | list):
        return ["tuple" if isinstance(value, tuple) else "list", *items]
    return ["record", layout.kind.__name__, *map(list, zip(layout.keys, items))]


def _constant(value: Any, label: str) -> Any:
    try:
        return encode_constant(value)
    except TypeError as error:
        raise TypeError(f"{label} is {error}, and not a tensor, a number, a string or a container of them") from None


def leaves_of(description: Any) -> Iterator[tuple[str, Any]]:
    """The kind and position of each leaf. It raises unless the description is valid."""
    match description:
        case [str(kind), int(position)] if kind in _LEAVES:
            yield kind, position
        case ["constant", value]:
            decode_constant(value)
        case ["tuple" | "list", *items]:
            for item in items:
                yield from leaves_of(item)
        case ["dict", *pairs]:
            for key, item in pairs:
                decode_constant(key)
                yield from leaves_of(item)
        case ["named_tuple" | "record", str(), *pairs] if all(isinstance(field, str) for field, _ in pairs):
            for _, item in pairs:
                yield from leaves_of(item)
        case ["jagged", [*axes], [*depths], *parts] if _is_jagged(axes, depths, parts):
            for part in parts:
                yield from leaves_of(part)
        case _:
            raise unknown("description of arguments or results", description)


def _is_jagged(axes: list[Any], depths: list[Any], parts: list[Any]) -> bool:
    shown = [axis for axis in axes if axis is not None]
    return (
        len(axes) == len(parts) == len(depths) + 1
        and all(type(axis) is int and 0 <= axis < 64 for axis in shown)
        and len(set(shown)) == len(shown)
        and all(type(origin) is int and 1 <= origin <= depth for depth, origin in enumerate(depths, 1))
        and all(part[0] in ("tensor", "input") for part in parts)
    )


def build(description: Any, leaf: Callable[[str, int], Any]) -> Any:
    """The value that a valid description stands for. A dataclass comes back as a namespace."""
    match description:
        case ["constant", value]:
            return decode_constant(value)
        case ["tuple" | "list" as kind, *items]:
            return (tuple if kind == "tuple" else list)(build(item, leaf) for item in items)
        case ["dict", *pairs]:
            return {decode_constant(key): build(item, leaf) for key, item in pairs}
        case ["named_tuple", name, *pairs]:
            return _named_tuple(name, *(field for field, _ in pairs))(*(build(item, leaf) for _, item in pairs))
        case ["record", _, *pairs]:
            return types.SimpleNamespace(**{field: build(item, leaf) for field, item in pairs})
        case ["jagged", axes, depths, *parts]:
            return Structure(tuple(axes), tuple(depths)).unflatten([build(part, leaf) for part in parts])
    return leaf(*description)


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, *fields: str) -> Any:
    # `namedtuple` accepts nothing but identifiers.
    return collections.namedtuple(name if name.isidentifier() else "Result", fields, rename=True)


def take(description: Any, value: Any, label: str) -> Iterator[tuple[str, int, Any, str]]:
    """The kind, position, value and label of each leaf of an argument. It raises unless the argument is nested so."""
    expected = None
    match description:
        case ["constant", entry]:
            known = decode_constant(entry)
            if type(value) is not type(known) or repr(value) != repr(known):
                expected = repr(known)
        case ["tuple" | "list", *items]:
            if not isinstance(value, tuple | list) or len(value) != len(items):
                expected = f"a sequence of {len(items)} items"
            for position, item in enumerate(() if expected else items):
                yield from take(item, value[position], f"{label}[{position}]")
        case ["dict", *pairs]:
            entries = {decode_constant(key): item for key, item in pairs}
            if not isinstance(value, Mapping) or set(value) != set(entries):
                expected = f"a dict with the keys {list(entries)}"
            for key, item in () if expected else entries.items():
                yield from take(item, value[key], f"{label}[{key!r}]")
        case ["named_tuple", _, *pairs] if type(value) is tuple:
            yield from take(["tuple", *(item for _, item in pairs)], value, label)
        case ["named_tuple" | "record", _, *pairs]:
            fields = _fields_of(value)
            if fields.keys() != {field for field, _ in pairs}:
                expected = f"a dataclass, named tuple or namespace with the fields {[field for field, _ in pairs]}"
            for field, item in () if expected else pairs:
                yield from take(item, fields[field], f"{label}.{field}")
        case ["jagged", axes, depths, *parts]:
            tensors, structure = value._flatten() if isinstance(value, JaggedTensor) else ([], None)
            if structure != Structure(tuple(axes), tuple(depths)):
                expected = f"a jagged tensor with its batch and jagged dimensions at {tuple(axes)}"
            for position, part in enumerate(() if expected else parts):
                yield from take(part, tensors[position], f"{label}.{'offsets' if position else 'values'}()")
        case [kind, position]:
            yield kind, position, value, label
    if expected:
        raise misfit(label, expected, value)


def _fields_of(value: Any) -> dict[str, Any]:
    """Only what a container holds, so that a name from a file reaches no other attribute."""
    if not is_container(value) or isinstance(value, dict):
        return {}
    layout, items = take_apart(value)
    return dict(zip(getattr(value, "_fields", layout.keys), items))


def misfit(label: str, expected: str, value: Any) -> RuntimeError:
    """The error for a call that is not like the one that was saved."""
    if isinstance(value, Tensor):
        found = f"a {'jagged' if value._is_wrapper else 'dense'} {value.dtype.name} tensor of {value.ndim} dimensions"
    elif value is None or type(value) in (bool, str):
        found = repr(value)
    else:
        # A number that was passed to a compiled module is symbolic here, but has the `__class__` that it had outside.
        found = f"of type {value.__class__.__name__}"
    return RuntimeError(
        f"the loaded program expects {label} to be {expected}, but it is {found}; convert it, or save the program "
        "again with such an example"
    )
