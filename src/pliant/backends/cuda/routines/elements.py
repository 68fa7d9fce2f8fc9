"""Routines that are one kernel: a formula for an element, which on the CPU would be slower than a loop of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pliant import scalar
from pliant.backends.cuda.frame import Plan
from pliant.backends.cuda.kernels import plan_kernel
from pliant.compiler.kernel_ir import Call, Kernel, Strided, loop_variable
from pliant.compiler.loops import normalize_loops
from pliant.compiler.lowering.formulas import loads_of, stores_to
from pliant.core.primitive import Index
from pliant.scalar.pairs import Element, from_parts, parts_of
from pliant.sizes.arithmetic import flatten_index
from pliant.sizes.expression import Extent


class Elements:
    """A view of a buffer, as the operand of a formula."""

    def __init__(self, view: Strided) -> None:
        self.view, self.shape, self.dtype = view, view.shape, view.dtype

    def position(self, index: Sequence[Extent]) -> Extent:
        """Where in the buffer an element lies."""
        return self.view.offset + sum(stride * coordinate for stride, coordinate in zip(self.view.strides, index))

    def __getitem__(self, index: Sequence[Extent]) -> Any:
        return from_parts(*loads_of(self.view.buffer, self.position(index)))


def plan_elements(call: Call, element: Callable[..., Element], shape: Sequence[Extent] | None = None) -> Plan:
    """Fill a call's result, seen with any `shape` of its length, with `element(index, *operands)`."""
    (result,) = call.results
    shape = result.shape if shape is None else shape
    index = tuple(0 if size == 1 else loop_variable("i", size) for size in shape)
    parts = parts_of(element(index, *map(Elements, call.operands)))
    variables = tuple(coordinate for coordinate in index if not isinstance(coordinate, int))
    stores = stores_to(result.buffer, flatten_index(index, shape), parts)
    return plan_kernel(normalize_loops(Kernel(variables, stores, call.node.location)))


def plan_own_element(call: Call) -> Plan:
    """For a primitive that has an element, but does not fuse."""
    return plan_elements(call, functools.partial(call.node.primitive.element, **call.node.params))


def plan_segment_ids(call: Call) -> Plan:
    """Each position looks for the first segment that ends after it."""

    def element(index: Index, offsets: Elements) -> Element:
        return scalar.search(0, offsets.shape[0] - 1, lambda at: offsets[(at + 1,)] > scalar.from_size(index[0]))

    return plan_elements(call, element)
