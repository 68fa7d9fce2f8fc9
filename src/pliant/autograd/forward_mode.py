"""What the tape does differently while tangents may be asked for.

Tangents are read from the tape afterwards, but must be those that each op would have passed on as it ran. So a saved
tensor is copied before it is overwritten, and `no_grad` goes on recording, with edges that only forward mode sees.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from pliant.core.arrays import is_array
from pliant.core.dispatch import current
from pliant.core.state import setting, state
from pliant.core.storage import Storage, WriteObserver
from pliant.core.tape import Edge, Leaf, Relay, Saved, TapeNode
from pliant.core.tensor import Tensor, from_data
from pliant.primitives.elementwise import copy


class _Protection(WriteObserver):
    """The saved tensors in one memory."""

    def __init__(self) -> None:
        self.saved: list[Saved] = []

    def before_write(self) -> None:
        while self.saved:
            saved = self.saved.pop()
            old = saved.tensor
            # Lazy mode may be about to write to an array at once, so the copy of one cannot wait.
            is_in_memory = saved.snapshot is None and is_array(current(old)._data)
            with setting(grad_enabled=False, interpreter=None if is_in_memory else state.interpreter):
                # A traced value never changes, and only needs a tensor of its own.
                new = from_data(saved.snapshot.value) if saved.snapshot else copy(old)
            new._node, new._output_index = old._node, old._output_index
            saved.tensor, saved.version = new, new._storage.version


class UnseenWrite(Relay):
    """The history of a tensor after a write that only tangents see. They come from that write and the old history."""

    __slots__ = ()


class ForwardMode:
    """The time from the start of the outermost `jvp` or dual level to its end."""

    def __init__(self) -> None:
        self._hidden: weakref.WeakKeyDictionary[TapeNode, Sequence[Edge | None]] = weakref.WeakKeyDictionary()
        self._protected: dict[Storage, _Protection] = {}
        self._with_tangents: weakref.WeakSet[TapeNode] = weakref.WeakSet()
        # The nodes from which no gradient goes anywhere. Outside this mode they would not exist.
        self._without_gradients: weakref.WeakSet[TapeNode] = weakref.WeakSet()
        # The leaves, and the tensors without a history, to which a write under `no_grad` has lent one.
        self._borrowed: dict[Tensor, Leaf | None] = {}

    def start_at(self, *variables: Edge) -> None:
        """Note variables that have a tangent."""
        self._with_tangents.update(node for node, _ in variables)

    def edges_of(self, node: TapeNode) -> Sequence[Edge | None]:
        """The edges along which tangents reach a node."""
        return self._hidden.get(node, node.edges)

    def recorded(self, node: TapeNode) -> None:
        """Told of each new node, once it has saved its tensors."""
        for saved in node.kept() or ():
            storage = saved.tensor._storage
            if storage not in self._protected:
                self._protected[storage] = _Protection()
                storage.add_observer(self._protected[storage])
            self._protected[storage].saved.append(saved)
        if any(edge is not None and edge[0] in self._with_tangents for edge in node.edges):
            self._with_tangents.add(node)
        if state.tangents_only:
            self._hidden[node], node.edges = node.edges, [None] * len(node.edges)
        if node.edges and not any(edge is not None and self.has_gradient(edge[0]) for edge in node.edges):
            self._without_gradients.add(node)

    def has_gradient(self, history: TapeNode | None) -> bool:
        """Whether a history is more than a way for tangents."""
        return history is not None and history not in self._without_gradients

    def follows_write(self, root: Tensor, *involved: Tensor) -> bool:
        """Whether a write under `no_grad` has to be recorded, since it changes or moves a tangent."""
        return any(tensor._node in self._with_tangents for tensor in (root, *involved))

    def written(self, root: Tensor, write: TapeNode) -> None:
        """Give `root` its history after a write. Under `no_grad`, gradients go on to the one that it had."""
        self.recorded(write)
        old, node = root._node, write
        if state.tangents_only and self.has_gradient(old):
            node = UnseenWrite((root,), (root,))
            self._hidden[node] = [(write, 0), *node.edges]
            self._with_tangents.add(node)
        if isinstance(old, Leaf) or (old is None and state.tangents_only):
            self._borrowed[root] = old
            root._node, root._output_index = node, 0
        else:
            root._set_history(node, 0)

    def finish(self) -> None:
        """Leave nothing behind on tensors that outlive this mode."""
        for storage, protection in self._protected.items():
            storage.remove_observer(protection)
        for tensor, leaf in self._borrowed.items():
            if tensor._node in self._hidden:
                tensor._node, tensor._output_index = leaf, 0
        self._protected.clear()
        self._borrowed.clear()


class forward_mode:
    """A block in which tangents may be asked for. Blocks that are nested share the mode of the outermost.

    It is no generator: one that an abandoned trace has left open would set the thread's modes when it is collected.
    """

    def __enter__(self) -> ForwardMode:
        self._previous = state.forward, state.grad_enabled, state.tangents_only
        if state.forward is None:
            state.forward, state.grad_enabled, state.tangents_only = ForwardMode(), True, not state.grad_enabled
        self._mode = state.forward
        return self._mode

    def __exit__(self, *exception: object) -> None:
        if self._previous[0] is None:
            state.forward, state.grad_enabled, state.tangents_only = self._previous
            self._mode.finish()
