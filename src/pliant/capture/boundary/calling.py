"""Write the part of a generated function that runs the program: gather arrays, call it, and apply its effects."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from pliant.autograd.completion import backward_pass
from pliant.autograd.engine import AFTER_ACCUMULATION, run_backward
from pliant.autograd.graph_derivative import TraceDerivative
from pliant.autograd.history_conditions import condition_of
from pliant.autograd.hooks import GradientHook, add_hook
from pliant.autograd.mutation import chain_to_root, is_part, record_write, root_of
from pliant.autograd.passing import SAME_ELEMENTS, SAME_HISTORY, unchanged_if
from pliant.autograd.saved_values import Entry
from pliant.autograd.traced_tape import TracedTape, UserCode, is_freed, is_region
from pliant.autograd.watching import is_any_watched, is_watched_view, watch, withhold
from pliant.backends.executables import Executable, executable_for
from pliant.capture.boundary.aliasing import overlap_only_as_known
from pliant.capture.boundary.inputs import UNREAD, HistoryEntrance, LeafEntrance, ProgramTracer, TensorInput
from pliant.capture.boundary.overlap import Footprint, is_writable, overlap
from pliant.capture.boundary.results import Results
from pliant.capture.boundary.source import Miss, as_tuple
from pliant.core.arrays import Array, is_array
from pliant.core.dispatch import current
from pliant.core.state import setting
from pliant.core.tape import Edge, Gradients, Leaf, TapeNode, already_released, history_of, reachable
from pliant.core.tensor import Tensor, from_array
from pliant.graph.ir import Graph, sizes_in
from pliant.jagged.parts import can_repeat_later, repeat_writes
from pliant.sizes import sym_not

_OVERLAP = Miss("a tensor that it writes now shares memory with another of its inputs", is_circumstance=True)
_UNWRITABLE = Miss("it writes to a tensor that is read-only or whose elements share memory", needs_eager=True)
_MIXED = Miss("it writes to memory that another input shows as another dtype, or with its history", needs_eager=True)
_ALIASED_REGION = Miss("a captured branch or loop writes to memory that two of its inputs share", needs_eager=True)
_ENTANGLED = Miss("it differentiates an input that was computed from another of its inputs", needs_eager=True)
_NEW_LEAF = Miss("a leaf tensor that it creates and uses is still needed afterwards", needs_eager=True)

_PART_WRITE = Miss("it writes to a jagged tensor or a slice of one, and also uses the other", needs_eager=True)
_HOOKED_VIEW = Miss("it writes to a view that it is given, whose gradient is hooked or retained", needs_eager=True)
_REPLACED_VIEW = Miss("it replaces all of a view that it is given, and computes more from that", needs_eager=True)
_LEAF_WRITE = Miss("it writes to a leaf that requires grad", needs_eager=True)

# A view takes its history from its base, so both miss what the program went on to compute from it.
_WRITTEN_VIEW = (
    "the gradient of a view that a compiled call has written and then used, or of its base, cannot be taken, hooked "
    "or retained; pass that call a clone() of the view, or pass the base and take the view inside"
)


class CapturedArrays:
    """The memory of the captured tensors. It is checked again only after `.data` has been assigned."""

    def __init__(self, inputs: Sequence[TensorInput], is_apart: bool) -> None:
        self._tensors = [known.original for known in inputs]
        self._written = [known.is_target for known in inputs]
        self._is_apart = is_apart
        self._types = [_type_of(tensor._data) for tensor in self._tensors]
        self._misses = [Miss(f"{known.label} has another shape, dtype, layout or device") for known in inputs]
        self.checked: tuple[Footprint | Array | None, ...] = (None,) * (len(inputs) + 1)

    def check(self) -> Miss | None:
        """Accept the tensors' present arrays as `checked`, after their footprint, or say why not."""
        arrays = [tensor._data for tensor in self._tensors]
        for array, expected, miss in zip(arrays, self._types, self._misses):
            if _type_of(array) != expected:
                return miss
        if not all(is_writable(array) for array, is_written in zip(arrays, self._written) if is_written):
            return _UNWRITABLE
        if self._is_apart and not Footprint((), ()).admits(arrays, self._written):
            return _OVERLAP
        self.checked = (Footprint(arrays, self._written), *arrays)
        return None


def _type_of(array: object) -> object:
    return is_array(array) and (type(array), array.shape, array.dtype, array.flags.c_contiguous or array.strides)


class _UsedUp(TapeNode):
    """The history of a result whose tape a backward pass inside the call has freed."""

    __slots__ = ()

    def __init__(self, inputs: Sequence[Tensor], output: Tensor) -> None:
        super().__init__(inputs, (output,))
        self.attach((output,))

    def name(self) -> str:
        return "CompiledBackward"

    def backward(self, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
        raise already_released(self)


def _hooks_of(node: TapeNode) -> list[object]:
    return [hook for hooks in node.hooks.values() for hook in hooks.values()] if node.hooks else []


def _are_independent(tensors: Sequence[Tensor]) -> bool:
    """Whether none of `tensors` was computed from another."""
    edges = {(tensor._node, tensor._output_index) for tensor in tensors}
    tape = reachable(tensor._node for tensor in tensors if tensor._node is not None)
    return all(edges.isdisjoint(node.edges) for node in tape)


def _watched_history(tensor: Tensor) -> Edge | None:
    watch(current(tensor))
    return history_of(tensor)


def _register(edge: Edge, key: int, hook: GradientHook) -> None:
    add_hook(edge[0], key if key == AFTER_ACCUMULATION else edge[1], hook)


def _continue_backward(given: Sequence[tuple[Edge, Tensor | None]], retain_graph: bool) -> None:
    seeds = [(edge, gradient) for edge, gradient in given if gradient is not None]
    with setting(grad_enabled=any(gradient._node is not None for _, gradient in seeds)), backward_pass():
        run_backward(seeds, None, True, retain_graph)


class Invocation:
    """Finishes a trace: closes its graph, and appends the code that calls it to the tracer's source."""

    def __init__(self, tracer: ProgramTracer, results: Results) -> None:
        self.tracer = tracer
        self.source = tracer.source
        self.results = results
        # Read first, since any other walk over the tape would count as a backward pass.
        self.has_backward = any(known.entrance and known.entrance.is_reached for known in tracer.tensors.values())
        self.statements: list[str] = []
        self.updates: dict[int, TensorInput] = {}
        # For each written input, expressions for whether a call has changed its elements, and its history.
        self._changes: dict[TensorInput, tuple[str, str]] = {}
        self.executable: Executable | None = None

    def close(self) -> Graph:
        """The graph, with outputs for the effects on its inputs too. The trace must still be recording."""
        self._assign_gradients()
        self._continue_backward()
        self._register_hooks()
        self._hand_over_user_code()
        self.statements[:0] = self.results.finish()
        for known in self.tracer.tensors.values():
            if known.is_written:
                self.updates[len(self.results.outputs)] = known
                self.results.add_output(known.memory)
                self._changes[known] = self._changes_to(known)
        graph = self.tracer.finish(self.results.outputs)
        used = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
        used.update(known.value for known in self.updates.values())
        # An input whose elements are not used may still be what defines a size.
        graph.inputs = [value for value in graph.inputs if value in used or any(True for _ in sizes_in(value.shape))]
        return graph

    def _changes_to(self, known: TensorInput) -> tuple[str, str]:
        """A write in an arm that is not taken neither outdates what was saved, nor gives a new history."""
        ends = known.memory._data, known.value, self.tracer.producers
        is_recorded = condition_of(history_of(known.memory))
        if known.entrance is not None and known.memory._node is not known.entrance:
            is_recorded &= sym_not(unchanged_if(*ends, SAME_HISTORY))
        is_changed = sym_not(unchanged_if(*ends, SAME_ELEMENTS)) if self.tracer.children else True
        return self.results.expression(is_changed), self.results.expression(is_recorded)

    def _assign_gradients(self) -> None:
        for known in list(self.tracer.tensors.values()):
            gradient = known.stand_in._grad
            if gradient is not UNREAD and gradient is not known.gradient:
                self.statements.append(f"{known.name}._grad = {self._gradient(gradient)}")
        # Giving a gradient to a new tensor may reveal further ones, so the list can grow during the loop.
        for tensor in self.results.with_gradients:
            name = self.results.expression(tensor)
            self.statements.append(f"{name}._grad = {self._gradient(tensor._grad)}")
            if tensor.retains_grad:
                self.statements.append(f"{name}.retain_grad()")

    def _gradient(self, gradient: Tensor | None) -> str:
        """An expression for a `.grad`, which is `None` on the runs that gave it nothing."""
        expression = self.results.expression(gradient)
        if gradient is None or gradient._exists is True:
            return expression
        return f"({expression} if {self.results.expression(gradient._exists)} else None)"

    def _continue_backward(self) -> None:
        """Pass what an inner `backward()` sent to computed inputs on to the tape outside."""
        seeds, is_released = [], False
        for known in list(self.tracer.tensors.values()):
            if isinstance(known.entrance, HistoryEntrance) and known.entrance.beyond._grad is not None:
                edge = self.source.assign(f"({known.name}._node, {known.name}._output_index)")
                seeds.append(f"({edge}, {self._gradient(known.entrance.beyond._grad)})")
                is_released |= known.entrance.is_released
        if seeds:
            self.statements.append(self.source.call(_continue_backward, as_tuple(seeds), repr(not is_released)))

    def _objects(self, code: UserCode) -> str:
        return as_tuple(map(self.results.expression, code.objects))

    def _register_hooks(self) -> None:
        """Give the inputs the hooks that the trace gave their stand-ins."""
        source = self.source
        for known in list(self.tracer.tensors.values()):
            if (entrance := known.edge) is None:
                continue
            node, before = entrance[0], _hooks_of(known.original._node) if known.original._node else []
            for key, hooks in (node.hooks or {}).items():
                for hook in hooks.values():
                    if isinstance(hook, GradientHook) and hook not in before:
                        edge = source.call(_watched_history, known.name)
                        made = f"{source.constant(hook)}.with_objects({self._objects(hook)})"
                        edge = edge if known.entrance is None else source.assign(edge)
                        self.statements.append(source.call(_register, edge, repr(key), made))
            if isinstance(node, HistoryEntrance) and known.stand_in.retains_grad:
                self.statements.append(f"{known.name}.retain_grad()")

    def _hand_over_user_code(self) -> None:
        """Give the call's node the Python objects that its hooks and `Function`s need. They may hold more results."""
        entries: dict[UserCode, str] = {}
        while True:
            inputs = self.tracer.tensors.values()
            exits = [
                *self.results.histories(),
                *(history_of(x) for known in inputs for x in (known.stand_in, known.memory)),
            ]
            tape = TracedTape([known.edge for known in inputs if known.edge is not None], exits)
            if not (found := [code for code in tape.user_code() if code not in entries]):
                break
            entries.update((code, f"{self.source.constant(code)}: {self._objects(code)}") for code in found)
        if entries:
            self.statements.append(f"if call_node: call_node.objects = {{{', '.join(entries.values())}}}")

    def write(self, graph: Graph) -> None:
        """Append the last guards, the call of the compiled `graph`, and what makes results of its outputs."""
        source, inputs = self.source, list(self.tracer.tensors.values())
        outside = {known.edge for known in inputs}
        exits = [history_of(output) for output in self.results.outputs]
        exits = [None if edge in outside or (edge and isinstance(edge[0], Leaf)) else edge for edge in exits]
        exits += map(history_of, self.results.views)
        self._guard_identities(inputs)
        self._guard_memory(inputs)
        self._guard_histories(inputs)
        self._guard_replaced_views(exits)
        self._guard_regions()
        leaves = {leaf._node for leaf in self.results.new_leaves}
        if leaves and not leaves.isdisjoint(TracedTape((), exits).open_nodes(exits, is_freed)):
            source.add(f"return {source.constant(_NEW_LEAF)}")
            return
        for known in inputs:
            # The trace may have called `requires_grad_`.
            if known.entrance is None and isinstance(known.stand_in._node, Leaf):
                source.add(f"{known.name}.requires_grad_()")
        self._write_call(graph, exits)
        self._write_updates(exits)
        for known in inputs:
            if known.entrance is not None and known.stand_in._node is None:
                source.add(f"{known.name}.requires_grad_(False)")
        source.lines += self.statements

    def _guard_identities(self, inputs: Sequence[TensorInput]) -> None:
        fetched = [f"id({known.name})" for known in inputs if not known.is_captured]
        captured = frozenset(id(known.original) for known in inputs if known.is_captured)
        miss = Miss("two tensors that were distinct are now the same one", is_circumstance=True)
        if len(fetched) > 1:
            self.source.guard(f"len({{{', '.join(fetched)}}}) == {len(fetched)}", miss)
        if fetched and captured:
            self.source.guard(f"{self.source.constant(captured)}.isdisjoint({as_tuple(fetched)})", miss)

    def _guard_memory(self, inputs: Sequence[TensorInput]) -> None:
        source = self.source
        captured = [known for known in inputs if known.is_captured]
        fetched = [known for known in inputs if not known.is_captured]
        footprint = source.constant(Footprint((), ()))
        is_apart = not (self.tracer.aliases or self.tracer.has_mixed_aliases)
        if captured:
            arrays, footprint = source.constant(CapturedArrays(captured, is_apart)), source.variable()
            unpack = f"{as_tuple([footprint, *(known.array for known in captured)])} = {arrays}.checked"
            source.add(unpack)
            source.add(f"if not ({' and '.join(f'{known.name}._data is {known.array}' for known in captured)}):")
            source.add(f"    if miss := {arrays}.check(): return miss")
            source.add(f"    {unpack}")
        for known in fetched:
            if known.is_target:
                source.guard(source.call(is_writable, known.array), _UNWRITABLE)
        if targets := [known for known in inputs if known.is_target]:
            source.add(f"has_hooks = {' or '.join(f'{known.name}._storage.on_write' for known in targets)}")
            tensors = (as_tuple(known.name for known in each) for each in (targets, inputs))
            source.guard(f"not has_hooks or {source.call(can_repeat_later, *tensors)}", _PART_WRITE)
        if not is_apart:
            positions = tuple(position for position, known in enumerate(inputs) if known.is_target)
            pairs = {(inputs.index(target), inputs.index(other)) for target, other in self.tracer.aliases}
            if self.tracer.has_mixed_aliases:
                # A pair that earlier writes were passed on between may have missed a later one.
                pairs.clear()
            arguments = as_tuple(known.array for known in inputs), repr(positions), source.constant(pairs)
            miss = _MIXED if self.tracer.has_mixed_aliases else _OVERLAP
            source.guard(source.call(overlap_only_as_known, *arguments), miss)
        elif fetched and self.updates:
            written = tuple(known.is_written for known in fetched)
            source.guard(f"{footprint}.admits({as_tuple(known.array for known in fetched)}, {written})", _OVERLAP)

    def _guard_regions(self) -> None:
        """Overlapping inputs learn of each other's writes only outside branches and loops."""
        for region in self.tracer.children if self.tracer.aliases else ():
            used = {capture.original._storage for capture in region.captures.values()}
            written = {each.original._storage for each in region.captures.values() if each.stand_in._storage.writes}
            for target, other in self.tracer.aliases:
                if target.memory._storage in written and other.memory._storage in used:
                    self.source.guard(f"not {self.source.call(overlap, target.array, other.array)}", _ALIASED_REGION)

    def _guard_histories(self, inputs: Sequence[TensorInput]) -> None:
        source = self.source
        tracked = [known for known in inputs if known.entrance is not None]
        for known in tracked:
            node = f"{known.name}._node"
            is_leaf = isinstance(known.entrance, LeafEntrance)
            is_changed = known.stand_in._node is not known.entrance
            if self.has_backward or is_changed:
                condition = f"{'' if is_leaf else 'not '}isinstance({node}, {source.constant(Leaf)})"
                source.guard(
                    condition,
                    Miss(f"{known.label} is {'no longer' if is_leaf else 'now'} a leaf", is_circumstance=True),
                )
            if self.has_backward and is_leaf and known.original._node is not None:
                hooks = _hooks_of(known.original._node)
                condition = f"{source.call(_hooks_of, node)} == {source.constant(hooks)}"
                miss = Miss(f"the hooks of {known.label} have changed")
                source.guard(condition if hooks else f"not {node}.hooks or {condition}", miss)
            if is_changed and not is_leaf:
                root = source.call(root_of, known.name)
                source.guard(f"not isinstance({root}._node, {source.constant(Leaf)})", _LEAF_WRITE)
        # The program takes a view for a tensor of its own. In eager code a write ends the view's history and its hooks.
        for known in inputs:
            if known.stand_in._node is not known.entrance and not isinstance(known.stand_in._node, Leaf):
                is_watched = (
                    "True" if is_any_watched(known.memory._storage) else source.call(is_watched_view, known.name)
                )
                source.guard(f"{known.name}._view is None or not {is_watched}", _HOOKED_VIEW)
        if self.has_backward and any(isinstance(known.entrance, HistoryEntrance) for known in tracked):
            source.guard(source.call(_are_independent, as_tuple(known.name for known in tracked)), _ENTANGLED)

    def _guard_replaced_views(self, exits: Sequence[Edge | None]) -> None:
        """Through its base, a replaced view sends zeros to its old history. A program's own tape does not."""
        for position, known in self.updates.items():
            if (place := known.memory._storage.place) is not None and place.cut_histories:
                others = reachable(edge[0] for k, edge in enumerate(exits) if edge is not None and k != position)
                is_last_use = known.later_histories.isdisjoint(others) and not self.has_backward
                if not is_last_use or place.cut_histories != (known.entrance,):
                    self.source.guard(f"not {self.source.call(is_part, known.name)}", _REPLACED_VIEW)

    def _write_call(self, graph: Graph, exits: Sequence[Edge | None]) -> None:
        source, numbers = self.source, self.results.numbers
        by_value = {known.value: known for known in self.tracer.tensors.values()}
        derivative = self._derivative(graph, exits) if any(exits) and not self._is_used_up(exits) else None
        inputs = graph.inputs if derivative is None else derivative.graph.inputs
        arrays = {value: source.assign(self.tracer.arrays[value]) for value in inputs if value not in by_value}
        for value in inputs:
            if known := by_value.get(value):
                arrays[value] = source.assign(f"{known.array}.copy()") if known.is_copied else known.array
        arguments = as_tuple(arrays[value] for value in inputs), as_tuple(self.tracer.integers)
        positions = range(len(graph.outputs))
        if derivative is not None:
            self.executable = derivative.executable
            tensors = [by_value[x].name if x in by_value else source.call(from_array, arrays[x]) for x in inputs]
            called = source.call(derivative.run, as_tuple(tensors), *arguments)
            self.source.add(f"call_node, {_outputs(positions)} = {called}")
            source.lines += [f"output_{position} = output_{position}._data" for position in sorted(numbers)]
        else:
            places = {value: place for place, value in enumerate(inputs)}
            updates = {position: places[known.value] for position, known in self.updates.items()}
            self.executable = executable_for(graph, updates)
            returned = [position for position in positions if position not in updates]
            source.add("call_node = None")
            self.source.add(f"{_outputs(returned)} = {source.call(self.executable, *arguments)}")
            source.lines += [
                f"output_{position} = {source.call(from_array, f'output_{position}')}"
                for position in returned
                if position not in numbers
            ]
            tracked = as_tuple(known.name for known in by_value.values() if known.edge is not None)
            for position in itertools.compress(positions, exits):
                source.add(source.call(_UsedUp, tracked, f"output_{position}"))
        for known in self.updates.values():
            if known.is_target and known.is_copied:
                source.add(f"{known.array}[...] = {arrays[known.value]}")

    def _is_used_up(self, exits: Sequence[Edge | None]) -> bool:
        """Whether a backward pass inside has left no gradient to take from outside, as in a training step."""
        if self.results.views or any(exits[position] for position in self.updates):
            return False
        tape = TracedTape((), exits)
        still_open = tape.open_nodes(exits, is_freed)
        reached = {edge for node in still_open for edge in node.edges if edge is not None}
        ends_early = all(any(node.edges) and node not in tape.python_nodes and not node.hooks for node in still_open)
        return ends_early and reached.isdisjoint(exits)

    def _derivative(self, graph: Graph, exits: Sequence[Edge | None]) -> TraceDerivative:
        by_value, needed = {known.value: known for known in self.tracer.tensors.values()}, set(graph.inputs)
        entries = []
        for value in self.tracer.graph.inputs:
            tensor, edge = (known.memory, known.edge) if (known := by_value.get(value)) else (None, None)
            entries.append(Entry(value, tensor, edge, value in needed or (edge is not None and edge in exits)))
        updates = {position: known.value for position, known in self.updates.items()}
        return TraceDerivative(self.tracer, entries, self.results.outputs, exits, updates)

    def _write_updates(self, exits: Sequence[Edge | None]) -> None:
        for position, known in self.updates.items():
            if not known.is_target:
                continue
            storage = self.source.assign(f"{known.name}._storage")
            self.source.add(f"{storage}.writes += 1")
            is_changed, is_recorded = self._changes[known]
            if known.memory._storage.version:
                self.source.add(f"{storage}.version += {is_changed}")
            if exits[position] is not None:
                recorded = self.source.call(record_write, known.name, f"output_{position}")
                self.source.add(f"if {is_recorded}: {recorded}")
        if targets := [known.name for known in self.updates.values() if known.is_target]:
            self.source.add(f"if has_hooks: {self.source.call(repeat_writes, as_tuple(targets))}")
        for position, known in self.updates.items():
            if known.is_target and _is_used_further(position, exits):
                is_view = f"{known.name}._view is not None and {known.name}._view.is_tracked"
                withheld = self.source.call(_withhold_up_to_base, known.name)
                self.source.add(f"if {is_view} and {self._changes[known][1]}: {withheld}")


def _withhold_up_to_base(tensor: Tensor) -> None:
    for each in chain_to_root(tensor):
        withhold(each, _WRITTEN_VIEW)


def _is_used_further(position: int, exits: Sequence[Edge | None]) -> bool:
    """Whether gradients may pass from any other exit through the one at `position`."""
    if (own := exits[position]) is None:
        return False
    others = (edge[0] for edge in exits if edge is not None and edge != own)
    # Inside a branch or a loop, one result may have been computed from another.
    return any(own in node.edges or (node is own[0] and is_region(node)) for node in reachable(others, own[0].order))


def _outputs(positions: Sequence[int]) -> str:
    return as_tuple(f"output_{position}" for position in positions)
