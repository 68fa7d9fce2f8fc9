"""Hand-tiled native routines for contractions, and for the primitives that cannot be computed one element at a time.

A routine is `i32 routine(ptr arguments)`, built once per process and element type. `arguments.py` says what it is
given, and `tasks.py` how it shares its work among threads.
"""

from __future__ import annotations

import pkgutil
from typing import NamedTuple

from pliant.backends.cpu import jit
from pliant.backends.cpu.allocator import allocator_symbols
from pliant.backends.cpu.target import Target
from pliant.backends.cpu.threads import thread_symbols
from pliant.backends.llvm.builder import F32, F64, I8, I64, Module, Type
from pliant.backends.llvm.library import once


class Routine(NamedTuple):
    """How one primitive, or one kind of contraction, runs natively."""

    # Names a function `(element, target) -> Module` in this package, which is imported only if the disk cache misses.
    builder: str
    # The types of the first operand that it serves. `I8` is a bool.
    elements: tuple[Type, ...]
    # The primitive's parameters that it is passed, in order.
    parameters: tuple[str, ...] = ()


_FLOATS = (F32, F64)
_NUMBERS = (I64, F32, F64)
_WINDOW = ("kernel", "stride", "padding", "dilation", "groups")

ROUTINES = {
    "argsort": Routine("argsort:build", (I8, *_NUMBERS), ("count", "descending")),
    "chain": Routine("matmul.chained:build", _FLOATS),
    "convolution": Routine("convolution.forward:build", _FLOATS, _WINDOW),
    "convolution_filters": Routine("convolution.filters:build", _FLOATS, _WINDOW),
    "matmul": Routine("matmul.batched:build", _FLOATS),
    "ragged_matmul": Routine("matmul.ragged:build", _FLOATS),
    "recurrence": Routine("scans:build_recurrence", _NUMBERS, ("reverse",)),
    "relocate": Routine("relocate:build", _NUMBERS),
    "running_maximum": Routine("scans:build_maximum", (I8, *_NUMBERS), ("reverse",)),
    "running_product": Routine("scans:build_product", _NUMBERS, ("reverse",)),
    "running_sum": Routine("scans:build_sum", _NUMBERS, ("reverse",)),
    "segment_ids": Routine("segment_ids:build", (I64,)),
    "transposed_convolution": Routine("convolution.transposed:build", _FLOATS, _WINDOW),
    "true_positions": Routine("true_positions:build", (I8,)),
}


def build_routine(name: str, element: Type, target: Target) -> Module:
    """Write the routine of the primitive `name`."""
    return pkgutil.resolve_name(f"{__name__}.{ROUTINES[name].builder}")(element, target)


def load_routine(name: str, element: Type, target: Target) -> jit.Library:
    """Load a routine for a target that the host can run."""
    imports = thread_symbols() | allocator_symbols()
    return jit.load(
        f"routine {name} {element}", lambda: build_routine(name, element, target), ["routine"], imports, target
    )


@once
def routine_address(name: str, element: Type, target: Target) -> int:
    """Return the address of a routine. It stays valid for the life of the process."""
    library = load_routine(name, element, target)
    library.keep_for_ever()
    return library.address("routine")
