"""A graph as JSON, and back. docs/saving.md describes the format, which every later release must read.

Decoding checks only what it needs to build the objects. Nothing may run a decoded graph before `securing.secured` has.
"""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from pliant.core import dtypes
from pliant.core.location import Location
from pliant.core.primitive import Primitive
from pliant.graph.ir import Graph, Node, Value, shapes_of, sizes_in
from pliant.graph.verify import MalformedGraph
from pliant.sizes.expression import (
    Atom,
    Binary,
    Expression,
    Extent,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    Symbol,
    atoms_of,
    from_terms,
    oldest_first,
    terms_of,
)

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"
_Item = TypeVar("_Item")

_ERRORS: dict[str, type[Exception]] = {
    name: getattr(builtins, name)
    for name in (
        *("ArithmeticError", "AssertionError", "Exception", "FloatingPointError", "IndexError", "KeyError"),
        *("LookupError", "NotImplementedError", "OverflowError", "RuntimeError", "TypeError", "ValueError"),
        "ZeroDivisionError",
    )
}
_BINARIES: dict[str, type[Binary]] = {"quotient": Quotient, "remainder": Remainder, "min": Minimum, "max": Maximum}
_BINARY_NAMES: dict[type, str] = {kind: name for name, kind in _BINARIES.items()}

# A few entries that each mention the one before twice would otherwise take for ever to evaluate.
_MOST_ATOMS_IN_A_SIZE = 100_000
_HIGHEST_DEGREE = 64
_HIGHEST_RANK = 64
_DEEPEST_REGION = 32


def encode_constant(value: object) -> Json:
    """The JSON for `None`, a number, a string or a dtype. Anything else raises `TypeError`."""
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if value is None or type(value) is bool or type(value) is int or type(value) is str:
        return value
    if type(value) is float:
        return ["float", value.hex()]
    if type(value) is complex:
        return ["complex", value.real.hex(), value.imag.hex()]
    if isinstance(value, dtypes.DType):
        return ["dtype", value.name]
    raise TypeError(f"a {type(value).__name__}")


def decode_constant(entry: object) -> Any:
    """The inverse of `encode_constant`."""
    match entry:
        case None | int() | str():
            return entry
        case ["float", str(digits)]:
            return float.fromhex(digits)
        case ["complex", str(real), str(imaginary)]:
            return complex(float.fromhex(real), float.fromhex(imaginary))
        case ["dtype", str(name)] if name in dtypes.BY_NAME:
            return dtypes.BY_NAME[name]
    raise unknown("constant", entry)


def unknown(kind: str, entry: object) -> MalformedGraph:
    """The error for JSON that is not what should stand in its place."""
    return MalformedGraph(f"{entry!r:.80} is not a valid {kind}")


def pick(items: Sequence[_Item], position: object) -> _Item:
    """The item to which a file refers by its position."""
    if type(position) is not int or not 0 <= position < len(items):
        raise unknown(f"reference to one of {len(items)} entries", position)
    return items[position]


def encode_graph(graph: Graph, store: Callable[[np.ndarray], str]) -> dict[str, Json]:
    """The JSON for `graph`. `store` keeps an array elsewhere and gives its name."""
    encoder = _Encoder(graph, store)
    return {"atoms": list(map(encoder.atom, encoder.atoms)), **encoder.graph(graph)}


def decode_graph(entry: Any, fetch: Callable[[str], np.ndarray]) -> Graph:
    """The inverse of `encode_graph`. The primitives that it names must have been imported."""
    decoder = _Decoder(fetch)
    for atom in entry["atoms"]:
        decoder.add_atom(atom)
    return decoder.graph(entry)


def _is_in_format(name: str) -> bool:
    """Whether a file may name this primitive: its calls can be checked, and concern no other process."""
    primitive = Primitive.registry.get(name)
    return primitive is not None and primitive.signature is not None and not primitive.is_collective


def _sizes_of(graph: Graph) -> Iterator[Expression]:
    yield from sizes_in((*graph.size_inputs, *shapes_of(graph.inputs)))
    for node in graph.nodes:
        yield from (*node.sizes(), *node.defines)
        for region in node.regions():
            yield from _sizes_of(region)


def _parts_of(atom: Atom) -> tuple[Extent | None, Extent | None]:
    if isinstance(atom, Binary):
        return atom.left, atom.right
    assert isinstance(atom, Symbol)
    return atom.lower, atom.upper


class _Encoder:
    def __init__(self, graph: Graph, store: Callable[[np.ndarray], str]) -> None:
        self.store = store
        found: set[Atom] = set()
        pending = list(set(_sizes_of(graph)))
        while pending:
            for atom in set(atoms_of(pending.pop())) - found:
                found.add(atom)
                pending += sizes_in(_parts_of(atom))
        # Canonical forms depend on the atoms' ages, so they are made again in the same order.
        self.atoms = {atom: position for position, atom in enumerate(oldest_first(found))}

    def atom(self, atom: Atom) -> list[Json]:
        parts = map(self.param, _parts_of(atom))
        return ["symbol", *parts, atom.from_data] if isinstance(atom, Symbol) else [_BINARY_NAMES[type(atom)], *parts]

    def graph(self, graph: Graph) -> dict[str, Json]:
        values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        numbers = {value: position for position, value in enumerate(values)}
        return {
            "inputs": list(map(self.value, graph.inputs)),
            "size_inputs": [self.atoms[symbol] for symbol in graph.size_inputs],
            "nodes": [self.node(node, numbers) for node in graph.nodes],
            "outputs": [numbers[value] for value in graph.outputs],
        }

    def value(self, value: Value) -> list[Json]:
        return [value.dtype.name, *map(self.param, value.shape)]

    def node(self, node: Node, numbers: dict[Value, int]) -> dict[str, Json]:
        name, params = node.primitive.name, {}
        for key, param in node.params.items():
            try:
                params[key] = self.param(_printable(param) if key == "values" else param)
            except TypeError as error:
                raise TypeError(f"the parameter {key!r} of {name}, at {node.location}, is {error}") from None
        if not _is_in_format(name):
            raise TypeError(f"{name}, at {node.location}, is not one of the format's primitives")
        return {
            "op": name,
            "inputs": [numbers[value] for value in node.inputs],
            "params": params,
            "outputs": list(map(self.value, node.outputs)),
            "defines": [self.atoms[symbol] for symbol in node.defines],
            "grad": node.grad_enabled,
            "at": [os.path.basename(node.location.file), node.location.line],
        }

    def param(self, param: object) -> Json:
        if isinstance(param, Expression):
            return ["size", *([factor, *(self.atoms[atom] for atom in atoms)] for atoms, factor in param.terms)]
        if isinstance(param, tuple | list):
            return ["tuple", *map(self.param, param)]
        if isinstance(param, np.ndarray):
            return ["array", self.store(param)]
        if isinstance(param, Graph):
            return ["graph", self.graph(param)]
        if isinstance(param, type) and issubclass(param, Exception):
            return ["error", next(base.__name__ for base in param.__mro__ if _ERRORS.get(base.__name__) is base)]
        return encode_constant(param)


def _printable(value: object) -> object:
    """What a message shows, with objects replaced by their text."""
    if isinstance(value, tuple):
        return tuple(map(_printable, value))
    return value if isinstance(value, Expression) or type(value) in (bool, int, float) else str(value)


class _Decoder:
    def __init__(self, fetch: Callable[[str], np.ndarray]) -> None:
        self.fetch = fetch
        self.atoms: list[Atom] = []
        self.weights: dict[Atom, int] = {}
        self.depth = 0

    def add_atom(self, entry: object) -> None:
        atom: Any
        match entry:
            case ["symbol", lower, upper, bool(from_data)]:
                lower, upper = (None if bound is None else self.size(bound) for bound in (lower, upper))
                # Names reach generated code, so none comes from the file.
                atom = Symbol(f"{'u' if from_data else 's'}{len(self.atoms)}", lower, upper, from_data)
            case [str(kind), left, right] if kind in _BINARIES:
                atom = _BINARIES[kind].of(self.size(left), self.size(right))
            case _:
                raise unknown("atom", entry)
        self.weights[atom] = 1 if isinstance(atom, Symbol) else 1 + self.weight(atom.left) + self.weight(atom.right)
        self.atoms.append(atom)

    def weight(self, size: Extent) -> int:
        return sum(self.weights[atom] for atoms, _ in terms_of(size) for atom in atoms)

    def size(self, entry: object) -> Extent:
        match entry:
            case int() if type(entry) is int and -(2**63) <= entry < 2**63:
                return entry
            case ["size", *terms]:
                size = from_terms(map(self.term, terms))
                if self.weight(size) > _MOST_ATOMS_IN_A_SIZE:
                    raise MalformedGraph(f"a size has more than {_MOST_ATOMS_IN_A_SIZE} parts")
                return size
        raise unknown("size", entry)

    def term(self, entry: object) -> tuple[tuple[Atom, ...], int]:
        match entry:
            case [int(factor), *positions] if abs(factor) <= 2**64 and len(positions) <= _HIGHEST_DEGREE:
                atoms = oldest_first(pick(self.atoms, position) for position in positions)
                return tuple(atoms), int(factor)
        raise unknown("term", entry)

    def symbol(self, position: object) -> Symbol:
        if not isinstance(atom := pick(self.atoms, position), Symbol):
            raise unknown("symbol", atom)
        return atom

    def graph(self, entry: object) -> Graph:
        match entry:
            case {"inputs": [*inputs], "size_inputs": [*symbols], "nodes": [*nodes], "outputs": [*outputs]}:
                graph = Graph(list(map(self.value, inputs)), list(map(self.symbol, symbols)))
                values = list(graph.inputs)
                for node in nodes:
                    graph.nodes.append(self.node(node, values))
                    values += graph.nodes[-1].outputs
                graph.outputs = [pick(values, position) for position in outputs]
                return graph
        raise unknown("graph", entry)

    def value(self, entry: object) -> Value:
        match entry:
            case [str(dtype), *shape] if dtype in dtypes.BY_NAME and len(shape) <= _HIGHEST_RANK:
                return Value(tuple(map(self.size, shape)), dtypes.BY_NAME[dtype])
        raise unknown("tensor type", entry)

    def node(self, entry: object, values: list[Value]) -> Node:
        match entry:
            case {
                "op": str(name),
                "inputs": [*inputs],
                "params": dict(params),
                "outputs": [*outputs],
                "defines": [*defines],
                "grad": bool(grad_enabled),
                "at": [str(file), int(line)],
            }:
                if not _is_in_format(name):
                    raise MalformedGraph(f"it uses the primitive {name!r:.60}, which this release does not have")
                return Node(
                    Primitive.registry[name],
                    tuple(pick(values, position) for position in inputs),
                    {key: self.param(param) for key, param in params.items()},
                    tuple(map(self.value, outputs)),
                    tuple(map(self.symbol, defines)),
                    grad_enabled,
                    Location("".join(filter(str.isprintable, file[:255])), line),
                )
        raise unknown("node", entry)

    def param(self, entry: object) -> object:
        match entry:
            case ["size", *_]:
                return self.size(entry)
            case ["tuple", *items]:
                return tuple(map(self.param, items))
            case ["array", str(name)]:
                return self.fetch(name)
            case ["error", str(name)] if name in _ERRORS:
                return _ERRORS[name]
            case ["graph", region] if self.depth < _DEEPEST_REGION:
                self.depth += 1
                graph = self.graph(region)
                self.depth -= 1
                return graph
        return decode_constant(entry)
