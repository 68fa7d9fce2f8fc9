"""A GPU as tensors see it: arrays and copies. And whether one may be used at all."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence

import numpy as np

from pliant.backends.cuda import driver as drivers
from pliant.backends.cuda.context import Context
from pliant.backends.cuda.copies import copy_strided
from pliant.backends.llvm.library import once
from pliant.core import arrays as core_arrays
from pliant.core.arrays import Array, DeviceArray, contiguous
from pliant.core.types import Shape

# Arrays that go up in one copy each start at a multiple of this.
_ALIGNMENT = 16
# A larger array is not worth packing with others.
_LARGEST_PACKED = 1 << 16


class Gpu:
    """The backend's `core.arrays.Gpu`."""

    def __init__(self, driver: drivers.Driver) -> None:
        self.context = Context(driver)
        self.driver = driver
        core_arrays.gpu_in_use = True

    def empty(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        block = self.context.pool.allocate(math.prod(shape) * dtype.itemsize)
        return DeviceArray(self, block, block.address, shape, dtype)

    def upload(self, array: np.ndarray) -> DeviceArray:
        """A copy of `array`. Where that repeats an element, as a broadcast does, so does the copy."""
        if 0 not in array.strides or not array.size:
            result = self.empty(array.shape, array.dtype)
            self.assign(result, array)
            return result
        distinct = self.upload(array[tuple(slice(None if stride else 1) for stride in array.strides)].copy())
        strides = tuple(own if stride else 0 for own, stride in zip(distinct.strides, array.strides))
        return distinct.restrided(0, array.shape, strides)

    def upload_together(self, arrays: Sequence[np.ndarray]) -> list[DeviceArray]:
        """Contiguous copies of arrays. The small ones share one transfer."""
        parts = [drivers.bytes_of(np.asarray(x, order="C")) for x in arrays if x.nbytes <= _LARGEST_PACKED]
        starts = [0, *itertools.accumulate(-(-part.size // _ALIGNMENT) * _ALIGNMENT for part in parts)]
        packed = np.zeros(starts[-2] + parts[-1].size if parts else 0, np.uint8)
        for start, part in zip(starts, parts):
            packed[start : start + part.size] = part
        whole, places = self.upload(packed), iter(starts)
        return [
            whole.restrided(next(places), x.shape, dtype=x.dtype)
            if x.nbytes <= _LARGEST_PACKED
            else self.upload(np.asarray(x, order="C"))
            for x in arrays
        ]

    def assign(self, target: DeviceArray, source: Array) -> None:
        if not target.size:
            return
        if isinstance(source, np.ndarray):
            if target.flags.c_contiguous and (source.flags.c_contiguous or 0 not in source.strides):
                self.driver.upload(target.address, np.asarray(source, order="C"))
                return
            source = self.upload(source)
        elif holding([target, source]) is self and np.may_share_memory(target, source):
            source = source.copy()
        if target.flags.c_contiguous and source.flags.c_contiguous:
            self.driver.copy(target.address, source.address, target.nbytes)
        else:
            copy_strided(self.context, target, source)

    def download(self, array: DeviceArray) -> np.ndarray:
        result, packed = np.empty(array.shape, array.dtype), contiguous(array)
        if result.size:
            self.driver.download(result, core_arrays.address_of(packed))
        return result

    def synchronize(self) -> None:
        self.driver.synchronize()


_gpu_of = once(Gpu)


def current() -> Gpu:
    """The GPU that new tensors go to. Raises unless it is the simulator's, or the user has asked for a real one."""
    if drivers.replacement() is None and os.environ.get("PLIANT_CUDA") != "1":
        raise RuntimeError(
            "Pliant runs on the CPU only unless PLIANT_CUDA=1 is set, because its GPU code has run only on a "
            "simulator; test cuda.is_available() first"
        )
    return _gpu_of(drivers.current())


def holding(arrays: Sequence[Array]) -> Gpu:
    """The GPU on which some of `arrays` are, or else the current one."""
    found = {array.gpu for array in arrays if type(array) is DeviceArray}
    if len(found) > 1:
        raise RuntimeError("cuda: some of these tensors are on the simulated GPU and others on a real one; use cpu()")
    gpu = found.pop() if found else current()
    assert isinstance(gpu, Gpu)
    return gpu
