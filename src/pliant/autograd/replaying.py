"""Replay a graph so that its tape acts like that of the eager code which it records.

A graph spells a write to a view as a scatter, which saves its positions, where eager code has nothing to free.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeGuard

from pliant.autograd.grad_mode import recording
from pliant.core.state import setting, state
from pliant.core.tape import PrimitiveNode, Saved, TapeNode
from pliant.core.tensor import Tensor
from pliant.core.types import TensorType
from pliant.graph.interpreter import Replay
from pliant.graph.ir import Node
from pliant.primitives.elementwise import copy, overwrite
from pliant.primitives.indexing import scatter


class _Positions(Saved):
    """Where a scatter writes. No backward pass frees it."""

    __slots__ = ()


def _holds_positions(kept: Saved | TensorType) -> TypeGuard[Saved]:
    return isinstance(kept, Saved) and not kept.tensor.dtype.is_inexact


def keeps_only_positions(node: TapeNode) -> bool:
    """Whether a backward pass leaves a node of this replay all that it has saved."""
    return all(isinstance(saved, _Positions) for saved in node.kept() or ())


def _overwritten_in_forward_mode(old: Tensor, new: Tensor) -> Sequence[Tensor]:
    if old._node is not None:
        raise NotImplementedError(
            "forward mode: the program writes to a tensor that requires grad, and its graph does not say whether under "
            "no_grad() or through detach(), which differ for tangents; use reverse mode, or the original function"
        )
    with setting(**recording(False)):
        return (copy(new),)


class EagerTapeReplay(Replay):
    """A replay whose scatters keep their positions."""

    def call(self, node: Node, inputs: list[Tensor], params: dict[str, object]) -> Sequence[Tensor]:
        if state.forward is not None and any(tensor._node is not None for tensor in inputs):
            if not node.grad_enabled:
                with setting(**recording(False), location=node.location):
                    return node.primitive.replay(inputs, params)
            if node.primitive is overwrite:
                return _overwritten_in_forward_mode(*inputs)
        results = super().call(node, inputs, params)
        if node.primitive is scatter and isinstance(step := results[0]._node, PrimitiveNode) and step.inputs:
            step.inputs = [_Positions(x.tensor) if _holds_positions(x) else x for x in step.inputs]
        return results
