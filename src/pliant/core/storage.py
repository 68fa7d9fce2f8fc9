"""What tensors that share memory have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pliant.core.primitive import ViewPrimitive
    from pliant.core.tensor import Tensor


class Storage:
    """The counters of one block of memory."""

    __slots__ = ("__weakref__", "on_write", "strides", "version", "writes")

    def __init__(self) -> None:
        # `writes` tells views that they are out of date. `version` tells saved tensors, and skips writes to `.data`.
        self.writes = 0
        self.version = 0
        # Guards that matter only if this memory is written, such as those that made a reshape a view or a copy.
        # One that has a method `after_write` is also told when the write is complete.
        self.on_write: tuple[Callable[[], None], ...] = ()
        # While tracing, the strides of an input that is not contiguous.
        self.strides: tuple[Any, ...] | None = None


class DataStorage(Storage):
    """The memory of an eager `.data`. It has counters of its own, and the hooks of the tensor that it came from."""

    __slots__ = ("_origin",)

    def __init__(self, origin: Storage) -> None:
        self._origin: Storage = origin._origin if isinstance(origin, DataStorage) else origin
        self.writes = self.version = 0
        self.strides = None

    @property
    def on_write(self) -> tuple[Callable[[], None], ...]:
        return self._origin.on_write

    @on_write.setter
    def on_write(self, hooks: tuple[Callable[[], None], ...]) -> None:
        self._origin.on_write = hooks


class View:
    """How a tensor was made from its parent. Replaying it brings the tensor up to date after a write."""

    __slots__ = ("_former", "_parent", "is_tracked", "is_versioned", "params", "parent_node", "primitive", "writes")

    def __init__(self, parent: Tensor, primitive: ViewPrimitive, params: Mapping[str, Any], is_tracked: bool) -> None:
        self._parent = parent
        self._former = parent._former
        self.primitive = primitive
        self.params = params
        # Whether gradients flow between the view and its parent. They do not through `detach`, for one.
        self.is_tracked = is_tracked
        # Whether a write through the view outdates saved tensors. One through `.data` does not.
        self.is_versioned = True
        self.parent_node = parent._node
        self.writes = parent._storage.writes

    @property
    def parent(self) -> Tensor:
        """The tensor that the view was made from, as it was before any later in-place change of its shape."""
        return before_reshaping(self._parent, self._former)


def before_reshaping(tensor: Tensor, former: Tensor | None) -> Tensor:
    """`tensor` as it was when its `_former` was `former`, which is before any later `unsqueeze_` or the like."""
    while tensor._former is not former and tensor._former is not None:
        tensor = tensor._former
    return tensor
