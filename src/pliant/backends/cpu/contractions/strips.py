"""Plan what a chain's task keeps of each pair between its passes over a row.

A task takes a panel of rows at a time. The panel's values for all its columns make a *strip*, which stays in cache.
Products fill strips, each pass reads some and writes others, and the second products read the last ones. So nothing
is computed twice, and a softmax needs no rescaling.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pliant.backends.cpu.contractions.narrowing import Narrowing
from pliant.compiler.contraction import Contraction
from pliant.compiler.cost import arithmetic_cost
from pliant.compiler.kernel_ir import Buffer, Store, extent_of, loads_in
from pliant.scalar import select
from pliant.scalar.expression import Scalar, computed_in, from_size, load, replace_operands, walk
from pliant.sizes.expression import stride_of, symbols_of

# Work on a pair that is the same for all heads is shared between them if it costs more than this.
_SHARED_COST = 16
_GATHER_COST = 16
# A task that shares work between heads holds all their keys at once.
_MOST_SHARING_HEADS = 16
# A value that costs no more than this is computed again in each pass that needs it.
_RECOMPUTE_COST = 4


@dataclass
class Pass:
    """One loop over the columns of a row."""

    # The strips that it writes.
    kept: dict[Buffer, Scalar] = field(default_factory=dict)
    totals: list[Store] = field(default_factory=list)
    sums: list[Store] = field(default_factory=list)

    @property
    def roots(self) -> list[Scalar]:
        """All that it computes."""
        addresses = (scalar for store in self.sums for scalar in computed_in(store.address))
        return [*self.kept.values(), *(store.value for store in (*self.totals, *self.sums)), *addresses]


class StripPlan:
    """The passes of a chain. `before` and `after` are those that all heads share, if `shares_heads`."""

    def __init__(self, step: Contraction) -> None:
        assert step.chain is not None
        self._step, self._head = step, step.groups[-1]
        self._stored = {product.buffer for product in step.products}
        self._loads: dict[Scalar, Scalar] = {}
        self._computed_by: dict[Scalar, Pass] = {}
        self._totals_over_heads: dict[Scalar, Scalar] = {}
        self._narrowed = Narrowing(step.column, step.variables)
        stages = [list(map(self._narrow_store, stage)) for stage in step.chain.stages]
        sums = list(map(self._narrow_store, step.chain.sums))
        weights = [self._narrowed(product.left) for product in step.chain.products]
        shared = self._shared([*(store.value for stage in (*stages, sums) for store in stage), *weights])
        heads = extent_of(self._head)
        over_heads = [
            s for s in sums if self._head not in symbols_of(s.address) and step.column in symbols_of(s.address)
        ]
        self.shares_heads = bool(shared or over_heads) and isinstance(heads, int) and 1 < heads <= _MOST_SHARING_HEADS
        self.before, self.after = Pass(), Pass()
        if self.shares_heads:
            for value in shared:
                self._in(self.before, value)
            sums = [store for store in sums if store not in over_heads]
        self.passes = [Pass() for _ in (*stages, weights)]
        for own, totals in zip(self.passes, stages):
            own.totals = [total._replace(value=self._in(own, total.value)) for total in totals]
        last = self.passes[-1]
        last.sums = [store._replace(value=self._in(last, store.value)) for store in sums]
        # The strip that each second product reads.
        self.weights = [self._keep(last, self._in(last, weight)).buffer for weight in weights]
        for store in over_heads if self.shares_heads else ():
            self.after.sums.append(store._replace(value=self._total_over_heads(last, self._in(last, store.value))))
        self.places = self._places()

    def _narrow_store(self, store: Store) -> Store:
        place = self._narrowed(load(store.buffer, store.address, store.value.dtype))
        return store._replace(address=place.address, value=self._narrowed(store.value))

    def _cost(self, scalar: Scalar) -> int:
        column = self._step.column
        nodes = [node for node in walk(scalar) if column in node.symbols]
        gathers = sum(node.op == "load" and stride_of(node.address, column) != 1 for node in nodes)
        return arithmetic_cost(nodes) + _GATHER_COST * gathers

    def _can_keep(self, scalar: Scalar) -> bool:
        return scalar.dtype == self._step.products[0].left.dtype and self._step.column in scalar.symbols

    def _has_product(self, scalar: Scalar) -> bool:
        return any(read.buffer in self._stored for read in loads_in(scalar))

    def _shared(self, roots: Iterable[Scalar]) -> list[Scalar]:
        """The largest parts of `roots` that are the same for every head, and dear."""
        found, pending, seen = [], list(roots), set()
        while pending:
            if (scalar := pending.pop()) not in seen:
                seen.add(scalar)
                if self._head in scalar.symbols or not self._can_keep(scalar) or self._has_product(scalar):
                    pending += scalar.operands if scalar.variable is None else ()
                elif self._cost(scalar) > _SHARED_COST:
                    found.append(scalar)
        return found

    def _in(self, own: Pass, scalar: Scalar) -> Scalar:
        """`scalar` as a pass computes it, with loads in place of what earlier passes have computed."""
        replaced: dict[Scalar, Scalar] = {}
        pending, seen = [scalar], set()
        while pending:
            node = pending.pop()
            if node in seen or node.variable is not None or self._step.column not in node.symbols:
                continue
            seen.add(node)
            earlier = self._computed_by.setdefault(node, own)
            is_dear = earlier is not own and (self._has_product(node) or self._cost(node) > _RECOMPUTE_COST)
            if is_dear and self._can_keep(node):
                replaced[node] = self._keep(earlier, self._in(earlier, node))
            else:
                pending += node.operands
        return replace_operands(scalar, replaced)

    def _strip(self) -> Scalar:
        like = self._step.products[0]
        strip = Buffer("strip", (), like.buffer.dtype)
        self._stored.add(strip)
        return load(strip, self._step.column, like.left.dtype)

    def _keep(self, own: Pass, value: Scalar) -> Scalar:
        """A load of a value that `own` computes."""
        if value.op == "load" and value.buffer in self._stored:
            return value
        if value not in self._loads or self._loads[value].buffer not in own.kept:
            self._loads[value] = self._strip()
            own.kept[self._loads[value].buffer] = value
        return self._loads[value]

    def _total_over_heads(self, own: Pass, value: Scalar) -> Scalar:
        if value not in self._totals_over_heads:
            total = self._totals_over_heads[value] = self._strip()
            own.kept[total.buffer] = select(from_size(self._head).equals(0), value, total + value)
        return self._totals_over_heads[value]

    def _places(self) -> dict[Buffer, int]:
        """A number for each strip's memory. A pass loads before it stores, so it may write over what it read last."""
        lasting = [*self.before.kept, *(total.buffer for total in self._totals_over_heads.values())]
        places = {strip: place for place, strip in enumerate([*lasting, *(p.buffer for p in self._step.products)])}
        reads: Sequence[set[Buffer]] = [{read.buffer for read in loads_in(*each.roots)} for each in self.passes]
        for position, each in enumerate(self.passes):
            live = set(lasting).union(self.weights, *reads[position + 1 :])
            for strip in each.kept:
                taken = {place for other, place in places.items() if other in live}
                places.setdefault(strip, min(set(range(len(places) + 1)) - taken))
        return places
