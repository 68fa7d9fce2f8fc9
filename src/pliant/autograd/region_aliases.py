"""Keep writes right where the result of a branch or loop would, in eager mode, be another tensor or a view of one.

After `y = x if c else z`, a write to `y` may be a write to `x`. In a graph `y` is a new value, so that write would be
lost. Mostly it does not matter, because `x` is never used again. So the write only marks `x` as doubtful. If `x` is
used after all, or is visible outside the trace, the program guards that the two are distinct, or cannot be captured.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pliant.core.number import read_number
from pliant.core.storage import Storage, WriteObserver
from pliant.core.tape import is_data_view
from pliant.core.tensor import Tensor, View, from_data
from pliant.graph.errors import CaptureError, NeedsGuards
from pliant.graph.ir import Value
from pliant.graph.tracer import Tracer
from pliant.sizes import prove

# Gives a plain or symbolic bool. It is called only when the answer matters.
LazyCondition = Callable[[], bool]

_WRITTEN = (
    "an in-place write reaches a tensor that a captured branch or loop may have passed through unchanged, and it is "
    "used under both names; write `x = x + y` instead of `x += y`, or clone() it first"
)
_TWO_NAMES = (
    "a hook, a gradient or `.data =` concerns a tensor that a captured branch or loop may have passed through "
    "unchanged; clone() it first"
)
_HIDDEN_VIEW = "it gives its caller a view that a captured branch or loop has chosen; clone() that view"


def always() -> bool:
    """The condition that holds on every run."""
    return True


@dataclass(eq=False)
class _Link(WriteObserver):
    """Where `condition` holds, a write to `memory` is also a write to `other`, which is not a view."""

    is_settled_by_write = True

    memory: Storage
    other: Tensor
    condition: LazyCondition
    tracer: Tracer
    # Whether `other` is the result of a region and `memory` its origin. If not, it is the reverse, or both are results.
    leads_to_result: bool
    # The values of both tensors, if neither can be a view of the other. They are then one tensor, or apart.
    wholes: tuple[Value, Value] | None = None
    # Whether it leads through a `.data`. A write along it changes what has been saved, without an error.
    is_unversioned: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether the tensor that fills `memory` cannot be a mere view of `other`."""
        return self.wholes is not None and self.other._data in self.wholes

    def before_write(self) -> None:
        self.follow((), {self.memory})

    def before_singling_out(self, tensor: Tensor) -> None:
        # A view is a tensor of its own. And an origin's gradient is whole, with what comes through the result.
        if tensor._view is None and not self.leads_to_result:
            _refuse_if_taken([self], _TWO_NAMES)

    def before_rebinding(self) -> None:
        _refuse_if_taken([self], _TWO_NAMES)
        # It is guarded not to hold, and the link back would lead to the tensor's new memory.
        for back in self.other._storage.on_write:
            if isinstance(back, _Link) and back.condition is self.condition and back.other._storage is self.memory:
                self.other._storage.remove_observer(back)

    def follow(self, path: Sequence[_Link], visited: set[Storage]) -> None:
        """Cast doubt on `other`, and on whatever may in turn be `other`."""
        other, memory, path = self.other, self.other._storage, (*path, self)
        if memory in visited:
            return
        # It may be an input, whose caller sees the write.
        if memory.writes or self.tracer.producers.get(other._data) is None or any(x.is_unversioned for x in path):
            _refuse_if_taken(path)
            return
        memory.add_observer(_Doubt(memory, path))
        for observer in memory.on_write:
            if not isinstance(observer, _Link):
                # What is guarded only once the memory is written, such as that it is a copy, matters now too.
                if observer.is_settled_by_write:
                    observer.before_write()
            elif observer.leads_to_result or not self.leads_to_result:  # two origins of one result are not each other
                observer.follow(path, visited | {memory})


class Choice(WriteObserver):
    """Where `condition` holds, the result of a region that has this memory is what `steps` make of `other`."""

    is_settled_by_write = True

    def __init__(self, other: Tensor, condition: LazyCondition, steps: Sequence[View] = ()) -> None:
        self.other, self.condition, self.steps = other, condition, steps
        # A view learns of a write only when it is next used, so its base has to tell.
        self._values = [(tensor, tensor._data) for tensor in (other, _base(other))]
        self._node = other._node

    @property
    def is_intact(self) -> bool:
        """Whether `other` is still what it was at the time."""
        is_unwritten = all(tensor._data is value for tensor, value in self._values)
        return is_unwritten and self.other._node is self._node and not is_doubted(self.other)

    def brings_gradient_to(self, result: Tensor) -> bool:
        """Whether `result`, as the older tensor, would also get the gradient of all else computed from that."""
        return not self.steps and self.other._node is not None and result._node is not None


def note_choice(result: Tensor, other: Tensor, condition: LazyCondition, steps: Sequence[View] = ()) -> None:
    """Note that, where `condition` holds, a region has given `other` itself, or a view of it, as `result`."""
    result._storage.add_observer(Choice(other, condition, steps))


class _TakenAsContiguous(WriteObserver):
    """`contiguous()` has left a tensor of this memory as it was. It would have copied a view that a region chose."""


_TAKEN_AS_CONTIGUOUS = _TakenAsContiguous()


def note_taken_as_contiguous(tensor: Tensor) -> None:
    """Note that `contiguous()` has given a traced tensor itself."""
    if _origins(tensor._storage):
        tensor._storage.add_observer(_TAKEN_AS_CONTIGUOUS)


def is_taken_as_contiguous(tensor: Tensor) -> bool:
    """Whether `contiguous()` has given a region's result itself, although its choices may be strided."""
    return any(map(_may_have_been_copied, _origins(tensor._storage)))


def _may_have_been_copied(link: _Link) -> bool:
    if _TAKEN_AS_CONTIGUOUS not in link.memory.on_write:
        return False
    may_be_view = not link.is_whole or bool(viewed_sources(link.other))
    return may_be_view or any(memory.strides is not None for memory in sources(link.other))


def choices(memory: Storage) -> list[Choice]:
    """What the tensor that fills a memory may be in eager mode."""
    return [each for each in memory.on_write if isinstance(each, Choice) and each.is_intact]


def _refuse_if_taken(path: Sequence[_Link], message: str = _WRITTEN) -> None:
    with path[0].tracer.recording():
        if all(link.condition() for link in path):
            raise CaptureError(message)


@dataclass(eq=False)
class _Doubt(WriteObserver):
    """Where all links of `path` hold, eager code has written to this memory. That matters only if it is read."""

    memory: Storage
    path: Sequence[_Link]

    def before_read(self) -> None:
        _refuse_if_taken(self.path)
        self.memory.remove_observer(self)


def _base(tensor: Tensor) -> Tensor:
    while tensor._view is not None:
        tensor = tensor._view.parent
    return tensor


def is_doubted(tensor: Tensor) -> bool:
    """Whether a write may have reached a dense tensor, so that using it would need a guard."""
    return any(isinstance(observer, _Doubt) for observer in tensor._storage.on_write)


def link(
    tracer: Tracer,
    result: Tensor,
    other: Tensor,
    condition: LazyCondition,
    is_origin: bool = True,
    is_whole: bool = False,
) -> None:
    """Note that, where `condition` holds, `result` shares memory with `other`: an older tensor, or another result."""
    wholes = (tracer.value_of(result), tracer.value_of(other)) if is_whole else None
    is_unversioned = is_data_view(other)
    result, other = _base(result), _base(other)
    result._storage.add_observer(_Link(result._storage, other, condition, tracer, False, wholes, is_unversioned))
    other._storage.add_observer(_Link(other._storage, result, condition, tracer, is_origin, wholes, is_unversioned))


def doubt(tracer: Tracer, tensor: Tensor, condition: LazyCondition) -> None:
    """Note that, where `condition` holds, eager code would have written to `tensor`."""
    _Link(Storage(), _base(tensor), condition, tracer, False).before_write()


def sources(tensor: Tensor) -> set[Storage]:
    """Every memory that `tensor` may be in, in eager mode."""
    found, pending = set(), [tensor._storage]
    while pending:
        if (memory := pending.pop()) not in found:
            found.add(memory)
            pending += [each.other._storage for each in _origins(memory)]
            pending += _wholes(memory)
    return found


def viewed_sources(tensor: Tensor) -> set[Storage]:
    """Those of its `sources` that `tensor` may be a view of."""
    if tensor._view is not None or _wholes(tensor._storage):
        return sources(tensor)
    found: set[Storage] = set()
    for memory in sources(tensor):
        for each in _origins(memory):
            found |= set() if each.is_whole else sources(each.other)
    return found


def _origins(memory: Storage) -> list[_Link]:
    return [each for each in memory.on_write if isinstance(each, _Link) and not each.leads_to_result]


class HiddenSharing(NamedTuple):
    """Where `condition` holds, eager code may have `result` in one of `memories`, and no `Choice` says how."""

    result: Tensor
    memories: set[Storage]
    condition: bool


def hidden_sharing(results: Iterable[Tensor], inputs: Iterable[Tensor]) -> Iterator[HiddenSharing]:
    """The shared memory that a caller gets from eager code, and that cannot be made again after a program."""
    by_memory = {tensor._storage: tensor for tensor in results}
    reached = collections.Counter(
        memory for tensor in by_memory.values() for memory in set().union(*map(_with_originals, sources(tensor)))
    )
    visible = {memory for memory, count in reached.items() if count > 1} | {tensor._storage for tensor in inputs}
    visible |= {memory for memory in reached if not visible.isdisjoint(_with_originals(memory))}

    def follow(memory: Storage, known: dict[Storage, tuple[set[Storage], bool]]) -> tuple[set[Storage], bool]:
        if memory not in known:
            memories, condition = known[memory] = set[Storage](), False
            for link in _origins(memory):
                if not _is_spelled_out(link):
                    found = visible & sources(link.other)
                    holds = _may_be_shared(link) if found else False
                else:
                    found, further = follow(link.other._storage, known)
                    holds = link.condition() & further if found else False
                memories, condition = memories | found, condition | holds
            known[memory] = memories, condition
        return known[memory]

    for memory, result in by_memory.items():
        if (found := follow(memory, {}))[0]:
            yield HiddenSharing(result, *found)


def _with_originals(memory: Storage) -> set[Storage]:
    """A memory, and if `contiguous()` or `reshape` has made it, those that it would have kept for other sizes."""
    originals = [] if _origins(memory) else [sources(each.other) for each in choices(memory)]
    return {memory}.union(*(_with_originals(other) for found in originals for other in found))


def refuse_hidden_views(results: Iterable[Tensor], inputs: Iterable[Tensor]) -> None:
    """Guard against all `hidden_sharing`."""
    if any(each.condition for each in hidden_sharing(results, inputs)):
        raise NeedsGuards(_HIDDEN_VIEW)


def _is_spelled_out(link: _Link) -> bool:
    """Whether, wherever a link holds, one of its ends has been noted to be a certain tensor in the other's memory."""
    ends = link.memory, link.other._storage
    return not _may_have_been_copied(link) and any(
        each.other._storage is other and each.condition in (link.condition, always)
        for one, other in (ends, ends[::-1])
        for each in choices(one)
    )


def _may_be_shared(link: _Link) -> bool:
    """A link's condition does not say which arms were taken further inside, but tensors that differ are not one."""
    if link.wholes is None:
        return link.condition()
    left, right = map(from_data, link.wholes)
    if (left.dtype, left.ndim) != (right.dtype, right.ndim):
        return False
    sizes = [one == other for one, other in zip(left.shape, right.shape)]
    if not all(map(prove, sizes)):
        return functools.reduce(operator.and_, sizes, link.condition())
    return link.condition() & read_number(((left == right) | (left != left)).all())


def _wholes(memory: Storage) -> list[Storage]:
    """The memory that this one is kept equal to a part of, as a slice of a jagged tensor is. See `jagged.parts`."""
    return [whole._storage for observer in memory.on_write if (whole := observer.whole) is not None]


def refuse_writes_to_parts(written: Sequence[Tensor], used: Sequence[Tensor]) -> None:
    """A part and its whole learn of each other's writes only outside branches and loops."""

    def home(memory: Storage) -> Storage:
        return next(map(home, _wholes(memory)), memory)

    memories = [tensor._storage for tensor in (*written, *used)]
    pairs = ((target._storage, memory) for target in written for memory in memories)
    if any(map(_wholes, memories)) and any(one is not other and home(one) is home(other) for one, other in pairs):
        raise CaptureError(
            "a captured branch or loop writes to a jagged tensor or to a slice of it, and also uses the other; "
            "take the slice inside the branch or loop"
        )


def link_results(
    tracer: Tracer,
    results: Sequence[Tensor],
    memories: Sequence[set[Storage]],
    viewed: set[Storage],
    origins: dict[Storage, Tensor],
    condition: LazyCondition,
) -> None:
    """Link the results of a region, whose `sources` inside it were `memories`, to each other and to outer tensors.

    `viewed` are the memories of which any result may be a view.
    """
    for position, (result, possible) in enumerate(zip(results, memories)):
        for memory, origin in origins.items():
            if memory in possible:
                link(tracer, result, origin, condition, is_whole=viewed.isdisjoint(possible & origins.keys()))
        for earlier, earlier_possible in zip(results[:position], memories):
            if common := (possible & earlier_possible) - origins.keys():
                link(tracer, result, earlier, condition, is_origin=False, is_whole=viewed.isdisjoint(common))
