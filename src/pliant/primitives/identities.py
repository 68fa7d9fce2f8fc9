"""Primitives that give their input back, and are there for the sake of gradients."""

from __future__ import annotations

from collections.abc import Sequence

from pliant.core.contract import Signature
from pliant.core.dispatch import current
from pliant.core.tape import Edge, Relay
from pliant.core.tensor import Tensor
from pliant.core.types import Params
from pliant.primitives.elementwise import Elementwise

# It keeps a second computation of a value apart from the first.
again = Elementwise("again", Signature("T"), lambda x: x.copy(), lambda grad: grad, element=lambda x: x, on_pairs=True)


class _Replacement(Relay):
    """The history of a tensor that has been given all new elements. No gradient reaches the old ones."""

    __slots__ = ("_origins",)

    def __init__(self, inputs: Sequence[Tensor], result: Tensor) -> None:
        super().__init__(inputs, (result,))
        self._origins, self.edges = self.edges, self.edges[:1]

    def origins(self) -> Sequence[Edge | None]:
        return self._origins


class _InPlaceOf(Elementwise):
    """`x`, which has replaced all of `y` in a tensor. That still requires grad if `y` did, though `y` gets none."""

    only_for_gradients = True

    def replay(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        result = self(*inputs)
        if result._node is not None:
            _Replacement(list(map(current, inputs)), result).attach((result,))
        return (result,)


in_place_of = _InPlaceOf(
    "in_place_of",
    Signature("TT"),
    lambda x, y: x.copy(),
    lambda grad: grad,
    None,
    element=lambda x, y: x,
    on_pairs=True,
)
