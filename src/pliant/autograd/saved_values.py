"""Choose what a forward program keeps for its backward programs, and where."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pliant.autograd.recomputation import Forgotten, Recomputed
from pliant.autograd.region_aliases import is_doubted
from pliant.autograd.regions import loop, savers_in
from pliant.autograd.replaying import keeps_only_positions
from pliant.autograd.traced_tape import TracedTape, is_freed, is_region
from pliant.core.dispatch import current
from pliant.core.storage import Storage
from pliant.core.tape import Edge, PrimitiveNode, Saved, TapeNode
from pliant.core.tensor import Tensor, from_data
from pliant.graph import ir
from pliant.graph.errors import NeedsGuards
from pliant.graph.ir import Value
from pliant.graph.tracer import Tracer
from pliant.primitives.elementwise import cast, copy
from pliant.primitives.views import refine


class Entry(NamedTuple):
    """An input of a trace."""

    value: Value
    # The stand-in for its memory, if it is a tensor outside.
    tensor: Tensor | None
    edge: Edge | None
    # Whether the program takes it even if nothing reads it.
    is_needed: bool


class _Need(NamedTuple):
    """A value that a derivative reads."""

    value: Value
    edge: Edge | None
    # The memory in which eager code would keep it, if that is known.
    storage: Storage | None
    # The tensor that was saved, unless that is a view of this value.
    tensor: Tensor | None = None


class SavedValues:
    """The values that the nodes of a traced tape have saved: as inputs, as outputs, or as outputs that are added."""

    def __init__(
        self,
        tracer: Tracer,
        histories: Mapping[Value, Sequence[Edge]],
        tape: TracedTape,
        entries: Sequence[Entry],
        outputs: Sequence[Tensor],
        exits: Sequence[Edge | None],
        updates: Mapping[int, Value],
    ) -> None:
        self._tracer = tracer
        known = {*tape.nodes, *(entry.edge[0] for entry in entries if entry.edge is not None)}
        # Equal ops are one value with several histories, of which only some may lead to a result.
        self._histories = {
            value: edge for value, edges in histories.items() for edge in edges[::-1] if edge[0] in known
        }
        self._tracer_has_regions = any(node.regions() for node in tracer.graph.nodes)
        self._visible = {*(entry.value for entry in entries), *(output._data for output in outputs)}
        self._watched = {*tape.hooked, *filter(None, exits)}
        self._tape, self._exits = tape, exits
        # A second derivative goes on along the one history that a saved value has. Mostly any of them will do.
        edges = {value: {edge for edge in found if edge[0] in known} for value, found in histories.items()}
        for output, edge in zip(outputs, exits):
            edges.setdefault(output._data, set()).update([edge] if edge else ())
        self._tells_apart = any(len(found) > 1 and not self._watched.isdisjoint(found) for found in edges.values())
        self._twins: dict[Value, dict[Edge | None, Value]] = {x.value: {x.edge: x.value} for x in entries}
        # Each node that has saved something has a bit, and each value the bits of the nodes that read it.
        self._bits: dict[TapeNode, int] = {}
        self._readers: dict[Value, int] = {}
        self._needs: dict[Value, list[_Need]] = {}
        self._collect(tape)
        # A branch or a loop may run again for other results. So the ops in a loop's body have bits of their own.
        self.repeatable = self.bits(node for node in self._bits if is_region(node) or keeps_only_positions(node))
        self._inner_bits: dict[Edge, int] = {}
        self.loops: list[tuple[int, int]] = []  # for each, those bits and how many steps are sure to use them
        self._number_loops()
        self._kept: dict[tuple[int, int], tuple[list[Value], int]] = {}
        # By value: whether the input counts as it was at the call, even if its `.data` is assigned afterwards.
        self.inputs: dict[Value, bool] = {}
        self.outputs: dict[Value, int] = {}
        self.extra_outputs: list[Tensor] = []
        self.extra_exits: list[Edge | None] = []
        by_value = {entry.value: entry.tensor for entry in entries if entry.value not in updates.values()}
        positions = {(x._data, x._storage): k for k, x in enumerate(outputs) if k not in updates}
        for value, needs in self._needs.items():
            edge = next((need.edge for need in needs if need.edge is not None and need.edge[0] in known), None)
            storages = {need.storage for need in needs if need.storage is not None}
            # The caller is free to write to a tensor that merely has the same value, as a copy does.
            position = positions.get((value, storages.pop())) if len(storages) == 1 else None
            if value in by_value and not any(need.storage and need.storage.writes for need in needs):
                self.inputs[value] = all(need.tensor is not by_value[value] for need in needs)
            elif position is not None and edge in (None, exits[position]):
                self.outputs[value] = position
            else:
                self.outputs[value] = len(outputs) + len(self.extra_outputs)
                self.extra_outputs.append(from_data(value) if tracer.producers[value] else copy(from_data(value)))
                self.extra_exits.append(edge)

    def bits(self, nodes: Iterable[TapeNode]) -> int:
        """A set of nodes, as an int."""
        return functools.reduce(operator.or_, (self._bits.get(node, 0) for node in nodes), 0)

    def spent_by(self, edges: Iterable[Edge]) -> int:
        """What a backward pass uses up by sending gradients along `edges`."""
        return functools.reduce(operator.or_, (self._bits.get(e[0], 0) | self._inner_bits.get(e, 0) for e in edges), 0)

    def kept_after(self, ran: int, spent: int) -> tuple[list[Value], int]:
        """The values that a later backward pass may still read, and those nodes of `ran` that it cannot run again."""
        if (ran, spent) not in self._kept:
            closed = spent & ~self.repeatable
            still_open = self._tape.open_nodes(self._exits, lambda edge: bool(self.spent_by([edge]) & closed))
            finished = ran & ~self.bits(still_open)
            self._kept[ran, spent] = self.used_by(~finished), finished
        return self._kept[ran, spent]

    def _number_loops(self) -> None:
        used = {*self._exits, *(edge for node in self._tape.nodes for edge in node.edges)}
        count = len(self._bits)
        for node in self._bits:
            if isinstance(node, PrimitiveNode) and node.primitive is loop:
                savers, steps = savers_in(node, (k for k in range(len(node.outputs)) if (node, k) in used))
                numbers = {inner: k for k, inner in enumerate(set().union(*savers.values()), count)}
                count += len(numbers)
                self._inner_bits.update(((node, k), sum(1 << numbers[x] for x in found)) for k, found in savers.items())
                # An op on a carry saves nothing until an earlier step has given that carry a history.
                carries = list(zip(node.edges, node.outputs))[: node.params["carry_count"]]
                late = sum(edge is None and output.dtype.is_inexact for edge, output in carries)
                self.loops.append((sum(1 << number for number in numbers.values()), steps - late))

    def used_by(self, bits: int) -> list[Value]:
        """The values that some nodes read."""
        return [value for value, readers in self._readers.items() if readers & bits]

    def _collect(self, tape: TracedTape) -> None:
        forgotten: dict[Forgotten, tuple[list[Value], list[TapeNode]]] = {}
        still_open = tape.open_nodes(self._exits, is_freed)
        for node in tape.nodes:
            if node not in still_open and isinstance(node, PrimitiveNode) and node.kept():
                node.inputs = None
            for saved in node.kept() or ():
                bit = self._bits.setdefault(node, 1 << len(self._bits))
                if isinstance(saved, Recomputed) and saved.snapshot is not None:
                    values, nodes = forgotten.setdefault(saved.part, ([], []))
                    values.append(saved.snapshot.value)
                    nodes.append(node)
                else:
                    if self._tracer_has_regions and _has_mixed_writes(saved):
                        raise NeedsGuards("a branch or a loop may write to a saved tensor, and so does `.data`")
                    need = self._told_apart(_settled(saved, node), saved)
                    self._add(need, bit, may_repeat=node not in tape.python_nodes and not self._tells_apart)
        for part, (values, nodes) in forgotten.items():
            for value in part.sources(values):
                self._add(_Need(value, self._history_of(value), None), self.bits(nodes), may_repeat=True)

    def _told_apart(self, need: _Need, saved: Saved) -> _Need:
        """Where one of a value's histories may be watched, let each that is saved have a copy of its own."""
        if not self._tells_apart or need.edge is None:
            return need
        twins = self._twins.setdefault(need.value, {need.edge: need.value})
        if need.edge not in twins:
            # Two copies of one value would again be one.
            twins[need.edge] = copy(from_data([*twins.values()][-1]))._data
        saved.tensor._data = twins[need.edge]
        return need if twins[need.edge] is need.value else _Need(twins[need.edge], need.edge, None)

    def _add(self, first: _Need, readers: int, may_repeat: bool) -> None:
        pending = [first]
        while pending:
            need = pending.pop()
            producer = self._tracer.producers[need.value]
            if may_repeat and producer is not None and self._is_cheap(producer, need.edge):
                storage = need.storage if producer.primitive.is_view else None
                inherited = need.edge if producer.primitive is refine else None
                pending += [_Need(x, self._history_of(x) or inherited, storage) for x in producer.inputs]
            else:
                self._needs.setdefault(need.value, []).append(need)
                self._readers[need.value] = self._readers.get(need.value, 0) | readers

    def _history_of(self, value: Value) -> Edge | None:
        producer = self._tracer.producers[value]
        if value not in self._histories and producer is not None and producer.primitive is refine:
            return self._history_of(producer.inputs[0])
        return self._histories.get(value)

    def _is_cheap(self, node: ir.Node, edge: Edge | None) -> bool:
        """Whether computing the node's result again costs less than keeping it."""
        # A second derivative has to pass through it, or would find no history behind it, as after a write to a view.
        is_last = edge is not None and not any(map(self._history_of, node.inputs))
        if (edge in self._watched or is_last) and node.primitive is not refine:
            return False
        if node.primitive.is_view or not node.inputs:
            return not node.defines
        if node.primitive is not cast or node.inputs[0].dtype.itemsize > node.outputs[0].dtype.itemsize:
            return False
        # A cast is also a copy, and the caller is free to write to the tensor that was copied.
        source = node.inputs[0]
        while source not in self._visible and (maker := self._tracer.producers[source]) and maker.primitive.is_view:
            source = maker.inputs[0]
        return source not in self._visible


def _is_outdated(saved: Saved) -> bool:
    tensor = saved.tensor
    return saved.version not in (None, tensor._storage.version + tensor._version_shift) or is_doubted(tensor)


def _has_mixed_writes(saved: Saved) -> bool:
    """Whether a saved tensor may have been changed through `.data`, which its derivative sees, and in another way."""
    assert saved.snapshot is not None
    storage = saved.tensor._storage
    if is_doubted(saved.tensor):
        return True
    return _is_outdated(saved) and (storage is not saved.snapshot.storage or storage.has_unversioned_writes)


def _settled(saved: Saved, node: TapeNode) -> _Need:
    """Fix what `saved` gives from now on.

    That is its tensor as the trace leaves it, since eager code sees a write through `.data`. After any other write
    eager code would raise, though perhaps only for an arm that is not taken, and it is the tensor as it was saved.
    """
    assert saved.snapshot is not None
    original, storage = saved.tensor, saved.snapshot.storage
    edge = saved.history(node)
    saved.catch_up()
    saved.tensor = from_data(saved.snapshot.value if _is_outdated(saved) else current(original)._data)
    if edge is not None and saved.output_index is None:
        saved.tensor._node, saved.tensor._output_index = edge
    saved.version = 0
    return _Need(saved.tensor._data, edge if original.dtype.is_inexact else None, storage, original)
