"""Which memory code outside Pliant can reach, and so may read or write at any time without any counter seeing it.

NumPy makes the base of a view the array that owns the memory, unless an array of another class lies in between. Two
such arrays therefore stay alive exactly as long as any view that was taken through them.
"""

from __future__ import annotations

import sys

import numpy as np

# By the identity of the array that owns some memory, the identities of its loans that are alive.
_loans: dict[int, set[int]] = {}


class _Link(np.ndarray):
    """The only reference to an array that the views behind it hold."""


class _Borrowing(np.ndarray):
    """Lies behind every view that Pliant has of a user's array."""


class _Loan(np.ndarray):
    """Lies behind every view that a user has of an array of Pliant's."""

    owner: int | None = None

    def __del__(self, loans: dict[int, set[int]] = _loans) -> None:
        if self.owner is not None and (others := loans.get(self.owner)) is not None:
            others.discard(id(self))
            if not others:
                loans.pop(self.owner, None)


def _owner_of(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def lend(array: np.ndarray) -> np.ndarray:
    """A view of a tensor's `array` to give to the user."""
    loan = array.view(_Link).view(_Loan)
    loan.owner = id(_owner_of(array))
    _loans.setdefault(loan.owner, set()).add(id(loan))
    return loan.view(np.ndarray)


def borrow(array: np.ndarray) -> np.ndarray:
    """A view of a user's `array` for a tensor to hold."""
    return array.view(_Link).view(_Borrowing).view(np.ndarray)


def whole_of(array: np.ndarray) -> np.ndarray:
    """What a tensor's `array` is a view of. That of a borrowed array goes no further than what the user gave."""
    link: object = array
    # An array with made-up strides has another object between itself and its base.
    while type(array) is not _Borrowing and (link := getattr(link, "base", None)) is not None:
        array = link if isinstance(link, np.ndarray) else array
    return array


def is_lent(array: np.ndarray) -> bool:
    """Whether anything but tensors may still refer to the memory of a tensor's `array`."""
    while isinstance(array.base, np.ndarray):
        if type(array) is _Borrowing and _is_held(array.base):
            return True
        array = array.base
    return id(array) in _loans


def _is_held(link: np.ndarray) -> bool:
    """Whether the user has kept the array behind `link`, or one that it is a view of."""
    while isinstance(link.base, np.ndarray):
        # One reference is the link's, and one is this call's.
        if sys.getrefcount(link.base) > 2:
            return True
        link = link.base
    return not link.flags.owndata
