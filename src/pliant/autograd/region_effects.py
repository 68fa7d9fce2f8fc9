"""What a branch or a loop does besides giving values: it writes to tensors from outside, and passes some of them on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pliant.autograd.mutation import is_part, record_write, write
from pliant.autograd.passing import SAME_HISTORY, origin_of
from pliant.autograd.region_aliases import LazyCondition, choices, note_choice
from pliant.autograd.watching import refuse_renewing_watched_views, watch, why_withheld, withhold
from pliant.core.state import setting
from pliant.core.storage import WriteObserver
from pliant.core.tape import Leaf, history_of
from pliant.core.tensor import Tensor, View
from pliant.graph.errors import CaptureError
from pliant.graph.ir import map_sizes, sizes_in
from pliant.graph.region_tracer import Region
from pliant.graph.tracer import Capture, Tracer
from pliant.sizes import SymBool, SymInt
from pliant.sizes.symbolic import unwrap

_REMADE = (
    "the gradient of a view cannot be taken, hooked or retained after a compiled branch or loop has used it and may "
    "have written to its base; clone() the view first"
)
_REPLACED_VIEW = "a write replaces all of a view that a captured branch or loop has chosen; clone() that view"


def _has_recorded_write(region: Region, capture: Capture) -> bool:
    """Whether gradients see any of a region's writes to a tensor from outside."""
    return origin_of(capture.stand_in._data, region.producers, SAME_HISTORY) is not capture.value


@dataclass
class Writes:
    """The kinds of write that regions have made to a tensor from outside."""

    is_recorded: bool = False
    outdates_saved: bool = False
    is_through_data: bool = False
    cuts_history: bool = False
    # Its views with a history that the regions have made again. Gradients go from those straight to the base.
    remade: list[Tensor] = field(default_factory=list)


def written_in(regions: Sequence[Region]) -> dict[Tensor, Writes]:
    """The tensors from outside that any of `regions` writes to."""
    written: dict[Tensor, Writes] = {}
    for region in regions:
        for capture in region.changed():
            writes, storage = written.setdefault(capture.original, Writes()), capture.stand_in._storage
            writes.is_recorded |= _has_recorded_write(region, capture)
            writes.outdates_saved |= storage.version > 0
            writes.is_through_data |= storage.has_unversioned_writes
            writes.cuts_history |= storage.place is not None and bool(storage.place.cut_histories)
    views = [view for region in regions for view in region.remade_views().values()]
    for target, writes in written.items():
        writes.remade += (view for view in views if view._storage is target._storage)
    return written


def write_back(target: Tensor, result: Tensor, writes: Writes) -> None:
    """Make a region's writes, as one."""
    storage = target._storage
    version, count = storage.version, storage.writes
    if writes.cuts_history:
        storage.before_cutting_history(result._node)
    with setting(grad_enabled=False):
        write(target, result, allow_overlap=True)
    storage.version, storage.writes = version + writes.outdates_saved, count + writes.outdates_saved
    storage.writes += writes.is_through_data
    if writes.is_recorded and result._node is not None and not isinstance(target._node, Leaf):
        refuse_renewing_watched_views(storage)
        # With no node in between, it shows that the tensor may be as it was, or may have been used further.
        record_write(target, result)
        # What is kept equal to it, as a slice of a jagged tensor is, has so far taken over only the elements.
        with setting(grad_enabled=True):
            storage.after_write()
        if target.retains_grad:
            watch(target)
    elif writes.remade:
        refuse_renewing_watched_views(storage)
        for view in writes.remade:
            withhold(view, _REMADE)


@dataclass(eq=False)
class _PerhapsPart(WriteObserver):
    """Where `condition` holds, the result of a region that fills this memory is a part of a larger tensor."""

    tracer: Tracer
    condition: LazyCondition

    def before_cutting_history(self) -> None:
        with self.tracer.recording():
            if self.condition():
                raise CaptureError(_REPLACED_VIEW)


def may_be_part(tensor: Tensor) -> bool:
    """Whether a traced tensor may be, in eager code, a part of a larger one."""
    return is_part(tensor) or any(isinstance(each, _PerhapsPart) for each in tensor._storage.on_write)


def note_part(tracer: Tracer, result: Tensor, holds: LazyCondition) -> None:
    """Note that the result of a region may be a part of a larger tensor where `holds`."""
    result._storage.add_observer(_PerhapsPart(tracer, holds))


def note_choices(region: Region, ends: Sequence[Tensor], results: Sequence[Tensor], holds: LazyCondition) -> None:
    """Note the results that, where `holds`, are a tensor from outside or another result, or a view of one."""
    origins = region.origins()
    same = {capture.stand_in: capture.original for capture in region.captures.values()}
    for end, result in zip(ends, results):
        if same.setdefault(end, result) is not result:
            note_choice(result, same[end], holds)
    for end, result in zip(ends, results):
        steps: list[View] = []
        while same.get(end, result) is result and (view := end._view) is not None and _has_outer_sizes(region, view):
            steps, end = [view, *steps], view.parent
        if steps and same.get(end, result) is not result:
            note_choice(result, same[end], holds, steps)
    for end, result in zip(ends, results):
        if may_be_part(end) or may_be_part(origins.get(end._storage, end)):
            note_part(region.parent, result, holds)
        if reason := _why_uses_are_hidden(region, end):
            withhold(result, reason)


def _why_uses_are_hidden(region: Region, end: Tensor) -> str | None:
    """Why a result would lack the gradient of uses that eager code has made of the same tensor, if it would."""
    if end in region.remade_views():
        return _REMADE
    same = (each.other for each in choices(end._storage) if not each.steps and end._view is None)
    reasons = (why_withheld(history_of(end)), *(_why_uses_are_hidden(region, other) for other in same))
    return next(filter(None, reasons), None)


def _has_outer_sizes(region: Region, view: View) -> bool:
    params = map_sizes(tuple(view.params.values()), unwrap, SymInt | SymBool)
    return all(map(region.is_outer, sizes_in(params)))
