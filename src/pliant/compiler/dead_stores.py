"""Drop the stores and calls whose results nothing reads.

Assumes lowered steps, in which a region hands over its results by moving them. Guarantees that every step that
remains has an effect, or leads to one of the program's results.
"""

from __future__ import annotations

from dataclasses import replace

from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Block, Buffer, Call, Kernel
from pliant.graph.ir import has_effect


def drop_dead_stores(block: Block, results: set[Buffer]) -> None:
    """Remove what writes only buffers that are neither read later nor among `results`."""
    live = set(results)
    kept = []
    for step in reversed(block.steps):
        if isinstance(step, Kernel):
            stores = tuple(store for store in step.stores if store.buffer in live)
            if not stores:
                continue
            step = step if len(stores) == len(step.stores) else replace(step, stores=stores)
        elif isinstance(step, Call) and live.isdisjoint(step.writes) and not has_effect(step.node):
            continue
        elif isinstance(step, Contraction):
            if live.isdisjoint(step.writes):
                continue
            step = _without_dead_results(step, live)
        for inner in step.blocks:
            drop_dead_stores(inner, set())
        live.update(step.reads)
        kept.append(step)
    block.steps = kept[::-1]


def _without_dead_results(step: Contraction, live: set[Buffer]) -> Contraction:
    if step.chain is None or live.issuperset(step.writes):
        return step
    products = tuple(product for product in step.chain.products if product.buffer in live)
    sums = tuple(store for store in step.chain.sums if store.buffer in live)
    step = replace(step, chain=step.chain._replace(products=products, sums=sums))
    used = {load.buffer for load in step.loads}
    return replace(step, products=tuple(product for product in step.products if product.buffer in used))
