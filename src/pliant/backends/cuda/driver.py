"""All that the backend asks of a GPU, and NVIDIA's driver as one answer to it. The simulator is the other.

Everything runs in order on the default stream of device 0's primary context. PyTorch uses the same two unless it is
told otherwise, so its tensors' addresses are valid here and its work is ordered with ours.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import NewType, Protocol

import numpy as np

Module = NewType("Module", int)
Function = NewType("Function", int)
Dimensions = tuple[int, int, int]


class DriverError(RuntimeError):
    """The driver is missing, or refused a call."""


class OutOfMemoryError(DriverError):
    """The GPU has no room for an allocation."""


@dataclass(frozen=True)
class Properties:
    """What a GPU is. `shared_bytes` is the most shared memory that one block may ask for."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    total_bytes: int


class Driver(Protocol):
    """One GPU. Addresses are plain integers, and may point into the middle of an allocation."""

    properties: Properties

    def allocate(self, size: int) -> int:
        """The address, a multiple of 256, of `size` bytes that hold no values yet. `size` must be positive."""

    def recycle(self, address: int, size: int) -> None:
        """Note that a pool hands out an allocation again as `size` fresh bytes, or has taken it back if that is 0.

        Hardware does not care. The simulator does, since a pool would hide overruns and stale reads from it.
        """

    def free(self, address: int) -> None:
        """Release an allocation, once the work that was launched so far has finished."""

    def upload(self, address: int, source: np.ndarray) -> None:
        """Copy a C-contiguous array to the GPU. The array may be changed as soon as this returns."""

    def download(self, target: np.ndarray, address: int) -> None:
        """Wait for the GPU, and fill a C-contiguous array from it."""

    def copy(self, target: int, source: int, size: int) -> None:
        """Copy `size` bytes within the GPU, between ranges that do not overlap."""

    def fill(self, address: int, byte: int, size: int) -> None:
        """Set `size` bytes to one value."""

    def load(self, ptx: str) -> Module:
        """Compile the text of a PTX module for this GPU."""

    def unload(self, module: Module) -> None:
        """Release a module and its functions."""

    def function(self, module: Module, name: str, shared_bytes: int = 0) -> Function:
        """A kernel of a module, whose launches may ask for up to `shared_bytes` of dynamic shared memory."""

    def launch(
        self, function: Function, grid: Dimensions, block: Dimensions, arguments: bytes, shared_bytes: int = 0
    ) -> None:
        """Start a kernel. No dimension may be 0. `arguments` is laid out as `struct.pack` does in native mode."""

    def synchronize(self) -> None:
        """Wait until all work has finished."""


# Where cuda.h maps a name to a `_v2` symbol, the plain symbol takes 32-bit addresses.
SIGNATURES: dict[str, tuple[type, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDeviceTotalMem_v2": (POINTER(c_size_t), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxSynchronize": (),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemcpyHtoD_v2": (c_uint64, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuMemcpyDtoD_v2": (c_uint64, c_uint64, c_size_t),
    "cuMemsetD8_v2": (c_uint64, c_ubyte, c_size_t),
    "cuModuleLoadDataEx": (POINTER(c_void_p), c_char_p, c_uint, POINTER(c_int), POINTER(c_void_p)),
    "cuModuleUnload": (c_void_p,),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
}

_OUT_OF_MEMORY, _DEINITIALIZED = 2, 4
_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _SHARED_BYTES_ON_REQUEST = 16, 75, 76, 97
_ERROR_LOG, _ERROR_LOG_BYTES = 5, 6
_MOST_DYNAMIC_SHARED_BYTES = 8
_END_OF_OPTIONS, _ARGUMENT_BUFFER, _ARGUMENT_BUFFER_BYTES = 0, 1, 2


class NvidiaDriver:
    """Device 0, through the library that NVIDIA's driver installs."""

    def __init__(self, library: str = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1") -> None:
        try:
            self._library = ctypes.CDLL(library)
        except OSError as error:
            raise DriverError(f"cuda: found no NVIDIA driver ({error}); install one, or use the CPU") from None
        for name, parameters in SIGNATURES.items():
            getattr(self._library, name).argtypes = parameters
        self._threads = threading.local()
        self._context = c_void_p()
        device, name_buffer, total = c_int(), ctypes.create_string_buffer(256), c_size_t()
        self._call_without_context("cuInit", 0)
        self._call_without_context("cuDeviceGet", byref(device), 0)
        self._call_without_context("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self._call("cuDeviceGetName", name_buffer, len(name_buffer), device)
        self._call("cuDeviceTotalMem_v2", byref(total), device)

        def attribute(which: int) -> int:
            value = c_int()
            self._call("cuDeviceGetAttribute", byref(value), which, device)
            return value.value

        self.properties = Properties(
            name=name_buffer.value.decode(),
            capability=(attribute(_CAPABILITY_MAJOR), attribute(_CAPABILITY_MINOR)),
            multiprocessors=attribute(_MULTIPROCESSORS),
            shared_bytes=attribute(_SHARED_BYTES_ON_REQUEST),
            total_bytes=total.value,
        )

    def _call_without_context(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        # Finalizers may release things after the driver has shut down with the process.
        if status and not (status == _DEINITIALIZED and sys.is_finalizing()):
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            kind = OutOfMemoryError if status == _OUT_OF_MEMORY else DriverError
            raise kind(f"cuda: {name} failed with error {status}, {(text.value or b'unknown').decode()}")

    def _call(self, name: str, *arguments: object) -> None:
        if not hasattr(self._threads, "has_context"):
            self._call_without_context("cuCtxSetCurrent", self._context)
            self._threads.has_context = True
        self._call_without_context(name, *arguments)

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), size)
        return address.value

    def recycle(self, address: int, size: int) -> None:
        pass

    def free(self, address: int) -> None:
        self._call("cuMemFree_v2", address)

    def upload(self, address: int, source: np.ndarray) -> None:
        if source.size:
            self._call("cuMemcpyHtoD_v2", address, bytes_of(source).ctypes.data, source.nbytes)

    def download(self, target: np.ndarray, address: int) -> None:
        if target.size:
            self._call("cuMemcpyDtoH_v2", bytes_of(target).ctypes.data, address, target.nbytes)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self._call("cuMemcpyDtoD_v2", target, source, size)

    def fill(self, address: int, byte: int, size: int) -> None:
        if size:
            self._call("cuMemsetD8_v2", address, byte, size)

    def load(self, ptx: str) -> Module:
        module, log = c_void_p(), ctypes.create_string_buffer(4096)
        options = (c_int * 2)(_ERROR_LOG, _ERROR_LOG_BYTES)
        values = (c_void_p * 2)(ctypes.addressof(log), len(log))
        try:
            self._call("cuModuleLoadDataEx", byref(module), ptx.encode(), len(options), options, values)
        except DriverError as error:
            error.add_note(log.value.decode(errors="replace"))
            raise
        return Module(module.value or 0)

    def unload(self, module: Module) -> None:
        self._call("cuModuleUnload", module)

    def function(self, module: Module, name: str, shared_bytes: int = 0) -> Function:
        function = c_void_p()
        self._call("cuModuleGetFunction", byref(function), module, name.encode())
        if shared_bytes:
            self._call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED_BYTES, shared_bytes)
        return Function(function.value or 0)

    def launch(
        self, function: Function, grid: Dimensions, block: Dimensions, arguments: bytes, shared_bytes: int = 0
    ) -> None:
        buffer, size = ctypes.create_string_buffer(arguments), c_size_t(len(arguments))
        extra = (c_void_p * 5)(
            _ARGUMENT_BUFFER, ctypes.addressof(buffer), _ARGUMENT_BUFFER_BYTES, ctypes.addressof(size), _END_OF_OPTIONS
        )
        self._call("cuLaunchKernel", function, *grid, *block, shared_bytes, None, None, extra if arguments else None)

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")


def bytes_of(array: np.ndarray) -> np.ndarray:
    """The memory of a C-contiguous array, as a flat view."""
    if not array.flags.c_contiguous:
        raise ValueError(f"cuda: cannot copy an array of shape {array.shape} with strides {array.strides} as one block")
    return array.reshape(-1).view(np.uint8)


_replacements: list[Driver] = []


@functools.cache
def hardware() -> NvidiaDriver:
    """The real GPU. Raises `DriverError` if there is none."""
    return NvidiaDriver()


def replacement() -> Driver | None:
    """The driver that stands in for the real one now, if any does."""
    return _replacements[-1] if _replacements else None


def current() -> Driver:
    """The driver that new tensors use. Whatever holds an address or a module must keep the driver that gave it."""
    return replacement() or hardware()


@contextmanager
def replaced_by(driver: Driver) -> Iterator[None]:
    """Make `driver` the current one, on all threads."""
    _replacements.append(driver)
    try:
        yield
    finally:
        _replacements.remove(driver)
