"""The pairs of rows and columns of one product, and the program's formulas in terms of them.

Jagged code numbers the pairs of all rows of a batch along one axis, and finds a pair's row and column again through
vectors of offsets and of segment ids. Those are as long as the scores. Two facts let every such look-up cancel: an id
is known inside its segment, and a running sum of equal terms is a product.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from pliant.compiler.contraction import Contraction, Product
from pliant.compiler.cost import arithmetic_cost
from pliant.compiler.indices import as_polynomial, is_polynomial
from pliant.compiler.kernel_ir import Buffer, Call, Kernel, Step, extent_of, loads_in, loop_variable
from pliant.primitives.scans import running_sum
from pliant.primitives.segments import segment_ids
from pliant.scalar.expression import INT64, Computed, Scalar, as_index, from_size, load, make, substitute_in, walk
from pliant.sizes.arithmetic import (
    exact_quotient,
    flatten_index,
    rebuild,
    recombine,
    substitute,
    unflatten_index,
)
from pliant.sizes.expression import Atom, Extent, Symbol, map_atoms, stride_of, symbols_of
from pliant.sizes.prover import is_nonnegative

# Bounds how deep definitions nest in one formula, and so the time to compile it.
_DEEPEST = 100
# The most that an operand's element may cost if it is computed where it is read.
_OPERAND_COST = 2

Values = Mapping[Symbol, Extent]


class Unfit(Exception):
    """Some step needs the pairs in memory."""


class Uses:
    """Which of a block's steps write and read each buffer."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.position = {step: position for position, step in enumerate(steps)}
        self.writers: dict[Buffer, list[Step]] = defaultdict(list)
        self.readers: dict[Buffer, list[Step]] = defaultdict(list)
        for step in steps:
            for buffers, users in ((step.writes, self.writers), (step.reads, self.readers)):
                for buffer in buffers:
                    users[buffer].append(step)
        self.ids = [step for step in steps if isinstance(step, Call) and step.node.primitive is segment_ids]

    def writer_of(self, buffer: Buffer) -> Step | None:
        """The step that writes `buffer`, if there is just one."""
        writers = self.writers[buffer]
        return writers[0] if len(writers) == 1 else None

    def definition_of(self, buffer: Buffer) -> Kernel | None:
        """The kernel that gives each element of `buffer`, in order, by a formula without loops."""
        kernel = self.writer_of(buffer)
        if not isinstance(kernel, Kernel) or kernel.is_update or kernel.has_inner_loop or len(kernel.stores) > 1:
            return None
        return kernel if kernel.stores[0].address == flatten_index(kernel.variables, kernel.extents) else None


class Pairs:
    """The domain of `seed`. `products` gathers the contractions over it that restated formulas have met."""

    def __init__(self, seed: Contraction, uses: Uses) -> None:
        self.uses, self.groups, self.is_ragged = uses, seed.groups, seed.is_ragged
        self.row, self.column = seed.row, seed.column
        self.products: dict[Buffer, Product] = {}
        # The buffers that are made of totals, element by element. A chain cannot wait for the kernels that fill them.
        self.derived: set[Buffer] = set()
        self.length = seed.results[0].length
        # In a ragged domain, the numbers of the row and of the pair in the whole batch, and how many there are.
        self.entry: Extent | None = None
        self.pair: Extent = 0
        self.entry_count: Extent | None = None
        self.is_whole = not seed.is_ragged
        self._known: dict[Scalar, Scalar] = {}
        self._variables: dict[Extent, Symbol] = {}
        self._depth = 0
        address = seed.products[0].address
        if seed.is_ragged:
            self.row, self.column = (loop_variable(x.name, self.size(extent_of(x))) for x in (seed.row, seed.column))
            address = self.size(address, {seed.row: self.row, seed.column: self.column})
            self._find_levels(address)
        self.scalar(load(seed.results[0], address, seed.products[0].left.dtype))
        if not self.products:
            raise Unfit

    @property
    def head(self) -> Extent:
        """The last group, as an address has it."""
        return 0 if extent_of(self.groups[-1]) == 1 else self.groups[-1]

    def _find_levels(self, address: Extent) -> None:
        heads = extent_of(self.groups[-1])
        pair = exact_quotient(address - self.head, heads)
        start = None if pair is None else pair - extent_of(self.column) * self.row - self.column
        if pair is None or not isinstance(start, Computed) or start.scalar.op != "load":
            raise Unfit
        self.pair, self.entry = pair, start.scalar.address + self.row
        self.entry_count = self.count_of(self.entry, self.row, self.groups[0], extent_of(self.groups[0]))
        if self.entry_count is None:
            raise Unfit
        pair_count = self.count_of(pair, self.column, self.entry, self.entry_count)
        self.is_whole = pair_count is not None and pair_count * heads == self.length

    def count_of(self, position: Extent, variable: Symbol, segment: Extent, segments: Extent) -> Extent | None:
        """The length of the axis that `position` runs through exactly, as `variable` does through each segment."""
        for call in self.uses.ids:
            if call.operands[0].shape[0] == segments + 1:
                start, stop = self._bounds(call, segment)
                if position == start + variable and stop - start == extent_of(variable):
                    return call.results[0].shape[0]
        return None

    def variable_for(self, extent: Extent) -> Symbol:
        """A variable for a depth or a feature. Equal extents share one, so that equal operands are seen to be."""
        extent = self.size(extent)
        if not symbols_of(extent).isdisjoint(self.groups):
            raise Unfit
        return self._variables.setdefault(extent, loop_variable("d", extent))

    # Solving for the variables of another step

    def solve(self, address: Extent, extents: Mapping[Symbol, Extent], layout: Extent, length: Extent) -> Values | None:
        """The values at which a loop nest reaches `layout`, if its `address` visits each of `length` elements once."""
        order: list[Symbol] = []
        covered: Extent = 1
        remaining = [variable for variable, extent in extents.items() if extent != 1]
        while found := [variable for variable in remaining if stride_of(address, variable) == covered]:
            remaining.remove(found[-1])
            order.insert(0, found[-1])
            covered = covered * extents[found[-1]]
        digits = self._digits(layout, [extents[variable] for variable in order])
        values = {**dict.fromkeys(extents, 0), **dict(zip(order, digits))}
        return values if not remaining and covered == length and self.size(address, values) == layout else None

    def _digits(self, position: Extent, shape: Sequence[Extent]) -> tuple[Extent, ...]:
        """`unflatten_index`, which needs no proof where the last coordinate is plainly one of the domain's."""
        for variable in (self.column, self.row, *self.groups, *self._variables.values()) if len(shape) > 1 else ():
            if (
                extent_of(variable) == shape[-1]
                and (rest := exact_quotient(position - variable, shape[-1])) is not None
            ):
                return *self._digits(rest, shape[:-1]), variable
        return unflatten_index(position, shape)

    def solve_product(self, step: Contraction, address: Extent, down: Symbol, across: Symbol, layout: Extent) -> Values:
        """The same for one matrix of a plain contraction, whose sides must be the row and the column."""
        sides = {self.row, self.column}
        if step.is_ragged != self.is_ragged:
            raise Unfit
        if not step.is_ragged:
            extents = {variable: extent_of(variable) for variable in (*step.groups, down, across)}
            found = self.solve(address, extents, layout, self.length)
            if found is not None and {found[down], found[across]} == sides:
                return found
            raise Unfit
        for order in ((self.row, self.column), (self.column, self.row)):
            values = dict(zip((*step.groups, down, across), (*self.groups, *order)))
            fits = all(self.size(extent_of(theirs), values) == extent_of(own) for theirs, own in values.items())
            if fits and self.size(address, values) == layout:
                return values
        raise Unfit

    # Restating formulas

    def size(self, size: Extent, values: Values | None = None) -> Extent:
        """An integer expression, with `values` for its variables, restated."""

        def restated(atom: Atom) -> Extent:
            return as_index(self.scalar(atom.scalar)) if isinstance(atom, Computed) else rebuild(atom, self.size)

        return recombine(map_atoms(substitute(size, values or {}), restated))

    def scalar(self, scalar: Scalar, values: Values | None = None) -> Scalar:
        """A formula, with `values` for its variables, that loads nothing which a chain should compute instead."""
        if values:
            (scalar,) = substitute_in([scalar], values)
        if scalar not in self._known:
            self._depth += 1
            if self._depth > _DEEPEST or scalar.variable is not None:
                raise Unfit
            self._known[scalar] = self._restated(scalar)
            self._depth -= 1
        return self._known[scalar]

    def _restated(self, scalar: Scalar) -> Scalar:
        if scalar.op == "size":
            return from_size(self.size(scalar.payload))
        if scalar.op == "load":
            return self._load(load(scalar.buffer, self.size(scalar.address), scalar.dtype))
        made = make(scalar.op, scalar.dtype, tuple(map(self.scalar, scalar.operands)), scalar.payload)
        return from_size(as_polynomial(made)) if is_polynomial(made) else made

    def _load(self, read: Scalar) -> Scalar:
        writer, is_of_pair = self.uses.writer_of(read.buffer), {self.row, self.column} <= read.symbols
        if isinstance(writer, Call):
            return self._looked_up(writer, read) or read
        if isinstance(writer, Contraction) and writer.chain is None and is_of_pair:
            self._adopt(writer, read)
            return read
        kernel = self.uses.definition_of(read.buffer)
        if kernel is None:
            return read
        is_operand = not read.symbols.isdisjoint(self._variables.values())
        is_needed = is_of_pair or read.dtype.kind in "iub" or (read.buffer in self.derived and not is_operand)
        if not is_needed and not _is_trivial(kernel):
            return read
        index = self._digits(read.address, kernel.extents)
        return self.scalar(kernel.stores[0].value, dict(zip(kernel.variables, index)))

    def _adopt(self, step: Contraction, read: Scalar) -> None:
        """Take over a product that has an element for each pair. Any other stays in memory."""
        (first,) = step.products
        if read.buffer in self.products or read.buffer.length != self.length:
            return
        try:
            values = self.solve_product(step, first.address, step.row, step.column, read.address)
        except Unfit:
            return
        places = [0 if extent_of(own) == 1 else own for own in self.groups]
        theirs = flatten_index([values[group] for group in step.groups], [*map(extent_of, step.groups)])
        if self.is_ragged or theirs == flatten_index(places, [*map(extent_of, self.groups)]):
            depth = self.variable_for(substitute(extent_of(first.depth), values))
            sides = [self.scalar(side, {**values, first.depth: depth}) for side in (first.left, first.right)]
            left, right = sides if values[step.row] is self.row else sides[::-1]
            self.products[read.buffer] = Product(read.buffer, read.address, depth, left, right)

    def _looked_up(self, call: Call, read: Scalar) -> Scalar | None:
        if call.node.primitive is segment_ids:
            for segment in (self.groups[0], self.entry) if self.entry is not None else ():
                start, stop = self._bounds(call, segment)
                if is_nonnegative(read.address - start) and is_nonnegative(stop - 1 - read.address):
                    return from_size(segment)
        elif call.node.primitive is running_sum and self.entry is not None and read.address - self.entry in (0, 1):
            term, first = self._next_term(call), self.entry - self.row
            if term is not None and self.row not in symbols_of(term):
                return from_size(as_index(load(read.buffer, first, INT64)) + term * (read.address - first))
        return None

    def _bounds(self, ids: Call, segment: Extent) -> Iterable[Extent]:
        (offsets,) = ids.operands
        places = (offsets.offset + offsets.strides[0] * (segment + step) for step in (0, 1))
        return [self.size(as_index(load(offsets.buffer, place, INT64))) for place in places]

    def _next_term(self, sums: Call) -> Extent | None:
        """What a running sum, of one number and then a vector, adds after the place of this row."""
        (terms,) = sums.operands
        is_plain = terms.shape[::2] == (1, 1) and (terms.offset, terms.strides[1]) == (0, 1)
        if not is_plain or terms.buffer.dtype.numpy != INT64 or sums.node.params["reverse"] or self.entry is None:
            return None
        pieces = self.uses.writers[terms.buffer]
        kernel = pieces[-1] if pieces else None
        if not isinstance(kernel, Kernel) or kernel.is_update or kernel.extents != (terms.shape[1] - 1,):
            return None
        (variable,), store = kernel.variables, kernel.stores[0]
        return as_index(self.scalar(store.value, {variable: self.entry})) if store.address == variable + 1 else None


def _is_trivial(kernel: Kernel) -> bool:
    """Whether a kernel only moves, converts or scales the elements of one tensor."""
    value = kernel.stores[0].value
    varying = [node for node in walk(value) if not node.symbols.isdisjoint(kernel.variables)]
    streams = [read for read in loads_in(value) if read in varying]
    return len(streams) <= 1 and arithmetic_cost(varying) <= _OPERAND_COST
