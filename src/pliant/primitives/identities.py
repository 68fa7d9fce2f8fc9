"""Primitives that give their input back, and are there for the sake of gradients."""

from __future__ import annotations

from pliant.core.contract import Signature
from pliant.primitives.elementwise import Elementwise

# It keeps a second computation of a value apart from the first.
again = Elementwise("again", Signature("T"), lambda x: x.copy(), lambda grad: grad, element=lambda x: x, on_pairs=True)

# `x`, which has replaced all of `y` in a tensor. That still requires grad if `y` did, though `y` gets no gradient.
in_place_of = Elementwise(
    "in_place_of",
    Signature("TT"),
    lambda x, y: x.copy(),
    lambda grad: grad,
    None,
    element=lambda x, y: x,
    on_pairs=True,
)
in_place_of.only_for_gradients = True
