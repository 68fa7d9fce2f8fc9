"""Reshape a kernel's loops so that its addresses are linear and its innermost loop is as long as it can be.

Guarantees the same stores, in the same order, and at least one loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pliant.compiler.kernel_ir import Kernel, extent_of, loop_variable
from pliant.scalar.expression import substitute_in
from pliant.sizes.arithmetic import exact_quotient, recombine, substitute
from pliant.sizes.expression import Binary, Extent, Quotient, Remainder, Symbol, atoms_of, stride_of
from pliant.sizes.prover import is_nonnegative


def reindexed(kernel: Kernel, variables: tuple[Symbol, ...], values: Mapping[Symbol, Extent]) -> Kernel:
    """`kernel` over new `variables`, given the value of each old variable that goes."""
    scalars = substitute_in([store.value for store in kernel.stores], values)
    stores = tuple(
        store._replace(address=recombine(substitute(store.address, values)), value=value)
        for store, value in zip(kernel.stores, scalars)
    )
    is_ordered = not kernel.ordered.isdisjoint(values)
    ordered = kernel.ordered | {variable for variable in variables if is_ordered and variable not in kernel.variables}
    return replace(kernel, variables=variables, stores=stores, ordered=ordered)


def _index_expressions(kernel: Kernel) -> list[Extent]:
    """Every integer expression in a kernel."""
    in_scalars = (size for scalar in kernel.scalars for size in scalar.sizes())
    return list(dict.fromkeys([*(store.address for store in kernel.stores), *in_scalars]))


def normalize_loops(kernel: Kernel) -> Kernel:
    """Split the loops that a reshape divides, then join the loops that every access walks through evenly."""
    while (split := _split_one(kernel)) is not None:
        kernel = split
    for depth in range(len(kernel.variables) - 2, -1, -1):
        kernel = _joined(kernel, depth) or kernel
    if not kernel.variables:
        return replace(kernel, variables=(loop_variable("i", 1),))
    return kernel


def _divisions(size: Extent) -> Iterator[Quotient | Remainder]:
    for atom in atoms_of(size):
        if isinstance(atom, Binary):
            yield from _divisions(atom.left)
        if isinstance(atom, Quotient | Remainder):
            yield atom


def _split_one(kernel: Kernel) -> Kernel | None:
    for size in _index_expressions(kernel):
        for division in _divisions(size):
            for depth, variable in enumerate(kernel.variables):
                stride = stride_of(division.left, variable)
                inner_extent = exact_quotient(division.right, stride) if stride is not None else None
                if inner_extent is None or inner_extent == 1 or not is_nonnegative(inner_extent):
                    continue
                outer_extent = exact_quotient(extent_of(variable), inner_extent)
                if outer_extent is not None and outer_extent != 1:
                    outer, inner = loop_variable("i", outer_extent), loop_variable("i", inner_extent)
                    variables = (*kernel.variables[:depth], outer, inner, *kernel.variables[depth + 1 :])
                    return reindexed(kernel, variables, {variable: outer * inner_extent + inner})
    return None


def _joined(kernel: Kernel, depth: int) -> Kernel | None:
    outer, inner = kernel.variables[depth : depth + 2]
    if (outer in kernel.ordered) != (inner in kernel.ordered):
        return None
    for size in _index_expressions(kernel):
        outer_stride, inner_stride = stride_of(size, outer), stride_of(size, inner)
        if inner_stride is None or outer_stride != inner_stride * extent_of(inner):
            return None
    both = loop_variable("i", extent_of(outer) * extent_of(inner))
    return reindexed(kernel, (*kernel.variables[:depth], both, *kernel.variables[depth + 2 :]), {outer: 0, inner: both})
