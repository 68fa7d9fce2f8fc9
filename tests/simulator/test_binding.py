"""The ctypes binding of NVIDIA's driver, against C functions that pass each call on to the simulator."""

import ctypes
import itertools
import threading
from ctypes import POINTER, c_int, c_size_t, c_void_p

import numpy as np
import pytest
from simulator.launching import kernel, launch

from pliant.backends.cuda import driver
from pliant.testing.simulator import Fault, Simulator

INVALID_CONTEXT, INVALID_PTX, OUT_OF_MEMORY = 201, 218, 2
ERROR_TEXT = b"the driver's own words"


def memory(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Library:
    """Each method is a driver function. As there, all but the first few need the calling thread to have a context."""

    def __init__(self):
        self.gpu, self.threads = Simulator(), set()
        for name, parameters in driver.SIGNATURES.items():
            # A callback would get a copy of what `c_char_p` points to.
            types = [c_void_p if each is ctypes.c_char_p else each for each in parameters]
            setattr(self, name, ctypes.CFUNCTYPE(c_int, *types)(self.checked(name, getattr(self, name))))

    def checked(self, name, method):
        is_early = name.startswith(("cuInit", "cuGetError", "cuDevice", "cuCtxSetCurrent"))
        return lambda *words: (
            (method(*words) or 0) if is_early or threading.get_ident() in self.threads else INVALID_CONTEXT
        )

    def cuInit(self, flags):
        return flags

    def cuGetErrorString(self, status, text):
        text[0] = ERROR_TEXT

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    def cuDeviceGetName(self, name, size, device):
        ctypes.memmove(name, b"Mock\0", 5)

    def cuDeviceGetAttribute(self, value, which, device):
        value[0] = {16: 132, 75: 9, 76: 0, 97: 232448}[which]

    def cuDeviceTotalMem_v2(self, size, device):
        size[0] = 80 << 30

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = 1 << 40

    def cuCtxSetCurrent(self, context):
        self.threads |= {threading.get_ident()} if context == 1 << 40 else set()

    def cuCtxSynchronize(self):
        pass

    def cuMemAlloc_v2(self, address, size):
        try:
            address[0] = self.gpu.allocate(size)
        except driver.OutOfMemoryError:
            return OUT_OF_MEMORY

    def cuMemFree_v2(self, address):
        self.gpu.free(address)

    def cuMemcpyHtoD_v2(self, target, source, size):
        self.gpu.upload(target, memory(source, size))

    def cuMemcpyDtoH_v2(self, target, source, size):
        self.gpu.download(memory(target, size), source)

    def cuMemcpyDtoD_v2(self, target, source, size):
        self.gpu.copy(target, source, size)

    def cuMemsetD8_v2(self, address, byte, size):
        self.gpu.fill(address, byte, size)

    def cuModuleLoadDataEx(self, module, text, count, options, values):
        try:
            module[0] = self.gpu.load(ctypes.string_at(text).decode())
        except Fault as fault:
            given = dict(zip(options[:count], values[:count]))
            ctypes.memmove(given[5], str(fault).encode(), min(len(str(fault)), given[6]))
            return INVALID_PTX

    def cuModuleUnload(self, module):
        self.gpu.unload(module)

    def cuModuleGetFunction(self, function, module, name):
        self.last = module, ctypes.string_at(name).decode()
        function[0] = self.gpu.function(*self.last)

    def cuFuncSetAttribute(self, function, which, value):
        self.gpu.function(*self.last, {8: value}[which])

    def cuLaunchKernel(self, function, *words):
        *sizes, shared_bytes, _, _, extra = words
        given = {extra[i]: extra[i + 1] for i in itertools.takewhile(extra.__getitem__, itertools.count(0, 2))}
        arguments = ctypes.string_at(given[1], ctypes.cast(given[2], POINTER(c_size_t))[0])
        self.gpu.launch(function, tuple(sizes[:3]), tuple(sizes[3:]), arguments, shared_bytes)


@pytest.fixture
def gpu(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda name: Library())
        bound = driver.NvidiaDriver()
    with driver.replaced_by(bound):
        yield bound


def test_a_kernel_runs(gpu):
    assert gpu.properties == driver.Properties("Mock", (9, 0), 132, 232448, 80 << 30)
    words = np.arange(128, dtype=np.int32)
    ptx = kernel(
        "ld.global.u32 %r1, [%mine_a]; mov.u32 %r2, %dynamic_smem_size; add.u32 %r1, %r1, %r2;"
        "st.global.u32 [%mine_b], %r1;"
    )
    np.testing.assert_array_equal(launch(ptx, "k", [words, words * 0], 2, 64, shared_bytes=60000)[1], words + 60000)


def test_copies_from_another_thread(gpu):
    address, result = gpu.allocate(8), np.zeros(8, np.uint8)

    def work():
        gpu.fill(address, 200, 4)
        gpu.copy(address + 4, address, 4)
        gpu.synchronize()
        gpu.download(result, address)

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert result.tolist() == [200] * 8


def test_errors_say_what_the_driver_said(gpu):
    with pytest.raises(driver.OutOfMemoryError, match=f"cuMemAlloc_v2 failed with error 2, {ERROR_TEXT.decode()}"):
        gpu.allocate(1 << 40)
    with pytest.raises(driver.DriverError, match="cannot read the declaration `nonsense`"):
        gpu.load("nonsense;")
    with pytest.raises(ValueError, match="as one block"):
        gpu.upload(gpu.allocate(64), np.arange(8)[::2])
