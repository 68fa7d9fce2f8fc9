"""What the tape does differently while tangents may be asked for.

Tangents are read from the tape afterwards, but must be those that each op would have passed on as it ran. So a saved
tensor is copied before it is overwritten, and `no_grad` goes on recording, with edges that only forward mode sees.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence

from pliant.core.state import setting, state
from pliant.core.storage import Storage, WriteObserver
from pliant.core.tape import Edge, Saved, TapeNode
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
            with setting(grad_enabled=False):
                # A traced value never changes, and only needs a tensor of its own.
                new = from_data(saved.snapshot.value) if saved.snapshot else copy(old)
            new._node, new._output_index = old._node, old._output_index
            saved.tensor, saved.version = new, new._storage.version


class ForwardMode:
    """The time from the start of the outermost `jvp` or dual level to its end."""

    def __init__(self) -> None:
        self._hidden: weakref.WeakKeyDictionary[TapeNode, Sequence[Edge | None]] = weakref.WeakKeyDictionary()
        self._protected: dict[Storage, _Protection] = {}
        # The tensors that have a history only because `no_grad` recorded a write to them.
        self._written: list[Tensor] = []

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
        if state.tangents_only:
            self._hidden[node], node.edges = node.edges, [None] * len(node.edges)

    def records_write(self, root: Tensor) -> bool:
        """Whether a write gives `root` a new history. Under `no_grad` it must not cut off one that gradients follow."""
        if not state.tangents_only or root._node in self._hidden:
            return True
        if root._node is None:
            self._written.append(root)
        return root._node is None

    def finish(self) -> None:
        """Leave nothing behind on tensors that outlive this mode."""
        for storage, protection in self._protected.items():
            storage.remove_observer(protection)
        for tensor in self._written:
            if tensor._node in self._hidden:
                tensor._node, tensor._output_index = None, 0
        self._protected.clear()
        self._written.clear()


@contextlib.contextmanager
def forward_mode() -> Iterator[ForwardMode]:
    """A block in which tangents may be asked for. Blocks that are nested share the mode of the outermost."""
    if state.forward is not None:
        yield state.forward
        return
    mode = ForwardMode()
    try:
        with setting(forward=mode, grad_enabled=True, tangents_only=not state.grad_enabled):
            yield mode
    finally:
        mode.finish()
