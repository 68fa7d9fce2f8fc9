"""The identity that keeps a second computation of a value apart from the first."""

from __future__ import annotations

from pliant.core.contract import Signature
from pliant.primitives.elementwise import Elementwise

again = Elementwise("again", Signature("T"), lambda x: x.copy(), lambda grad: grad, element=lambda x: x, on_pairs=True)
