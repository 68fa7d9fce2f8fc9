"""Division, minima and maxima of sizes, simplified as they are built, and substitution through them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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
    map_atoms,
    split_on,
    terms_of,
)
from pliant.sizes.prover import depends_on_data, is_nonnegative


def _divide_terms(size: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    """`(whole, rest)` such that `size == whole * divisor + rest`, by long division on the leading term."""
    (leading, leading_factor), *_ = terms_of(divisor)
    whole = []
    for monomial, factor in terms_of(size):
        remaining = list(monomial)
        for atom in leading:
            if atom not in remaining:
                break
            remaining.remove(atom)
        else:
            if factor % leading_factor == 0:
                whole.append((tuple(remaining), factor // leading_factor))
    quotient = from_terms(whole)
    return quotient, size - quotient * divisor


def exact_quotient(size: Extent, divisor: Extent) -> Extent | None:
    """`size / divisor` if it divides as a polynomial, else `None`."""
    if divisor == 0:
        return None
    whole, rest = _divide_terms(size, divisor)
    return whole if rest == 0 else None


def _is_below(size: Extent, limit: Extent) -> bool:
    return is_nonnegative(size) and is_nonnegative(limit - 1 - size)


def floor_divide(size: Extent, divisor: Extent) -> Extent:
    """`size // divisor`. The result is meaningless, though harmless, where the divisor is zero."""
    if divisor == 0:
        return 0
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    if isinstance(divisor, int) and divisor < 0:
        return floor_divide(-size, -divisor)
    whole, rest = _divide_terms(size, divisor)
    if rest == 0 or _is_below(rest, divisor):
        return whole
    if isinstance(divisor, Expression):
        return whole + Quotient.of(rest, divisor) if is_nonnegative(rest) else Quotient.of(size, divisor)
    if isinstance(rest, int):
        return whole + rest // divisor
    # In (32*i + j) // 128 with 0 <= j < 32, the low part cannot carry.
    for _, factor in rest.terms:
        common = math.gcd(factor, divisor)
        high, low = _divide_terms(rest, common)
        if common > 1 and _is_below(low, common):
            return whole + floor_divide(high, divisor // common)
    return whole + Quotient.of(rest, divisor)


def remainder(size: Extent, divisor: Extent) -> Extent:
    """`size % divisor`, with Python's sign."""
    if divisor == 0:
        return size
    if isinstance(size, int) and isinstance(divisor, int):
        return size % divisor
    _, rest = _divide_terms(size, divisor)
    if rest == 0 or _is_below(rest, divisor):
        return rest
    if isinstance(rest, int) and isinstance(divisor, int):
        return rest % divisor
    return Remainder.of(rest if is_nonnegative(rest) else size, divisor)


def ceiling_divide(size: Extent, divisor: Extent) -> Extent:
    """Division by a positive size that rounds up."""
    return floor_divide(size + divisor - 1, divisor)


def _in_order(left: Extent, right: Extent) -> list[Extent]:
    """The operands of a minimum or maximum in one canonical order."""

    def ages(size: Extent) -> list[tuple[list[int], int]]:
        return [([atom.order for atom in monomial], factor) for monomial, factor in terms_of(size)]

    return sorted((left, right), key=ages, reverse=True)


def minimum(left: Extent, right: Extent) -> Extent:
    """The smaller of two sizes."""
    if is_nonnegative(right - left):
        return left
    return right if is_nonnegative(left - right) else Minimum.of(*_in_order(left, right))


def maximum(left: Extent, right: Extent) -> Extent:
    """The larger of two sizes."""
    if is_nonnegative(right - left):
        return right
    return left if is_nonnegative(left - right) else Maximum.of(*_in_order(left, right))


_BUILDERS: dict[type, Callable[[Extent, Extent], Extent]] = {
    Quotient: floor_divide,
    Remainder: remainder,
    Minimum: minimum,
    Maximum: maximum,
}


def rebuild(atom: Atom, substitute: Callable[[Extent], Extent]) -> Extent:
    """`atom` with `substitute` applied to each size inside it, simplified again."""
    if isinstance(atom, Binary):
        return _BUILDERS[type(atom)](substitute(atom.left), substitute(atom.right))
    return atom.rebuild(substitute)


def substitute(size: Extent, values: Mapping[Any, Extent]) -> Extent:
    """`size` with the symbols in `values` replaced. With an int for every symbol, this evaluates it."""
    if isinstance(size, int) or size.symbols.isdisjoint(values):
        return size
    inside = functools.partial(substitute, values=values)
    return map_atoms(size, lambda atom: values[atom] if atom in values else rebuild(atom, inside))


def recombine(size: Extent) -> Extent:
    """Undo a split into digits: `d * (x // d) + x % d` becomes `x`."""
    for atom in atoms_of(size):
        if isinstance(atom, Remainder):
            coefficient, rest = split_on(size, atom)
            quotient = floor_divide(atom.left, atom.right)
            joined = coefficient * (atom.left - atom.right * quotient) + rest
            if (set(atoms_of(quotient)) - set(atoms_of(atom.left))).isdisjoint(atoms_of(joined)):
                return recombine(joined)
    return size


def flatten_index(index: Sequence[Extent], shape: Sequence[Extent]) -> Extent:
    """The position of `index` in row-major order."""
    position: Extent = 0
    for coordinate, size in zip(index, shape):
        position = position * size + coordinate
    return recombine(position)


def unflatten_index(position: Extent, shape: Sequence[Extent]) -> tuple[Extent, ...]:
    """The index that stands at `position` in row-major order."""
    index = []
    for size in reversed(shape[1:]):
        index.append(remainder(position, size))
        position = floor_divide(position, size)
    return (position, *reversed(index)) if shape else ()


def bound(size: Extent, upper: bool) -> Extent | None:
    """An upper or lower bound of `size` that does not depend on data, or `None` if none is known."""
    atom = next((atom for atom in atoms_of(size) if depends_on_data(atom)), None)
    if atom is None:
        return size
    coefficient, rest = split_on(size, atom)
    rising = is_nonnegative(coefficient)
    if not rising and not is_nonnegative(-coefficient):
        return None
    extreme = _atom_bound(atom, upper == rising)
    return None if extreme is None else bound(coefficient * extreme + rest, upper)


def _atom_bound(atom: Atom, upper: bool) -> Extent | None:
    if isinstance(atom, Symbol):
        return atom.upper if upper else atom.lower
    if not isinstance(atom, Binary):
        return None
    left, right = bound(atom.left, upper), bound(atom.right, upper)
    if isinstance(atom, Minimum | Maximum):
        if left is not None and right is not None:
            return _BUILDERS[type(atom)](left, right)
        # One operand's bound is enough to limit a minimum from above, or a maximum from below.
        known = left if right is None else right
        return known if upper == isinstance(atom, Minimum) else None
    if not is_nonnegative(atom.right):
        return None
    if isinstance(atom, Remainder):
        return (None if right is None else maximum(right - 1, 0)) if upper else 0
    if not depends_on_data(atom.right):
        return None if left is None else floor_divide(left, atom.right)
    return (left if upper else 0) if is_nonnegative(atom.left) else None
