"""Copy between two arrays of any strides."""

from __future__ import annotations

import functools

from pliant.backends.cuda.context import Context
from pliant.backends.cuda.frame import Frame, Plan
from pliant.backends.cuda.kernels import plan_kernel
from pliant.compiler.kernel_ir import Buffer, Kernel, Store, loop_variable
from pliant.core import dtypes
from pliant.core.arrays import DeviceArray
from pliant.scalar.expression import load
from pliant.sizes.expression import Atom, Symbol


def copy_strided(context: Context, target: DeviceArray, source: DeviceArray) -> None:
    """The two have one shape and dtype, hold some elements, and do not overlap."""
    # A complex element is aligned only as its parts are.
    width = target.itemsize // (2 if target.dtype.kind == "c" else 1)
    # An element of the target that stands for several is written once.
    axes = [axis for axis in zip(target.shape, target.strides, source.strides) if axis[0] > 1 and axis[1]]
    axes.sort(key=lambda axis: -abs(axis[1]))
    merged = [(target.itemsize // width, width, width)]
    for size, written, read in reversed(axes):
        count, inner_written, inner_read = merged[0]
        if count == 1:
            merged[0] = size, written, read
        elif (written, read) == (count * inner_written, count * inner_read):
            merged[0] = size * count, inner_written, inner_read
        else:
            merged.insert(0, (size, written, read))
    plan, keys = _plan(len(merged), width)
    frame = Frame(context)
    numbers = (number for size, written, read in merged for number in (size, written // width, read // width))
    frame.values.update(zip(keys, (target.address, source.address, *numbers)))
    plan(frame)


@functools.cache
def _plan(rank: int, width: int) -> tuple[Plan, list[Buffer | Atom]]:
    dtype = dtypes.BY_NAME[f"int{8 * width}"]
    target, source = Buffer("target", (), dtype), Buffer("source", (), dtype)
    axes = [(Symbol("size"), Symbol("written", None), Symbol("read", None)) for _ in range(rank)]
    variables = tuple(loop_variable("i", size) for size, _, _ in axes)
    written, read = (sum(variable * axis[side] for variable, axis in zip(variables, axes)) for side in (1, 2))
    kernel = Kernel(variables, (Store(target, written, load(source, read, dtype.numpy)),))
    return plan_kernel(kernel), [target, source, *(symbol for axis in axes for symbol in axis)]
