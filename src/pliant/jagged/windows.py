"""Rules for sliding windows, convolutions and general affine views.

Along a jagged axis, the rows are laid end to end with just enough filler between them that no window of one reaches
another. The dense primitive then runs once. The filler is a few entries for each row, whatever their lengths.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from pliant.core import dtypes
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import rule, unsupported
from pliant.jagged.end_to_end import convolve_rows
from pliant.jagged.indexing import gather_with
from pliant.jagged.levels import Level
from pliant.jagged.packing import Packing, packing_for
from pliant.jagged.parts import part_of
from pliant.jagged.size import JaggedSize, level_of_size
from pliant.jagged.tensor import JaggedTensor, is_packed, pack, wrap
from pliant.primitives.convolution import convolution
from pliant.primitives.creation import full, iota, number
from pliant.primitives.elementwise import maximum
from pliant.primitives.indexing import gather, scatter
from pliant.primitives.views import expand, replaced, take_slice, with_rank
from pliant.sizes import prove


class _Strip:
    """Where the rows lie in the strip: their entries on the side of the image, and on that of the windows."""

    def __init__(self, image: Level, windows: Level, taps: int, stride: int, padding: int, dilation: int) -> None:
        # Slots count in windows. A slot holds a row's windows with all their taps, and its entries with the padding.
        overhang = (taps - 1) * dilation // stride
        covering = (image.lengths() + (padding + stride - 1)) // stride
        slots = Level(image.parent, lengths=lambda: maximum(windows.lengths() + overhang, covering))
        # One more window, so that the strip is never empty.
        count, starts, rows = slots.total() + 1, slots.offsets(), image.depth - 1
        self.image = count * stride, image.inherit(starts * stride + padding, rows) + image.positions(image.depth)
        self.windows = count, windows.inherit(starts, rows) + windows.positions(windows.depth)


def _slid(
    op: str, x: JaggedTensor, axis: int, size: int, geometry: tuple[int, ...], fill: complex, run: Callable[..., Tensor]
) -> tuple[Tensor, Packing]:
    """The values and packing that `run(strip, length)` gives along a jagged axis, which comes first in the strip.

    `geometry` is whether the primitive goes from windows to an image, and then the arguments of `_Strip`.
    """
    if any(isinstance(size, JaggedSize) for size in geometry):
        raise NotImplementedError(
            f"{op}: the window cannot differ from row to row; to pool whole rows, use adaptive pooling with size 1"
        )
    packing = x._packing.ending_with(op, [axis])
    if not packing.level.depth:
        raise unsupported(op, "a window cannot slide across the rows of a jagged tensor")
    old, new = packing.level, level_of_size(size, packing.level.parent)
    is_adjoint, *slide = geometry
    strip = _Strip(new, old, *slide) if is_adjoint else _Strip(old, new, *slide)
    source, target = (strip.windows, strip.image) if is_adjoint else (strip.image, strip.windows)
    values = pack(x, packing, x.ndim)
    filler = full(shape=(source[0], *values.shape[1:]), value=fill, dtype=x.dtype)
    result = run(scatter(filler, values, source[1], combiner="replace"), target[0])
    return gather(result, target[1]), Packing(new, packing.axes)


@rule("windows")
def _windows(primitive: Primitive, x: JaggedTensor, *, axis: int, count: int, fill: complex, **slide: int) -> Tensor:
    if is_packed(x, axis):

        def run(strip: Tensor, length: int) -> Tensor:
            return primitive(strip, axis=0, count=length, fill=fill, **{**slide, "padding": 0}).transpose(0, 1)

        geometry = False, slide["taps"], slide["stride"], slide["padding"], slide["dilation"]
        values, packing = _slid("pool", x, axis, count, geometry, fill, run)
    else:
        own_axis, packing = 1 + x._packing.dense_axes(x.ndim).index(axis), x._packing
        values = primitive(x._values, axis=own_axis, count=count, fill=fill, **slide).transpose(0, 1)
    return wrap(values, packing.moved(lambda other: other + 1))


@rule("overlap_add")
def _overlap_add(primitive: Primitive, taps: JaggedTensor, *, axis: int, length: int, **slide: int) -> Tensor:
    if is_packed(taps, axis + 1):

        def run(strip: Tensor, length: int) -> Tensor:
            return primitive(strip.transpose(0, 1), axis=0, length=length, **{**slide, "padding": 0})

        geometry = True, taps.shape[0], slide["stride"], slide["padding"], slide["dilation"]
        values, packing = _slid("fold", taps, axis + 1, length, geometry, 0, run)
    else:
        own_axis, packing = taps._packing.dense_axes(taps.ndim).index(axis + 1), taps._packing
        values = primitive(taps._values.transpose(0, 1), axis=own_axis, length=length, **slide)
    return wrap(values, packing.moved(lambda other: other - 1))


@rule("convolution")
def _convolution(
    primitive: Primitive, x: Tensor, filters: Tensor, *, size: tuple[int, ...], **window: tuple[int, ...]
) -> Tensor:
    axes = [axis for axis, own in enumerate(x.shape) if isinstance(own, JaggedSize)]
    if axes in ([], [0]):
        return convolve_rows(primitive, x, filters, size=size, **window)  # type: ignore[arg-type]
    if filters._is_wrapper or not isinstance(x, JaggedTensor) or len(axes) != 1 or axes[0] < 2:
        raise unsupported("convolution", "only one spatial dimension of the input can be jagged")
    (axis,), has_batch = axes, is_packed(x, 0)
    spatial, in_size = axis - 2, axis - 5

    def run(strip: Tensor, length: int) -> Tensor:
        image = (strip.unsqueeze(1) if has_batch else strip).movedim(0, axis)
        sizes = replaced(size, len(size) + in_size, length)
        result = primitive(image, filters, **{**window, "padding": replaced(window["padding"], spatial, 0)}, size=sizes)
        return (result.squeeze(0) if has_batch else result).movedim(in_size, 0)

    slide = (window[name][spatial] for name in ("kernel", "stride", "padding", "dilation"))
    return wrap(*_slid("convolution", x, axis, size[in_size], (primitive is not convolution, *slide), 0, run))


@rule("affine")
def _affine(
    primitive: Primitive,
    x: Tensor,
    *,
    shape: tuple[int, ...],
    origin: tuple[int, ...],
    steps: tuple[tuple[int, ...], ...],
) -> Tensor:
    if not isinstance(x, JaggedTensor):
        raise unsupported("as_strided", "a view of a dense tensor cannot be jagged")
    moves: dict[int, int] = {}
    # Innermost first, since choosing entries gives new sizes to everything nested in them.
    for axis in (axis for axis in reversed(x._packing.axes) if axis is not None):
        drivers = [position for position, step in enumerate(steps) if not prove(step[axis] == 0)]
        if len(drivers) != 1 or sum(not prove(step == 0) for step in steps[drivers[0]]) != 1:
            continue
        position, step = drivers[0], steps[drivers[0]][axis]
        if not (prove(step == 1) and prove(origin[axis] == 0) and prove(shape[position] == x.shape[axis])):
            x = take_slice(x, axis=axis, start=origin[axis], length=shape[position], step=step)
            origin, steps = replaced(origin, axis, 0), replaced(steps, position, replaced(steps[position], axis, 1))
        moves[axis] = position
    for axis, position in moves.items():
        shape = replaced(shape, position, x.shape[axis])
    if not x._is_wrapper:
        return primitive(x, shape=shape, origin=origin, steps=steps)
    moving = [axis for axis in x._packing.axes if axis is not None and axis not in moves]
    if moving:
        return _gathered(x, x._packing.without("view", moving).moved(moves.get), shape, origin, steps)
    packing = x._packing.moved(moves.get)
    old_axes, new_axes = x._packing.dense_axes(x.ndim), packing.dense_axes(len(shape))
    values = primitive(
        x._values,
        shape=(x._values.shape[0], *(shape[axis] for axis in new_axes)),
        origin=(0, *(origin[axis] for axis in old_axes)),
        steps=((1, *(0 for _ in old_axes)), *((0, *(steps[new][old] for old in old_axes)) for new in new_axes)),
    )
    return JaggedTensor(values, packing)


def _gathered(
    x: JaggedTensor, kept: Packing, shape: tuple[int, ...], origin: tuple[int, ...], steps: tuple[tuple[int, ...], ...]
) -> Tensor:
    """An affine view that mixes a jagged axis with others, as `unfold` and `diagonal` do, element by element."""
    rank = len(shape)
    # Zeros that show the levels which stay, so that every coordinate is packed with them.
    packing = packing_for(shape, kept)
    base = JaggedTensor(expand(number(0, dtypes.int64), shape=packing.values_shape(shape)), packing)
    coordinates = []
    for axis, start in enumerate(origin):
        coordinate = base + (number(start, base.dtype) if not prove(start == 0) else 0)
        for position, step in enumerate(steps):
            if not prove(step[axis] == 0):
                coordinate = coordinate + with_rank(iota(length=shape[position]), rank - position) * step[axis]
        coordinates.append(coordinate)
    may_overlap = any(sum(not prove(step[axis] == 0) for step in steps) > 1 for axis in range(x.ndim))
    return gather_with(functools.partial(part_of, may_overlap=may_overlap), x, *coordinates)
