"""The contraction: the one step of the kernel IR that stands for every matrix product.

It runs over the pairs of a `row` and a `column` in each of its `groups`. How many rows, columns and terms a group has
may be read from memory, which makes the domain ragged. A product's operands are formulas. The step says what is
computed, and each backend chooses its own tiles, threads and order.

A plain contraction stores its one product. A chained one stores nothing of that size: `Chain` says what becomes of it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pliant.compiler.kernel_ir import Buffer, Kernel, Step, Store, extent_of
from pliant.core.location import Location
from pliant.scalar.expression import BOOL, Scalar, computed_in, constant, load, operation, walk
from pliant.scalar.rounding import is_narrow_float
from pliant.sizes.expression import Extent, Symbol, symbols_of

# A chain with this many rows, columns or features in one group fails as if memory had run out.
LONGEST = 2**28
TRUE = constant(True, BOOL)


class Product(NamedTuple):
    """`buffer[address]` is the sum of `left * right` over `depth`, times `factor` if there is one."""

    buffer: Buffer
    address: Extent
    depth: Symbol
    left: Scalar
    right: Scalar
    # In a chain's second products, the variable that `right` and `address` have and `left` lacks.
    feature: Symbol | None = None
    factor: Scalar | None = None

    @property
    def element(self) -> Scalar:
        """What stands for the result in the formulas that use it."""
        return load(self.buffer, self.address, self.left.dtype)


class Band(NamedTuple):
    """The columns outside `low <= column < high` change no result, provided that `holds` for every row of the group.

    All three are formulas of the row. `holds` may read the row's totals as they come out over the band. So a backend
    works on the band first, and again on all columns in the rare case that it does not hold.
    """

    low: Extent
    high: Extent
    holds: Scalar = TRUE


class Chain(NamedTuple):
    """The results that are made of a contraction's products, which exist only a tile at a time."""

    # Each store combines its value over the columns of a row. Later stages, and all below, may load the totals.
    stages: tuple[tuple[Store, ...], ...] = ()
    # Products whose `left` is a formula of the pair, and whose `depth` is the row or the column.
    products: tuple[Product, ...] = ()
    # Each buffer is small and starts as zeros. Every pair adds its value at its address.
    sums: tuple[Store, ...] = ()
    band: Band | None = None

    @property
    def stores(self) -> list[Store]:
        """The totals of all stages, and the sums."""
        return [*(total for stage in self.stages for total in stage), *self.sums]


def weight_of(exponent: Scalar) -> Scalar:
    """`exp` of a score less its row's maximum, for use in a chain. A subnormal result may become zero."""
    return operation("exp_weight", exponent)


def unwidened(value: Scalar) -> Scalar | None:
    """The 16-bit float that a float32 operand is widened from, if it is."""
    source = value.operands[0] if value.op == "cast" and value.dtype == np.float32 else None
    return source if source is not None and source.dtype.itemsize == 2 and is_narrow_float(source.dtype) else None


@dataclass(eq=False)
class Contraction(Step):
    """Products of `left(groups, row, depth)` and `right(groups, depth, column)`. It is not changed once made.

    Without a chain there is one product, and all addresses but those in `right` are linear in row, column, depth and
    the last group. Unless it is ragged, it has two groups, they are linear in both, and the result is contiguous.
    For a device with matrix units, a `left` that is widened from 16 bits may have any address too.
    """

    groups: tuple[Symbol, ...]
    row: Symbol
    column: Symbol
    products: tuple[Product, ...]
    location: Location
    # Whether extents and strides may differ along the first group. What the result's blocks leave out is then zeroed.
    is_ragged: bool = False
    # A kernel over (row of all groups, column) that is run on each block of the result while it is in cache. The
    # blocks of a ragged result are whole rows, and the kernel may read any element of its row.
    epilogue: Kernel | None = None
    chain: Chain | None = None

    @property
    def can_fail(self) -> bool:
        return True

    @property
    def all_products(self) -> tuple[Product, ...]:
        """The first products, and then those of the chain."""
        return self.products + (self.chain.products if self.chain else ())

    @property
    def variables(self) -> list[Symbol]:
        """Every variable that the step binds."""
        own = (variable for product in self.all_products for variable in (product.depth, product.feature))
        return list(dict.fromkeys([*self.groups, self.row, self.column, *(v for v in own if v is not None)]))

    @functools.cached_property
    def _formulas(self) -> tuple[list[Scalar], list[Extent]]:
        chain = self.chain or Chain()
        scalars = [x for p in self.all_products for x in (p.left, p.right, p.factor) if x is not None]
        scalars += [store.value for store in chain.stores]
        sizes = [*map(extent_of, self.variables), *(product.address for product in self.all_products)]
        sizes += [store.address for store in chain.stores]
        if chain.band is not None:
            scalars.append(chain.band.holds)
            sizes += [chain.band.low, chain.band.high]
        return scalars, sizes

    @functools.cached_property
    def loads(self) -> list[Scalar]:
        """Every load outside the epilogue, those of the step's own products and totals too."""
        scalars, sizes = self._formulas
        nodes = walk(*scalars, *(scalar for size in sizes for scalar in computed_in(size)))
        return [node for node in nodes if node.op == "load"]

    @property
    def symbols(self) -> set[Symbol]:
        """The sizes that the step uses outside its epilogue."""
        scalars, sizes = self._formulas
        return set().union(*(scalar.symbols for scalar in scalars), *map(symbols_of, sizes)) - set(self.variables)

    @property
    def results(self) -> list[Buffer]:
        """The buffers that the step fills, apart from the epilogue's."""
        if self.chain is None:
            return [product.buffer for product in self.products]
        return [*(store.buffer for store in self.chain.stores), *(product.buffer for product in self.chain.products)]

    @functools.cached_property
    def operands(self) -> list[Buffer]:
        """The buffers of other steps that it reads, apart from the epilogue's."""
        own = {*self.results, *(product.buffer for product in self.products)}
        return list(dict.fromkeys(load.buffer for load in self.loads if load.buffer not in own))

    @property
    def reads(self) -> Iterable[Buffer]:
        return [*self.operands, *(self.epilogue.reads if self.epilogue else ())]

    @property
    def writes(self) -> Iterable[Buffer]:
        return [*self.results, *(self.epilogue.writes if self.epilogue else ())]
