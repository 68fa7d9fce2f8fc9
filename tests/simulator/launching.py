"""Run PTX on NumPy arrays, through the driver that is current."""

import struct

import numpy as np

from pliant.backends.cuda import driver

HEADER = ".version 8.0\n.target sm_80\n.address_size 64\n"
_PROLOGUE = """
.reg .pred %p<9>; .reg .b16 %h<9>; .reg .b32 %r<9>, %thread, %block, %index; .reg .b64 %rd<9>, %a, %b, %mine_a, %mine_b;
ld.param.u64 %a, [a]; ld.param.u64 %b, [b];
mov.u32 %thread, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %index, %ntid.x;
mad.lo.u32 %index, %index, %block, %thread;
mad.wide.u32 %mine_a, %index, 4, %a; mad.wide.u32 %mine_b, %index, 4, %b;
"""


def kernel(body):
    """A kernel of two arrays of words, %a and %b, in which each thread's own are at %mine_a and %mine_b."""
    return f"{HEADER}.visible .entry k(.param .u64 a, .param .u64 b) {{ {_PROLOGUE} {body} ret; }}"


class Unset:
    """An array that is allocated and not filled."""

    def __init__(self, shape, dtype=np.int32):
        self.array = np.empty(shape, dtype)


def launch(ptx, name, arguments, blocks=1, threads=32, shared_bytes=0):
    """The arrays among `arguments`, afterwards. An integer argument has 32 bits, and None is a null pointer."""
    gpu, arrays, layout, words = driver.current(), {}, "", []
    for argument in arguments:
        layout += "i" if isinstance(argument, int) else "Q"
        if argument is None or isinstance(argument, int):
            words.append(argument or 0)
            continue
        array = argument.array if isinstance(argument, Unset) else np.array(argument, order="C")
        words.append(gpu.allocate(array.nbytes))
        arrays[words[-1]] = array
        if not isinstance(argument, Unset):
            gpu.upload(words[-1], array)
    module = gpu.load(ptx)
    try:
        function = gpu.function(module, name, shared_bytes)
        gpu.launch(function, (blocks, 1, 1), (threads, 1, 1), struct.pack(layout, *words), shared_bytes)
        for address, array in arrays.items():
            gpu.download(array, address)
    finally:
        gpu.unload(module)
        for address in arrays:
            gpu.free(address)
    return list(arrays.values())
