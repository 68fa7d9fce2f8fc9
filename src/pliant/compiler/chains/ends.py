"""Follow a product through every step that reads its pairs, to the steps that make something smaller of them."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from pliant.compiler.chains.pairs import Pairs, Unfit, Values
from pliant.compiler.contraction import Contraction, Product
from pliant.compiler.kernel_ir import Buffer, Kernel, Step, Store, extent_of, loads_in, loop_variable
from pliant.compiler.lowering.formulas import Writer
from pliant.scalar.expression import Scalar, constant, load, replace_operands
from pliant.scalar.pairs import is_zero
from pliant.sizes.arithmetic import ceiling_divide, exact_quotient, flatten_index, floor_divide
from pliant.sizes.expression import Extent, Minimum, Symbol, stride_of, symbols_of

# Each task of a chain has its own copy of a sum.
_LARGEST_SUM = 2**13
_MOST_PRODUCTS = 4


@dataclass
class End:
    """What a chain computes in place of one step: a total, a second product or a sum."""

    total: Store | None = None
    product: Product | None = None
    sum: Store | None = None
    # What the step did besides, which must precede or follow the chain.
    before: list[Step] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)


class Ends:
    """`found` has the end that replaces each step, and `dropped` the steps between the products and those."""

    def __init__(self, pairs: Pairs, writer: Writer, results: set[Buffer]) -> None:
        self.found: dict[Step, End] = {}
        self.dropped: set[Step] = set()
        self._pairs, self._uses, self._writer, self._results = pairs, pairs.uses, writer, results
        # Where a pair's element lies in each buffer that is no longer to be filled.
        self._layouts: dict[Buffer, Extent] = {}
        # For those of them whose elements are sums over several pairs, the term of one pair.
        self._terms: dict[Buffer, Scalar] = {}
        self._pending: list[tuple[int, Step]] = []
        self._queued: set[Step] = set()
        for step in self._readers():
            if isinstance(step, Contraction) and step.chain is None:
                self.found[step] = self._second_product(step)
            elif isinstance(step, Kernel) and len(step.stores) == 1:
                self._kernel(step)
            else:
                raise Unfit

    def is_dropped(self, buffer: Buffer) -> bool:
        """Whether a buffer is no longer filled."""
        return buffer in self._layouts

    def _readers(self) -> Iterator[Step]:
        """In the program's order, as far as that is known, so that a total is met before its uses."""
        while True:
            for first in list(self._pairs.products.values()):
                if first.buffer not in self._layouts:
                    self._drop(first.buffer, first.address)
            if len(self._pairs.products) > _MOST_PRODUCTS:
                raise Unfit
            if not self._pending:
                return
            yield heapq.heappop(self._pending)[1]

    def _drop(self, buffer: Buffer, layout: Extent) -> None:
        writer = self._uses.writer_of(buffer)
        if writer is None or buffer in self._results:
            raise Unfit
        self._layouts[buffer] = layout
        self.dropped.add(writer)
        for step in self._uses.readers[buffer]:
            if step not in self._queued:
                self._queued.add(step)
                heapq.heappush(self._pending, (self._uses.position[step], step))

    def _first_read(self, *scalars: Scalar) -> Scalar | None:
        return next((read for read in loads_in(*scalars) if read.buffer in self._layouts), None)

    def _second_product(self, step: Contraction) -> End:
        pairs, (second,) = self._pairs, step.products
        sides = [(second.left, step.row), (second.right, step.column)]
        (weight, own), (other, across) = sides if self._first_read(second.left) else sides[::-1]
        read = self._first_read(weight)
        if read is None or read.buffer in self._terms or self._first_read(other):
            raise Unfit
        values = dict(pairs.solve_product(step, read.address, own, second.depth, self._layouts[read.buffer]))
        depth, kept = values[second.depth], values[own]
        feature = values[across] = pairs.variable_for(pairs.size(extent_of(across), values))
        assert isinstance(depth, Symbol) and isinstance(kept, Symbol)
        left, right = pairs.scalar(weight, values), pairs.scalar(other, values)
        found = Product(second.buffer, pairs.size(second.address, values), depth, left, right, feature)
        return End(
            product=found, before=[] if self._leaves_no_gap(found, kept, feature) else [_zeros(found.buffer, step)]
        )

    def _leaves_no_gap(self, second: Product, kept: Symbol, feature: Symbol) -> bool:
        pairs = self._pairs
        if not pairs.is_ragged:
            return True
        (group, head), features = pairs.groups, extent_of(feature)
        width = extent_of(head) * features
        entry = exact_quotient(second.address - pairs.head * features - (0 if features == 1 else feature), width)
        count = None if entry is None else pairs.count_of(entry, kept, group, extent_of(group))
        return count is not None and count * width == second.buffer.length

    def _kernel(self, kernel: Kernel) -> None:
        pairs, (store,) = self._pairs, kernel.stores
        term, loops = store.value, []
        while term.op == "reduce" and term.combiner == store.value.combiner:
            loops.append(term)
            term = term.operands[0]
        read = self._first_read(term)
        if read is None or (loops and kernel.is_update):
            raise Unfit
        values = self._solve(kernel, loops, read)
        address, is_partial = pairs.size(store.address, values), read.buffer in self._terms
        if not (loops or kernel.is_update or is_partial):
            if self._uses.definition_of(store.buffer) is None:
                raise Unfit
            self._drop(store.buffer, address)
            return
        value = self._term_of(term, read, values) if is_partial else pairs.scalar(term, values)
        combiner = store.value.combiner if loops else store.combiner if kernel.is_update else "add"
        combined = Store(store.buffer, address, value, combiner)
        if not is_partial and self._is_total(kernel, loops, values, combined):
            self.found[kernel] = End(total=combined)
            self._derive_from(store.buffer)
            return
        if (
            combiner != "add"
            or any(first.left.dtype != value.dtype for first in pairs.products.values())
            or not pairs.is_whole
        ):
            raise Unfit
        if self._is_small(store.buffer.length):
            self.found[kernel] = self._sum(kernel, combined)
        else:
            self._drop(store.buffer, address)
            self._terms[store.buffer] = value

    def _is_small(self, length: Extent) -> bool:
        """A table whose length is not known is taken to be small unless that grows with the pairs."""
        if isinstance(length, int):
            return length <= _LARGEST_SUM
        counts = self._pairs.length, 1 if self._pairs.entry_count is None else self._pairs.entry_count
        return all(length.symbols.isdisjoint(symbols_of(count)) for count in counts)

    def _solve(self, kernel: Kernel, loops: list[Scalar], read: Scalar) -> Values:
        """The iteration of a kernel and of its reductions that meets each pair."""
        pairs, layout = self._pairs, self._layouts[read.buffer]
        extents: dict[Symbol, Extent] = dict(zip(kernel.variables, kernel.extents))
        blocks: dict[Symbol, tuple[Symbol, Extent]] = {}
        for loop in loops:
            variable, (start, stop) = loop.variable, loop.bounds
            assert variable is not None
            if start == 0 and symbols_of(stop).isdisjoint(extents):
                extents[variable] = stop
            elif (block := _block_of(extents, start, stop)) is not None:
                del extents[block[0]]
                blocks[block[0]], extents[variable] = (variable, block[1]), block[2]
            elif len(loops) == 1 and read.buffer not in self._terms:
                return self._solve_segment(kernel, loop, read)
            else:
                raise Unfit
        values = pairs.solve(read.address, extents, layout, read.buffer.length)
        if values is None:
            raise Unfit
        return {**values, **{outer: floor_divide(values[inner], size) for outer, (inner, size) in blocks.items()}}

    def _solve_segment(self, kernel: Kernel, loop: Scalar, read: Scalar) -> Values:
        """A reduction over the pairs of each row of a ragged domain."""
        pairs, heads = self._pairs, extent_of(self._pairs.groups[-1])
        if pairs.entry is None or kernel.extents[:1] != (pairs.entry_count,) or loop.variable is None:
            raise Unfit
        entry, *others = kernel.variables
        extents = [*map(extent_of, others)]
        found = pairs.solve(flatten_index(others, extents), dict(zip(others, extents)), pairs.head, heads)
        values = {**(found or {}), entry: pairs.entry, loop.variable: pairs.pair}
        first = pairs.pair - pairs.column
        expected = first, first + extent_of(pairs.column), self._layouts[read.buffer]
        if found is None or tuple(pairs.size(size, values) for size in (*loop.bounds, read.address)) != expected:
            raise Unfit
        return values

    def _is_total(self, kernel: Kernel, loops: list[Scalar], values: Values, store: Store) -> bool:
        """Whether each element of a kernel's result combines the columns of one row."""
        pairs, writers = self._pairs, self._uses.writers[store.buffer]
        if pairs.column in symbols_of(store.address):
            return False
        if pairs.entry is None or pairs.entry_count is None:
            return len(writers) == 1 and [values[x.variable] for x in loops if x.variable is not None] == [pairs.column]
        heads = extent_of(pairs.groups[-1])
        if (store.address, store.buffer.length) != (pairs.entry * heads + pairs.head, pairs.entry_count * heads):
            return False
        if not kernel.is_update:
            return len(writers) == 1
        # The derivative of a gather scatters into zeros.
        start = writers[0]
        return (
            store.combiner == "add" and pairs.is_whole and isinstance(start, Kernel) and is_zero(start.stores[0].value)
        )

    def _derive_from(self, total: Buffer) -> None:
        pending = [total]
        while pending:
            for step in self._uses.readers[pending.pop()]:
                for buffer in step.writes:
                    is_like = buffer.length == total.length and self._uses.definition_of(buffer) is not None
                    if is_like and buffer not in self._pairs.derived:
                        self._pairs.derived.add(buffer)
                        pending.append(buffer)

    def _term_of(self, formula: Scalar, read: Scalar, values: Values) -> Scalar:
        """One pair's part of a formula that is linear in a sum over pairs."""
        node = formula
        while node is not read:
            inner = [position for position, x in enumerate(node.operands) if self._first_read(x)]
            others = [x for position, x in enumerate(node.operands) if position not in inner]
            is_chosen = node.op == "select" and inner in ([1], [2]) and is_zero(others[1])
            if not (is_chosen or (node.op, inner) in _LINEAR):
                raise Unfit
            node = node.operands[inner[0]]
        restated, element = (self._pairs.scalar(x, values) for x in (formula, read))
        if element.op != "load":
            # The buffer is itself a linear formula, which has been put in its place.
            element = next(x for x in loads_in(element) if x.buffer in self._terms)
        return replace_operands(restated, {element: self._terms[element.buffer]})

    def _sum(self, kernel: Kernel, store: Store) -> End:
        if len(self._uses.writers[store.buffer]) == 1:
            return End(sum=store)
        if not kernel.is_update:
            raise Unfit
        table, index = (
            self._writer.buffer(store.buffer.shape, store.buffer.dtype),
            loop_variable("i", store.buffer.length),
        )
        added = Store(store.buffer, index, load(table, index, store.value.dtype), "add")
        return End(
            sum=store._replace(buffer=table), after=[Kernel((index,), (added,), kernel.location, is_update=True)]
        )


_LINEAR = [("negate", [0]), ("multiply", [0]), ("multiply", [1]), ("divide", [0])]


def _block_of(extents: dict[Symbol, Extent], start: Extent, stop: Extent) -> tuple[Symbol, Extent, Extent] | None:
    """If a loop runs over one block of a longer range: the variable that counts blocks, their size, and the range."""
    for outer, count in extents.items():
        size = stride_of(start, outer)
        if isinstance(size, int) and size > 0 and start == size * outer:
            ends = (stop.left, stop.right) if isinstance(stop, Minimum) else (stop, size * count)
            if start + size in ends and ceiling_divide(length := sum(ends) - start - size, size) == count:
                return outer, size, length
    return None


def _zeros(buffer: Buffer, like: Contraction) -> Kernel:
    index = loop_variable("i", buffer.length)
    return Kernel((index,), (Store(buffer, index, constant(0, buffer.dtype.numpy)),), like.location)
