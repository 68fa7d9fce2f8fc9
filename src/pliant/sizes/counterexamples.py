"""Show that a size can be negative, by trying it at many points at once.

Most questions that reach the prover have no proof, and a search learns that only by using up its steps. A point that
keeps every bound and fact that the search could meet, and makes the size negative, shows it at once. So the choice of
points changes how long an answer takes, and never the answer.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

import numpy as np

from pliant.sizes.expression import Atom, Binary, Extent, Maximum, Minimum, Quotient, Symbol, atoms_of, terms_of

_POINTS = 256
# Small values meet the equalities among facts often, and the edge cases of minima and maxima.
_VALUES = (-3, -1, 0, 0, 1, 1, 1, 2, 2, 3, 4, 5, 7, 9, 16, 33)
# With a larger constant a value might not fit 64 bits.
_LARGEST_FACTOR = 2**31

_atom_values: WeakKeyDictionary[Atom, np.ndarray] = WeakKeyDictionary()


class _TooLarge(Exception):
    pass


class Points:
    """The points that are possible under some facts. `facts_about` gives those whose youngest atom is the one given."""

    def __init__(self, facts_about: Callable[[Atom], Iterable[Extent]]) -> None:
        self._facts_about = facts_about
        self._possible: dict[Atom, np.ndarray] = {}

    def refute(self, size: Extent) -> bool:
        """Whether `size` is negative at a possible point."""
        try:
            return bool(((_values(size) < 0) & self._possible_for(atoms_of(size))).any())
        except _TooLarge:
            return False

    def _possible_for(self, atoms: Iterable[Atom]) -> np.ndarray:
        """Where all holds that is known of `atoms`, and of the older ones to which that leads."""
        possible = np.ones(_POINTS, bool)
        for atom in atoms:
            if atom not in self._possible:
                known = [*self._facts_about(atom), *_own_margins(atom)]
                parts = (atom.left, atom.right) if isinstance(atom, Binary) else ()
                holds = self._possible_for({older for size in (*known, *parts) for older in atoms_of(size)} - {atom})
                for margin in known:
                    holds &= _values(margin) >= 0
                self._possible[atom] = holds
            possible &= self._possible[atom]
        return possible


def _own_margins(atom: Atom) -> list[Extent]:
    if not isinstance(atom, Symbol):
        return []
    return [(atom - bound) * sign for bound, sign in ((atom.lower, 1), (atom.upper, -1)) if bound is not None]


def _values(size: Extent) -> np.ndarray:
    total = np.zeros(_POINTS, np.int64)
    for monomial, factor in terms_of(size):
        if abs(factor) > _LARGEST_FACTOR:
            raise _TooLarge
        term: int | np.ndarray = factor
        for atom in monomial:
            if (values := _atom_values.get(atom)) is None:
                values = _atom_values.setdefault(atom, _values_of_atom(atom))
            term = term * values
        total += term
    return total


def _values_of_atom(atom: Atom) -> np.ndarray:
    if isinstance(atom, Binary):
        left, right = _values(atom.left), _values(atom.right)
        if isinstance(atom, Minimum | Maximum):
            return np.minimum(left, right) if isinstance(atom, Minimum) else np.maximum(left, right)
        quotient = np.floor_divide(left, right, out=np.zeros_like(left), where=right != 0)
        return quotient if isinstance(atom, Quotient) else left - quotient * right
    values = np.array(random.Random(atom.order).choices(_VALUES, k=_POINTS), np.int64)
    if isinstance(atom, Symbol):
        values = values if atom.lower is None else _values(atom.lower) + abs(values)
        values = values if atom.upper is None else np.minimum(values, _values(atom.upper))
    return values
