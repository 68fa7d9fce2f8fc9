"""The simulator as a driver, and the context that puts it in the real one's place."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pliant.backends.cuda.driver import (
    Dimensions,
    Function,
    Module,
    OutOfMemoryError,
    Properties,
    bytes_of,
    replaced_by,
)
from pliant.core.locks import fork_safe_lock
from pliant.testing.simulator.faults import Fault
from pliant.testing.simulator.flow import Kernel
from pliant.testing.simulator.memory import Heap
from pliant.testing.simulator.races import MOST_BLOCKS
from pliant.testing.simulator.syntax import Entry, Variable, parse_module
from pliant.testing.simulator.threads import Launch, Wave
from pliant.testing.simulator.traffic import Traffic

# The limits are the least of any GPU from sm_80 on.
_PROPERTIES = Properties("Simulated GPU", (8, 0), multiprocessors=32, shared_bytes=99 << 10, total_bytes=4 << 30)
_MOST_THREADS, _LARGEST_BLOCK, _LARGEST_GRID = 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535)
_MOST_STATIC_SHARED_BYTES, _MOST_ARGUMENT_BYTES = 48 << 10, 4096
# Enough to hide the cost of a call into NumPy, and few enough for the registers in use to stay in the cache.
_THREADS_PER_WAVE = 1 << 14
_lock = fork_safe_lock()


class Launched(NamedTuple):
    """One launch. `traffic` is there if it was counted."""

    name: str
    grid: Dimensions
    block: Dimensions
    traffic: Traffic | None


@dataclass(eq=False)
class Report:
    """What the GPU has been asked to do in a `simulated_gpu()` context so far."""

    counts_traffic: bool = False
    launches: list[Launched] = field(default_factory=list)
    uploads: int = 0
    reads_back: int = 0
    # The text of each module that has had a launch.
    modules: set[str] = field(default_factory=set)


@dataclass(eq=False)
class _Module:
    text: str
    entries: dict[str, Entry]
    addresses: dict[str, int]
    shared: list[Variable]
    functions: dict[str, Function] = field(default_factory=dict)


@dataclass(eq=False)
class _Function:
    module: _Module
    entry: Entry
    shared_bytes: int = 0

    @functools.cached_property
    def kernel(self) -> Kernel:
        return Kernel(self.entry, self.module.addresses, self.module.shared)


class Simulator:
    """A `Driver` that runs each launch at once, and raises `Fault` for what hardware would get wrong in silence."""

    def __init__(self) -> None:
        self.properties = _PROPERTIES
        self.reports: list[Report] = []
        self._heap = Heap(_PROPERTIES.total_bytes)
        self._modules: dict[Module, _Module] = {}
        self._functions: dict[Function, _Function] = {}
        self._handles = itertools.count(1)

    def allocate(self, size: int) -> int:
        if size <= 0:
            raise Fault("misuse", f"an allocation of {size} bytes")
        with _lock:
            if size > self._heap.free_bytes:
                raise OutOfMemoryError(f"cuda: {size} bytes were asked for, and {self._heap.free_bytes} are free")
            return self._heap.allocate(size)

    def recycle(self, address: int, size: int) -> None:
        region = self._heap.whole(address)
        if size > region.capacity:
            raise Fault("misuse", f"{region.name} has {region.capacity} bytes, and is handed out as {size}")
        region.forget(size)

    def free(self, address: int) -> None:
        with _lock:
            self._heap.free(address)

    def upload(self, address: int, source: np.ndarray) -> None:
        if source.size:
            region, span = self._heap.span(address, source.nbytes)
            region.write(span.start, bytes_of(source))
            for report in self.reports:
                report.uploads += 1

    def download(self, target: np.ndarray, address: int) -> None:
        if target.size:
            region, span = self._heap.span(address, target.nbytes)
            # Copying what was never set is no fault, but it should not look like zeros.
            bytes_of(target)[:] = region.data[span] | region.unset[span] * np.uint8(255)
            for report in self.reports:
                report.reads_back += 1

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            (to, written), (origin, read) = self._heap.span(target, size), self._heap.span(source, size)
            if abs(target - source) < size:
                raise Fault("misuse", f"a copy of {size} bytes within {to} overlaps itself")
            to.data[written], to.unset[written] = origin.data[read], origin.unset[read]
            to.is_full = origin.is_full and (to.is_full or size == to.size)

    def fill(self, address: int, byte: int, size: int) -> None:
        if size:
            region, span = self._heap.span(address, size)
            region.write(span.start, np.broadcast_to(np.uint8(byte), size))

    def load(self, ptx: str) -> Module:
        entries, variables = parse_module(ptx)
        module = _Module(ptx, entries, {}, [variable for variable in variables if variable.space == "shared"])
        for name, space, size, _, initial in variables:
            if space != "shared":
                with _lock:
                    module.addresses[name] = self._heap.allocate(size, name, space)
                self._heap.whole(module.addresses[name]).write(0, np.frombuffer(initial.ljust(size, b"\0"), np.uint8))
        handle = Module(next(self._handles))
        self._modules[handle] = module
        return handle

    def unload(self, module: Module) -> None:
        unloaded = self._modules.pop(module)
        for address in unloaded.addresses.values():
            self.free(address)
        for function in unloaded.functions.values():
            del self._functions[function]

    def function(self, module: Module, name: str, shared_bytes: int = 0) -> Function:
        loaded = self._modules[module]
        if name not in loaded.entries:
            raise Fault("misuse", f"the module has no kernel named {name!r}, only {list(loaded.entries)}")
        handle = loaded.functions.setdefault(name, Function(next(self._handles)))
        function = self._functions.setdefault(handle, _Function(loaded, loaded.entries[name]))
        function.shared_bytes = shared_bytes or function.shared_bytes
        return handle

    def launch(
        self, function: Function, grid: Dimensions, block: Dimensions, arguments: bytes, shared_bytes: int = 0
    ) -> None:
        found = self._functions[function]
        kernel = found.kernel
        _check_dimensions(kernel.entry, grid, block)
        _check_shared_memory(found, shared_bytes)
        traffic = Traffic() if any(report.counts_traffic for report in self.reports) else None
        values = _unpacked(kernel.entry, arguments)
        launch = Launch(self._heap, grid, block, kernel.variables, values, shared_bytes, traffic)
        blocks, step = range(math.prod(grid)), _THREADS_PER_WAVE // launch.slots
        with _lock, np.errstate(all="ignore"):
            try:
                for start in blocks[::step]:
                    kernel.run(Wave(launch, blocks[start : start + step]))
            finally:
                for region in launch.used:
                    region.settle()
        if traffic is not None:
            traffic.finish()
        for report in self.reports:
            report.launches.append(Launched(kernel.entry.name, grid, block, traffic))
            report.modules.add(found.module.text)

    def synchronize(self) -> None:
        pass


def _check_dimensions(entry: Entry, grid: Dimensions, block: Dimensions) -> None:
    most_threads = math.prod(entry.directives.get("maxntid", (_MOST_THREADS,)))
    required = (*entry.directives.get("reqntid", block), 1, 1)[:3]
    within = all(1 <= size <= most for size, most in zip((*grid, *block), _LARGEST_GRID + _LARGEST_BLOCK))
    if not within or math.prod(block) > most_threads or tuple(block) != required:
        raise Fault("misuse", f"the kernel {entry.name} cannot have the grid {grid} and the block {block}")
    if math.prod(grid) > MOST_BLOCKS:
        raise Fault("unsupported", f"a grid of more than {MOST_BLOCKS} blocks")


def _check_shared_memory(function: _Function, dynamic: int) -> None:
    static = sum(variable.size for variable in function.kernel.variables.values() if variable.space == "shared")
    allowed = function.shared_bytes or _MOST_STATIC_SHARED_BYTES - static
    if static > _MOST_STATIC_SHARED_BYTES or dynamic > allowed or static + dynamic > _PROPERTIES.shared_bytes:
        detail = f"the kernel {function.entry.name} cannot have {static} static and {dynamic} dynamic shared bytes"
        raise Fault("misuse", detail)


def _unpacked(entry: Entry, arguments: bytes) -> dict[str, np.ndarray]:
    packed, values, end = np.frombuffer(arguments, np.uint8), {}, 0
    for name, _, size, alignment, _ in entry.parameters:
        end += -end % alignment + size
        values[name] = packed[end - size : end]
    if end != len(arguments) or end > _MOST_ARGUMENT_BYTES:
        detail = f"the kernel {entry.name} takes {end} bytes of arguments, of at most {_MOST_ARGUMENT_BYTES}"
        raise Fault("misuse", f"{detail}, and is given {len(arguments)}")
    return values


@functools.cache
def simulator() -> Simulator:
    """The one simulated GPU, on which tensors and programs outlive a context."""
    return Simulator()


@contextmanager
def simulated_gpu(count_traffic: bool = False) -> Iterator[Report]:
    """A context in which "cuda" is an interpreter of the generated PTX. It yields a report of the launches and copies.

    A kernel that goes out of bounds, races, or reads what was never written raises an `AssertionError`.
    `count_traffic` adds each launch's memory transactions to the report, and takes time.
    """
    gpu, report = simulator(), Report(count_traffic)
    gpu.reports.append(report)
    try:
        with replaced_by(gpu):
            yield report
    finally:
        gpu.reports.remove(report)
