"""What is known about sizes in one program, arm or loop body.

A condition on sizes is held as its *margin*: an expression that is `>= 0` exactly when the condition is true.
`a <= b` has the margin `b - a`, "and" is a minimum, "or" is a maximum, and "not" is `-margin - 1`.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, MutableSet
from dataclasses import dataclass
from typing import Any

from pliant.sizes.arithmetic import exact_quotient, minimum, rebuild
from pliant.sizes.expression import (
    Atom,
    Expression,
    Extent,
    Maximum,
    Minimum,
    Symbol,
    atoms_of,
    from_terms,
    map_atoms,
    mentions,
    split_on,
    symbols_of,
    terms_of,
)
from pliant.sizes.prover import Facts, is_nonnegative


@dataclass(frozen=True)
class Failure:
    """The error that a requirement raises. `template.format(*values)` is its message."""

    error: type[Exception]
    template: str
    values: tuple[Any, ...] = ()


class Scope:
    """Equalities and bounds that have been checked. A tracer subclasses it to record the checks and give hints."""

    def __init__(self, parent: Scope | None = None) -> None:
        self.replacements: dict[Atom, Extent] = dict(parent.replacements) if parent else {}
        self.facts: Facts = Facts(parent.facts if parent else ())
        # Sizes that are 1 although no replacement of an atom makes them so, such as `n - n // 2`.
        self.ones: MutableSet[Expression] = set(parent.ones) if parent else set()
        self._simplified: dict[Expression, Extent] = {}
        self._decided: dict[Expression, bool | None] = {}

    def hint(self, size: Extent) -> int | None:
        """The value of `size` in the example being traced, or `None` where there is no example."""
        return size if isinstance(size, int) else None

    def record_check(self, margin: Expression, failure: Failure | None) -> None:
        """Make the program test `margin >= 0`. It then raises `failure`, or misses a guard if that is `None`."""
        raise RuntimeError(
            f"{describe(margin)} asks about a symbolic size outside the compiled function that made it; "
            "return the size from that function instead of storing it"
        )

    def as_float(self, size: Extent) -> Any:
        """`size` as a number for floating-point arithmetic."""
        if isinstance(size, int):
            return float(size)
        raise RuntimeError(f"the symbolic size {size} was used outside the compiled function that made it")

    def formats_values(self) -> bool:
        """Whether a number turned into text now must show its value, which freezes it, or may show its name."""
        return False

    def simplify(self, size: Extent) -> Extent:
        """`size` with every known equality applied."""
        if isinstance(size, int) or not (self.replacements or self.facts or self.ones):
            return size
        if size not in self._simplified:
            simpler = map_atoms(size, self._simplify_atom)
            self._simplified[size] = 1 if size in self.ones or simpler in self.ones else simpler
        return self._simplified[size]

    def spell_as_one(self, size: Extent) -> None:
        """Simplify `size`, which is known to be 1, to that from here on. Primitives broadcast only the literal."""
        if isinstance(size, Expression):
            self.ones.add(size)
            self._forget()

    def _simplify_atom(self, atom: Atom) -> Extent:
        if atom in self.replacements:
            return self.simplify(self.replacements[atom])
        simpler = self._simpler(atom)
        if simpler is not atom and self.facts:
            # Ops rely on the answer. The prover may not find it again once later facts have changed the atom's parts.
            self.replacements[atom] = simpler
        return simpler

    def _simpler(self, atom: Atom) -> Extent:
        rebuilt = rebuild(atom, self.simplify)
        if rebuilt is not atom:
            return self.simplify(rebuilt)
        if isinstance(atom, Minimum | Maximum):
            for smaller, larger in ((atom.left, atom.right), (atom.right, atom.left)):
                if is_nonnegative(larger - smaller, self.facts):
                    return smaller if isinstance(atom, Minimum) else larger
        return atom

    def decide(self, margin: Extent) -> bool | None:
        """Whether the condition is known to be true or false. `None` if it is neither."""
        if isinstance(margin, int):
            return margin >= 0
        if not (self.replacements or self.facts):
            # The empty scope of eager code lives for ever, so it remembers nothing.
            return self._decision(margin)
        if margin not in self._decided:
            self._decided[margin] = self._decision(self.simplify(margin))
        return self._decided[margin]

    def _decision(self, margin: Extent) -> bool | None:
        if is_nonnegative(margin, self.facts):
            return True
        return False if is_nonnegative(-margin - 1, self.facts) else None

    def _forget(self) -> None:
        """Drop the answers that were worked out before the latest fact."""
        self._simplified.clear()
        self._decided.clear()
        # That fact may have given them another spelling.
        spellings = [map_atoms(size, self._simplify_atom) for size in self.ones]
        self.ones |= {size for size in spellings if isinstance(size, Expression)}
        self._simplified.clear()

    def check(self, margin: Extent, failure: Failure | None) -> None:
        """Record a run-time check of the condition, and rely on it from here on."""
        margin = self.simplify(margin)
        if isinstance(margin, Expression):
            self.record_check(margin, failure)
            self.assume(margin)

    def assume(self, margin: Extent) -> None:
        """Rely on the condition from here on."""
        margin = self.simplify(margin)
        if isinstance(margin, int) or is_nonnegative(margin, self.facts):
            return
        for atom in atoms_of(margin):
            coefficient, rest = split_on(margin, atom)
            if isinstance(atom, Minimum | Maximum) and coefficient == (1 if isinstance(atom, Minimum) else -1):
                self.assume(coefficient * atom.left + rest)
                self.assume(coefficient * atom.right + rest)
                # The prover may not find its way back from the parts to the whole, which is then kept as well.
                margin = self.simplify(margin)
                if isinstance(margin, int) or is_nonnegative(margin, self.facts):
                    return
                break
        is_tight = is_nonnegative(-margin, self.facts)
        self.facts.add(margin)
        self._forget()
        if is_tight:
            self._solve(margin)

    def _solve(self, zero: Expression) -> None:
        """Turn `zero == 0` into a replacement of its youngest atom, if it can be solved for that."""
        atom = atoms_of(zero)[0]
        coefficient, rest = split_on(zero, atom)
        value = exact_quotient(-rest, coefficient) if isinstance(coefficient, int) else None
        if value is None or not atom.symbols.isdisjoint(symbols_of(value)):
            return
        # What was known about the atom now has to be known about its replacement.
        inherited: list[Extent] = [fact for fact in self.facts if atom.symbols <= fact.symbols]
        self.facts = Facts(fact for fact in self.facts if not atom.symbols <= fact.symbols)
        if isinstance(atom, Symbol):
            inherited += [atom - atom.lower] if atom.lower is not None else []
            inherited += [atom.upper - atom] if atom.upper is not None else []
        # A replacement that leads to the atom could now lead back to itself, so that equality is solved again.
        # A number leads nowhere, and the prover may not find the equality a second time.
        for other, replacement in () if isinstance(value, int) else list(self.replacements.items()):
            if not isinstance(other, Symbol) and mentions(replacement, atom) and not mentions(other, atom):
                del self.replacements[other]
                inherited.append(equality_margin(other, replacement))
        self.replacements[atom] = value
        self._forget()
        for fact in inherited:
            self.assume(fact)


# Ops ask again and again whether the same few sizes are equal, or are 1.
@functools.lru_cache(maxsize=1024)
def equality_margin(left: Extent, right: Extent) -> Extent:
    """The margin of `left == right`."""
    return minimum(left - right, right - left)


def describe(margin: Extent) -> str:
    """A condition as people write it."""
    for form, relation in ((margin, "=="), (-margin - 1, "!=")):
        if isinstance(form, Minimum) and form.left + form.right == 0:
            return _as_relation(form.left, relation)
    return _as_relation(margin, ">=")


def _as_relation(difference: Extent, relation: str) -> str:
    positive = from_terms(term for term in terms_of(difference) if term[1] > 0)
    return f"{positive} {relation} {positive - difference}"


class _Active(threading.local):
    scope = Scope()


_active = _Active()


def current_scope() -> Scope:
    """The scope in which this thread's symbolic sizes are being used."""
    return _active.scope


@contextlib.contextmanager
def using_scope(scope: Scope | None) -> Iterator[None]:
    """Make `scope` current. `None` stands for the empty scope of eager code."""
    previous = _active.scope
    _active.scope = _Active.scope if scope is None else scope
    try:
        yield
    finally:
        _active.scope = previous
