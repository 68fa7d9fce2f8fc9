"""What tensors that share memory have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pliant.core.lending import lend
from pliant.core.state import state
from pliant.core.types import Params
from pliant.sizes.symbolic import DataDependentError

if TYPE_CHECKING:
    import numpy as np

    from pliant.core.primitive import ViewPrimitive
    from pliant.core.tape import TapeNode
    from pliant.core.tensor import Tensor


class WriteObserver:
    """Something that has to know of the writes to a memory. Every write, in every mode, tells it in the same way."""

    # Whether one write settles it for good, as it does a guard. A trace then forgets it.
    is_settled_by_write = False

    @property
    def whole(self) -> Tensor | None:
        """The tensor that the observed memory is kept equal to a part of, if there is one."""
        return None

    def before_write(self) -> None:
        """Called while the old elements are still there. It may raise, to refuse the write."""

    def before_singling_out(self, tensor: Tensor) -> None:
        """Called when it comes to matter which very tensor of this memory `tensor` is, as it does for a hook."""

    def before_cutting_history(self) -> None:
        """Called before a traced write replaces a whole tensor. Were that part of more, its history would get zeros."""

    def before_rebinding(self) -> None:
        """Called before a tensor of this memory is given another, which each of its other names would see."""

    def after_write(self) -> None:
        """Called when the write and its history are complete."""

    def before_read(self) -> None:
        """Called before the elements are used, so that writes which only NumPy has seen can be passed on."""

    def before_loan(self) -> bool:
        """Called before NumPy is given the memory. Says whether it may write there."""
        return True


class InputPlace:
    """Where an input of a trace lies in its memory. Only the trace of a whole call can tell."""

    # Whether the trace depends on it.
    is_used = False
    # The histories that the input had when a write replaced all of it by something not computed from it.
    cut_histories: tuple[TapeNode | None, ...] = ()

    def use(self) -> None:
        """Note that the trace depends on the input's strides. Raise unless it has the real ones."""
        raise DataDependentError(
            "the strides and the offset of a tensor from outside are not known here; take that view before the branch "
            "or the loop, or clone() the tensor"
        )

    def offset(self) -> int:
        """How many bytes of the memory lie before the input's first element."""
        self.use()
        return 0


class Storage:
    """The counters of one block of memory."""

    __slots__ = ("__weakref__", "on_write", "place", "strides", "version", "writes")

    def __init__(self) -> None:
        # `writes` tells views that they are out of date. `version` tells saved tensors, and skips writes to `.data`.
        self.writes = 0
        self.version = 0
        self.on_write: tuple[WriteObserver, ...] = ()
        # While tracing, the strides of an input that is not contiguous.
        self.strides: tuple[int, ...] | None = None
        # While tracing, where an input lies. Any other traced tensor fills a block of its own.
        self.place: InputPlace | None = None

    @property
    def has_unversioned_writes(self) -> bool:
        """Whether some write went through `.data`."""
        return self.writes > self.version

    def add_observer(self, observer: WriteObserver) -> None:
        """Tell `observer` of each write from now on."""
        if observer not in self.on_write:
            self.on_write += (observer,)

    def remove_observer(self, observer: WriteObserver) -> None:
        """Stop telling `observer`."""
        self.on_write = tuple(other for other in self.on_write if other is not observer)

    def before_write(self) -> None:
        """Tell the observers that a write is about to happen."""
        for observer in self.on_write:
            observer.before_write()

    def before_cutting_history(self, history: TapeNode | None) -> None:
        """Tell the observers that no gradient will reach what a traced write is about to replace."""
        if self.place is not None:
            self.place.cut_histories += (history,)
        for observer in self.on_write:
            observer.before_cutting_history()

    def after_write(self) -> None:
        """Tell the observers that a write is complete."""
        for observer in self.on_write:
            observer.after_write()

    def before_read(self) -> None:
        """Tell the observers that the elements are about to be used."""
        for observer in self.on_write:
            observer.before_read()

    def lend(self, array: np.ndarray) -> np.ndarray:
        """A view of `array`, which lies in this memory, to give to the user."""
        loan = lend(array)
        for observer in self.on_write:
            if not observer.before_loan():
                loan.flags.writeable = False
        return loan


class DataStorage(Storage):
    """The memory of an eager `.data`. It has counters of its own, and the observers of the tensor that it came from."""

    __slots__ = ("_origin",)

    def __init__(self, origin: Storage) -> None:
        self._origin: Storage = origin._origin if isinstance(origin, DataStorage) else origin
        self.writes = self.version = 0
        self.strides = self.place = None

    @property
    def on_write(self) -> tuple[WriteObserver, ...]:
        return self._origin.on_write

    @on_write.setter
    def on_write(self, observers: tuple[WriteObserver, ...]) -> None:
        self._origin.on_write = observers


class Change:
    """The next change of a tensor's shape or memory, as by `unsqueeze_` or `.data =`.

    What was made from the tensor before holds this, and afterwards finds here the tensor as it was. That is freed
    with the last of them.
    """

    former: Tensor | None = None

    def before(self, tensor: Tensor) -> Tensor:
        """`tensor` as it was before this change."""
        return tensor if self.former is None else self.former


def next_change(tensor: Tensor) -> Change:
    """The change that `tensor` has yet to undergo."""
    change = tensor._change
    if change is None:
        change = tensor._change = Change()
    return change


class View:
    """How a tensor was made from its parent. Replaying it brings the tensor up to date after a write."""

    __slots__ = (
        "_change",
        "_parent",
        "hides_history",
        "is_tracked",
        "is_variable",
        "is_versioned",
        "params",
        "parent_node",
        "primitive",
        "tangents_only",
        "writes",
    )

    def __init__(self, parent: Tensor, primitive: ViewPrimitive, params: Params, is_tracked: bool) -> None:
        self._parent = parent
        self._change = parent._change or next_change(parent)
        self.primitive = primitive
        self.params = params
        # Whether gradients flow between the view and its parent. They do not through `detach`, for one.
        self.is_tracked = is_tracked
        # Whether that is only because of `no_grad`, so that nobody has asked for a write to go unseen.
        self.hides_history = not is_tracked and primitive.is_differentiable
        # Whether it is tracked for forward mode alone.
        self.tangents_only = (
            state.tangents_only and state.forward is not None and state.forward.has_gradient(parent._node)
        )
        # Whether a write through the view outdates saved tensors. One through `.data` does not.
        self.is_versioned = True
        # Whether a transform differentiates with respect to the view, whose history must then stay where it starts.
        self.is_variable = False
        self.parent_node = parent._node
        self.writes = parent._storage.writes

    @property
    def parent(self) -> Tensor:
        """The tensor that the view was made from, as it was before any later change of its shape or memory."""
        return self._change.before(self._parent)
