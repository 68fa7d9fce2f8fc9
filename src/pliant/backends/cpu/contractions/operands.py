"""The right operand of a dense product as a formula, such as a weight that is kept in bfloat16 or in four bits.

The routine plans as if the operand lay at address 0, and names a block by the position of its first element there.
`fetch` evaluates a block into scratch. `dot` multiplies one row by a block as it streams past, in its stored form.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

from pliant.backends.cpu.expressions import Emitter, unit_strides
from pliant.backends.cpu.kernels import Callback
from pliant.backends.cpu.routines.matmul.plan import FORMULA_GRANULE
from pliant.backends.cpu.routines.matmul.tiles import DOT_COLUMNS, sum_each, write_edge
from pliant.backends.cpu.target import CACHE_LINE_BYTES
from pliant.backends.llvm.builder import I64, POINTER, VOID, Value
from pliant.backends.llvm.scalar_ops import memory_type
from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import extent_of, loads_in, loop_variable
from pliant.scalar.expression import Scalar, substitute_in, walk
from pliant.sizes.arithmetic import exact_quotient
from pliant.sizes.expression import Extent, Symbol, stride_of

# How many columns ahead a row's product prefetches. Memory answers in about the time that these take.
_COLUMNS_AHEAD = 2 * DOT_COLUMNS


class OperandWriter:
    """Writes the two callbacks of one contraction."""

    def __init__(self, step: Contraction) -> None:
        self._step = step
        (product,) = step.products
        self._value, self._depth, self._column = product.right, product.depth, step.column
        self._element = memory_type(self._value.dtype)
        nodes = walk(self._value)
        self._runs_along_depth = unit_strides(nodes, self._depth) >= unit_strides(nodes, self._column)
        # One more than is needed, so that no stride is 1 or 0 by chance.
        self._depths, self._columns = extent_of(self._depth) + 1, extent_of(self._column) + 1

    def imagined(self) -> list[Extent]:
        """The sizes and strides that the routine is given for the operand."""
        outer, inner = map(extent_of, self._step.groups)
        block, within = (
            self._depths * self._columns,
            (1, self._depths) if self._runs_along_depth else (self._columns, 1),
        )
        return [outer, inner, self._depths - 1, self._columns - 1, inner * block, block, *within]

    def callbacks(self) -> list[Callback | None]:
        """`fetch` and `dot`. The routine uses the second only for an operand that runs along the depth."""
        fetch = Callback("fetch", VOID, [I64, I64, I64, POINTER, I64], self._write_fetch)
        dot = Callback("dot", VOID, [I64, I64, I64, POINTER, POINTER, I64], self._write_dot)
        return [fetch, dot if self._runs_along_depth else None]

    @contextlib.contextmanager
    def _at(self, emitter: Emitter, position: Value) -> Iterator[tuple[Value, Value]]:
        """Enter the groups of a block, and give its first depth and column."""
        depths, columns = emitter.size(self._depths), emitter.size(self._columns)
        group, within = position // (depths * columns), position % (depths * columns)
        (outer, inner), count = self._step.groups, emitter.size(extent_of(self._step.groups[1]))
        with emitter.scope(outer, group // count), emitter.scope(inner, group % count):
            yield (within % depths, within // depths) if self._runs_along_depth else divmod(within, columns)

    def _write_fetch(self, emitter: Emitter) -> None:
        function = emitter.function
        _, position, depth, columns, target, stride = function.arguments
        with self._at(emitter, position) as (first_depth, first_column):
            sides = [(self._depth, first_depth, depth), (self._column, first_column, columns)]
            (slow, slow_start, slow_count), fast = sides[::-1] if self._runs_along_depth else sides
            with function.loop(0, slow_count) as line, emitter.scope(slow, slow_start + line):
                start = function.offset(target, line * stride, self._element)

                def write(formulas: Sequence[Scalar], done: Value, mask: Value | None) -> None:
                    function.store(emitter.vector(formulas[0]), function.offset(start, done, self._element))

                self._sweep(emitter, [self._value], [], *fast, write)

    def _write_dot(self, emitter: Emitter) -> None:
        function, element = emitter.function, self._element
        _, position, depth, columns, row, result, accumulate = function.arguments
        vector = element.vector(emitter.target.lanes(element))
        own = [loop_variable("n", extent_of(self._column)) for _ in range(DOT_COLUMNS)]
        ahead = [Symbol("ahead") for _ in own]
        values, later = ([substitute_in([self._value], {self._column: n})[0] for n in each] for each in (own, ahead))
        with self._at(emitter, position) as (first_depth, first_column), function.loop(0, columns, DOT_COLUMNS) as done:
            sums = [function.variable(function.constant(vector, 0)) for _ in own]

            def add(formulas: Sequence[Scalar], step: Value, mask: Value | None) -> None:
                left = function.load(vector, function.offset(row, step, element), mask)
                for total, formula in zip(sums, formulas):
                    added = function.fused_multiply_add(left, emitter.vector(formula), total.get())
                    total.set(added if mask is None else function.select(mask, added, total.get()))

            with contextlib.ExitStack() as scopes:
                last = emitter.size(extent_of(self._column) - 1)
                for index, (column, following) in enumerate(zip(own, ahead)):
                    # Past the edge, the last column is computed again and not stored.
                    wanted = first_column + done + index
                    scopes.enter_context(emitter.scope(column, function.minimum(wanted, last)))
                    scopes.enter_context(emitter.scope(following, function.minimum(wanted + _COLUMNS_AHEAD, last)))
                self._sweep(emitter, values, later, self._depth, first_depth, depth, add)
            totals = function.variable(sum_each(function, [total.get() for total in sums]))
            place = function.offset(result, done, element)
            write_edge(emitter.target, [[totals]], [[place]], accumulate, columns - done)

    def _sweep(
        self,
        emitter: Emitter,
        formulas: Sequence[Scalar],
        prefetched: Sequence[Scalar],
        variable: Symbol,
        start: Value,
        count: Value,
        use: Callable[[Sequence[Scalar], Value, Value | None], None],
    ) -> None:
        """Call `use` for each vector of a range, with the formulas there, how many elements are done, and its mask.

        Values that are packed in groups have quotients in their addresses. Unrolling by a group removes those.
        """
        function, lanes = emitter.function, emitter.target.lanes(self._element)
        lane, turn = loop_variable("lane", lanes), Symbol("turn")
        period = _period(self._value, variable, lane, turn) if variable is self._depth else None
        emitter.hoist([*formulas, *prefetched], [variable])
        done = function.constant(I64, 0)
        if period is not None:
            done = count & -period
            with function.loop(0, done, period) as step, emitter.scope(turn, (start + step) >> int(math.log2(period))):
                for offset in range(0, period, lanes):
                    here = functools.partial(substitute_in, values={variable: period * turn + offset + lane})
                    emitter.hoist(here(formulas), [lane])
                    with emitter.across(lane, function.constant(I64, 0), lanes, None):
                        use(here(formulas), step + offset, None)
                    for read in loads_in(*here(prefetched)):
                        if stride_of(read.address, lane) == 1 and offset * read.dtype.itemsize % CACHE_LINE_BYTES == 0:
                            with emitter.scope(lane, function.constant(I64, 0)):
                                function.prefetch(emitter.pointer_to(read))
            if exact_quotient(extent_of(variable), period) is not None:
                return
        with (
            function.loop(done, count, lanes) as step,
            emitter.across(variable, start + step, lanes, count - step) as mask,
        ):
            use(formulas, step, mask)


def _period(value: Scalar, variable: Symbol, lane: Symbol, turn: Symbol) -> int | None:
    """How many steps to unroll so that each vector's addresses are linear: if possible, a cache line of them."""
    lanes = extent_of(lane)
    assert isinstance(lanes, int)
    usable = []
    for period in (FORMULA_GRANULE // 4, FORMULA_GRANULE // 2, FORMULA_GRANULE):
        parts = (
            substitute_in([value], {variable: period * turn + offset + lane}) for offset in range(0, period, lanes)
        )
        if all(stride_of(size, lane) is not None for part in parts for node in walk(*part) for size in node.sizes()):
            usable.append(period)
    line = CACHE_LINE_BYTES // min((read.dtype.itemsize for read in loads_in(value)), default=1)
    dividing = [period for period in usable if exact_quotient(extent_of(variable), period) is not None] or usable
    return next((period for period in dividing if period >= line), max(dividing, default=None))
