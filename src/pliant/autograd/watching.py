"""Whether the tape can show a tensor's whole gradient, as a hook, `retain_grad` and `autograd.grad` ask it to.

In eager code it always can. A program may have computed more from a tensor than that tensor's history shows.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

from pliant.autograd.mutation import chain_to_root, single_out
from pliant.core.dispatch import current
from pliant.core.state import builds_program
from pliant.core.storage import Storage, WriteObserver
from pliant.core.tape import Edge, PrimitiveNode, TapeNode, history_of, is_data_view, renewed_views
from pliant.core.tensor import Tensor
from pliant.graph.errors import NeedsGuards

# By node and output: why that gradient is never whole.
_withheld: weakref.WeakKeyDictionary[TapeNode, dict[int, str]] = weakref.WeakKeyDictionary()
# For the branches and loops of a trace: the condition on which the gradient of an output may be only a part.
_doubted: weakref.WeakKeyDictionary[TapeNode, Callable[[int], bool]] = weakref.WeakKeyDictionary()


def withhold(tensor: Tensor, reason: str) -> Tensor:
    """Refuse to show the gradient of a dense tensor, for as long as it has its present history."""
    if (node := (dense := current(tensor))._node) is not None:
        _withheld.setdefault(node, {})[dense._output_index] = reason
    return tensor


def why_withheld(edge: Edge | None) -> str | None:
    """The reason that `withhold` was given for a history, if any."""
    return None if edge is None else _withheld.get(edge[0], {}).get(edge[1])


def doubt_gradients(node: TapeNode, is_partial: Callable[[int], bool]) -> None:
    """Say on what condition an output of a traced node gets only a part of the gradient that it has in eager code."""
    _doubted[node] = is_partial


class _ReadByRegion(WriteObserver):
    """A region's derivative reads this memory as it was. Eager code would see what `.data` does to it afterwards."""

    def __init__(self, region: PrimitiveNode, memory: Storage, is_through_data: bool) -> None:
        self._region, self._memory = region, weakref.ref(memory)
        # What was read through `.data` has a version of its own, so no write makes it outdated.
        self._unseen_writes = -1 if is_through_data else memory.writes - memory.version

    def before_rebinding(self) -> None:
        if not self._region.has_run:
            raise NeedsGuards("`.data` changes a tensor that the derivative of a captured branch or loop reads")

    def after_write(self) -> None:
        if (memory := self._memory()) is not None and memory.writes - memory.version > self._unseen_writes:
            self.before_rebinding()


def note_read(region: TapeNode | None, inputs: Iterable[Tensor]) -> None:
    """Say that the derivative of a traced region, if it has one, reads copies of these tensors."""
    if isinstance(region, PrimitiveNode):
        for tensor in inputs:
            tensor._storage.add_observer(_ReadByRegion(region, tensor._storage, is_data_view(tensor)))


def _is_partial(edge: Edge | None) -> bool:
    return edge is not None and edge[0] in _doubted and _doubted[edge[0]](edge[1])


def is_partial_view(edge: Edge | None) -> bool:
    """The condition on which a view that a region's write gave this history had another in eager code, with uses."""
    base = edge
    while base is not None and base[0] in renewed_views:
        base = base[0].edges[0]
    return base != edge and _is_partial(base)


class _Watched(WriteObserver):
    """Marks the memory of a traced tensor whose gradient is watched."""


_WATCHED_WHOLE, _WATCHED_VIEW = _Watched(), _Watched()


def is_any_watched(memory: Storage) -> bool:
    """Whether a trace has watched the gradient of any tensor in this memory."""
    return _WATCHED_WHOLE in memory.on_write or _WATCHED_VIEW in memory.on_write


def is_watched_view(tensor: Tensor) -> bool:
    """Whether an eager view, or one that it was made from, has a hook or retains its gradient."""
    *views, _ = chain_to_root(tensor)
    return any(view._node is not None and (view._node.hooks or view._node.retained) for view in views)


def refuse_renewing_watched_views(memory: Storage) -> None:
    """A region's write gives each view a new history, without its hooks. Eager code may not have made that write."""
    if _WATCHED_VIEW in memory.on_write:
        raise NeedsGuards("a captured branch or loop writes to a tensor, and a view of that has a hook")


def watch(tensor: Tensor) -> None:
    """Raise, or guard, unless the history of a dense tensor gets all of its gradient."""
    single_out(tensor)
    if builds_program():
        tensor._storage.add_observer(_WATCHED_WHOLE if tensor._view is None else _WATCHED_VIEW)
    if reason := why_withheld(edge := history_of(tensor)):
        raise NeedsGuards(reason)
    if _is_partial(edge) or is_partial_view(edge):
        raise NeedsGuards(
            "a hook or a gradient concerns a tensor that a captured branch or loop may have passed through unchanged, "
            "or went on to use"
        )
