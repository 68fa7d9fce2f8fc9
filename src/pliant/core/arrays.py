"""The elements of an eager tensor: a NumPy array in the CPU's memory, or a `DeviceArray` in a GPU's.

Both describe their layout in the same words, so code that only asks where elements lie serves either.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias, TypeGuard

import numpy as np

from pliant.core.types import Shape

# Whether this process has asked for a GPU. Until it has, no op spends time on looking for one.
gpu_in_use = False

_is_capsule_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)


class Block(Protocol):
    """Memory of a GPU, which lasts as long as this object does."""

    address: int
    size: int
    # Whether another library owns it, so that other blocks may cover the same bytes.
    is_foreign: bool


class Gpu(Protocol):
    """What the layers below the backend need of it."""

    def empty(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        """A contiguous array that holds no values yet."""

    def assign(self, target: DeviceArray, source: Array) -> None:
        """Copy the elements of an array of the same shape and dtype."""

    def download(self, array: DeviceArray) -> np.ndarray:
        """A contiguous copy on the host."""

    def synchronize(self) -> None:
        """Wait until all work has finished."""


class Flags(NamedTuple):
    """As in NumPy."""

    c_contiguous: bool
    writeable: bool = True


_CONTIGUOUS, _SCATTERED = Flags(True), Flags(False)


class DeviceArray:
    """Elements in a GPU's memory, from `address` on in the block `base`. Strides count bytes."""

    __slots__ = ("address", "base", "dtype", "flags", "gpu", "shape", "size", "strides")

    on_gpu = True

    def __init__(
        self, gpu: Gpu, base: Block, address: int, shape: Shape, dtype: np.dtype, strides: Shape | None = None
    ) -> None:
        self.gpu, self.base, self.address, self.shape, self.dtype = gpu, base, address, shape, dtype
        self.size = math.prod(shape)
        packed, step = [], dtype.itemsize
        for size in reversed(shape):
            packed.append(step)
            step *= max(size, 1)
        self.strides = tuple(reversed(packed)) if strides is None else strides
        has_gaps = strides is not None and any(n > 1 and a != b for n, a, b in zip(shape, strides, reversed(packed)))
        self.flags = _SCATTERED if has_gaps and self.size else _CONTIGUOUS

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return self.size * self.dtype.itemsize

    def restrided(
        self, offset: int, shape: Shape, strides: Shape | None = None, dtype: np.dtype | None = None
    ) -> DeviceArray:
        """Another view of this memory, which starts `offset` bytes after this one."""
        return DeviceArray(self.gpu, self.base, self.address + offset, shape, dtype or self.dtype, strides)

    def bounds(self) -> tuple[int, int]:
        """The address of the lowest byte, and that after the highest."""
        if self.flags.c_contiguous:
            return self.address, self.address + self.nbytes
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + self.itemsize

    def copy(self) -> DeviceArray:
        """The same elements in new, contiguous memory."""
        result = self.gpu.empty(self.shape, self.dtype)
        self.gpu.assign(result, self)
        return result

    def __setitem__(self, key: EllipsisType, source: Array) -> None:
        assert key is ...
        self.gpu.assign(self, source)

    def item(self) -> Any:
        """The one element, as a Python number. This waits for the GPU."""
        return self.gpu.download(self).item()

    def __int__(self) -> int:
        return int(self.item())

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("can't convert a cuda tensor to NumPy; use cpu() to copy it to the host first")

    def __array_function__(
        self, function: Callable[..., bool], types: object, arrays: Sequence[Array], options: Mapping[str, object]
    ) -> bool:
        """NumPy's tests for overlap look only at addresses, so they serve here too."""
        if function not in (np.may_share_memory, np.shares_memory):
            self.__array__()
        left, right = arrays
        if type(left) is not DeviceArray or type(right) is not DeviceArray or left.gpu is not right.gpu:
            return False
        (low, high), (other_low, other_high) = left.bounds(), right.bounds()
        if max(low, other_low) >= min(high, other_high):
            return False
        return function(left.outline(), right.outline(), **options)

    def outline(self) -> np.ndarray:
        """A NumPy array at the same addresses, which keeps the memory alive. Reading it would crash the process.

        So it must never be given a name, by which a debugger or a traceback would show it.
        """
        kind = f"|V{self.itemsize}"
        layout = {"data": (self.address, False), "shape": self.shape, "strides": self.strides, "descr": [("", kind)]}
        interface = {"version": 3, "typestr": kind, **layout}
        return np.asarray(SimpleNamespace(__array_interface__=interface, block=self.base))


Array: TypeAlias = np.ndarray | DeviceArray


def is_in_host_memory(data: object) -> TypeGuard[np.ndarray]:
    """Whether a tensor's data are elements that NumPy can work on."""
    return type(data) is np.ndarray


def is_array(data: object) -> TypeGuard[Array]:
    """Whether a tensor's data has elements, as that of a traced or a meta tensor has not."""
    return type(data) is np.ndarray or type(data) is DeviceArray


def on_host(array: Array) -> np.ndarray:
    """`array` itself if NumPy can read it, and else a copy."""
    return array.gpu.download(array) if isinstance(array, DeviceArray) else array


def contiguous(array: Array) -> Array:
    """`array` itself if it is contiguous, and else a copy."""
    return array if array.flags.c_contiguous else array.copy()


def address_of(array: Array) -> int:
    """Where the first element lies, in its device's memory."""
    return array.address if isinstance(array, DeviceArray) else array.__array_interface__["data"][0]


def owner_of(array: Array) -> int | None:
    """The identity of what owns the memory, or `None` if neither NumPy nor a compiled program allocated it."""
    if isinstance(array, DeviceArray):
        return None if array.base.is_foreign else id(array.base)
    base = array.base
    while isinstance(base, np.ndarray):
        array, base = base, base.base
    if base is None:
        return id(array) if array.flags.owndata else None
    # A program's output is owned by a capsule without a name. One that DLPack lends has a name.
    return id(base) if _is_capsule_named(base, None) else None


def assign(target: Array, source: Array) -> None:
    """Copy elements, within a device or from one to the other."""
    if isinstance(target, DeviceArray):
        target.gpu.assign(target, source)
    else:
        target[...] = on_host(source)
