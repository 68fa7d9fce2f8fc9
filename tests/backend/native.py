"""Load native code, and call a routine on NumPy arrays as compiled code does."""

import ctypes
import dataclasses
import functools
import mmap

import numpy as np

from pliant.backends.cpu import jit
from pliant.backends.cpu.routines import load_routine
from pliant.backends.cpu.routines.tasks import DONE
from pliant.backends.cpu.target import AVX2, AVX512, NEON, host_target
from pliant.backends.llvm.builder import F32, F64, I8, I64

ELEMENTS = {"bool": I8, "int64": I64, "float32": F32, "float64": F64}
HOST = host_target()
# The tile shapes of each instruction set, compiled for this processor, which splits vectors that are too wide.
TARGETS = {
    name: dataclasses.replace(like, triple=HOST.triple, cpu=HOST.cpu, features=HOST.features)
    for name, like in {"avx512": AVX512, "avx2": AVX2, "neon": NEON}.items()
}
if "+avx2" in HOST.features.split(","):
    TARGETS["avx2"] = AVX2
_routine_library = functools.cache(load_routine)


def load(module, exports, imports=None):
    return jit.load(module.text(), lambda: module, exports, imports)


def fenced(values, at_end=True):
    """A contiguous copy of `values` that starts or ends at a page which faults when touched."""
    inside = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, mmap.PAGESIZE + inside):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (inside - values.nbytes if at_end else 0)
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def call_routine(name, arrays, params, target=HOST, status=DONE):
    """Run the routine on its operands and results. A parameter that is a tuple gives a word for each item."""
    words = []
    for array in arrays:
        words += [array.ctypes.data, *array.shape, *(stride // array.itemsize for stride in array.strides)]
    words += [int(word) for value in params.values() for word in np.atleast_1d(value)]
    address = _routine_library(name, ELEMENTS[arrays[0].dtype.name], target).address("routine")
    assert ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(address)((ctypes.c_int64 * len(words))(*words)) == status
