"""A stretch of Pliant's tape as one node of PyTorch's autograd graph.

The forward pass has recorded on Pliant's tape, from leaves that share the memory of PyTorch's tensors. The backward
pass walks that tape and is itself such a node, from the same leaves and the gradients. So every order of derivative
works.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pliant.autograd.completion import backward_pass
from pliant.autograd.engine import run_backward
from pliant.autograd.presence import taken_apart
from pliant.core.arrays import is_in_host_memory
from pliant.core.state import setting
from pliant.core.storage import Storage
from pliant.core.tape import Edge, history_of, reachable
from pliant.core.tensor import Tensor
from pliant.interop.pytorch.sharing import as_pytorch
from pliant.ops.making.dlpack import from_dlpack

# A tensor of PyTorch's, and the leaf of Pliant's over its memory.
Pair = tuple[torch.Tensor, Tensor]


def leaf_over(tensor: torch.Tensor, is_recording: bool) -> Tensor:
    """A new leaf with the memory of `tensor`."""
    return from_dlpack(tensor.detach()).requires_grad_(is_recording and tensor.requires_grad)


class _Stretch:
    """The tape from some inputs to some outputs. With `fills_leaves`, it also leads to parameters of Pliant's own."""

    def __init__(self, inputs: Sequence[Pair], outputs: Sequence[Tensor], fills_leaves: bool) -> None:
        self.inputs, self.fills_leaves = inputs, fills_leaves
        self.wanted = [(tensor, edge) for tensor, leaf in inputs if (edge := history_of(leaf))]
        self.exits = list(map(history_of, outputs))
        self._outputs = outputs
        # PyTorch counts the writes to what the tape has saved. With each is how far Pliant's count was ahead of that.
        self._watched: list[tuple[torch.Tensor, Storage, int]] = []

    def results(self) -> list[torch.Tensor]:
        """The outputs as PyTorch's tensors. Only the tape keeps their memory from then on."""
        outputs, self._outputs = self._outputs, ()
        nodes = reachable(edge[0] for edge in self.exits if edge)
        saved = {each.tensor._unwrap()._storage for node in nodes for each in node.kept() or ()}
        taken = {leaf._storage for _, leaf in self.inputs}
        for tensor, leaf in self.inputs:
            if leaf._storage in saved and not tensor.is_inference():
                self._watched.append((tensor, leaf._storage, leaf._storage.version - tensor._version))
        results = []
        for output in outputs:
            result, storage = as_pytorch(output), output._storage
            if storage in taken:
                # PyTorch would not know that a write to one tensor changes the other.
                result = result.clone()
            elif storage in saved:
                self._watched.append((result.detach(), storage, storage.version))
            taken.add(storage)
            results.append(result)
        return results

    def gradients(self, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """The gradient of each of `wanted`, from that of each output."""
        again = torch.is_grad_enabled()
        is_retained = torch._C._autograd._get_current_graph_task_keep_graph()
        for tensor, storage, lead in self._watched:
            storage.version = tensor._version + lead
        given = [
            (edge, grad, leaf_over(grad, again)) for edge, grad in zip(self.exits, grads) if edge and grad is not None
        ]
        with setting(grad_enabled=again, autocast=None):
            found = self._walk([(edge, leaf) for edge, _, leaf in given], again, is_retained)
        if not is_retained and not any(node.kept() for node in reachable(edge[0] for edge in self.exits if edge)):
            self._watched = []
        inputs = [*self.inputs, *((grad, leaf) for _, grad, leaf in given)]
        present = [each for each in found if each is not None]
        results = iter(handed_over(inputs, present, self.fills_leaves))
        return [None if each is None else next(results) for each in found]

    def _walk(self, seeds: list[tuple[Edge, Tensor]], again: bool, is_retained: bool) -> list[Tensor | None]:
        targets = [edge for _, edge in self.wanted]
        if self.fills_leaves and not again:
            with backward_pass():
                run_backward(seeds, None, True, is_retained)
            leaves = [leaf for _, leaf in self.inputs if leaf._node is not None]
            gradients = [leaf.grad for leaf in leaves]
            for leaf in leaves:
                leaf.grad = None
            return gradients
        found = run_backward(seeds, targets, False, is_retained)
        apart = [(None, False) if each is None else taken_apart(each) for each in found]
        return [gradient if exists else None for gradient, exists in apart]


class Pliant(torch.autograd.Function):
    """The node. PyTorch prints it as `PliantBackward`."""

    @staticmethod
    def forward(context: Any, stretch: _Stretch, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.stretch, results = stretch, stretch.results()
        context.mark_non_differentiable(*(result for result, edge in zip(results, stretch.exits) if edge is None))
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *context.stretch.gradients(grads)


def handed_over(
    inputs: Sequence[Pair], outputs: Sequence[Tensor], fills_leaves: bool = False
) -> Sequence[torch.Tensor]:
    """`outputs` as PyTorch's tensors, whose gradients go back to those of `inputs`."""
    stretch = _Stretch(inputs, outputs, fills_leaves)
    # It stands for Pliant's own parameters, which may need a backward pass when no input does.
    anchor = torch.empty(0, requires_grad=fills_leaves)
    return Pliant.apply(stretch, anchor, *(tensor for tensor, _ in stretch.wanted))


def exported(inputs: Sequence[Pair], outputs: Sequence[Tensor]) -> list[torch.Tensor]:
    """`handed_over` for the results of a program. One that is a view of an input or of another is PyTorch's view."""
    # A twin that is read-only is a copy, and may have another layout.
    bases = {_memory(leaf): (tensor, leaf) for tensor, leaf in inputs if leaf._data.flags.writeable}
    # Of the tensors that show all of one memory, at most one has a history.
    candidates = sorted(map(_root, outputs), key=lambda root: root._node is not None)
    roots = {_memory(root): root for root in candidates if _memory(root) not in bases}
    with torch.enable_grad():
        results = handed_over(inputs, list(roots.values()))
        bases |= {_memory(root): (result, root) for result, root in zip(results, roots.values())}
        return [_same_view(output, *bases[_memory(_root(output))]) for output in outputs]


def _memory(root: Tensor) -> object:
    """What the views of one tensor have in common. One of another dtype, such as `z.real`, leaves as a copy."""
    return (root._storage, root.dtype) if root._view is None else id(root)


def _root(tensor: Tensor) -> Tensor:
    while tensor._view is not None and tensor._view.parent.dtype is tensor.dtype:
        tensor = tensor._view.parent
    return tensor


def _address(tensor: Tensor) -> int:
    return tensor._data.ctypes.data if is_in_host_memory(tensor._data) else tensor._data.address


def _same_view(view: Tensor, base: torch.Tensor, own_base: Tensor) -> torch.Tensor:
    if view is own_base:
        return base
    offset = (_address(view) - _address(own_base)) // view.dtype.itemsize if view.numel() else 0
    base = base if view._node is not None else base.detach()
    return base.as_strided(tuple(view.shape), view.stride(), base.storage_offset() + offset)
