"""Views that are given in terms of memory: by strides and an offset, or as elements of another dtype.

A trace has no memory. It works out the offsets and strides that eager code would have, from the views that were taken.
"""

from __future__ import annotations

from collections.abc import Sequence

from pliant.autograd.mutation import root_of
from pliant.core import layout, memory
from pliant.core.arrays import is_array
from pliant.core.dispatch import current
from pliant.core.dtypes import DType
from pliant.core.number import peek_array
from pliant.core.tensor import Tensor, from_array
from pliant.jagged.tensor import is_packed
from pliant.ops.arguments import expect_tensor, shape_of, size_of, sizes_of
from pliant.ops.making.creation import empty
from pliant.ops.shaping.reshaping_in_place import become
from pliant.ops.shaping.shapes import view_under
from pliant.ops.types import DeviceLike, DTypeLike, Sizes
from pliant.primitives import views
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert, copy
from pliant.primitives.indexing import scatter
from pliant.primitives.reinterpretation import reinterpret
from pliant.sizes import example, prove, require, require_shape, shown, sym_max, sym_min
from pliant.sizes.symbolic import DataDependentError

__all__ = ["as_strided", "as_strided_copy", "as_strided_scatter", "empty_permuted", "empty_strided"]

# Along one dimension, in elements. The spans of all dimensions then add up without overflow.
_LONGEST_SPAN = 2**52


def _dense(op: str, tensor: Tensor) -> Tensor:
    """`tensor` as it stands now. In lazy mode it is computed, since only then does it have a place in memory."""
    if expect_tensor(op, tensor)._is_wrapper:
        raise NotImplementedError(f"{op}: this tensor has no strides; apply it to values()")
    if not is_array(current(tensor)._data):
        peek_array(tensor)
    return current(tensor)


def _base_and_offset(tensor: Tensor, tracked_only: bool = False) -> tuple[Tensor, int]:
    """The tensor that `tensor` is known to be a view of, and how many bytes into that it starts."""
    offset = 0
    while (step := tensor._view) is not None and (step.is_tracked or not tracked_only):
        tensor = step.parent
        if step.primitive is views.take_slice:
            steps = step.params["start"] * layout.strides_of(tensor)[step.params["axis"]]
        elif step.primitive is views.affine:
            steps = sum(start * stride for start, stride in zip(step.params["origin"], layout.strides_of(tensor)))
        else:
            steps = 0
        offset += steps * tensor.dtype.itemsize
    return tensor, offset


def _offset_of_base(base: Tensor) -> int:
    if is_array(base._data):
        return memory.offset_in_block(base)
    place = base._storage.place
    return 0 if place is None else place.offset()


def _byte_offset(tensor: Tensor) -> int:
    base, offset = _base_and_offset(tensor)
    return _offset_of_base(base) + offset


def storage_offset(self: Tensor) -> int:
    """How many elements of the memory lie before the first one of this tensor."""
    return _byte_offset(_dense("storage_offset", self)) // self.dtype.itemsize


def _retyped(x: Tensor, dtype: DType) -> Tensor:
    """The memory of `x` as `dtype`, with the last axis making up for another width."""
    if x.dtype is dtype:
        return x
    if x.dtype.is_complex:
        x = views.reshape(views.as_real(x), shape=(*x.shape[:-1], 2 * x.shape[-1]))
    if x.dtype is not dtype.to_real():
        x = reinterpret(x, source=x.dtype, dtype=dtype.to_real())
    return views.as_complex(views.reshape(x, shape=(*x.shape[:-1], x.shape[-1] // 2, 2))) if dtype.is_complex else x


def view(self: Tensor, *size: Sizes | DType, dtype: DType | None = None) -> Tensor:
    """The same memory under another shape, or as elements of another dtype. Unlike `reshape`, it never copies."""
    if len(size) == 1 and isinstance(size[0], DType):
        dtype = size[0]
    return view_under(self, *size) if dtype is None else _viewed_as(self, dtype)


def _viewed_as(input: Tensor, dtype: DType) -> Tensor:
    """`input.view(dtype)`. No gradient passes, unless that is the dtype that `input` has."""
    if input._is_wrapper:
        if dtype.itemsize != input.dtype.itemsize and is_packed(input, input.ndim - 1):
            raise NotImplementedError(f"view: a jagged last dimension cannot change its width to that of {dtype}")
        return input._rewrap(_viewed_as(input._unwrap(), dtype))
    if dtype is input.dtype:
        return views.whole_view(input)
    old, new, shape = input.dtype.itemsize, dtype.itemsize, tuple(input.shape)
    if old == new and not (dtype.is_complex or input.dtype.is_complex):
        return reinterpret(input, source=input.dtype, dtype=dtype)
    if old == new:
        return views.reshape(_retyped(input.detach().unsqueeze(-1), dtype), shape=shape)
    refusal = f"view: cannot view {input.dtype} as {dtype}, since "
    require(len(shape) > 0, refusal + "a 0-d tensor has no dimension to resize; unsqueeze it")
    *others, last = layout.strides_of(input)
    is_empty = input.numel() == 0
    require((last == 1) | (shape[-1] == 1) | is_empty, refusal + "the last stride is {}; call contiguous() first", last)
    if new > old:
        require(shape[-1] * old % new == 0, refusal + f"the last size {{}} is not divisible by {new // old}", shape[-1])
        misaligned = refusal + f"its strides or its offset are not divisible by {new // old}; clone() it first"
        for size, stride in zip(shape, others):
            require((stride * old % new == 0) | (size == 1) | is_empty, misaligned)
        # A program reads its inputs element by element, so where they start does not matter to it.
        base, offset = _base_and_offset(current(input))
        if base._storage.place is None:
            require(((_offset_of_base(base) + offset) % new == 0) | is_empty, misaligned)
    return _retyped(input.detach(), dtype)


def _as_vector(tensor: Tensor) -> Tensor | None:
    """A view of the elements in the order of their addresses, if they fill their memory without gaps."""
    if not layout.is_contiguous(tensor):
        strides = [example(stride) or 0 for stride in layout.strides_of(tensor)]
        tensor = views.permute(tensor, axes=views.sorting_order([-stride for stride in strides]))
        if not layout.is_contiguous(tensor):
            return None
    return views.reshape(tensor, shape=(tensor.numel(),))


def _memory_around(op: str, input: Tensor, start: int, span: int) -> tuple[Tensor, int]:
    """A vector with the `span` elements from `start` elements after the first of `input`, and where it has them."""
    base, offset = _base_and_offset(input, tracked_only=input.requires_grad)
    place, width = base._storage.place, input.dtype.itemsize
    if place is not None:
        place.use()
    if prove(start >= 0) and prove(start + span <= input.numel()) and (vector := _as_vector(input)) is not None:
        return vector, start
    first, is_tracked = offset // width + start, base is root_of(input)
    fits = ((first >= 0) & (first + span <= base.nbytes // width)) | (span == 0)
    is_whole = not is_array(base._data) and place is None and base._view is None
    template = op + ": {} elements from offset {} are out of bounds for a memory of {} elements"
    if is_whole:
        require(fits, template, span, first, base.nbytes // width)
    if (is_whole or fits) and (vector := _as_vector(base)) is not None:
        vector = vector if is_tracked else vector.detach()
        if base.dtype.itemsize < width:
            vector = vector[: base.nbytes // width * width // base.dtype.itemsize]
        return _retyped(vector, input.dtype), first
    if not is_array(base._data):
        raise DataDependentError(f"{op}: this reaches outside an argument or a leaf; pass the whole tensor")
    block, first = memory.block_of(base), first + memory.offset_in_block(base) // width
    count = block.size // width
    require(first >= 0 and first + span <= count, template, span, first, count)
    if input.requires_grad:
        raise NotImplementedError(
            f"{op}: no gradient can flow to memory outside the leaf of shape {shown(base.shape)}; detach() it"
        )
    return from_array(memory.laid_over(block, 0, (count,), input.dtype.numpy), base._storage), first


def _layout(op: str, size: Sequence[int], stride: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The checked shape and strides, and how many elements of memory they span."""
    shape, strides = shape_of(op, (size,)), sizes_of((stride,))
    require(len(shape) == len(strides), op + ": the size {} and the strides {} differ in length", shape, strides)
    span, is_filled = 1, 1
    for length, step in zip(shape, strides):
        require(step >= 0, op + ": the strides {} must not be negative; use flip() to reverse", strides)
        is_modest = (length <= 1) | (step <= _LONGEST_SPAN // sym_max(length, 1))
        require(is_modest, op + ": the size {} with strides {} is out of bounds for any memory", shape, strides)
        span, is_filled = span + sym_max(length - 1, 0) * step, is_filled * sym_min(length, 1)
    return shape, strides, span * is_filled


def _strided(vector: Tensor, shape: Sequence[int], strides: Sequence[int], first: int) -> Tensor:
    return views.affine(vector, shape=tuple(shape), origin=(first,), steps=tuple((step,) for step in strides))


def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """A view of the memory of `input` under any shape and strides. By default it starts where `input` does."""
    input, start = _dense("as_strided", input), 0
    shape, strides, span = _layout("as_strided", size, stride)
    if storage_offset is not None:
        offset = size_of(storage_offset)
        require(offset >= 0, "as_strided: the offset must not be negative, but is {}", offset)
        start = offset - _byte_offset(input) // input.dtype.itemsize
    vector, first = _memory_around("as_strided", input, start, span)
    return _strided(vector, shape, strides, first)


def as_strided_(self: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """The in-place form of `as_strided`."""
    return become("as_strided_", self, lambda former: as_strided(former, size, stride, storage_offset))


def as_strided_copy(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """Like `as_strided`, but in new memory."""
    return copy(as_strided(input, size, stride, storage_offset))


def as_strided_scatter(
    input: Tensor, src: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """A copy of `input` in which what `as_strided` shows is `src`."""
    op = "as_strided_scatter"
    input, (shape, strides, span) = _dense(op, input), _layout(op, size, stride)
    require_shape(expect_tensor(op, src, "src").shape, shape, op + ": src has shape {}, but its place has shape {}")
    start = 0 if storage_offset is None else size_of(storage_offset) - _byte_offset(input) // input.dtype.itemsize
    _memory_around(op, input, start, span)
    # The copy has the gaps and the order that `input` has in memory, and room on both sides for the part.
    own, lead = _layout(op, input.shape, layout.strides_of(input)), sym_max(-start, 0)
    room = full(shape=(lead + sym_max(own[2], start + span),), value=0, dtype=input.dtype)
    for value, steps, first in ((input, own[1], lead), (src, strides, lead + start)):
        positions = _strided(iota(length=room.shape[0]), value.shape, steps, first)
        room = scatter(room, convert(value, input.dtype), positions, combiner="replace")
    return copy(_strided(room, *own[:2], lead))


def empty_strided(
    size: Sequence[int],
    stride: Sequence[int],
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`empty` with these strides."""
    shape, strides, span = _layout("empty_strided", size, stride)
    return _strided(empty(span, dtype=dtype, device=device), shape, strides, 0).requires_grad_(requires_grad)


def new_empty_strided(
    self: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`empty_strided` with this tensor's dtype."""
    return empty_strided(size, stride, dtype=dtype or self.dtype, device=device, requires_grad=requires_grad)


def empty_permuted(
    size: Sequence[int],
    physical_layout: Sequence[int],
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`empty`, whose dimensions lie in memory in the order `physical_layout`, from the outermost in."""
    shape = shape_of("empty_permuted", (size,))
    if sorted(physical_layout) != list(range(len(shape))):
        raise RuntimeError(f"empty_permuted: {physical_layout} is not an order of the {len(shape)} dimensions")
    stored = empty([shape[axis] for axis in physical_layout], dtype=dtype, device=device)
    return views.permute(stored, axes=views.sorting_order(physical_layout)).requires_grad_(requires_grad)
