"""Give the iterations of kernels to threads.

Neighbouring threads take neighbouring elements, so that a warp reads and writes whole sectors of memory. Where it is
a reduction that walks through memory, a team of lanes takes each element instead. Only the loops that are `ordered`
run inside a thread.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from pliant.backends.cuda.device_function import WARP
from pliant.backends.cuda.expressions import Nest, Team, ThreadEmitter
from pliant.backends.cuda.frame import THREADS, DeviceKernel, Frame, Plan
from pliant.backends.llvm.builder import Value
from pliant.compiler.forms import form_of, listing_of
from pliant.compiler.kernel_ir import Buffer, Kernel, Launch, extent_of
from pliant.scalar.expression import Scalar, computed_in, walk
from pliant.sizes.arithmetic import ceiling_divide
from pliant.sizes.expression import Extent, Symbol, oldest_first, product, stride_of, symbols_of

# The most work that one warp does in a stage, in threads' worth, before the stage is better spread over the GPU.
_LONGEST_ROW = 2048
# With this few elements a thread for each leaves the GPU idle, wherever their terms lie.
_FEW_ELEMENTS = 8
# Where all elements read the same values, as an optimizer's settings, a thread reads those once for this many.
_ELEMENTS_FOR_A_THREAD = 4


def arguments_of(*kernels: Kernel) -> list[Buffer | Symbol]:
    """The buffers and the sizes that kernels use."""
    buffers = dict.fromkeys(buffer for kernel in kernels for buffer in (*kernel.writes, *kernel.reads))
    symbols: set[Symbol] = set()
    for kernel in kernels:
        sizes = [*kernel.extents, *(store.address for store in kernel.stores)]
        used = set().union(*map(symbols_of, sizes), *(store.value.symbols for store in kernel.stores))
        symbols |= used - set(kernel.variables)
    return [*buffers, *oldest_first(symbols)]


def _outermost_reductions(kernel: Kernel) -> list[Scalar]:
    pending = [x for store in kernel.stores for x in (store.value, *computed_in(store.address))]
    seen: dict[Scalar, None] = {}
    while pending:
        scalar = pending.pop()
        if scalar not in seen:
            seen[scalar] = None
            pending += scalar.children if scalar.variable is None else ()
    return [scalar for scalar in seen if scalar.op == "reduce"]


def _streams(scalars: Iterable[Scalar], variable: Symbol) -> int:
    """How many loads walk through memory as `variable` counts, less those that jump."""
    strides = (stride_of(scalar.address, variable) for scalar in scalars if scalar.op == "load")
    return sum(0 if stride == 0 else 1 if stride in (1, 2, -1) else -1 for stride in strides)


class Mapping:
    """Which thread does what in a kernel. It has `count` turns, of which each `team_size` share an element."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._parallel = [variable for variable in kernel.variables if variable not in kernel.ordered]
        self._extents = list(map(extent_of, self._parallel))
        self._reductions = [] if kernel.ordered else _outermost_reductions(kernel)
        self.team_size = max(map(self._team_for, self._reductions), default=1)
        self.count: Extent = product(self._extents) * self.team_size
        has_shared_reads = any(load.symbols.isdisjoint(kernel.variables) for load in kernel.loads)
        is_simple = not kernel.ordered and not kernel.has_inner_loop
        is_one_block = isinstance(self.count, int) and self.count <= THREADS
        self._turns = _ELEMENTS_FOR_A_THREAD if has_shared_reads and is_simple and not is_one_block else 1
        self.threads = self.count if self._turns == 1 else ceiling_divide(self.count, THREADS * self._turns) * THREADS

    def _team_for(self, reduction: Scalar) -> int:
        nest, elements = Nest.of(reduction), product(self._extents)
        length, inner = product(each.length for each in nest.ranges), nest.ranges[-1].variable
        if not (isinstance(elements, int) and elements < _FEW_ELEMENTS):
            reads = [scalar for scalar in walk(nest.term) if inner in scalar.symbols]
            if _streams(reads, inner) <= _streams(reads, self._parallel[-1]):
                return 1
        return min(1 << max(length - 1, 0).bit_length(), WARP) if isinstance(length, int) else WARP

    def write_turns(self, emitter: ThreadEmitter, thread: Value) -> None:
        """Emit the turns of one of the `threads`. Those of a block's threads lie side by side."""
        function, count = emitter.function, emitter.size(self.count)
        first = thread + (thread & -THREADS) * (self._turns - 1)
        with function.when(first < count), emitter.scope():
            if self._turns == 1:
                self.write(emitter, first)
                return
            emitter.hoist((store.value for store in self.kernel.stores), self.kernel.variables)
            with function.loop(first, function.minimum(first + self._turns * THREADS, count), THREADS) as turn:
                self.write(emitter, turn)

    def write(self, emitter: ThreadEmitter, thread: Value) -> None:
        """Emit turn number `thread`, which is below `count`."""
        function, team = emitter.function, Team(self.team_size, thread & (self.team_size - 1))
        with contextlib.ExitStack() as inside:
            inside.enter_context(emitter.scope())
            index = emitter.coordinates(function.binary("udiv", thread, team.size), self._extents)
            inside.enter_context(bound(emitter, self._parallel, index))
            if team.size > 1:
                for reduction in self._reductions:
                    emitter.reduce_together(reduction, team)
                # The result may take the place of something that every member has read.
                function.warp_barrier(emitter.members(team))
                inside.enter_context(function.when(team.member == 0))
            for variable in self.kernel.variables:
                if variable in self.kernel.ordered:
                    position = inside.enter_context(function.loop(0, emitter.size(extent_of(variable))))
                    inside.enter_context(emitter.scope(variable, position))
            emitter.store_all(self.kernel.stores)


@contextlib.contextmanager
def bound(emitter: ThreadEmitter, variables: Sequence[Symbol], values: Sequence[Value]) -> Iterator[None]:
    """A scope in which loop variables have these values."""
    with contextlib.ExitStack() as scopes:
        for variable, value in zip(variables, values):
            scopes.enter_context(emitter.scope(variable, value))
        yield


def _form(title: str, kernels: Sequence[Kernel], arguments: Sequence[Buffer | Symbol]) -> str:
    return "\n".join([title, *(form_of(kernel, arguments) for kernel in kernels)])


def plan_kernel(kernel: Kernel) -> Plan:
    """One launch for one kernel."""
    mapping, arguments = Mapping(kernel), arguments_of(kernel)

    def write(emitter: ThreadEmitter) -> None:
        mapping.write_turns(emitter, emitter.function.thread_in_grid())

    code = DeviceKernel(_form("reduce" if kernel.has_inner_loop else "map", [kernel], arguments), arguments, write)
    return lambda frame: code.launch_threads(frame, frame.size(mapping.threads))


def plan_rows(launch: Launch) -> Plan:
    """A warp takes each row through all stages, while it is in the cache. Long rows get a launch for each stage."""
    kernels = [stage.kernel for stage in launch.stages]
    mappings, arguments = list(map(Mapping, kernels)), arguments_of(*kernels)
    widths = [
        scale * product(each.kernel.extents[1:]) * each.team_size for each, (_, scale) in zip(mappings, launch.stages)
    ]
    mentioned = set().union(*map(symbols_of, (launch.rows, *widths)))
    arguments += oldest_first(mentioned.difference(arguments))

    def write(emitter: ThreadEmitter) -> None:
        function = emitter.function
        thread = function.thread_in_grid()
        row, lane = function.binary("udiv", thread, WARP), thread & (WARP - 1)
        with function.when(row < emitter.size(launch.rows)):
            for mapping, width in zip(mappings, map(emitter.size, widths)):
                with function.loop(lane, width, WARP) as position:
                    mapping.write(emitter, row * width + position)
                function.warp_barrier()

    form = _form(f"rows {listing_of((arguments, launch.rows, widths))}", kernels, arguments)
    code, apart = DeviceKernel(form, arguments, write), functools.cache(lambda: list(map(plan_kernel, kernels)))

    def run(frame: Frame) -> None:
        if max(map(frame.size, widths)) <= _LONGEST_ROW:
            code.launch_threads(frame, frame.size(launch.rows) * WARP)
            return
        for plan in apart():
            plan(frame)

    return run


def plan_side_by_side(kernels: Sequence[Kernel]) -> Plan:
    """One launch for kernels that are independent of each other. Each has a range of its blocks."""
    mappings, arguments = list(map(Mapping, kernels)), arguments_of(*kernels)
    starts = [0, *itertools.accumulate(ceiling_divide(mapping.threads, THREADS) * THREADS for mapping in mappings)]

    def write(emitter: ThreadEmitter) -> None:
        function = emitter.function
        thread = function.thread_in_grid()
        for mapping, start in zip(mappings, starts):
            own = thread - emitter.size(start)
            with (
                function.when(function.compare("<", own, emitter.size(mapping.threads), signed=False)),
                emitter.scope(),
            ):
                mapping.write_turns(emitter, own)
                function.return_()

    code = DeviceKernel(_form("side_by_side", kernels, arguments), arguments, write)
    return lambda frame: code.launch_threads(frame, frame.size(starts[-1]))
