"""The positions at which a boolean vector is true.

The result is as long as the mask has true elements. Nothing is written past that length, whatever the mask holds.
"""

from __future__ import annotations

from pliant.backends.cpu.routines.arguments import Arguments
from pliant.backends.cpu.routines.tasks import DONE, begin_routine
from pliant.backends.cpu.target import Target
from pliant.backends.llvm.builder import I1, I8, I64, Module, Type

_BLOCK = 64


def build(element: Type, target: Target) -> Module:
    """Write the routine. `element` is the byte that holds a bool."""
    module = Module()
    function, words = begin_routine(module)
    arguments = Arguments(words)
    mask, result = arguments.array(I8, 1), arguments.array(I64, 1)
    (length,), (stride,), (count,) = mask.sizes, mask.strides, result.sizes
    found = function.variable(0)

    # A block becomes one word of bits, so the cost follows the true elements, with one unforeseen branch a block.
    in_blocks = function.select(stride == 1, length & -_BLOCK, 0)
    with function.loop(0, in_blocks, _BLOCK) as start:
        block = function.load(I8.vector(_BLOCK), function.offset(mask.data, start))
        bits = function.variable(function.bitcast(block != 0, I64))
        stop = function.minimum(found.get() + function.intrinsic("ctpop", bits.get()), count)
        with function.loop(found.get(), stop) as slot:
            lowest = function.intrinsic("cttz", bits.get(), function.constant(I1, 0))
            function.store(start + lowest, function.offset(result.data, slot, I64))
            bits.set(bits.get() & (bits.get() - 1))
        found.set(stop)

    # Every position is written, and kept only if it is true: that needs no branch on the data.
    with function.loop(in_blocks, length) as position:
        with function.when(found.get() >= count):
            function.return_(DONE)
        function.store(position, function.offset(result.data, found.get(), I64))
        is_true = mask.load(position) != 0
        found.set(found.get() + function.cast(is_true, I64))
    function.return_(DONE)
    return module
