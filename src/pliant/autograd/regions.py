"""Differentiable branches and loops over dense tensors: how they are recorded, and their derivatives.

The derivative of a branch is a branch, and that of a loop is a loop which reads the first one's stacks from the
end. Both are recorded by the same functions as the originals, so every order comes free.

Python code for a region may run more than once while it is being recorded. A write to a tensor from outside becomes
one more result, which is written to that tensor after the node.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

from pliant.autograd.history_conditions import condition_of, conditions_after, either, note_condition
from pliant.autograd.history_flags import needs_flags, with_flags
from pliant.autograd.hooks import GradientHook
from pliant.autograd.passing import has_other_names, takes_a_step, ways_through
from pliant.autograd.presence import Condition, Perhaps, perhaps, taken_apart
from pliant.autograd.region_aliases import (
    LazyCondition,
    always,
    doubt,
    link,
    link_results,
    note_choice,
    refuse_writes_to_parts,
    sources,
    viewed_sources,
)
from pliant.autograd.region_effects import Writes, may_be_part, note_choices, note_part, write_back, written_in
from pliant.autograd.region_sweep import (
    Sweep,
    active_results,
    active_values,
    conform,
    reached_operands,
    reached_values,
    results_read,
    values_read,
    with_saved,
)
from pliant.autograd.watching import doubt_gradients, note_read
from pliant.core import dtypes
from pliant.core.devices import is_on_gpu
from pliant.core.dispatch import current
from pliant.core.number import read_number
from pliant.core.primitive import RESULT, Primitive
from pliant.core.state import builds_program, setting, state
from pliant.core.storage import Storage
from pliant.core.tape import Gradient, Leaf, PrimitiveNode, TensorType, history_of, reachable
from pliant.core.tensor import Tensor, from_data
from pliant.core.types import Params
from pliant.graph import ir
from pliant.graph.errors import CaptureError
from pliant.graph.ir import Graph, Value, has_effect
from pliant.graph.region_tracer import Region
from pliant.graph.regions import Cond, Loop
from pliant.graph.tracer import Tracer
from pliant.primitives.creation import number, zeros_like
from pliant.primitives.views import reshape, take_slice
from pliant.sizes import SymBool, sym_max, sym_not
from pliant.sizes.expression import Extent, Symbol, oldest_first, symbols_of
from pliant.sizes.symbolic import DataDependentError, margin_of, unwrap, wrap

T = TypeVar("T")
# Takes the step and the carries. Gives the next carries, and the tensors to append to the stacks.
LoopBody = Callable[[int, Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


class CarryMismatch(CaptureError):
    """A step changes the dtype or rank of the carry at `position`, or broadcasts it to a larger shape."""

    def __init__(self, position: int, before: Tensor, after: Tensor) -> None:
        self.position = position
        self.change = f"is {_summary(before)} before a step and {_summary(after)} after it"
        super().__init__(f"carried value {position} {self.change}; start it with the dtype and shape that it will have")


def _summary(tensor: Tensor) -> str:
    return f"{tensor.dtype.name}[{', '.join(map(str, tensor._data.shape))}]"


def _tracer() -> Tracer:
    assert isinstance(state.interpreter, Tracer)
    return state.interpreter


def _trace_one(function: Callable[[Region], T], shared: set[Storage]) -> tuple[Region, T]:
    region = Region(_tracer(), shared)
    try:
        with region.recording():
            return region, function(region)
    except DataDependentError:
        raise
    except (RuntimeError, IndexError, ValueError, ArithmeticError):
        # A requirement that the example fails may stand in a region that the example never enters.
        region = Region(_tracer(), shared, has_example=False)
    with region.recording():
        return region, function(region)


def _trace(functions: Sequence[Callable[[Region], T]]) -> tuple[Sequence[Region], Sequence[T]]:
    """A region for each of `functions`, and what each returned."""
    shared: set[Storage] = set()
    while True:
        regions, outcomes = zip(*(_trace_one(function, shared) for function in functions))
        for region in regions:
            region.refuse_autograd_changes()
        newly_shared = set().union(*(region.newly_shared() for region in regions))
        if not newly_shared:
            return regions, outcomes
        shared |= newly_shared


def snapshot(tensor: Tensor, keeps_history: bool = True) -> Tensor:
    """The present value of a traced tensor, in memory of its own, so that later writes do not disturb a derivative."""
    tensor = current(tensor)
    result = from_data(tensor._data)
    if keeps_history:
        result._node, result._output_index = tensor._node, tensor._output_index
    return result


def _refuse_observed(region: Region, outputs: Iterable[Tensor]) -> None:
    """A region is differentiated as a graph, which has no place for a hook or a retained gradient."""
    results = [*outputs, *(capture.stand_in for capture in region.changed())]
    for node in reachable(x._node for x in results if region.owns(x) and x._node is not None):
        is_hooked = any(
            isinstance(hook, GradientHook) for hooks in (node.hooks or {}).values() for hook in hooks.values()
        )
        if is_hooked or (node.retained and not isinstance(node, Leaf)):
            raise CaptureError(
                "a captured branch or loop registers a hook on a tensor or retains its gradient; do that outside, or "
                "change the gradient with an autograd.Function"
            )


def _with_histories(results: Sequence[Tensor], conditions: Iterable[Condition]) -> list[Tensor]:
    """The results of a region, each with its history on a condition."""
    kept = []
    for result, condition in zip(results, conditions):
        kept.append(snapshot(result, keeps_history=condition is not False))
        note_condition(history_of(kept[-1]), condition)
    return kept


def _histories_of(inputs: Sequence[Tensor]) -> list[Condition]:
    return [state.grad_enabled and condition_of(history_of(current(tensor))) for tensor in inputs]


def _with_flagged_histories(
    primitive: DifferentiableCond | DifferentiableLoop,
    inputs: Sequence[Tensor],
    params: Params,
    given: Sequence[Condition],
) -> list[Tensor]:
    """The results of a region that has to compute the conditions of their histories itself."""
    flagged = with_flags(primitive, params, [condition is not False for condition in given])
    operands = flagged.all_operands(inputs, lambda k: number(k is not None and given[k], dtypes.bool))
    results, flags = flagged.apart(primitive.record(operands, flagged.params))
    return _with_histories(results, (k in flags and read_number(flags[k]) for k in range(len(results))))


def _note_other_names(
    primitive: Primitive, inputs: Sequence[Tensor], params: Params, results: Sequence[Tensor]
) -> None:
    """Let the node of a traced region know for which results its outputs do not get the whole gradient."""
    node = next((result._node for result in results if result._node is not None), None)
    if node is not None and isinstance(tracer := state.interpreter, Tracer) and not tracer.keeps_tape:
        ways = ways_through(primitive, params, current(inputs[0])._data)
        doubt_gradients(node, functools.partial(has_other_names, ways, params))


def _call(
    primitive: Primitive, inputs: Sequence[Tensor], written: Mapping[Tensor, Writes], at: int, **params: object
) -> list[Tensor]:
    """Record a node, write the results from position `at` to `written`, and return the others.

    The grad mode plays no part. Each op inside has its own, and what passes through unchanged keeps its history.
    """
    refuse_writes_to_parts(list(written), inputs)
    originals, inputs = inputs, [snapshot(tensor) for tensor in inputs]
    with setting(grad_enabled=True):
        results = list(primitive.replay(inputs, params))
    for (target, writes), result in zip(written.items(), results[at:]):
        write_back(current(target), result, writes)
    for tensor in originals:
        current(tensor)  # which raises if the region used one memory under two names, and wrote to it
    if _tracer().keeps_python:
        note_read(next((result._node for result in results if result._node is not None), None), map(current, originals))
    return results[:at] + results[at + len(written) :]


class Branches(Generic[T]):
    """Both arms of a branch, traced. `finish` records it, once the caller has chosen results from the `outcomes`."""

    def __init__(self, condition: SymBool | Tensor, if_true: Callable[[], T], if_false: Callable[[], T]) -> None:
        def arm(function: Callable[[], T], holds: bool, region: Region) -> T:
            if isinstance(condition, SymBool):
                region.assume(condition.margin if holds else -condition.margin - 1)
            return function()

        self.condition = condition
        self.regions, self.outcomes = _trace(
            [functools.partial(arm, if_true, True), functools.partial(arm, if_false, False)]
        )

    def finish(self, if_true: Sequence[Tensor], if_false: Sequence[Tensor]) -> list[Tensor]:
        """One result for each pair of tensors, which agree in dtype and rank."""
        first, second = self.regions
        written = written_in(self.regions)
        _refuse_observed(first, if_true)
        _refuse_observed(second, if_false)
        outputs: tuple[list[Value], list[Value]] = [], []
        for pair in zip((*written, *if_true), (*written, *if_false), strict=True):
            values = first.output(pair[0]), second.output(pair[1])
            common = [self._common_size(*sizes) for sizes in zip(values[0].shape, values[1].shape, strict=True)]
            for region, value, arm_outputs in zip(self.regions, values, outputs):
                shape = [own if size is None else size for own, size in zip(value.shape, common)]
                arm_outputs.append(region.declared_as(value, shape))
        used = first.used_inputs(outputs[0]) | second.used_inputs(outputs[1])
        captured = {key: c.original for region in self.regions for key, c in region.captures.items() if c.value in used}
        graphs = []
        for region, arm_outputs in zip(self.regions, outputs):
            for tensor in captured.values():
                region.adopt(tensor)
            graphs.append(region.close([region.captures[key].value for key in captured], arm_outputs))
        if not outputs[0] and not any(has_effect(node) for graph in graphs for node in graph.nodes):
            return []
        symbols = oldest_first({*graphs[0].size_inputs, *graphs[1].size_inputs})
        graphs[0].size_inputs = graphs[1].size_inputs = symbols
        predicate = self.condition if isinstance(self.condition, Tensor) else number(self.condition, dtypes.bool)
        inputs = (predicate, *captured.values())
        sizes = tuple(map(wrap, symbols))
        results = _call(cond, inputs, written, 0, if_true=graphs[0], if_false=graphs[1], sizes=sizes)
        if isinstance(self.condition, SymBool):
            condition = cast("Condition", self.condition)
            conditions = (lambda: condition, lambda: sym_not(condition))
            for region, tensors, holds in zip(self.regions, (if_true, if_false), conditions):
                ends = list(map(region.adopt, tensors))
                viewed = set().union(*map(viewed_sources, ends))
                link_results(_tracer(), results, list(map(sources, ends)), viewed, region.origins(), holds)
                note_choices(region, ends, results, holds)
        return results

    def _common_size(self, left: Extent, right: Extent) -> Extent | None:
        """An outer size that equals `left` in the first arm and `right` in the second."""
        first, second = self.regions
        for size in (left, right, *first.replacements, *second.replacements):
            is_outer = first.is_outer(size) and second.is_outer(size)
            if is_outer and first.simplify(size) == left and second.simplify(size) == right:
                return size
        return None


class _Step(NamedTuple):
    """One trace of a loop's body."""

    counter: Symbol
    # The carries on the way in, as tensors and as the values that those had before any write.
    inputs: list[Tensor]
    starts: list[Value]
    # The carries on the way out, then what is emitted.
    outputs: list[Tensor]


def _trace_steps(
    body: LoopBody, carries: Sequence[Tensor], limit: int | None
) -> tuple[Region, _Step, set[tuple[int, int]]]:
    """Trace `body` until it is known which sizes of the carries vary. Those are returned as (carry, axis)."""
    shapes = [_tracer().value_of(carry).shape for carry in carries]
    varying: set[tuple[int, int]] = set()

    def trace_step(region: Region) -> _Step:
        last = None if limit is None else unwrap(limit) - 1
        if last is not None:
            region.assume(last)
        counter = region.new_symbol("i", 0, last)
        inputs = []
        for position, (carry, shape) in enumerate(zip(carries, shapes)):
            sizes = [region.new_symbol("u") if (position, axis) in varying else size for axis, size in enumerate(shape)]
            inputs.append(region.add_input(sizes, carry.dtype, on_gpu=is_on_gpu(carry)))
            if carry._node is not None or (state.grad_enabled and carry.dtype.is_inexact):
                region.require_grad(inputs[-1])
        starts = [tensor._data for tensor in inputs]
        ends, emitted = body(wrap(counter), inputs)
        _check_carries(region, carries, inputs, ends)
        return _Step(counter, inputs, starts, list(map(current, (*ends, *emitted))))

    while True:
        (region,), (step,) = _trace([trace_step])
        changed = {
            (position, axis)
            for position, (start, end) in enumerate(zip(step.starts, step.outputs))
            for axis in range(len(start.shape))
            if region.simplify(start.shape[axis]) != region.simplify(end._data.shape[axis])
        }
        if changed <= varying:
            return region, step, varying
        varying |= changed


def record_loop(
    body: LoopBody, carries: Sequence[Tensor], limit: int | None, is_conditional: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """Record a `Loop`, and return its final carries and its stacks. A negative `limit` counts as 0."""
    carries = [current(carry) for carry in carries]
    region, step, varying = _trace_steps(body, carries, limit)
    _check_writes(region, carries, step)
    _refuse_observed(region, step.outputs)
    written = region.changed()
    starts = step.starts + [capture.value for capture in written]
    ends = list(map(region.output, step.outputs[: len(carries)] + [capture.stand_in for capture in written]))
    emitted = list(map(region.output, step.outputs[len(carries) :]))
    if not all(region.is_outer(size) for value in emitted for size in value.shape[1:]):
        raise CaptureError("what a loop collects must have one shape in every step; pad it, or carry it and use cat")
    for position, (start, end) in enumerate(zip(starts, ends)):
        shape = [(end if (position, axis) in varying else start).shape[axis] for axis in range(len(start.shape))]
        ends[position] = region.declared_as(end, shape)
    used = region.used_inputs(ends + emitted)
    captured = [capture for capture in region.captures.values() if capture.value in used and capture not in written]
    graph = region.close(starts + [capture.value for capture in captured], ends + emitted, [step.counter])
    has_steps = functools.partial(takes_a_step, limit, snapshot(carries[0]) if is_conditional else None)
    results = _call(
        loop,
        carries + [capture.original for capture in written + captured],
        written_in([region]),
        len(carries),
        body=graph,
        carry_count=len(starts),
        sizes=tuple(map(wrap, graph.size_inputs[1:])),
        limit=None if limit is None else sym_max(limit, 0),
        is_conditional=is_conditional,
    )[: len(step.outputs)]
    _link_loop(region, step, carries, results, has_steps)
    return results[: len(carries)], results[len(carries) :]


def _check_carries(region: Region, initial: Sequence[Tensor], starts: Sequence[Tensor], ends: Sequence[Tensor]) -> None:
    for position, (first, start, end) in enumerate(zip(initial, starts, ends, strict=True)):
        # A size that starts as 1 and then has to equal an outer one was meant to be broadcast.
        settled = map(region.simplify, start._data.shape)
        is_broadcast = any(a == 1 and b != 1 and region.is_outer(b) for a, b in zip(first._data.shape, settled))
        if is_broadcast or (start.dtype, start.ndim) != (end.dtype, end.ndim):
            raise CarryMismatch(position, first, end)


def _written_carries(step: _Step) -> set[int]:
    """The carries whose memory a step writes to, or hands on to one that a later step writes to."""
    written = {position for position, start in enumerate(step.inputs) if start._storage.writes}
    while True:
        handed_on = set().union(*(sources(step.outputs[position]) for position in written))
        if (found := {k for k, start in enumerate(step.inputs) if start._storage in handed_on}) <= written:
            return written
        written |= found


def _check_writes(region: Region, carries: Sequence[Tensor], step: _Step) -> None:
    """Refuse a loop in which a write would reach a tensor that a step also has under another name, as a copy.

    Memory may move from one carry to another, as long as no step has it twice.
    """
    outer = list(map(sources, (*carries, *region.origins().values())))
    outputs = list(map(sources, step.outputs))

    def is_shared(memories: set[Storage], among: Sequence[set[Storage]]) -> bool:
        return sum(not memories.isdisjoint(other) for other in among) > 1

    has_two_names = any(
        is_shared({capture.original._storage}, outer) or any(capture.stand_in._storage in found for found in outputs)
        for capture in region.changed()
    )
    for position in _written_carries(step):
        has_two_names |= is_shared(outer[position], outer)
        has_two_names |= is_shared(outputs[position], [*outputs, set(region.origins())])
    if has_two_names:
        raise CaptureError(
            "a loop writes in place to a tensor that it also has under another name, or collects; "
            "write `x = x + y` instead of `x += y`, or clone() the tensor"
        )


def _link_loop(
    region: Region, step: _Step, carries: Sequence[Tensor], results: Sequence[Tensor], has_steps: LazyCondition
) -> None:
    """Note which tensors the results of a loop would share memory with in eager mode."""
    tracer, origins = _tracer(), region.origins()
    written = _written_carries(step)

    def has_no_steps() -> Condition:
        return sym_not(has_steps())

    for position, (carry, start, result) in enumerate(zip(carries, step.inputs, results)):
        if position in written:
            doubt(tracer, carry, has_steps)
        origins[start._storage] = carry
        link(tracer, result, carry, has_no_steps, is_whole=True)
        is_untouched = step.outputs[position] is start and position not in written
        note_choice(result, carry, always if is_untouched else has_no_steps)
        if may_be_part(carry):
            note_part(tracer, result, always if start._storage in sources(step.outputs[position]) else has_no_steps)
    memories = list(map(sources, step.outputs))
    for _ in carries:
        # What a step got as a carry is what the step before it handed on.
        for found in memories:
            found.update(*(end for start, end in zip(step.inputs, memories) if start._storage in found))
    viewed = set().union(*map(viewed_sources, step.outputs[: len(carries)]))
    viewed.update(*memories[len(carries) :])
    link_results(tracer, results, memories, viewed, origins, has_steps)
    note_choices(region, step.outputs[: len(carries)], results, has_steps)


class DifferentiableCond(Cond):
    """The derivative computes again what it reads of the arm that was taken, except for the results themselves.

    A second derivative has to reach those, since their gradients may be watched.
    """

    takes_conditions = True
    is_compound = True

    def reads(self, position: int, count: int) -> Collection[int]:
        return (*range(count), RESULT)

    def saves(self, position: int, count: int, params: Params) -> Collection[int]:
        reads_results = results_read(params["if_true"]) or results_read(params["if_false"])
        return self.reads(position, count) if reads_results else range(count)

    def replay(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        given = _histories_of(inputs)
        if builds_program() and needs_flags(params, given[1:]):
            return _with_flagged_histories(self, inputs, params, given)
        results = self.record(inputs, params)
        if all(result._node is None for result in results):
            return results
        arms = zip(conditions_after(params["if_true"], given[1:]), conditions_after(params["if_false"], given[1:]))
        return _with_histories(results, (either(lambda: read_number(inputs[0]), *pair) for pair in arms))

    def record(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        """The results, each with the history that any run may give it."""
        results = self(*inputs, **params)
        _note_other_names(self, inputs, params, results)
        return results

    def backward(
        self,
        grads: Sequence[Gradient | None],
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        **params: Any,
    ) -> list[Gradient | None]:
        predicate, *operands = inputs
        arms = params["if_true"], params["if_false"]
        seeded = [grad is not None for grad in grads]
        positions = reached_operands(params, wanted[1:], seeded)

        def pull_back(arm: Graph) -> tuple[list[Tensor], list[Condition]]:
            sweep = Sweep(arm, reached_values(arm, active_values(arm, wanted[1:]), seeded))
            sweep.sizes.update(zip(arm.size_inputs, map(unwrap, params["sizes"])))
            for value, operand in zip(arm.inputs, operands):
                sweep.know(value, operand)
            sweep.restore({arm.outputs[position]: results[position] for position in results_read(arm)})
            for value, grad in zip(arm.outputs, grads):
                sweep.send(value, grad)
            sweep.pull_back()
            ends = [arm.inputs[position] for position in positions]
            return list(map(sweep.gradient_of, ends)), list(map(sweep.has_gradient, ends))

        if state.interpreter is None:
            gradients, conditions = pull_back(arms[0] if read_number(predicate) else arms[1])
        else:
            branches = Branches(predicate, lambda: pull_back(arms[0]), lambda: pull_back(arms[1]))
            gradients, conditions = _finish_with_conditions(branches)
        found = dict(zip(positions, map(perhaps, gradients, conditions)))
        return [None, *map(found.get, range(len(operands)))]


def _finish_with_conditions(
    branches: Branches[tuple[list[Tensor], list[Condition]]],
) -> tuple[list[Tensor], list[Condition]]:
    """Record a branch whose arms each gave tensors and conditions. Each distinct pair of conditions is one result."""
    (first, first_conditions), (second, second_conditions) = branches.outcomes
    keys = list(zip(map(margin_of, first_conditions), map(margin_of, second_conditions)))
    pairs = {key: pair for key, *pair in zip(keys, first_conditions, second_conditions) if key != (0, 0)}
    flags = []
    for arm, region in enumerate(branches.regions):
        with region.recording():
            flags.append([number(pair[arm], dtypes.bool) for pair in pairs.values()])
    results = branches.finish([*first, *flags[0]], [*second, *flags[1]])
    conditions = dict(zip(pairs, map(read_number, results[len(first) :])))
    return results[: len(first)], [conditions.get(key, True) for key in keys]


class DifferentiableLoop(Loop):
    """The derivative runs the steps backwards. It carries the carries' gradients and the captured tensors' totals."""

    takes_conditions = True
    is_compound = True

    def reads(self, position: int, count: int) -> Collection[int]:
        return (*range(count), RESULT)

    def replay(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        given, count = _histories_of(inputs), params["carry_count"]
        if builds_program() and needs_flags(params, given):
            return _with_flagged_histories(self, inputs, params, given)
        results = self.record(inputs, params)
        if all(result._node is None for result in results):
            return results
        has_steps = functools.partial(takes_a_step, params["limit"], inputs[0] if params["is_conditional"] else None)
        lasts = conditions_after(params["body"], given, count)
        carried = [either(has_steps, last, first) for first, last in zip(given[:count], lasts)]
        return _with_histories(results, [*carried, *lasts[count:]])

    def record(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        """The results, each with the history that any run may give it. The node saves what its derivative reads."""
        wanted = [state.grad_enabled and current(tensor)._node is not None for tensor in inputs]
        body = saving = params["body"]
        count = params["carry_count"]
        if any(active_results(self, wanted, params)):
            saving = with_saved(body, count, params["is_conditional"], active_values(body, wanted, count))[0]
        results = self(*inputs, **{**params, "body": saving})
        _note_other_names(self, inputs, params, results)
        return results[: len(body.outputs)]

    def backward(
        self,
        grads: Sequence[Gradient | None],
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        *,
        body: Graph,
        **params: Any,
    ) -> list[Gradient | None]:
        way_back = _WayBack(grads, wanted, results, inputs, body, params)
        carried = way_back.start()
        if state.interpreter is None:
            for steps_done in range(way_back.count):
                carried = way_back.step(steps_done, carried)[0]
        else:
            carried = record_loop(way_back.step, carried, way_back.count)[0]
        ends = zip(way_back.flowing, carried, way_back.conditions(carried))
        gradients = {k: perhaps(conform(gradient, inputs[k].shape), exists) for k, gradient, exists in ends}
        return [gradients.get(position) for position in range(len(inputs))]


def _step_count(
    body: Graph, saved: Mapping[Value | Symbol, int], results: Sequence[Tensor | TensorType], params: Params
) -> int:
    """How many steps a loop that has `saved` for its derivative has taken."""
    return results[saved[body.size_inputs[0]]].shape[0] if params["is_conditional"] else params["limit"]


def savers_in(node: PrimitiveNode, positions: Iterable[int]) -> tuple[dict[int, set[ir.Node]], int]:
    """For some results of a loop, the ops behind each that eager code would free, and how many steps there are."""
    body, count = node.params["body"], node.params["carry_count"]
    active = active_values(body, [edge is not None for edge in node.edges], count)
    saving_body, saved = with_saved(body, count, node.params["is_conditional"], active)
    if saving_body is not body:
        return {}, 0
    # Eager code may lack a history that has a condition, and a write to a view saves no positions there.
    active = active_values(body, [edge is not None and condition_of(edge) is True for edge in node.edges], count)
    savers = [inner for inner in body.nodes if any(value.dtype.is_inexact for value in values_read(inner, active))]
    # Eager code may take a way through an inner region that leads to none of them.
    active = active.difference(*(inner.outputs for inner in body.nodes if inner.regions()))
    found = {}
    for position in positions:
        reached = reached_values(body, active, [k == position for k in range(len(body.outputs))])
        found[position] = {inner for inner in savers if not reached.isdisjoint(inner.outputs)}
    return found, _step_count(body, saved, node.outputs, node.params)


class _WayBack:
    """The loop that is the derivative of another.

    It carries a gradient for each input in `flowing`, and then, for each stack in `ragged`, how much of it is left.
    Unless one step is enough to give each of them a gradient, it also carries whether each exists.
    """

    def __init__(
        self,
        grads: Sequence[Gradient | None],
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        body: Graph,
        params: Params,
    ) -> None:
        self.grads, self.exist = zip(*((None, False) if grad is None else taken_apart(grad) for grad in grads))
        self.inputs, self.body, self.sizes = inputs, body, params["sizes"]
        self.carry_count = carry_count = params["carry_count"]
        active = active_values(body, wanted, carry_count)
        seeded = [grad is not None for grad in grads]
        self.reached = reached_values(body, active, seeded, carry_count)
        # A carry that is seeded has a gradient after no steps at all, even if no step would pass one back.
        self.reached |= active.intersection(itertools.compress(body.inputs[:carry_count], seeded))
        self.saving_body, self.saved = with_saved(body, carry_count, params["is_conditional"], active)
        # A loop that was recorded before anything needed a gradient has saved too little, so it runs again.
        self.results = results if self.saving_body is body else loop(*inputs, body=self.saving_body, **params)
        outer = body.size_inputs[1:]
        self.count = _step_count(body, self.saved, self.results, params)
        self.flowing = [position for position, value in enumerate(body.inputs) if value in self.reached]
        self.seeded_stacks = [position for position in range(carry_count, len(grads)) if seeded[position]]
        # The stacks to which the steps added different numbers of rows.
        stacks = {*self.saved.values(), *self.seeded_stacks}
        self.ragged = sorted(k for k in stacks if not symbols_of(self.saving_body.outputs[k].shape[0]) <= set(outer))
        self.carries_conditions = any(node.regions() for node in body.nodes) or not self._fills_up(seeded)

    def _fills_up(self, seeded: Sequence[bool]) -> bool:
        """Whether the gradients that are given exist together, and each step then reaches all that is `flowing`."""
        if len({margin_of(exists) for exists, is_seeded in zip(self.exist, seeded) if is_seeded}) > 1:
            return False
        reached = reached_values(self.body, self.reached, seeded)
        return all(self.body.inputs[position] in reached for position in self.flowing)

    def _is_seeded(self, position: int) -> Condition:
        return position < self.carry_count and self.exist[position]

    def conditions(self, carried: Sequence[Tensor]) -> list[Condition]:
        """Whether each gradient exists, if they are carried, or otherwise once the loop has ended."""
        if self.carries_conditions:
            return list(map(read_number, carried[len(self.flowing) + len(self.ragged) :]))
        return [self._is_seeded(position) | (self.count > 0) for position in self.flowing]

    def start(self) -> list[Tensor]:
        """The carries before the first step back."""

        def first_gradient(position: int) -> Tensor:
            if position >= self.carry_count:
                return zeros_like(self.inputs[position])
            return zeros_like(self.results[position]) if self.grads[position] is None else self.grads[position]

        gradients = list(map(first_gradient, self.flowing))
        heights = [number(self.results[position].shape[0], dtypes.int64) for position in self.ragged]
        return [*gradients, *heights, *self._flags(map(self._is_seeded, self.flowing))]

    def _flags(self, conditions: Iterable[Condition]) -> list[Tensor]:
        return [number(exists, dtypes.bool) for exists in conditions] if self.carries_conditions else []

    def step(self, steps_done: int, carried: Sequence[Tensor]) -> tuple[list[Tensor], tuple[()]]:
        """A `LoopBody` that takes the gradients back through one step."""
        body, step = self.body, self.count - 1 - steps_done
        sweep = Sweep(body, self.reached)
        sweep.sizes.update(zip(body.size_inputs, map(unwrap, (step, *self.sizes))))
        starts = dict(zip(self.ragged, carried[len(self.flowing) :]))

        def length(position: int) -> int:
            return sweep.size(self.saving_body.outputs[position].shape[0])

        def emitted(stacks: Sequence[Tensor], position: int) -> Tensor:
            start = read_number(starts[position], 0) if position in starts else step * length(position)
            return take_slice(stacks[position], axis=0, start=start, length=length(position), step=1)

        # The step's sizes come first, since they say where its values lie in the ragged stacks.
        for key, position in self.saved.items():
            if isinstance(key, Symbol) and key is not body.size_inputs[0]:
                sweep.sizes[key] = sweep.read(reshape(emitted(self.results, position), shape=()), key)
        for position in self.ragged:
            starts[position] = starts[position] - length(position)
        for key, position in self.saved.items():
            if isinstance(key, Value):
                sweep.know(key, reshape(emitted(self.results, position), shape=sweep.type_of(key).shape))
        for value, tensor in zip(body.inputs[self.carry_count :], self.inputs[self.carry_count :]):
            sweep.know(value, tensor)
        sweep.restore()
        conditions = self.conditions(carried) if self.carries_conditions else itertools.repeat(True)
        for position, gradient, exists in reversed(list(zip(self.flowing, carried, conditions))):
            value = (body.outputs if position < self.carry_count else body.inputs)[position]
            sweep.send(value, Perhaps(gradient, exists))
        for position in self.seeded_stacks:
            exists = self.exist[position] if self.carries_conditions else True
            sweep.send(body.outputs[position], Perhaps(emitted(self.grads, position), exists))
        sweep.pull_back()
        ends = [body.inputs[position] for position in self.flowing]
        return [*map(sweep.gradient_of, ends), *starts.values(), *self._flags(map(sweep.has_gradient, ends))], ()


cond = DifferentiableCond("cond")
loop = DifferentiableLoop("loop")
