"""float16 on processors that have no instructions for it."""

import ctypes

import numpy as np
import pytest

from pliant.backends.cpu import jit
from pliant.backends.cpu.target import SSE2, host_target
from pliant.backends.llvm import scalar_ops
from pliant.backends.llvm.builder import I64, POINTER, VOID, Module


def converted_on_sse2(values, dtype):
    module = Module()
    function = module.function("run", VOID, [POINTER, POINTER, I64], exported=True)
    source, destination, count = function.arguments
    reads, writes = scalar_ops.memory_type(values.dtype), scalar_ops.memory_type(dtype)
    with function.loop(0, count, 4) as index:
        loaded = function.load(reads.vector(4), function.offset(source, index, reads))
        function.store(scalar_ops.convert(loaded, values.dtype, dtype), function.offset(destination, index, writes))
    # A helper that the library defines itself cannot be missing from the process.
    library = jit.load(module.text(), lambda: module, ["run", "__extendhfsf2", "__truncsfhf2"], target=SSE2)
    result = np.empty(len(values), dtype)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(library.address("run"))
    run(values.ctypes.data, result.ctypes.data, len(values))
    return result


@pytest.mark.skipif(not host_target().is_x86, reason="it runs x86 code")
@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_float16_converts_without_f16c(wide):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    bits = np.arange(2**20, dtype=np.uint32) << 12
    floats = np.concatenate([bits, bits + 1, bits - 1]).view(np.float32)
    with np.errstate(all="ignore"):
        for values, dtype in ((halves, wide), (floats.astype(wide), np.float16)):
            assert np.array_equal(converted_on_sse2(values, np.dtype(dtype)), values.astype(dtype), equal_nan=True)
