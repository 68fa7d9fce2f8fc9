"""Hand-tiled native routines, each built once per process and element type.

A routine is `i32 routine(ptr arguments)`, which returns 0 for success and 1 for out of memory. `arguments` is an
array of 8-byte words. For each operand and then each result it holds the data pointer, the sizes, and the strides in
elements; the scalar parameters follow. The module of the same name has `build(element, target) -> Module`.
"""

from __future__ import annotations

import functools
import importlib

from pliant.backends.cpu import jit
from pliant.backends.cpu.allocator import allocator_symbols
from pliant.backends.cpu.builder import Type
from pliant.backends.cpu.llvm import once
from pliant.backends.cpu.target import Target, host_target
from pliant.backends.cpu.threads import thread_symbols

_WINDOW = ("kernel", "stride", "padding", "dilation", "groups")

# The primitives that have a routine, each with the parameters that it is passed, in order. A tuple is a word an item.
PARAMETERS: dict[str, tuple[str, ...]] = {
    "argsort": ("count", "descending"),
    "attention_backward": ("causal",),
    "attention_forward": ("causal",),
    "block_matmul": ("heads",),
    "convolution": _WINDOW,
    "convolution_filters": _WINDOW,
    "matmul": (),
    "recurrence": ("reverse",),
    "relocate": (),
    "running_maximum": ("reverse",),
    "running_product": ("reverse",),
    "running_sum": ("reverse",),
    "segment_ids": (),
    "transposed_convolution": _WINDOW,
    "true_positions": (),
}


def has_routine(name: str, element: Type) -> bool:
    """Return whether the primitive `name` has a routine. A module may list the only types it serves in `ELEMENTS`."""
    return name in PARAMETERS and element in getattr(
        importlib.import_module(f"{__name__}.{name}"), "ELEMENTS", [element]
    )


@once
def routine_address(name: str, element: Type) -> int:
    """Return the address of the routine that this package's module `name` builds."""
    library = load_routine(name, element, host_target())
    library.keep_for_ever()
    return library.address("routine")


def load_routine(name: str, element: Type, target: Target) -> jit.Library:
    """Build and load a routine for a target that the host can run."""
    build = functools.partial(importlib.import_module(f"{__name__}.{name}").build, element, target)
    imports = thread_symbols() | allocator_symbols()
    return jit.load_described(f"routine {name} {element}", build, ["routine"], imports, target)
