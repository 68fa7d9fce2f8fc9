"""Decide whether a size is never negative, by replacing its atoms with their bounds, youngest first.

The prover is sound and incomplete: `True` is a proof, and `False` only means that none was found.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pliant.sizes.expression import (
    Atom,
    Expression,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    Size,
    Symbol,
    atoms_of,
    split_on,
    symbols_of,
)

# Case splits on nested minima and maxima are exponential, so each question gets a fixed number of steps.
_STEP_LIMIT = 400


def is_nonnegative(size: Size, facts: Sequence[Expression] = ()) -> bool:
    """Whether `size >= 0` follows from the symbols' own bounds and from `facts`, each known to be `>= 0`."""
    if isinstance(size, int):
        return size >= 0
    if size.known_nonnegative is None:
        size.known_nonnegative = _Search(()).proves(size)
    if size.known_nonnegative or not facts:
        return size.known_nonnegative
    return _Search(facts).proves(size)


class _Search:
    def __init__(self, facts: Sequence[Expression]) -> None:
        self.facts = facts
        self.steps_left = _STEP_LIMIT

    def proves(self, size: Size) -> bool:
        if isinstance(size, int):
            return size >= 0
        if size.known_nonnegative:
            return True
        self.steps_left -= 1
        if self.steps_left < 0:
            return False
        for fact in self.facts:
            if fact.symbols == size.symbols and isinstance(slack := size - fact, int) and slack >= 0:
                return True
        atom = atoms_of(size)[0]
        coefficient, rest = split_on(size, atom)
        if self.proves(coefficient):
            return self._proves_with(atom, coefficient, rest, rising=True)
        if self.proves(-coefficient):
            return self._proves_with(atom, coefficient, rest, rising=False)
        return False

    def _proves_with(self, atom: Atom, coefficient: Size, rest: Size, rising: bool) -> bool:
        """Prove `coefficient * atom + rest >= 0`, which rises or falls with `atom`."""
        if any(self.proves(coefficient * bound + rest) for bound in self._bounds(atom, lower=rising)):
            return True
        if isinstance(atom, Minimum | Maximum):
            cases = (self.proves(coefficient * operand + rest) for operand in (atom.left, atom.right))
            return all(cases) if rising == isinstance(atom, Minimum) else any(cases)
        if isinstance(atom, Quotient) and isinstance(atom.right, int) and atom.right > 0:
            # Scaling by the divisor keeps the reasoning in integers: left - right < right * atom <= left.
            scaled = atom.left - (atom.right - 1) if rising else atom.left
            return self.proves(coefficient * scaled + atom.right * rest + (atom.right - 1))
        if isinstance(atom, Quotient) and coefficient == -1 and self._has_nonnegative_operands(atom):
            return self.proves((rest + 1) * atom.right - 1 - atom.left)
        return False

    def _bounds(self, atom: Atom, lower: bool) -> Iterator[Size]:
        """Lower or upper bounds of `atom` that mention only older atoms."""
        for fact in self.facts:
            if atom.symbols <= fact.symbols and atoms_of(fact)[0] is atom:
                coefficient, rest = split_on(fact, atom)
                if coefficient == (1 if lower else -1):
                    yield -rest if lower else rest
                elif isinstance(coefficient, int) and isinstance(rest, int) and (coefficient > 0) == lower:
                    yield -(rest // coefficient) if lower else rest // -coefficient
        if isinstance(atom, Symbol):
            bound = atom.lower if lower else atom.upper
            if bound is not None:
                yield bound
        elif isinstance(atom, Remainder) and self.proves(atom.right - 1):
            yield 0 if lower else atom.right - 1
        if isinstance(atom, Quotient | Remainder) and self._has_nonnegative_operands(atom):
            yield 0 if lower else atom.left

    def _has_nonnegative_operands(self, atom: Quotient | Remainder) -> bool:
        return self.proves(atom.left) and self.proves(atom.right)


def depends_on_data(size: Size) -> bool:
    """Whether `size` can be known only by looking at the elements of a tensor."""
    return any(symbol.from_data for symbol in symbols_of(size))
