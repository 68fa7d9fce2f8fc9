"""Parts of a jagged tensor that act as views although no strides lead to their elements.

`x[:, 1:]` is a view of each row, but the values of all rows together have gaps of unequal size. So such a part is a
copy that is kept equal to the whole: a write to either is repeated on the other, through the hooks of their storages.
No hook sees a write through NumPy. So while either has been lent out, the two are compared before each read.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from pliant.autograd.mutation import write
from pliant.core.arrays import is_array, is_in_host_memory
from pliant.core.dispatch import current
from pliant.core.lending import is_lent
from pliant.core.state import builds_program, setting, state
from pliant.core.storage import Change, Storage, WriteObserver, next_change
from pliant.core.tape import Leaf
from pliant.core.tensor import Tensor, from_array
from pliant.primitives.indexing import gather, scatter


class Part(WriteObserver):
    """The hook on the storage of a copy of `whole[indices]`."""

    def __init__(self, values: Tensor, whole: Tensor, indices: Sequence[Tensor], may_overlap: bool) -> None:
        self._whole, self._change = whole, next_change(whole)
        self._own_change = next_change(values)
        self.indices, self.may_overlap = indices, may_overlap
        # The storage holds this object, so strong references would keep the copy until the collector runs.
        self._values = weakref.ref(values, functools.partial(Part._drop_history, weakref.ref(self)))
        self._storage = weakref.ref(values._storage)
        self._data, self._node = values._data, values._node
        self._is_tracked = state.grad_enabled or whole._node is None
        self._is_busy = False
        self.may_be_stale = is_in_host_memory(whole._data) and is_lent(whole._data)
        values._storage.add_observer(self)
        (_parts_of(whole._storage) or _Parts(whole._storage)).add(self)

    @property
    def whole(self) -> Tensor:
        """The tensor that the copy was taken from."""
        return self._change.before(self._whole)

    @staticmethod
    def _drop_history(reference: weakref.ref[Part], _: object) -> None:
        """If only a `detach()` of the copy is left, it must not keep the tape alive."""
        if (part := reference()) is not None and is_array(part.whole._data):
            part._whole, part._change, part._node = part.whole._alias(), Change(), None

    def _copy(self) -> Tensor:
        values = self._values()
        if values is not None:
            return self._own_change.before(values)
        # An eager `detach()` keeps the memory alive, but not the tensor that it came from.
        if not is_array(self._data):
            raise RuntimeError("this write cannot reach a detached slice of a jagged tensor; clone() the slice first")
        return from_array(self._data, self._storage())

    def before_write(self) -> None:
        if self.may_overlap and not self._is_busy:
            raise RuntimeError(
                "several elements of this part of a tensor may stand for one element of the whole; clone() it before "
                "writing"
            )

    def after_write(self) -> None:
        """Repeat a write to the copy on the whole."""
        values = self._copy()
        is_recorded = values._node is not self._node and not isinstance(values._node, Leaf | None)
        self._repeat(self.whole, lambda: scatter(self.whole, values, *self.indices, combiner="replace"), is_recorded)

    def follow(self) -> None:
        """Repeat a write to the whole on the copy."""
        values = self._copy()
        is_recorded = self._values() is not None and not isinstance(values._node, Leaf)
        if is_recorded and state.grad_enabled and not self._is_tracked and state.interpreter is not None:
            state.interpreter.noticing_history()
        self._repeat(values, lambda: gather(self.whole, *self.indices), is_recorded)

    def _repeat(self, target: Tensor, elements: Callable[[], Tensor], is_recorded: bool) -> None:
        if self._is_busy:
            return
        self._is_busy = True
        try:
            with setting(grad_enabled=state.grad_enabled and self._is_tracked and is_recorded):
                write(target, elements(), "a write through a slice of a jagged tensor")
        finally:
            self._is_busy = False
            self._node = self._copy()._node

    def before_loan(self) -> bool:
        """Have the whole watch the copy, if a write to that has one meaning and a direct way there."""
        storage, arrays = self.whole._storage, self._arrays()
        if self.may_overlap or not arrays or is_copy(storage) or not arrays[1].flags.writeable:
            return False
        if not any(isinstance(hook, _LentCopy) and hook.copy is arrays[0] for hook in storage.on_write):
            storage.add_observer(_LentCopy(storage, *arrays))
        return True

    def before_read(self) -> None:
        """Take over what NumPy has written to the whole."""
        if self._is_busy:
            return
        self.whole._storage.before_read()
        if self.may_be_stale and (arrays := self._arrays()):
            own, whole, *indices = arrays
            self.may_be_stale = is_lent(whole)
            if _differences(own, fresh := whole[tuple(indices)]).any():
                self._repeat(self._copy(), lambda: from_array(np.asarray(fresh)), is_recorded=False)

    def _arrays(self) -> list[np.ndarray]:
        """The elements of the copy, the whole and the indices, if they are at hand. A program settles its inputs."""
        arrays = [tensor._data for tensor in (self._copy(), self.whole, *self.indices)]
        return arrays if not builds_program() and all(is_in_host_memory(array) for array in arrays) else []

    def continued(self, values: Tensor, indices: Sequence[Tensor], may_overlap: bool) -> bool:
        """Make `values`, a part of the copy, a part of the whole instead if that is the same. The copy can then go."""
        copy = self._copy()
        if len(indices) > 1 or any(index.ndim != 1 for index in self.indices) or copy._node is not self._node:
            return False
        part = Part(
            values,
            current(self.whole),
            [gather(own, *indices) for own in self.indices],
            may_overlap or self.may_overlap,
        )
        part._is_tracked = self._is_tracked and (state.grad_enabled or copy._node is None)
        return True


def _differences(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Where two arrays of one dtype have other bits."""
    bits = f"V{left.itemsize}"
    return np.asarray(left.view(bits) != np.asarray(right).view(bits))


class _Parts(WriteObserver):
    """The hook on the storage of a whole. It leaves with the last part, since a hook rules out the fastest writes."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._members: dict[weakref.ref[Part], None] = {}  # a set that keeps its order

    def add(self, part: Part) -> None:
        """Keep `part` up to date for as long as it is in use."""
        self._members[weakref.ref(part, self._remove)] = None
        self._storage.add_observer(self)

    def _remove(self, member: weakref.ref[Part]) -> None:
        del self._members[member]
        if not self._members:
            self._storage.remove_observer(self)

    def _parts(self) -> list[Part]:
        return [part for member in list(self._members) if (part := member()) is not None]

    def after_write(self) -> None:
        """Bring each part up to date."""
        for part in self._parts():
            part.follow()

    def before_loan(self) -> bool:
        """From now on the parts may miss a write."""
        for part in self._parts():
            part.may_be_stale = True
        return True


class _LentCopy(WriteObserver):
    """The hook on the storage of a whole while NumPy has the copy of a part. That array may outlive the part."""

    def __init__(self, storage: Storage, copy: np.ndarray, whole: np.ndarray, *indices: np.ndarray) -> None:
        self._storage = weakref.ref(storage)
        self.copy, self._whole, self._indices = copy, whole, indices
        self._agreed = copy.copy()

    def before_read(self) -> None:
        """Give the whole what NumPy has written to the copy."""
        storage, is_changed = self._storage(), _differences(self.copy, self._agreed)
        assert storage is not None
        if is_changed.any():
            self._whole[self._indices] = np.where(is_changed, self.copy, self._whole[self._indices])
            if (parts := _parts_of(storage)) is not None:
                parts.before_loan()
        self.after_write()
        if not is_lent(self.copy):
            storage.remove_observer(self)

    def after_write(self) -> None:
        """Show NumPy the elements of the whole."""
        self.copy[...] = self._agreed = self._whole[self._indices]


def _parts_of(storage: Storage) -> _Parts | None:
    return next((hook for hook in storage.on_write if isinstance(hook, _Parts)), None)


def part_of(whole: Tensor, *indices: Tensor, may_overlap: bool = False) -> Tensor:
    """`gather(whole, *indices)` of dense tensors, as a view. One that may repeat elements cannot be written."""
    values, whole = gather(whole, *indices), current(whole)
    outer = part_in(whole._storage)
    if outer is not None and outer._values() is whole and outer.continued(values, indices, may_overlap):
        return values
    return keep_equal(values, whole, indices, may_overlap)


def keep_equal(values: Tensor, whole: Tensor, indices: Sequence[Tensor], may_overlap: bool) -> Tensor:
    """Make `values`, a new copy of `whole[indices]`, a part of `whole`."""
    Part(values, whole, indices, may_overlap)
    return values


class _Seal(WriteObserver):
    def before_write(self) -> None:
        raise RuntimeError(
            "this reshape of a jagged tensor had to move its elements, so a write would not reach the original; "
            "write to that, or clone() this first"
        )


_SEAL = _Seal()


def sealed(values: Tensor) -> Tensor:
    """Mark a copy that the dense op may or may not have made, so that a write to it raises instead of being lost."""
    values._storage.add_observer(_SEAL)
    return values


def is_copy(storage: Storage) -> bool:
    """Whether this is the memory of a part or of a sealed copy."""
    return any(hook is _SEAL or isinstance(hook, Part) for hook in storage.on_write)


def part_in(storage: Storage) -> Part | None:
    """The part whose copy this memory is, if it is one."""
    return next((hook for hook in storage.on_write if isinstance(hook, Part)), None)


def home_of(storage: Storage) -> Storage:
    """The memory that this one would be a part of, if all parts were views."""
    while (part := part_in(storage)) is not None:
        storage = part.whole._storage
    return storage


def can_repeat_later(targets: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether a program with these `inputs` may write `targets`, and leave their parts to `repeat_writes`."""
    for storage in (target._storage for target in targets if target._storage.on_write):
        part, home = part_in(storage), home_of(storage)
        if _SEAL in storage.on_write or (part is not None and part.may_overlap):
            return False
        if any(other._storage is not storage and home_of(other._storage) is home for other in inputs):
            return False
    return True


def repeat_writes(targets: Sequence[Tensor]) -> None:
    """Bring up to date whatever is kept equal to the tensors that a program has written."""
    for target in targets:
        target._storage.after_write()
