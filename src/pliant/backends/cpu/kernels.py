"""Emit a kernel as a function.

A stage of a launch is `void (ptr closure, i64 begin, i64 end)`, which runs that range of its first loop. An epilogue
takes a second range, of columns. The closure holds the program's frame and the list of the slots in it that are this
kernel's arguments. So a function names no buffer and no symbol, and kernels of the same form share one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pliant.backends.cpu.builder import I64, POINTER, VOID, Function, Module, Value
from pliant.backends.cpu.builder.idioms import load_words
from pliant.backends.cpu.expressions import Emitter, can_vectorize, fitted_lanes, natural_lanes, range_of, unit_strides
from pliant.backends.cpu.target import Target
from pliant.compiler.cost import arithmetic_cost
from pliant.compiler.forms import form_of
from pliant.compiler.kernel_ir import Buffer, Kernel, extent_of
from pliant.scalar.expression import computed_in, walk
from pliant.sizes.expression import Symbol, oldest_first, symbols_of

# A reduction down columns keeps this many vectors of sums, so that each row that it visits gives whole cache lines.
_COLUMN_VECTORS = 4
# With this much arithmetic, one iteration fills the processor's window with instructions that wait for each other.
# Two vectors at a time give it independent ones.
_LONG_CHAIN = 60
# A reduction this short is not worth vectorising along.
_SHORT_REDUCTION = 8


class _Instance(NamedTuple):
    """The first kernel of a form."""

    name: str
    kernel: Kernel
    range_count: int
    arguments: list[Buffer | Symbol]


class KernelWriter:
    """Collects a program's kernels by form. Their code is written only if the disk cache turns out not to have it."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._forms: dict[str, _Instance] = {}

    def add(self, kernel: Kernel, range_count: int) -> tuple[str, list[Buffer | Symbol]]:
        """The name of a function for `kernel` whose first `range_count` loops get ranges, and its arguments."""
        arguments = _arguments(kernel, range_count)
        instance = _Instance(f"kernel{len(self._forms)}", kernel, range_count, arguments)
        form = f"kernel with {range_count} ranges\n{form_of(kernel, arguments)}"
        return self._forms.setdefault(form, instance).name, arguments

    def describe(self) -> str:
        """All that the kernels' code depends on, apart from the target."""
        return "\n".join(self._forms)

    def write(self, module: Module) -> None:
        """Add the functions to a module. Forms that differ only in their ranges often come to the same code."""
        known: dict[tuple[str, int], Function] = {}
        for name, kernel, range_count, arguments in self._forms.values():
            function = module.function(name, VOID, [POINTER, *[I64] * (2 * range_count)], exported=True)
            _write_loops(function, self.target, kernel, arguments)
            first = known.setdefault((function.text().partition("\n")[2], range_count), function)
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


def _write_loops(function: Function, target: Target, kernel: Kernel, arguments: Sequence[Buffer | Symbol]) -> None:
    closure, *ranges = function.arguments
    frame, slots = load_words(closure, [POINTER, POINTER])
    values: dict[Buffer | Symbol, Value] = {}
    for position, argument in enumerate(arguments):
        slot = function.offset(frame, function.load(I64, function.offset(slots, position, I64)), I64)
        values[argument] = function.load(POINTER if isinstance(argument, Buffer) else I64, slot)
    emitter = Emitter(function, target, values.__getitem__, values.__getitem__)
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
    lanes = _lane_count(kernel, target)

    def nest(depth: int) -> None:
        if depth == len(bounds):
            emitter.store_all(kernel.stores)
            return
        emitter.hoist(roots, kernel.variables[depth:])
        count = lanes if depth == len(bounds) - 1 else 1
        emitter.loop(kernel.variables[depth], *bounds[depth], count, lambda: nest(depth + 1))

    nest(0)
