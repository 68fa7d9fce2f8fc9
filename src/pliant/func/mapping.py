"""`vmap`: trace a function on one row, and replay that graph on all rows.

Where Python itself takes another path for some row, eager code calls the function on each row instead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from pliant.autograd.grad_mode import is_grad_enabled, recording
from pliant.autograd.tangents import without_history
from pliant.capture.lazy_mode import sync
from pliant.core import dtypes
from pliant.core.dispatch import current
from pliant.core.state import setting, state
from pliant.core.tape import Leaf
from pliant.core.tensor import Tensor
from pliant.func.batches import Batch, joined_parts, parts_of
from pliant.func.derivatives import Function, named_after
from pliant.func.replaying import AllRows
from pliant.func.rows import as_block, for_each_row, from_blocks, mapped, with_batch_shown
from pliant.func.tracing import Output, RowTracer, random_states, row_tracer
from pliant.func.trees import leaves, outline, spread_over, with_leaves
from pliant.graph.errors import CaptureError
from pliant.graph.ir import Graph
from pliant.graph.size_nodes import GuardMiss
from pliant.jagged.levels import Level
from pliant.jagged.size import JaggedSize
from pliant.ops.arguments import axis_of
from pliant.ops.making.creation import tensor
from pliant.ops.making.generators import default_generator
from pliant.ops.shaping.joining import cat
from pliant.primitives.creation import number
from pliant.primitives.elementwise import add, copy
from pliant.primitives.random import STATE_INCREMENT, random_bits
from pliant.sizes.expression import symbols_of
from pliant.sizes.scope import using_scope
from pliant.sizes.symbolic import DataDependentError

_RANDOMNESS = ("error", "different", "same")
_DRAW_ERROR = "vmap: the function draws random numbers; pass randomness='different' or randomness='same'"
# Rows may draw different numbers of times, so afterwards a generator skips more draws than any of them can have made.
_STATE_JUMP = (STATE_INCREMENT << 32) % 2**64


class _Slot:
    """The place of a tensor among the results."""

    def __init__(self, part_count: int) -> None:
        self.part_count = part_count


class _Call:
    """One call of a mapped function. Its results are dense or mapped tensors, which `finish` shows as a batch."""

    def __init__(self, function: Callable[[Sequence[Tensor]], object], batch: Batch, randomness: str) -> None:
        self.function, self.batch, self.randomness = function, batch, randomness
        # What the function returned, with a `_Slot` in the place of each tensor.
        self.returned: object = None

    def _on_row(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Call the function, and give the dense tensors that its results consist of."""
        returned = self.function(self.batch.arguments(parts))
        found = leaves(returned)
        outputs: list[Tensor] = []
        for place, leaf in enumerate(found):
            if isinstance(leaf, Tensor):
                outputs += map(current, own := parts_of(leaf))
                found[place] = _Slot(len(own))
        self.returned = with_leaves(returned, found)
        return outputs

    def run(self) -> list[Tensor]:
        """The parts of the results, for all rows."""
        tracer = row_tracer()
        rows = list(map(tracer.add_row, self.batch.parts))
        outputs: list[Output] = []
        try:
            outputs = tracer.trace(lambda: self._on_row(rows))
            return self._replayed(tracer, rows, outputs)
        except (DataDependentError, GuardMiss):
            if tracer.parent is not None:
                raise
        if not self.batch.count:
            raise RuntimeError(
                "vmap: the function's Python depends on the elements of a row, but the batch has no rows, so the "
                "shapes of its results are unknown; compile it, or skip empty batches"
            )
        storages = [x._unwrap()._storage for x in tracer.sources.values()]
        are_apart = [storages.count(part._values._storage) == 1 for part in self.batch.parts]
        return self._looped([[a for a, n in enumerate(y.value.shape) if symbols_of(n)] for y in outputs], are_apart)

    def _replayed(self, tracer: RowTracer, rows: Sequence[Tensor], outputs: Sequence[Output]) -> list[Tensor]:
        captures = tracer.written_captures()
        targets: list[tuple[Tensor, Tensor]] = [
            (row, part) for row, part in zip(rows, self.batch.parts) if row._storage.writes
        ]
        targets += [(capture.stand_in, capture.original) for capture in captures]
        ends = [*outputs, *(tracer.output_of(stand_in) for stand_in, _ in targets)]
        graph = tracer.graph_of(ends)
        inputs = [tracer.sources[value] for value in graph.inputs]
        storages = [x._unwrap()._storage for x in inputs]
        if any(storages.count(target._unwrap()._storage) > 1 for _, target in targets):
            raise CaptureError("vmap: the function writes to a tensor that it also has under another name; clone() it")
        generators = self._seed(graph, inputs, [capture.original for capture in captures])
        # The graph's values never change, and a derivative may read them after the writes below.
        written = {id(target) for _, target in targets if target.dtype.is_inexact}
        inputs = [copy(x) if id(x) in written else x for x in inputs]
        run = AllRows(self.batch.root, self.randomness == "different")
        for level, symbol in tracer.levels.items():
            run.define(symbol, level)
        with setting(grad_enabled=any(end.has_history for end in ends) or tracer.parent is not None):
            results = run.run(graph, inputs, ())
            owned = tracer.separated(results, outputs)
        for (stand_in, target), value in zip(targets, results[len(outputs) :]):
            if any(target is generator for generator in generators):
                value = add(target, number(_STATE_JUMP, dtypes.int64)) if value._is_wrapper else value
            elif value._is_wrapper and not target._is_wrapper:
                raise RuntimeError(
                    "vmap: the function writes a value of each row into a tensor that all rows share; map over that "
                    "tensor too, or return the value. For batch norm, see func.replace_all_batch_norm_modules_"
                )
            with setting(grad_enabled=stand_in._node is not None and not isinstance(target._unwrap()._node, Leaf)):
                target.copy_(value)
        return [result if y.has_history else without_history(result) for result, y in zip(owned, outputs)]

    def _seed(self, graph: Graph, inputs: list[Tensor], written: Sequence[Tensor]) -> list[Tensor]:
        """The states of the generators that `graph` draws from. Each row may get its own among the `inputs`."""
        states, generators = random_states(graph), []
        if states and self.randomness == "error":
            raise RuntimeError(_DRAW_ERROR)
        for place, (value, source) in enumerate(zip(graph.inputs, inputs)):
            if value in states and any(source is target for target in written):
                generators.append(source)
                if self.randomness == "different":
                    first = add(source, number(STATE_INCREMENT, dtypes.int64))
                    inputs[place] = mapped(
                        random_bits(first, shape=(self.batch.count,), dtype=dtypes.int64), self.batch.root
                    )
        return generators

    def _looped(self, jagged_axes: Sequence[Sequence[int]], are_apart: Sequence[bool]) -> list[Tensor]:
        """The results from a call on each row. The `jagged_axes` are known to depend on data; any other may too.

        A write to a view of one row would outdate what the others have saved. So parts that `are_apart` from all
        other inputs are given as copies.
        """
        results, nestings, copies = [], set(), []
        for row in _with_draws(range(self.batch.count), self.randomness):
            views = self.batch.row(row)
            given = [copy(view) if is_apart else view for view, is_apart in zip(views, are_apart)]
            copies += [(view, own, own._storage, own._node) for view, own in zip(views, given) if own is not view]
            results.append(self._on_row(given))
            nestings.add(repr((outline(self.returned), [(y.ndim, y.dtype) for y in results[-1]])))
        for view, own, storage, history in copies:
            if storage.writes:
                with setting(**recording(own._node is not history and is_grad_enabled())):
                    view.copy_(own)
        if len(nestings) > 1:
            raise RuntimeError(
                f"vmap: the function's results differ in nesting, rank or dtype: {' and '.join(nestings)}"
            )
        known = jagged_axes if len(jagged_axes) == len(results[0]) else [()] * len(results[0])
        return [_stacked(column, axes, self.batch.root) for column, axes in zip(zip(*results), known)]

    def finish(self, results: Sequence[Tensor], out_dims: object) -> object:
        """What the mapped function returns."""
        found = leaves(self.returned)
        is_single = isinstance(self.returned, _Slot) and isinstance(out_dims, tuple) and len(out_dims) == 1
        dims = spread_over(out_dims[0] if is_single else out_dims, self.returned)  # type: ignore[index]
        if dims is None:
            raise ValueError(f"vmap: out_dims {out_dims} does not fit a result nested as {outline(self.returned)}")
        remaining = iter(results)
        for place, (leaf, dim) in enumerate(zip(found, dims)):
            if not isinstance(leaf, _Slot):
                if dim is not None:
                    raise ValueError(f"vmap: the function must return only tensors, not a {type(leaf).__name__}")
                continue
            parts = [next(remaining) for _ in range(leaf.part_count)]
            if dim is not None:
                batch = joined_parts([with_batch_shown(for_each_row(part, self.batch.root)) for part in parts])
                found[place] = (
                    batch.movedim(0, axis) if (axis := axis_of("vmap", cast(int, dim), batch.ndim)) else batch
                )
            elif len(parts) > 1 or parts[0]._is_wrapper:
                raise ValueError("vmap: a result whose out_dims is None must be dense and the same for all rows")
            else:
                found[place] = parts[0]
        return with_leaves(self.returned, found)


def _stacked(rows: Sequence[Tensor], jagged_axes: Sequence[int], root: Level) -> Tensor:
    """A mapped tensor from its rows."""
    if all(row is rows[0] for row in rows) and len(rows) > 1 and not jagged_axes:
        return rows[0]
    sizes = list(zip(*(row.shape for row in rows)))
    axes = [axis for axis, column in enumerate(sizes) if axis in jagged_axes or len(set(column)) > 1]
    levels = {column: Level(root, lengths=lambda column=column: tensor(column)) for column in sizes}  # type: ignore[misc]
    shape = tuple(JaggedSize(levels[column]) if axis in axes else column[0] for axis, column in enumerate(sizes))
    return from_blocks(cat([as_block(row, axes) for row in rows]), shape, root)  # type: ignore[arg-type]


def _with_draws(steps: range, randomness: str) -> Iterator[int]:
    """The `steps`, each with the default generator in the state that `randomness` asks for."""
    start = default_generator.get_state()
    for step in steps:
        if randomness == "same":
            default_generator.set_state(start)
        yield step
        if randomness == "error" and not default_generator.get_state().equal(start):
            raise RuntimeError(_DRAW_ERROR)


@contextlib.contextmanager
def _outside_lazy_mode() -> Iterator[None]:
    """Lazy mode cannot hold a trace inside it, so what it has recorded runs first."""
    if state.interpreter is None or not state.interpreter.keeps_tape:
        yield
        return
    sync()
    with setting(interpreter=None), using_scope(None):
        yield


def _mapped_leaves(in_dims: object, args: tuple[object, ...]) -> dict[int, tuple[Tensor, int]]:
    """By its place among the leaves of `args`, each tensor to map over and the axis to map along."""
    dims = spread_over(in_dims, args) if isinstance(in_dims, int | tuple) else None
    if dims is None:
        raise ValueError(f"vmap: in_dims {in_dims} must be an int, or a tuple nested as the arguments {outline(args)}")
    chosen = {}
    for place, (leaf, dim) in enumerate(zip(leaves(args), dims)):
        if dim is None:
            continue
        if not isinstance(leaf, Tensor):
            raise ValueError(f"vmap: cannot map over a {type(leaf).__name__}; give it None in in_dims")
        if not isinstance(dim, int) or not -leaf.ndim <= dim < leaf.ndim:
            raise ValueError(f"vmap: in_dims has {dim!r} for a tensor of {leaf.ndim} dimensions")
        chosen[place] = leaf, int(dim) % leaf.ndim
    if not chosen:
        raise ValueError("vmap: there is no tensor to map over; pass one by position, with an int in in_dims")
    return chosen


def vmap(
    func: Function,
    in_dims: object = 0,
    out_dims: object = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Function:
    """A function that runs `func` on each row of its arguments, and stacks the results.

    `in_dims` says along which dimension each argument has its rows, or is `None` for one that all rows share, and
    `out_dims` where each result gets them. The rows of a jagged tensor are its batch. A result whose sizes depend on
    the row is jagged. `randomness` says whether rows draw "different" random numbers or the "same". Eager code takes
    at most `chunk_size` rows at a time.
    """
    if randomness not in _RANDOMNESS:
        raise RuntimeError(f"vmap: randomness must be one of {_RANDOMNESS}, not {randomness!r}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"vmap: chunk_size must be positive or None, not {chunk_size}")
    if not all(isinstance(dim, int | None) for dim in leaves(out_dims)):
        raise ValueError(f"vmap: out_dims must hold only ints and None, not {out_dims!r}")

    @named_after(func)
    def on_each_row(*args: object, **kwargs: object) -> object:
        found, chosen = leaves(args), _mapped_leaves(in_dims, args)

        def call(rows: Sequence[Tensor]) -> object:
            given = dict(zip(chosen, rows))
            return func(*_substituted(args, [given.get(place, leaf) for place, leaf in enumerate(found)]), **kwargs)

        def on_batch(batch: Batch) -> object:
            one = _Call(call, batch, randomness)
            return one.finish(one.run(), out_dims)

        with _outside_lazy_mode():
            whole = Batch(list(chosen.values()))
            if chunk_size is None or state.interpreter is not None or whole.count <= chunk_size:
                return on_batch(whole)
            starts = _with_draws(range(0, whole.count, chunk_size), randomness)
            return _concatenated([on_batch(whole.chunk(start, chunk_size)) for start in starts], out_dims)

    return on_each_row


def _substituted(args: tuple[object, ...], found: Sequence[object]) -> list[object]:
    """`args` with other leaves. An argument that keeps all of its own stays the same object."""
    results, start = [], 0
    for arg in args:
        own = leaves(arg)
        new = found[start : start + len(own)]
        results.append(arg if all(a is b for a, b in zip(own, new)) else with_leaves(arg, new))
        start += len(own)
    return results


def _concatenated(chunks: Sequence[object], out_dims: object) -> object:
    dims = spread_over(out_dims, chunks[0]) or leaves(out_dims)
    columns = zip(zip(*map(leaves, chunks)), dims)
    return with_leaves(chunks[0], [column[0] if dim is None else cat(column, dim) for column, dim in columns])  # type: ignore[arg-type]
