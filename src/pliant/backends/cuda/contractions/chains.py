"""Which sweeps over its pairs a chain needs, and how large their tiles are.

A block owns some rows and sweeps their columns, once for each stage of totals. That also gives the products that sum
over columns. Those that sum over rows get a second launch, whose blocks own columns and compute the pairs again. It
costs arithmetic, but no two blocks ever add to one result.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from pliant.backends.cuda import switches
from pliant.backends.cuda.contractions.sweeps import ROWS_PER_WARP, Sweep, SweepKernel
from pliant.backends.cuda.contractions.tables import Tables
from pliant.backends.cuda.contractions.tasks import arguments_of_contraction, count_blocks, resident_blocks
from pliant.backends.cuda.device_function import WARP
from pliant.backends.cuda.frame import DeviceKernel, Frame, Plan
from pliant.compiler.contraction import Contraction, Product
from pliant.compiler.forms import form_of
from pliant.compiler.kernel_ir import extent_of, loads_in
from pliant.scalar.expression import computed_in
from pliant.sizes.expression import Symbol, symbols_of

# How much of a depth, and how many features, a tile may hold. More than the widest take several passes.
_WIDTHS = (16, 32, 64, 128)
_MOST_PRODUCTS_PER_SWEEP = 2
# The registers for a thread's sums, and the shared memory that every GPU since sm_80 allows a block.
_MOST_SUM_BYTES, _MOST_SHARED_BYTES = 64 * 4, 99 << 10


def _batches(products: Sequence[Product]) -> Iterator[tuple[Product, ...]]:
    for start in range(0, len(products), _MOST_PRODUCTS_PER_SWEEP):
        yield tuple(products[start : start + _MOST_PRODUCTS_PER_SWEEP])


def _sweeps_of_rows(step: Contraction) -> list[Sweep]:
    """The stages, and then the rest. A product joins the last stage if its weights do not wait for that."""
    assert step.chain is not None
    sweeps = [Sweep(totals=stage) for stage in step.chain.stages]
    products = [second for second in step.chain.products if second.depth is step.column]
    if sweeps:
        last = {total.buffer for total in sweeps[-1].totals}
        early = [second for second in products if all(read.buffer not in last for read in loads_in(second.left))]
        sweeps[-1] = sweeps[-1]._replace(products=next(_batches(early), ()))
        products = [second for second in products if second not in sweeps[-1].products]
    rest = itertools.zip_longest(_batches(products), [step.chain.sums] if step.chain.sums else [], fillvalue=())
    return sweeps + [Sweep(products=batch, sums=sums) for batch, sums in rest]


class _Launch:
    """The launch whose blocks own values of the variable `own`."""

    def __init__(self, step: Contraction, own: Symbol, sweeps: list[Sweep]) -> None:
        self._step, self._own, self._sweeps = step, own, sweeps
        self._tables = Tables([store for sweep in sweeps for store in sweep.sums], step.location)
        self._seconds = [second for sweep in sweeps for second in sweep.products]
        features = (second.feature for second in self._seconds if second.feature is not None)
        self._widths = [*map(extent_of, (*(first.depth for first in step.products), *features))]
        self._host_knows = not any(any(computed_in(x)) or symbols_of(x) & {*step.groups} for x in self._widths)
        self._variant = functools.cache(self._new_variant)

    def _new_variant(self, needed: int, allows_tf32: bool) -> tuple[SweepKernel, DeviceKernel]:
        step, most = self._step, max(len(sweep.products) for sweep in self._sweeps)
        widest = _MOST_SUM_BYTES * WARP // max(most * ROWS_PER_WARP * step.products[0].left.dtype.itemsize, 1)
        kernels = (
            SweepKernel(step, self._own, self._sweeps, self._tables, warps, width, allows_tf32)
            for warps in (4, 2, 1)
            for width in reversed(_WIDTHS)
            if width <= min(needed, widest)
        )
        kernel = next(kernel for kernel in kernels if kernel.shared_bytes <= _MOST_SHARED_BYTES)
        arguments = list(dict.fromkeys([*arguments_of_contraction(step), *self._tables.arguments]))
        choices = self._own is step.row, step.is_ragged, kernel.width, allows_tf32
        form = f"chain {choices}\n{form_of(step, arguments)}"
        return kernel, DeviceKernel(form, arguments, kernel.write, kernel.threads, kernel.shared_bytes)

    def __call__(self, frame: Frame) -> None:
        needed = max(map(frame.size, self._widths)) if self._host_knows else _WIDTHS[-1]
        kernel, code = self._variant(next((x for x in _WIDTHS if x >= needed), _WIDTHS[-1]), switches.allows_tf32())
        lines = [frame.size(total.buffer.length) for sweep in self._sweeps for total in sweep.totals]
        lines += [frame.size(second.buffer.length) // max(needed, 1) for second in self._seconds]
        guess = max(lines) // kernel.height if lines else resident_blocks(frame)
        blocks = self._tables.most_blocks(frame, count_blocks(frame, self._step, kernel.tiles, guess))
        with self._tables.summed(frame, blocks * kernel.threads // WARP):
            code.launch(frame, (blocks, 1, 1))


def plan_chain(step: Contraction) -> Plan:
    """The launches of a chained contraction."""
    assert step.chain is not None
    by_columns = _batches([second for second in step.chain.products if second.depth is step.row])
    sides = (step.row, _sweeps_of_rows(step)), (step.column, [Sweep(products=batch) for batch in by_columns])
    launches = [_Launch(step, own, sweeps) for own, sweeps in sides if sweeps]

    def run(frame: Frame) -> None:
        for launch in launches:
            launch(frame)

    return run
