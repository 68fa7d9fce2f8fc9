"""Integer polynomials over symbols: the algebra of sizes and of index arithmetic.

Expressions are immutable and interned, so `==` and `hash` are structural and never decide anything about
run-time values. A constant is always a plain `int`. Ints that behave like Python's are in `symbolic.py`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

Extent: TypeAlias = "int | Expression"
Monomial: TypeAlias = "tuple[Atom, ...]"
_AtomKind = TypeVar("_AtomKind", bound="Atom")

_creation_order = itertools.count()
_interned: WeakValueDictionary[object, Expression] = WeakValueDictionary()


class Expression:
    """A sum of terms, each an integer times a product of atoms."""

    __slots__ = ("__weakref__", "known_nonnegative", "symbols", "terms")

    terms: tuple[tuple[Monomial, int], ...]
    symbols: frozenset[Symbol]
    known_nonnegative: bool | None  # the prover's cached answer

    def __add__(self, other: Extent) -> Extent:
        if other == 0:
            return self
        if not isinstance(other, (int, Expression)):
            return NotImplemented
        return _sum(self, other)

    def __mul__(self, other: Extent) -> Extent:
        if other == 1:
            return self
        if not isinstance(other, (int, Expression)):
            return NotImplemented
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __bool__(self) -> bool:
        raise TypeError(f"the size expression {self} has no truth value; use the prover")

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in self.terms:
            parts = [repr(atom) for atom in monomial]
            if abs(factor) != 1 or not parts:
                parts.insert(0, str(abs(factor)))
            text += (" - " if factor < 0 else " + ") + "*".join(parts)
        return text[3:] if text.startswith(" + ") else "-" + text[3:]


class Atom(Expression):
    """A factor that the polynomial treats as opaque. An atom is always younger than the atoms it mentions."""

    __slots__ = ("order",)

    def __init__(self, symbols: Iterable[Symbol]) -> None:
        self.order = next(_creation_order)
        self.terms = (((self,), 1),)
        self.symbols = frozenset(symbols)
        self.known_nonnegative = None

    def rebuild(self, substitute: Callable[[Extent], Extent]) -> Extent:
        """This atom with `substitute` applied to each size inside it."""
        return self


class Symbol(Atom):
    """An unknown integer, with inclusive bounds that hold wherever it is defined. `None` means unbounded."""

    __slots__ = ("from_data", "lower", "name", "upper")

    def __init__(
        self, name: str, lower: Extent | None = 0, upper: Extent | None = None, from_data: bool = False
    ) -> None:
        super().__init__([self])
        self.name = name
        self.lower = lower
        self.upper = upper
        self.from_data = from_data

    def __repr__(self) -> str:
        return self.name


class Binary(Atom):
    """A function of two sizes. Build one with the functions of `arithmetic.py`, which simplify first."""

    __slots__ = ("left", "right")

    template: str

    def __init__(self, left: Extent, right: Extent) -> None:
        super().__init__(symbols_of(left) | symbols_of(right))
        self.left = left
        self.right = right

    @classmethod
    def of(cls, left: Extent, right: Extent) -> Expression:
        """The one atom of this kind with these operands."""
        key = (cls, left, right)
        found = _interned.get(key)
        return _interned.setdefault(key, cls(left, right)) if found is None else found

    def __repr__(self) -> str:
        grouped = self.template.startswith("(")
        operands = (self.left, self.right)
        return self.template.format(*(f"({x})" if grouped and type(x) is Expression else x for x in operands))


class Quotient(Binary):
    """Division that rounds down. Dividing by zero gives zero, so that every expression has a value."""

    __slots__ = ()
    template = "({}//{})"


class Remainder(Binary):
    """What `Quotient` leaves over."""

    __slots__ = ()
    template = "({}%{})"


class Minimum(Binary):
    """The smaller of two sizes."""

    __slots__ = ()
    template = "min({}, {})"


class Maximum(Binary):
    """The larger of two sizes."""

    __slots__ = ()
    template = "max({}, {})"


def _order_of(atom: Atom) -> int:
    return atom.order


def oldest_first(atoms: Iterable[_AtomKind]) -> list[_AtomKind]:
    """`atoms` in the order in which they were made, which is the same in every process."""
    return sorted(atoms, key=_order_of)


def _term_order(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    return -len(term[0]), [atom.order for atom in term[0]]


def terms_of(size: Extent) -> tuple[tuple[Monomial, int], ...]:
    """The terms of a size, constant or not."""
    if isinstance(size, Expression):
        return size.terms
    return (((), size),) if size else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    """The sum of `terms`, in its one canonical form."""
    collected: dict[Monomial, int] = {}
    for monomial, factor in terms:
        collected[monomial] = collected.get(monomial, 0) + factor
    key = tuple(sorted((term for term in collected.items() if term[1]), key=_term_order))
    if not key:
        return 0
    if len(key) == 1:
        monomial, factor = key[0]
        if not monomial:
            return factor
        if len(monomial) == 1 and factor == 1:
            return monomial[0]
    found = _interned.get(key)
    if found is not None:
        return found
    expression = Expression()
    expression.terms = key
    expression.symbols = frozenset().union(*(atom.symbols for monomial, _ in key for atom in monomial))
    expression.known_nonnegative = None
    return _interned.setdefault(key, expression)


# Tracing and lowering repeat the same few sums and products thousands of times.
@functools.lru_cache(maxsize=4096)
def _sum(left: Expression, right: Extent) -> Extent:
    return from_terms((*left.terms, *terms_of(right)))


@functools.lru_cache(maxsize=4096)
def _product(left: Expression, right: Extent) -> Extent:
    return from_terms(
        (tuple(oldest_first(first + second)), first_factor * second_factor)
        for first, first_factor in left.terms
        for second, second_factor in terms_of(right)
    )


def symbols_of(size: Extent) -> frozenset[Symbol]:
    """Every symbol that `size` mentions, at any depth."""
    return size.symbols if isinstance(size, Expression) else frozenset()


@functools.lru_cache(maxsize=4096)
def atoms_of(size: Extent) -> tuple[Atom, ...]:
    """The outermost atoms of `size`, youngest first."""
    return tuple(sorted({atom for monomial, _ in terms_of(size) for atom in monomial}, key=_order_of, reverse=True))


@functools.lru_cache(maxsize=4096)
def mentions(size: Extent, atom: Atom) -> bool:
    """Whether `atom` occurs in `size`, at any depth."""
    if not atom.symbols <= symbols_of(size):
        return False
    if isinstance(atom, Symbol) or atom in atoms_of(size):
        return True
    outer = (each for each in atoms_of(size) if isinstance(each, Binary))
    return any(mentions(operand, atom) for each in outer for operand in (each.left, each.right))


def split_on(size: Extent, atom: Atom) -> tuple[Extent, Extent]:
    """`(coefficient, rest)` such that `size == coefficient * atom + rest`, with no factor of `atom` in `rest`."""
    coefficient, rest = [], []
    for monomial, factor in terms_of(size):
        if atom in monomial:
            position = monomial.index(atom)
            coefficient.append((monomial[:position] + monomial[position + 1 :], factor))
        else:
            rest.append((monomial, factor))
    return from_terms(coefficient), from_terms(rest)


def stride_of(size: Extent, symbol: Symbol) -> Extent | None:
    """How much `size` grows with each step of `symbol`, or `None` if that varies."""
    if symbol not in symbols_of(size):
        return 0
    coefficient, rest = split_on(size, symbol)
    return None if symbol in symbols_of(coefficient) or symbol in symbols_of(rest) else coefficient


def product(sizes: Iterable[Extent]) -> Extent:
    """The number of elements in a shape."""
    return math.prod(sizes)


def map_atoms(size: Extent, replace: Callable[[Atom], Any]) -> Any:
    """Evaluate the polynomial with `replace(atom)` for each atom, in the arithmetic of what that returns."""
    total: Any = 0
    for monomial, factor in terms_of(size):
        term: Any = factor
        for atom in monomial:
            term = replace(atom) * term
        total = term + total
    return total
