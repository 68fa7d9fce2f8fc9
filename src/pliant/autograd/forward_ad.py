"""Forward mode by dual tensors. Inside a level the tape records what is computed from them, and gives tangents."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from pliant.autograd.forward_mode import forward_mode
from pliant.autograd.tangents import Tangents, Variable, close, edge_of, released, same, variable
from pliant.core.state import state
from pliant.core.tape import Edge
from pliant.core.tensor import Tensor
from pliant.primitives.elementwise import cast, convert
from pliant.sizes import require_shape

__all__ = ["UnpackedDualTensor", "dual_level", "enter_dual_level", "exit_dual_level", "make_dual", "unpack_dual"]


class UnpackedDualTensor(NamedTuple):
    """A value, and its tangent if it has one."""

    primal: Tensor
    tangent: Tensor | None


class DualLevel(Tangents):
    """The dual tensors that have been made since a level was entered."""

    def __init__(self) -> None:
        self.outer, self.exits = state.forward, contextlib.ExitStack()
        super().__init__(self.exits.enter_context(forward_mode()))
        self.variables: list[Variable] = []
        self.duals: list[Tensor] = []
        self.given: dict[Edge | None, Tensor] = {}

    def set_open(self, is_open: bool) -> None:
        """Say whether what depends on the dual tensors needs its history."""
        for node in self.variables:
            node.is_open = is_open

    def plain(self, tensor: Tensor) -> Tensor:
        """`tensor` without a tangent at this level, and with a history only if something else needs it."""
        self.set_open(False)
        try:
            (tensor,) = released([tensor], self.floor, self.outer)
        finally:
            self.set_open(True)
        result = same(tensor)
        if (node := result._unwrap()._node) is not None:
            self.visited.add(node)
        return result


def enter_dual_level() -> int:
    """Start a level. Prefer `dual_level`."""
    if state.dual_level is not None:
        raise RuntimeError("dual_level: levels cannot be nested; nest calls of func.jvp instead")
    state.dual_level = DualLevel()
    return 0


def _level(op: str) -> DualLevel:
    if state.dual_level is None:
        raise RuntimeError(f"{op}: no level has been entered; call it inside `with forward_ad.dual_level():`")
    return state.dual_level


def exit_dual_level(*, level: int | None = None) -> None:
    """End the level, and forget its tangents."""
    ended, state.dual_level = _level("exit_dual_level"), None
    ended.set_open(False)
    close(ended.duals)
    ended.exits.close()


class dual_level(contextlib.ContextDecorator):
    """A block in which dual tensors can be made and unpacked."""

    def __enter__(self) -> int:
        return enter_dual_level()

    def __exit__(self, *exception: object) -> None:
        exit_dual_level()


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """`tensor` in the same memory, with a `tangent` that every op passes on."""
    entered = _level("make_dual")
    for name, value in (("primal", tensor), ("tangent", tangent)):
        if not isinstance(value, Tensor) or not value.dtype.is_inexact:
            kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"make_dual: the {name} must be a floating-point or complex tensor, not {kind}")
    require_shape(tangent.shape, tensor.shape, "make_dual: the tangent has shape {}, but the primal has shape {}")
    dual = variable(tensor)
    edge = edge_of(dual)
    assert edge is not None
    entered.mode.start_at(edge)
    entered.duals.append(dual)
    entered.variables += [edge[0]] if isinstance(edge[0], Variable) else []
    entered.given[edge] = convert(tangent, tensor.dtype)
    # A copy, since the ops that read it run only when a result is unpacked.
    entered.give(edge, cast(tensor._align(tangent), dtype=tensor.dtype))
    return dual


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """The value of a tensor without its tangent, and that tangent. Outside a level there is none."""
    entered, edge = state.dual_level, edge_of(tensor)
    tangent = None if entered is None else entered.of([edge])[0]
    if entered is None or tangent is None:
        return UnpackedDualTensor(tensor, None)
    tangent = entered.given[edge] if edge in entered.given else entered.plain(tensor._rewrap(tangent))
    return UnpackedDualTensor(entered.plain(tensor), tangent)
