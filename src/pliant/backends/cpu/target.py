"""What code generation needs to know about a processor."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from pliant.backends.llvm.builder import Type
from pliant.backends.llvm.library import binding

CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Target:
    """A processor: how LLVM names it, and the shape of its vector unit.

    `cheap_masks` says that a masked load or store costs about as much as a plain one.
    """

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    cheap_masks: bool

    def lanes(self, element: Type) -> int:
        """Return how many elements fill a vector register."""
        return self.vector_bytes // element.bytes

    @property
    def is_x86(self) -> bool:
        """Whether x86 intrinsics exist here. Another target's intrinsic aborts the process."""
        return self.triple.startswith("x86_64")

    @property
    def converts_float16(self) -> bool:
        """Whether there are instructions between float16 and float32. Old x86 and plain virtual machines lack them."""
        return not self.is_x86 or "+f16c" in self.features.split(",") or self in (AVX2, AVX512)


SSE2 = Target("x86_64-unknown-linux-gnu", "x86-64", "", 16, 16, False)
AVX2 = Target("x86_64-unknown-linux-gnu", "x86-64-v3", "", 32, 16, False)
AVX512 = Target("x86_64-unknown-linux-gnu", "x86-64-v4", "", 64, 32, True)
NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32, False)


@functools.cache
def host_target() -> Target:
    """Describe the processor that this process runs on."""
    with binding() as llvm:
        triple = llvm.get_process_triple()
        cpu = llvm.get_host_cpu_name()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # Some systems cannot list them, and the name then implies them.
            features = ""
    present = set(features.split(","))
    if {"+avx512f", "+avx512bw", "+avx512dq", "+avx512vl"} <= present:
        return Target(triple, cpu, features, 64, 32, True)
    if "+avx" in present:
        return Target(triple, cpu, features, 32, 16, False)
    return Target(triple, cpu, features, 16, 16 if triple.startswith("x86_64") else 32, False)
