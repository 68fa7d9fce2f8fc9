"""Levels: how the entries of a packed axis are grouped into rows, and those into rows of rows.

The root level is the batch. Each other level gives every entry of its parent a run of entries of its own. Scores of
shape `(B, j, j)` have three levels: the batch, `j`, and `j` again *lifted* under each entry of the first `j`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

from pliant.core.dispatch import current
from pliant.core.number import read_number
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.primitives.checks import ensure
from pliant.primitives.creation import iota
from pliant.primitives.indexing import gather
from pliant.primitives.segments import lengths_of, segment_ids, segment_offsets
from pliant.sizes import prove, require_equal
from pliant.sizes.scope import using_scope

Method = TypeVar("Method", bound=Callable[..., object])


def _remembered(method: Method) -> Method:
    """Compute once. A level from outside a trace does so eagerly; what a trace records is kept for that trace alone."""

    @functools.wraps(method)
    def remembering(self: Level, *args: int) -> object:
        interpreter, key = state.interpreter, (method, *args)
        is_eager = self.is_eager or interpreter is None
        memory = self.eager_memory if is_eager else self.traced_memory.setdefault(interpreter, {})
        if key not in memory and is_eager and interpreter is not None:
            with setting(interpreter=None), using_scope(None):
                memory[key] = method(self, *args)
        elif key not in memory:
            memory[key] = method(self, *args)
        return memory[key]

    return remembering  # type: ignore[return-value]


class Level:
    """One level. It never changes, and computes its tensors when they are first needed.

    Give it `offsets` that have been checked, a function for its `lengths`, or the `width` that all its rows have.
    The root has only a `total`. It `is_batch` if the user knows it as the batch of a jagged tensor.
    """

    def __init__(
        self,
        parent: Level | None,
        *,
        offsets: Tensor | None = None,
        lengths: Callable[[], Tensor] | None = None,
        width: int | None = None,
        total: int | None = None,
        origin: Level | None = None,
        is_batch: bool = False,
    ) -> None:
        self.outer: tuple[Level, ...] = () if parent is None else parent.chain
        self.depth = len(self.outer)
        self.width = width
        self.is_batch = is_batch
        self._offsets, self._lengths, self._total, self._origin = offsets, lengths, total, origin
        self._predecessor: Level | None = None
        self.is_eager = state.interpreter is None
        self.eager_memory: dict[object, object] = {}
        self.traced_memory: weakref.WeakKeyDictionary[object, dict[object, object]] = weakref.WeakKeyDictionary()
        self._agreed: weakref.WeakSet[Level] = weakref.WeakSet()

    @property
    def parent(self) -> Level:
        """The level whose entries are this one's rows."""
        return self.outer[-1]

    @property
    def chain(self) -> tuple[Level, ...]:
        """Every level from the root to this one."""
        return (*self.outer, self)

    @property
    def origin(self) -> Level:
        """The level from which this one was lifted, or else itself."""
        return self._origin or self

    @_remembered
    def total(self) -> int:
        """The number of entries."""
        if self._total is not None:
            return self._total
        return read_number(self.offsets()[-1], 0) if self.width is None else self.parent.total() * self.width

    @_remembered
    def lengths(self) -> Tensor:
        """The length of each row."""
        if self._lengths is None:
            return lengths_of(self.offsets())
        lengths = self._lengths()
        if self.is_eager:
            # The function holds the levels that these lengths came from, and they hold theirs.
            self._lengths = lambda: lengths
        return lengths

    @_remembered
    def offsets(self) -> Tensor:
        """Where each row starts, and then the total."""
        if self._offsets is not None:
            return self._offsets
        if self.width is not None:
            return iota(length=self.parent.total() + 1) * self.width
        lengths = self.lengths()
        offsets = segment_offsets(lengths)
        # A sum that overflows turns negative.
        is_valid = (lengths >= 0) & (offsets[1:] >= 0)
        ensure(is_valid, "row {} of a jagged tensor cannot have length {}", self.parent.entries(), lengths)
        return offsets

    @_remembered
    def entries(self) -> Tensor:
        """The numbers of the entries: 0, 1, 2 and so on."""
        return iota(length=self.total())

    @_remembered
    def ancestors(self, depth: int) -> Tensor:
        """For each entry, the entry of the level at `depth` that holds it."""
        if depth == self.depth:
            return self.entries()
        if depth == self.depth - 1:
            return segment_ids(self.offsets(), total=self.total())
        return self.inherit(self.parent.ancestors(depth), self.depth - 1)

    def inherit(self, per_ancestor: Tensor, depth: int) -> Tensor:
        """A tensor with one entry for each of the level at `depth`, repeated to have one for each of this level."""
        return per_ancestor if depth == self.depth else gather(per_ancestor, self.ancestors(depth))

    @_remembered
    def positions(self, depth: int) -> Tensor:
        """For each entry, its coordinate along the level at `depth`."""
        if depth == 0:
            return self.ancestors(0)
        if depth == self.depth:
            return self.entries() - self.inherit(self.offsets(), depth - 1)
        return self.inherit(self.outer[depth].positions(depth), depth)

    def spans(self, depth: int) -> Tensor:
        """Offsets that group this level's entries by their ancestor at `depth`."""
        if depth == self.depth - 1:
            return self.offsets()
        if depth == self.depth:
            return iota(length=self.total() + 1)
        return gather(self.offsets(), self.parent.spans(depth))

    def regrouped(self, parent: Level) -> Level:
        """The same rows, under a level that has the entries of this one's parent in the same order."""
        level = Level(parent, offsets=self.offsets(), total=self.total())
        level._predecessor = self.origin
        return level

    def stands_for(self, other: Level) -> bool:
        """Whether this level is `other`, or took its place when outer dimensions were merged."""
        return self is other or (self._predecessor is not None and self._predecessor.stands_for(other))

    def under(self, parent: Level, total: int | None = None) -> Level:
        """This level's rows, repeated for each entry of `parent`, which lies at or below its own parent.

        `total` is the number of entries that this gives, if it is known.
        """
        origin = self.origin
        if self.parent is parent or origin.parent is parent:
            return self if self.parent is parent else origin
        if self.width is not None:
            return Level(parent, width=self.width)
        depth = origin.depth - 1
        unify(origin.parent, parent.chain[depth])
        if parent.depth == depth:
            return origin
        return Level(parent, lengths=lambda: parent.inherit(origin.lengths(), depth), total=total, origin=origin)


def _is_one_tensor(first: Tensor | None, second: Tensor | None) -> bool:
    return first is not None and second is not None and current(first)._data is current(second)._data


def unify(first: Level, second: Level, context: str = "jagged tensors cannot be combined", *values: object) -> None:
    """Require that two levels, and so their parents, have rows of the same lengths. `values` fill in `context`."""
    if first is second or second in first._agreed:
        return
    if first.depth != second.depth:
        raise RuntimeError(context.format(*values) + ": their jagged dimensions are nested differently")
    if first.depth == 0:
        template = context + ": one has {} rows and the other has {}"
        require_equal(first.total(), second.total(), template, *values, first.total(), second.total())
        return
    unify(first.parent, second.parent, context, *values)
    total = first.total
    if first.origin is not first and second.origin is not second and first.origin.depth == second.origin.depth:
        unify(first.origin, second.origin, context, *values)
    elif not _is_one_tensor(first._offsets, second._offsets):
        lengths = first.lengths(), second.lengths()
        # Fields take the three tensors first, and the context's own values after them.
        numbered = context.format(*(f"{{{3 + position}}}" for position in range(len(values))))
        template = numbered + ": row {0} has length {1} in one and {2} in the other"
        ensure(lengths[0] == lengths[1], template, first.parent.entries(), *lengths, values=values)
        # A message that reads the data keeps the check below from running before this one, which names the row.
        total = functools.partial(read_number, first.offsets()[-1], 0)
    if state.interpreter is None:
        first._agreed.add(second)
    elif not prove(first.total() == second.total()):
        template = context + ": one has {} entries and the other has {}"
        require_equal(first.total(), second.total(), template, *values, total(), second.total())
