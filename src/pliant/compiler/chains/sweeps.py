"""Group the ends of a product into sweeps over its pairs, each one chained contraction, and order the other steps.

An end joins the open sweep unless it needs a result of that sweep, other than a total of its own row. A sweep runs
where its last end stood, and the steps in between that use its results wait for it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pliant.compiler.chains.bands import BandFinder
from pliant.compiler.chains.ends import End, Ends
from pliant.compiler.chains.pairs import Pairs, Unfit, Uses
from pliant.compiler.contraction import Chain, Contraction, Product, weight_of
from pliant.compiler.kernel_ir import Block, Buffer, Kernel, Step, Store, extent_of, loads_in
from pliant.compiler.lowering.formulas import Writer
from pliant.compiler.schedule import Schedule
from pliant.core.location import Location
from pliant.scalar import Scalar, constant, from_size, select
from pliant.scalar.expression import computed_in, load, replace_operands, walk
from pliant.sizes.expression import product

# With fewer rows, reading the other operand is all the work, and a plain product reads it where it lies.
_FEWEST_ROWS = 16
_FEWEST_COLUMNS = 64
# A deeper product costs more to compute again than to store.
_DEEPEST = 512
_LARGEST_CHAIN = 600


def form_chains(block: Block, results: set[Buffer], schedule: Schedule) -> None:
    """Replace what can be of a block's products by chains. The caller must see `results` in memory."""
    seeds = [step for step in block.steps if isinstance(step, Contraction) and _is_promising(step)]
    uses, writer = None, Writer(Block(owned=block.owned), prefix="chain")
    for seed in seeds:
        uses = uses or Uses(block.steps)
        if seed in uses.position:
            try:
                pairs = Pairs(seed, uses)
                ends = Ends(pairs, writer, results)
                sweeps = _worthwhile(seed, [_Sweep(pairs, ends, steps) for steps in _runs(block.steps, pairs, ends)])
            except Unfit:
                continue
            block.steps, uses = list(_reordered(block.steps, ends, sweeps, BandFinder(writer, schedule))), None


def _is_grouped(step: Contraction) -> bool:
    return product(map(extent_of, step.groups)) != 1


def _is_promising(step: Contraction) -> bool:
    """Whether a product's result may be far larger than its operands. That of a layer's weight is not."""
    rows, depth, columns = map(extent_of, (step.row, step.products[0].depth, step.column))
    if step.chain is not None or (isinstance(rows, int) and rows < _FEWEST_ROWS):
        return False
    if isinstance(columns, int) and (columns < _FEWEST_COLUMNS or not _is_grouped(step)):
        return False
    return not isinstance(depth, int) or depth <= _DEEPEST


def _worthwhile(seed: Contraction, sweeps: list[_Sweep]) -> list[_Sweep]:
    """Two products around an activation are most often a perceptron, which is faster with its middle stored."""
    is_normalised = any(sweep.chain.stages for sweep in sweeps)
    if not is_normalised and (isinstance(extent_of(seed.column), int) or not _is_grouped(seed)):
        raise Unfit
    return sweeps


def _element(total: Store) -> Scalar:
    return load(total.buffer, total.address, total.value.dtype)


def _loads(pairs: Pairs, end: End) -> tuple[list[Scalar], list[Scalar]]:
    """What an end loads for each pair, and what the operands of its products load."""
    stores = [store for store in (end.total, end.sum) if store is not None]
    roots = [x for store in stores for x in (store.value, *computed_in(store.address))]
    for_pairs = loads_in(*roots, *([end.product.left] if end.product else []))
    firsts = [pairs.products[read.buffer] for read in for_pairs if read.buffer in pairs.products]
    operands = [side for first in firsts for side in (first.left, first.right)]
    operands += [end.product.right, *computed_in(end.product.address)] if end.product else []
    return for_pairs, loads_in(*operands)


def _runs(steps: Sequence[Step], pairs: Pairs, ends: Ends) -> Iterator[list[Step]]:
    """The steps whose ends make each sweep."""
    run: list[Step] = []
    awaited: set[Buffer] = set()
    totals: set[Scalar] = set()
    for step in steps:
        end = ends.found.get(step)
        if end is not None:
            for_pairs, for_operands = _loads(pairs, end)
            must_wait = any(read.buffer in awaited for read in (*(set(for_pairs) - totals), *for_operands))
        elif not run or step in ends.dropped or awaited.isdisjoint(step.reads):
            continue
        else:
            must_wait = not isinstance(step, Kernel | Contraction)
        if must_wait:
            yield run
            run, awaited, totals = [], set(), set()
        if end is not None:
            run.append(step)
            totals.update([_element(end.total)] if end.total else [])
        awaited.update(step.writes if run else ())
    if run:
        yield run


class _Sweep:
    """The chain that computes the ends of some steps."""

    def __init__(self, pairs: Pairs, ends: Ends, steps: list[Step]) -> None:
        self.pairs, self.steps, self.ends = pairs, steps, [ends.found[step] for step in steps]
        for_pairs, for_operands = ([read for end in self.ends for read in _loads(pairs, end)[side]] for side in (0, 1))
        self.products = tuple(first for first in pairs.products.values() if first.element in for_pairs)
        unstored = (set(for_pairs) - {first.element for first in self.products}).union(for_operands)
        roots = [x.value for end in self.ends for x in (end.total, end.sum) if x is not None]
        nodes = walk(*roots, *(end.product.left for end in self.ends if end.product))
        if any(ends.is_dropped(read.buffer) for read in unstored) or len(nodes) > _LARGEST_CHAIN or not self.products:
            raise Unfit
        products = (*self.products, *(end.product for end in self.ends if end.product))
        if len({each.left.dtype for each in products}) > 1:
            raise Unfit
        peaks = [end.total for end in ends.found.values() if end.total and end.total.combiner == "maximum"]
        self._replaced = {node: weight_of(node.operands[0]) for node in nodes if _is_weight(node, peaks)}
        seconds = tuple(self._factored(end.product) for end in self.ends if end.product)
        self.chain = Chain(self._stages(), seconds, tuple(self._store(end.sum) for end in self.ends if end.sum))

    def _store(self, store: Store) -> Store:
        return store._replace(value=replace_operands(store.value, self._replaced))

    def _stages(self) -> tuple[tuple[Store, ...], ...]:
        stages: dict[int, list[Store]] = {}
        levels: dict[Scalar, int] = {}
        for total in (self._store(end.total) for end in self.ends if end.total):
            level = levels[_element(total)] = 1 + max((levels.get(x, 0) for x in loads_in(total.value)), default=0)
            stages.setdefault(level, []).append(total)
        return tuple(map(tuple, stages.values()))

    def _factored(self, second: Product) -> Product:
        """Normalise a row of the result in place of each of its weights, which are at most 1 and cannot overflow."""
        column, weight = self.pairs.column, replace_operands(second.left, self._replaced)
        if second.depth is column and weight.op == "multiply":
            for own, share in (weight.operands, weight.operands[::-1]):
                if own.op == "exp_weight" and column not in share.symbols:
                    factor = select(from_size(extent_of(column)) > 0, share, constant(0, share.dtype))
                    return second._replace(left=own, factor=factor)
        return second._replace(left=weight)

    def finish(self, bands: BandFinder, location: Location) -> list[Step]:
        """The contraction, with the steps that go with it."""
        pairs = self.pairs
        step = Contraction(
            pairs.groups, pairs.row, pairs.column, self.products, location, pairs.is_ragged, None, self.chain
        )
        return [*(earlier for end in self.ends for earlier in end.before), *bands.banded(step)]


def _is_weight(node: Scalar, peaks: Sequence[Store]) -> bool:
    """Whether `node` is the exponential of a value less its maximum, or less 0 where that is minus infinity."""
    if node.op != "exp" or node.operands[0].op != "subtract" or node.dtype.itemsize < 4:
        return False
    value, shift = node.operands[0].operands
    for peak in (_element(total) for total in peaks if total.value is value):
        if shift in (peak, select(peak.differs(-float("inf")), peak, constant(0, peak.dtype))):
            return True
    return False


def _reordered(steps: Sequence[Step], ends: Ends, sweeps: Sequence[_Sweep], bands: BandFinder) -> Iterator[Step]:
    closing = {sweep.steps[-1]: sweep for sweep in sweeps}
    awaited: set[Buffer] = set()
    waiting: list[Step] = []
    for step in steps:
        waiting += ends.found[step].after if step in ends.found else []
        if step in closing:
            assert isinstance(step, Kernel | Contraction)
            yield from closing[step].finish(bands, step.location)
            yield from waiting
            awaited, waiting = set(), []
        elif step in ends.found:
            awaited.update(step.writes)
        elif step in ends.dropped:
            continue
        elif awaited.isdisjoint(step.reads):
            yield step
        else:
            waiting.append(step)
            awaited.update(step.writes)
