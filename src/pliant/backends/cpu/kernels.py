"""Emit a kernel as a function.

A stage of a launch is `void (ptr closure, i64 begin, i64 end)`, which runs that range of its first loop. An epilogue
takes a second range, of columns. The closure holds the program's frame and the list of the slots in it that are this
kernel's arguments. So a function names no buffer and no symbol, and kernels of the same form share one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pliant.backends.cpu.expressions import Emitter, can_vectorize, fitted_lanes, natural_lanes, range_of, unit_strides
from pliant.backends.cpu.lookahead import RandomRows, prefetch, random_rows
from pliant.backends.cpu.target import Target
from pliant.backends.llvm.builder import I64, POINTER, VOID, Function, Module, Type, Value
from pliant.backends.llvm.builder.idioms import load_words
from pliant.compiler.cost import arithmetic_cost
from pliant.compiler.forms import form_of
from pliant.compiler.kernel_ir import Buffer, Kernel, extent_of
from pliant.scalar.expression import computed_in, walk
from pliant.sizes.expression import Symbol, oldest_first, symbols_of

# A reduction down columns keeps this many vectors of sums, so that each row that it visits gives whole cache lines.
_COLUMN_VECTORS = 4
# With this much arithmetic, as in one `exp`, an iteration fills the processor's window with instructions that wait for
# each other. Two vectors at a time give it independent ones.
_LONG_CHAIN = 20
# A reduction this short is not worth vectorising along.
_SHORT_REDUCTION = 8


class Callback(NamedTuple):
    """A function that a routine calls, with a closure and then `parameters`. Its `role` tells it from its siblings."""

    role: str
    result: Type
    parameters: Sequence[Type]
    write: Callable[[Emitter], None]


class KernelWriter:
    """Collects a program's functions by form. Their code is written only if the disk cache turns out not to have it."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._forms: dict[str, tuple[str, Callback, list[Buffer | Symbol]]] = {}

    def add(self, kernel: Kernel, range_count: int) -> tuple[str, list[Buffer | Symbol]]:
        """The name of a function for `kernel` whose first `range_count` loops get ranges, and its arguments."""
        arguments, role = _arguments(kernel, range_count), f"kernel with {range_count} ranges"
        # The last loop is along the rows, unless a reduction is.
        depth = max(len(kernel.variables) - 2, 0)
        rows = (
            random_rows(kernel, depth) if range_count == 1 and len(kernel.variables) + kernel.has_inner_loop > 1 else []
        )
        callback = Callback(role, VOID, [I64] * (2 * range_count), functools.partial(_write_loops, kernel, rows))
        form = f"{form_of(kernel, arguments)}\nprefetching {[arguments.index(row.buffer) for row in rows]}"
        return self.add_callback(callback, form, arguments), arguments

    def add_callback(self, callback: Callback, form: str, arguments: list[Buffer | Symbol]) -> str:
        """The name of a function of the step that has this form and these arguments."""
        return self._forms.setdefault(f"{callback.role}\n{form}", (f"kernel{len(self._forms)}", callback, arguments))[0]

    def describe(self) -> str:
        """All that the functions' code depends on, apart from the target."""
        return "\n".join(self._forms)

    def write(self, module: Module) -> None:
        """Add the functions to a module. Forms that differ only in their ranges often come to the same code."""
        known: dict[tuple[object, ...], Function] = {}
        for name, callback, arguments in self._forms.values():
            function = module.function(name, callback.result, [POINTER, *callback.parameters], exported=True)
            values = _read_closure(function, arguments)
            callback.write(Emitter(function, self.target, values.__getitem__, values.__getitem__))
            first = known.setdefault((function.text().partition("\n")[2], *callback.parameters), function)
            if first is not function:
                module.replace_with_alias(function, first)


def _arguments(kernel: Kernel, range_count: int) -> list[Buffer | Symbol]:
    sizes = [*kernel.extents[range_count:], *(store.address for store in kernel.stores)]
    symbols = set().union(*map(symbols_of, sizes), *(store.value.symbols for store in kernel.stores))
    free = oldest_first(symbols - set(kernel.variables))
    return [*dict.fromkeys([*kernel.writes, *kernel.reads]), *free]


def _lane_count(kernel: Kernel, target: Target) -> int:
    """How many iterations of the innermost loop run at once. One leaves the lanes to the reductions inside it."""
    variable, scalars = kernel.variables[-1], kernel.scalars
    if variable in kernel.ordered or not can_vectorize(scalars, variable):
        return 1
    lanes = natural_lanes(scalars, target)
    innermost = [s for s in scalars if s.op == "reduce" and s.operands[0].op != "reduce" and variable in s.symbols]
    for reduction in innermost:
        own = range_of(reduction)
        is_short = isinstance(own.length, int) and own.length < _SHORT_REDUCTION
        # What the reduction does not index is loaded once, outside its loop.
        nodes = [node for node in walk(reduction) if own.variable in node.symbols]
        if not is_short and unit_strides(nodes, own.variable) > unit_strides(nodes, variable):
            return 1
    if innermost and unit_strides(scalars, variable) > 0:
        lanes *= _COLUMN_VECTORS
    elif arithmetic_cost(scalar for scalar in scalars if variable in scalar.symbols) >= _LONG_CHAIN:
        lanes *= 2
    return fitted_lanes(lanes, extent_of(variable))


def _read_closure(function: Function, arguments: Sequence[Buffer | Symbol]) -> dict[Buffer | Symbol, Value]:
    frame, slots = load_words(function.arguments[0], [POINTER, POINTER])
    values: dict[Buffer | Symbol, Value] = {}
    for position, argument in enumerate(arguments):
        slot = function.offset(frame, function.load(I64, function.offset(slots, position, I64)), I64)
        values[argument] = function.load(POINTER if isinstance(argument, Buffer) else I64, slot)
    return values


def _write_loops(kernel: Kernel, rows: Sequence[RandomRows], emitter: Emitter) -> None:
    function, ranges = emitter.function, emitter.function.arguments[1:]
    bounds = list(zip(ranges[::2], ranges[1::2]))
    bounds += [(emitter.size(0), emitter.size(extent)) for extent in kernel.extents[len(bounds) :]]
    # With no iterations at all, even the loads that are hoisted out of the loops may have nothing to read.
    for start, stop in bounds:
        if not (stop - start).number:
            with function.when(start >= stop):
                function.return_()
    roots = [
        *(store.value for store in kernel.stores),
        *(s for store in kernel.stores for s in computed_in(store.address)),
    ]
    lanes = _lane_count(kernel, emitter.target)

    def nest(depth: int) -> None:
        if depth == len(bounds):
            emitter.store_all(kernel.stores)
            return
        emitter.hoist(roots, kernel.variables[depth:])
        count = lanes if depth == len(bounds) - 1 else 1
        variable, (start, stop) = kernel.variables[depth], bounds[depth]
        if not rows or count > 1 or depth != max(len(bounds) - 2, 0):
            emitter.loop(variable, start, stop, count, lambda: nest(depth + 1))
            return
        with function.loop(start, stop) as index:
            prefetch(emitter, rows, variable, index, stop)
            with emitter.scope(variable, index):
                nest(depth + 1)

    nest(0)
