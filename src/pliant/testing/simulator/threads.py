"""The threads of a launch. A register is an array with an element for each thread, or with one if all agree.

The blocks of a launch run a wave at a time. Threads of a wave that are at the same instruction form a group, which
copies its part of a register on first use and puts back what it changed when it splits or meets another.
Arrays are never changed in place, so registers may share them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from pliant.backends.cuda.driver import Dimensions
from pliant.testing.simulator.memory import Heap, Region
from pliant.testing.simulator.races import first_stamps
from pliant.testing.simulator.syntax import Variable
from pliant.testing.simulator.traffic import Traffic

WARP = 32
# Registers of the simulator's own: a thread's stamp for `races`, its block within the wave, and the carry flag.
STAMP, BLOCK, CARRY = "%.stamp", "%.block", "%.carry"
_AXES = {"x": 0, "y": 1, "z": 2}
SPECIAL_REGISTERS = {f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in _AXES}
SPECIAL_REGISTERS |= {"%laneid", "%lanemask_lt", "%lanemask_le", "%dynamic_smem_size"}


@dataclass
class Launch:
    """What the waves of a launch share. `variables` are the kernel's own, by address."""

    heap: Heap
    grid: Dimensions
    block: Dimensions
    variables: dict[int, Variable]
    arguments: dict[str, np.ndarray]
    shared_bytes: int
    traffic: Traffic | None
    used: set[Region] = field(default_factory=set)

    @functools.cached_property
    def slots(self) -> int:
        """The threads of a block, rounded up to whole warps."""
        return -(-math.prod(self.block) // WARP) * WARP


class Wave:
    """Consecutive blocks that run together. A thread is known by its index here."""

    def __init__(self, launch: Launch, blocks: range) -> None:
        self.launch, self.blocks = launch, blocks
        self.indices = np.arange(len(blocks) * launch.slots)
        self.is_alive = self.indices % launch.slots < math.prod(launch.block)
        self.variables: dict[int, Region] = {}

    def region(self, base: int) -> Region | None:
        """The region that starts at an address."""
        launch = self.launch
        if base not in launch.variables:
            return launch.heap.regions.get(base)
        if base not in self.variables:
            name, space, size, _, _ = launch.variables[base]
            copies = {"shared": len(self.blocks), "local": len(self.indices), "param": 1}[space]
            self.variables[base] = Region(name, space, size or launch.shared_bytes, copies)
            if space == "param":
                self.variables[base].write(0, launch.arguments[name])
        return self.variables[base]

    def special_register(self, name: str) -> np.ndarray:
        """The value of a register that no instruction has to set."""
        launch = self.launch
        blocks, threads = np.divmod(self.indices, launch.slots)
        if name == BLOCK:
            return blocks
        if name == STAMP:
            return first_stamps(blocks + self.blocks.start, threads)
        kind, _, axis = name.partition(".")
        if kind in ("%tid", "%ctaid"):
            sizes, linear = (launch.block, threads) if kind == "%tid" else (launch.grid, blocks + self.blocks.start)
            size = sizes[_AXES[axis]]
            value = linear // math.prod(sizes[: _AXES[axis]]) % size if size > 1 else np.array([0])
        elif kind in ("%ntid", "%nctaid"):
            value = np.array([(launch.block if kind == "%ntid" else launch.grid)[_AXES[axis]]])
        elif kind == "%dynamic_smem_size":
            value = np.array([launch.shared_bytes])
        else:
            lanes = threads % WARP
            value = lanes if kind == "%laneid" else (1 << lanes + (kind == "%lanemask_le")) - 1
        return value.astype(np.uint32)


class Group(dict[str, np.ndarray]):
    """The registers of some threads. `members` are their indices in the wave, in order."""

    def __init__(self, wave: Wave, members: np.ndarray) -> None:
        self.wave, self.members = wave, members

    def part(self, positions: np.ndarray) -> Part:
        """The threads at `positions` of this group."""
        return Part(self, positions)

    def spread(self, value: np.ndarray) -> np.ndarray:
        """`value` with an element for each thread."""
        return value if len(value) > 1 else value.repeat(len(self.members))


class Whole(Group):
    """All threads of a wave. `widths` gives the type that a register was declared with."""

    def __init__(self, wave: Wave, widths: Callable[[str], np.dtype]) -> None:
        super().__init__(wave, wave.indices)
        self._widths = widths

    def __missing__(self, name: str) -> np.ndarray:
        if name in SPECIAL_REGISTERS or name in (STAMP, BLOCK):
            self[name] = self.wave.special_register(name)
        else:
            # LLVM leaves a register unset where its value cannot matter. If it does, let the results show it.
            self[name] = np.array([0x7FF7_A5A5_7FA5_7FA5], np.uint64).astype(self._widths(name))
        return self[name]


class Part(Group):
    """Some threads of another group."""

    def __init__(self, parent: Group, positions: np.ndarray) -> None:
        super().__init__(parent.wave, parent.members[positions])
        self._parent, self._positions = parent, positions

    def __missing__(self, name: str) -> np.ndarray:
        value = self._parent[name]
        self[name] = value = value if len(value) == 1 else value.take(self._positions)
        return value

    def put_back(self, names: Iterable[str]) -> None:
        """Give these registers' values to the parent."""
        parent = self._parent
        for name in names:
            value, old = self[name], parent[name]
            merged = old.copy() if len(old) > 1 else old.repeat(len(parent.members))
            parent[name] = merged = merged.view(value.dtype)
            merged[self._positions] = value


Step = Callable[[Group], None]
