"""Plans for the primitives that have no element. Any other runs on the host, with copies there and back."""

from __future__ import annotations

import pkgutil
from typing import NamedTuple

from pliant.backends.cuda.frame import Plan
from pliant.compiler.kernel_ir import Call
from pliant.core.contract import ALL_KINDS, REAL_KINDS
from pliant.graph.ir import Node


class Routine(NamedTuple):
    """How one primitive runs on the GPU."""

    # Names a function `(Call) -> Plan` in this package, which is imported when it is first needed.
    planner: str
    # The kinds of dtype, of the first operand, that it serves.
    kinds: tuple[int, ...] = REAL_KINDS


ROUTINES = {
    "argsort": Routine("sorting:plan_argsort_call"),
    "convolution": Routine("convolutions:plan_convolution", ALL_KINDS),
    "convolution_filters": Routine("convolutions:plan_filters", ALL_KINDS),
    "recurrence": Routine("scans:plan_scan"),
    "relocate": Routine("elements:plan_own_element"),
    "running_maximum": Routine("scans:plan_scan"),
    "running_product": Routine("scans:plan_scan"),
    "running_sum": Routine("scans:plan_scan"),
    "segment_ids": Routine("elements:plan_segment_ids"),
    "transposed_convolution": Routine("convolutions:plan_transposed", ALL_KINDS),
    "true_positions": Routine("scans:plan_true_positions"),
}


def has_routine(node: Node) -> bool:
    """Whether the GPU runs a node's primitive by itself."""
    routine = ROUTINES.get(node.primitive.name)
    return routine is not None and node.inputs[0].dtype.kind in routine.kinds


def plan_routine(call: Call) -> Plan:
    """The plan for a call that `has_routine`."""
    return pkgutil.resolve_name(f"{__name__}.{ROUTINES[call.node.primitive.name].planner}")(call)
