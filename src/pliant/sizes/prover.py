"""Decide whether a size is never negative, by replacing its atoms with their bounds, youngest first.

The prover is sound and incomplete: `True` is a proof, and `False` only means that none was found.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

from pliant.sizes.counterexamples import Points
from pliant.sizes.expression import (
    Atom,
    Expression,
    Extent,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    Symbol,
    atoms_of,
    split_on,
    symbols_of,
)

# Case splits on nested minima and maxima are exponential, so each question gets a fixed number of steps.
_STEP_LIMIT = 400
# A question that takes more than these is worth the search for a counterexample.
_EASY_STEPS = 8


class Facts:
    """Sizes that are known to be `>= 0`, filed so that a step of a proof meets only those that bear on it."""

    def __init__(self, facts: Iterable[Expression] = ()) -> None:
        self._all: list[Expression] = []
        # For the terms of a fact that are not constant, the least value that their sum can have.
        self._least: dict[Extent, int] = {}
        self._bounds: dict[tuple[Atom, bool], list[Extent]] = {}
        self._about: dict[Atom, list[Expression]] = {}
        self._points: Points | None = None
        # The questions that had no proof, and for each atom those whose search met it. Only a fact about one of these
        # atoms can change the answer.
        self._unproved: set[Expression] = set()
        self._waiting: dict[Atom, list[Expression]] = {}
        for fact in facts:
            self.add(fact)

    def __iter__(self) -> Iterator[Expression]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def clear(self) -> None:
        """Forget every fact."""
        for filed in (self._all, self._least, self._unproved, self._waiting, self._bounds, self._about):
            filed.clear()
        self._points = None

    def add(self, fact: Expression) -> None:
        """File `fact` under its terms, and as a bound of its youngest atom if it can be solved for that."""
        self._all.append(fact)
        constant = _constant_of(fact)
        self._least[fact - constant] = max(-constant, self._least.get(fact - constant, -constant))
        atom, coefficient, rest = _split_on_youngest(fact)
        self._about.setdefault(atom, []).append(fact)
        self._points = None
        self._unproved.difference_update(self._waiting.pop(atom, ()))
        if isinstance(coefficient, int):
            if abs(coefficient) == 1:
                self._bounds.setdefault((atom, coefficient > 0), []).append(-rest * coefficient)
            elif isinstance(rest, int):
                bound = -(rest // coefficient) if coefficient > 0 else rest // -coefficient
                self._bounds.setdefault((atom, coefficient > 0), []).append(bound)

    def prove(self, size: Expression) -> bool:
        """Whether `size >= 0` follows."""
        if size in self._unproved:
            return False
        search = _Search(size, self)
        if search.proves(size):
            return True
        self._unproved.add(size)
        for atom in {_split_on_youngest(goal)[0] for goal in search.answers}:
            self._waiting.setdefault(atom, []).append(size)
        return False

    def state(self, size: Expression) -> bool:
        """Whether `size` is one of the facts, or exceeds one by a constant."""
        if not self._all:
            return False
        constant = _constant_of(size)
        least = self._least.get(size - constant)
        return least is not None and least + constant >= 0

    def bounds(self, atom: Atom, lower: bool) -> Sequence[Extent]:
        """The lower or upper bounds that the facts give `atom`."""
        return self._bounds.get((atom, lower), ())

    def allow_negative(self, size: Expression) -> bool:
        """Whether there is an example of a negative `size`, so that no proof can be found."""
        points = self._points or Points(lambda atom: self._about.get(atom, ()))
        # Eager code asks without facts for ever, so nothing is remembered there.
        self._points = points if self._all else None
        return points.refute(size)


_NO_FACTS = Facts()


def _constant_of(size: Expression) -> int:
    monomial, factor = size.terms[-1]
    return 0 if monomial else factor


@functools.lru_cache(maxsize=16384)
def _split_on_youngest(size: Expression) -> tuple[Atom, Extent, Extent]:
    atom = atoms_of(size)[0]
    return atom, *split_on(size, atom)


def is_nonnegative(size: Extent, facts: Facts = _NO_FACTS) -> bool:
    """Whether `size >= 0` follows from the symbols' own bounds and from `facts`."""
    if isinstance(size, int):
        return size >= 0
    if size.known_nonnegative is None:
        size.known_nonnegative = _Search(size, _NO_FACTS).proves(size)
    if size.known_nonnegative or not facts:
        return size.known_nonnegative
    return facts.prove(size)


class _Search:
    def __init__(self, question: Expression, facts: Facts) -> None:
        self.question = question
        self.facts = facts
        # Case splits lead to the same goal by many ways.
        self.answers: dict[Expression, bool] = {}
        self.steps_left = _STEP_LIMIT

    def proves(self, size: Extent) -> bool:
        if isinstance(size, int):
            return size >= 0
        if size.known_nonnegative:
            return True
        if size not in self.answers:
            self.steps_left -= 1
            if self.steps_left == _STEP_LIMIT - _EASY_STEPS and self.facts.allow_negative(self.question):
                self.steps_left = -1
            self.answers[size] = self.facts.state(size) or (self.steps_left >= 0 and self._eliminates_youngest(size))
        return self.answers[size]

    def _eliminates_youngest(self, size: Expression) -> bool:
        atom, coefficient, rest = _split_on_youngest(size)
        if self.proves(coefficient):
            return self._proves_with(atom, coefficient, rest, rising=True)
        if self.proves(-coefficient):
            return self._proves_with(atom, coefficient, rest, rising=False)
        return False

    def _proves_with(self, atom: Atom, coefficient: Extent, rest: Extent, rising: bool) -> bool:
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

    def _bounds(self, atom: Atom, lower: bool) -> Iterator[Extent]:
        """Lower or upper bounds of `atom` that mention only older atoms."""
        yield from self.facts.bounds(atom, lower)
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


def depends_on_data(size: Extent) -> bool:
    """Whether `size` can be known only by looking at the elements of a tensor."""
    return any(symbol.from_data for symbol in symbols_of(size))
