"""Reading and writing at positions that a tensor gives: the `gather`, `scatter` and `index_*` families.

Where an index repeats, a plain write keeps the last value, and a reduction combines them all in order.
"""

from __future__ import annotations

from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.dtypes import computation_dtype
from pliant.core.tensor import Tensor
from pliant.core.types import Number
from pliant.ops.arguments import axis_of, expect_same_dtype, expect_tensor, tensors_of
from pliant.ops.in_place import has_in_place_form, reads_input_once
from pliant.ops.promotion import (
    Operand,
    broadcast_into,
    broadcast_shape,
    refuse_kinds,
)
from pliant.ops.scalars import scalar_tensor_of
from pliant.ops.selecting.indexing import basic_view, checked_index, gather_at, indices_of, scatter_at
from pliant.ops.shaping.shapes import flattened, part, with_dimension
from pliant.primitives import indexing as primitive
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert, copy, floor_divide, where
from pliant.primitives.reductions import identity_of
from pliant.primitives.views import expand, replaced, reshape
from pliant.sizes import prove, require, require_shape, shown

__all__ = [
    "gather",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_reduce",
    "index_select",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "take",
    "take_along_dim",
]

_COMBINERS = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}
_INDEX_DTYPES = (dtypes.int64, dtypes.int32)


def _shaped_like(result: Tensor, model: Tensor) -> Tensor:
    """Undo `with_dimension` if it changed `model`."""
    return result if model.ndim else reshape(result, shape=())


def coordinates_along(index: Tensor, axis: int) -> list[Tensor]:
    """One index tensor for each axis: `index` for `axis`, and for any other the element's own coordinate."""
    ones = (1,) * index.ndim
    return [
        index if position == axis else reshape(iota(length=size), shape=replaced(ones, position, size))
        for position, size in enumerate(index.shape)
    ]


def gather_along(input: Tensor, axis: int, index: Tensor) -> Tensor:
    """`gather` for an int64 index that is known to be in range."""
    return primitive.gather(input, *coordinates_along(index, axis))


def _index(
    op: str, index: Tensor, axis: int, size: int, allow_negative: bool, error: type[Exception] = IndexError
) -> Tensor:
    if expect_tensor(op, index, "index").dtype not in _INDEX_DTYPES:
        template = f"{op}: the index must be int64 or int32, not {index.dtype}; convert it with long()"
        require(index.shape.numel() == 0, template)
        index = convert(index, dtypes.int64)
    return checked_index(op, index, axis, size, allow_negative, error)


def _require_within(op: str, index: Tensor, other: Tensor, name: str, free_axis: int | None) -> bool:
    """Check that `index` is no larger than `other`, but along `free_axis`. False if it is empty and of another rank."""
    shapes = tuple(index.shape), tuple(other.shape)
    is_empty = index.shape.numel() == 0
    if index.ndim != other.ndim:
        require(is_empty, f"{op}: the index {{}} and {name} {{}} must have equally many dimensions", *shapes)
        return False
    template = f"{op}: the index {{}} must be no larger than {name} {{}}"
    template += "" if free_axis is None else f" apart from dimension {free_axis}"
    for axis, (size, limit) in enumerate(zip(*shapes)):
        if axis != free_axis and not prove(size <= limit):
            require((size <= limit) | is_empty, template, *shapes)
    return True


def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """The elements of `input` at `index` along `dim`, and at their own position along the other dimensions."""
    if sparse_grad:
        raise NotImplementedError("gather: sparse_grad=True is not supported; leave it out for a dense gradient")
    axis, source = axis_of("gather", dim, expect_tensor("gather", input).ndim), with_dimension(input)
    positions = with_dimension(_index("gather", index, axis, source.shape[axis], False, RuntimeError))
    if not _require_within("gather", positions, source, "the input", axis):
        return primitive.gather(flattened(input), positions)
    return _shaped_like(gather_along(source, axis, positions), index)


def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at `index` of the flattened input, in the shape of `index`."""
    flat = flattened(expect_tensor("take", input))
    return primitive.gather(flat, _index("take", index, 0, flat.shape[0], True))


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """Like `gather`, but the other dimensions broadcast. Without `dim`, both tensors are flattened."""
    op = "take_along_dim"
    input, indices = expect_tensor(op, input), expect_tensor(op, indices, "indices")
    if dim is None:
        input, indices, dim = flattened(input), flattened(indices), 0
    if input.ndim != indices.ndim:
        raise RuntimeError(
            f"{op}: the input {shown(input.shape)} and the indices {shown(indices.shape)} must have equally many "
            "dimensions; unsqueeze one"
        )
    axis, tensors = axis_of(op, dim, input.ndim), (with_dimension(input), with_dimension(indices))
    shape = broadcast_shape(op, *(replaced(tuple(tensor.shape), axis, 1) for tensor in tensors))
    source, positions = (broadcast_into(op, x, replaced(shape, axis, x.shape[axis])) for x in tensors)
    positions = _index(op, positions, axis, source.shape[axis], True, RuntimeError)
    return _shaped_like(gather_along(source, axis, positions), indices)


def _index_vector(op: str, input: Tensor, dim: int, index: Tensor, allow_negative: bool = False) -> tuple[int, Tensor]:
    """The axis that an `index_*` op works along, and its index as a checked vector."""
    axis = axis_of(op, dim, expect_tensor(op, input).ndim)
    if expect_tensor(op, index, "index").ndim > 1:
        raise IndexError(f"{op}: the index must be a vector, not of shape {shown(index.shape)}; flatten it")
    return axis, with_dimension(_index(op, index, axis, with_dimension(input).shape[axis], allow_negative))


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The entries along `dim` that the vector `index` lists."""
    axis, positions = _index_vector("index_select", input, dim, index)
    if not input.ndim:
        require(positions.shape[0] == 1, "index_select: a 0-d tensor takes one index, not {}", positions.shape[0])
    return _shaped_like(gather_at(with_dimension(input), {axis: positions}), input)


def _combined(
    op: str, base: Tensor, update: Tensor, indices: Sequence[Tensor], reduce: str | None, include_self: bool = True
) -> Tensor:
    """`base` with `update` written at `indices`, or combined in there by the reduction called `reduce`."""
    if reduce is None:
        return primitive.scatter(base, update, *indices, combiner="replace")
    dtype, wide, combiner = base.dtype, computation_dtype(base.dtype), _COMBINERS[reduce]
    if reduce in ("amax", "amin"):
        refuse_kinds(op, dtype, dtypes.COMPLEX)
    base, update = convert(base, wide), convert(update, wide)

    def reset(target: Tensor, value: Number) -> Tensor:
        filler = full(shape=tuple(update.shape), value=value, dtype=target.dtype)
        return target if include_self else primitive.scatter(target, filler, *indices, combiner="replace")

    combine = primitive.scatter if combiner == "add" else primitive.scatter_reduce
    result = combine(reset(base, identity_of(combiner, wide.numpy)), update, *indices, combiner=combiner)
    if reduce == "mean":
        refuse_kinds(op, dtype, dtypes.BOOLEAN)
        own, arriving = (full(shape=tuple(x.shape), value=1, dtype=dtypes.int64) for x in (base, update))
        counts = primitive.scatter(reset(own, 0), arriving, *indices, combiner="add")
        result = result / counts if dtype.is_inexact else floor_divide(convert(result, dtypes.int64), counts)
    return convert(result, dtype)


def _source(op: str, input: Tensor, source: Tensor) -> Tensor:
    return with_dimension(expect_same_dtype(op, input, source, "source"))


def _scattered(
    op: str, input: Tensor, dim: int, index: Tensor, src: Operand, reduce: str | None, include_self: bool = True
) -> Tensor:
    axis, base = axis_of(op, dim, expect_tensor(op, input).ndim), with_dimension(input)
    positions = with_dimension(_index(op, index, axis, base.shape[axis], False, RuntimeError))
    if isinstance(src, Tensor):
        update = _source(op, input, src)
    else:
        update = expand(scalar_tensor_of(op, src, input.dtype), shape=tuple(positions.shape))
    if not (
        _require_within(op, positions, base, "the input", axis) and _require_within(op, positions, update, "src", None)
    ):
        return copy(input)
    if prove(positions.shape.numel() == 0):
        update = primitive.gather(flattened(update), positions)
    for position, size in enumerate(positions.shape):
        if not prove(size == update.shape[position]):
            update = part(update, position, 0, size)
    return _shaped_like(_combined(op, base, update, coordinates_along(positions, axis), reduce, include_self), input)


@has_in_place_form
@reads_input_once
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: str | None = None,
) -> Tensor:
    """A copy of `input` with `src`, a tensor or a number, written where `gather` would read."""
    given = value if src is None else src
    if given is None or (src is not None and value is not None):
        raise TypeError("scatter: expected exactly one of 'src' and 'value'")
    reductions = {None: None, "add": "sum", "multiply": "prod"}
    if reduce not in reductions:
        raise RuntimeError(f"scatter: reduce must be 'add' or 'multiply', not {reduce!r}; scatter_reduce() has more")
    return _scattered("scatter", input, dim, index, given, reductions[reduce])


@has_in_place_form
@reads_input_once
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """A copy of `input` with `src` added where `gather` would read."""
    return _scattered("scatter_add", input, dim, index, expect_tensor("scatter_add", src, "src"), "sum")


def _reduction(op: str, reduce: str) -> str:
    if reduce not in _COMBINERS:
        raise RuntimeError(f"{op}: reduce must be one of {list(_COMBINERS)}, not {reduce!r}")
    return reduce


@has_in_place_form
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Like `scatter_add`, by `sum`, `prod`, `mean`, `amax` or `amin`. `include_self` says if the old value counts."""
    op = "scatter_reduce"
    return _scattered(op, input, dim, index, expect_tensor(op, src, "src"), _reduction(op, reduce), include_self)


def _indexed(
    op: str, input: Tensor, axis: int, positions: Tensor, update: Tensor, reduce: str | None, include_self: bool = True
) -> Tensor:
    base = with_dimension(input)
    expected = replaced(tuple(base.shape), axis, positions.shape[0])
    require_shape(update.shape, expected, op + ": the source has shape {}, but the input and the index call for {}")
    # The leading axes are indexed too, not moved, so that compiled code can update a large cache in place.
    leading = expand(positions, shape=expected[: axis + 1]) if axis else positions
    return _shaped_like(_combined(op, base, update, coordinates_along(leading, axis), reduce, include_self), input)


@has_in_place_form
@reads_input_once
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    """A copy of `input` with `alpha` times each entry of `source` along `dim` added to the entry that `index` names."""
    axis, positions = _index_vector("index_add", input, dim, index)
    update = _source("index_add", input, source)
    if not (type(alpha) is int and alpha == 1):
        update = update * scalar_tensor_of("index_add", alpha, input.dtype)
    return _indexed("index_add", input, axis, positions, update, "sum")


@has_in_place_form
def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Like `index_add`, with the reductions of `scatter_reduce`."""
    op = "index_reduce"
    axis, positions = _index_vector(op, input, dim, index)
    return _indexed(op, input, axis, positions, _source(op, input, source), _reduction(op, reduce), include_self)


@has_in_place_form
@reads_input_once
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A copy of `input` in which the entries along `dim` that `index` names are those of `source`."""
    axis, positions = _index_vector("index_copy", input, dim, index)
    return _indexed("index_copy", input, axis, positions, _source("index_copy", input, source), None)


@has_in_place_form
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """A copy of `input` in which the entries along `dim` that `index` names are all `value`."""
    axis, positions = _index_vector("index_fill", input, dim, index, allow_negative=True)
    filler, base = scalar_tensor_of("index_fill", value, input.dtype), with_dimension(input)
    # Through a mask, so that an entry named twice counts once in the gradient of `value`.
    size = base.shape[axis]
    unnamed = full(shape=(size,), value=False, dtype=dtypes.bool)
    named = full(shape=tuple(positions.shape), value=True, dtype=dtypes.bool)
    mask = primitive.scatter(unnamed, named, positions, combiner="replace")
    return _shaped_like(where(reshape(mask, shape=replaced((1,) * base.ndim, axis, size)), filler, base), input)


@has_in_place_form
@reads_input_once
def index_put(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """A copy of `input` after `input[indices] = values`. With `accumulate` they are added, once for each mention."""
    op = "index_put"
    if not isinstance(indices, tuple | list) or not indices:
        raise TypeError(f"{op}: 'indices' must be a non-empty tuple of tensors, not {indices!r}")
    expect_same_dtype(op, expect_tensor(op, input), values, "values")
    items = [convert(x, dtypes.bool) if x.dtype is dtypes.uint8 else x for x in tensors_of(op, (indices,))]
    wide = computation_dtype(input.dtype) if accumulate else input.dtype
    base, tensors = basic_view(convert(with_dimension(input), wide), items)
    result = scatter_at(
        op, base, indices_of(op, base, tensors), convert(values, wide), "add" if accumulate else "replace"
    )
    # A 0-d mask adds a dimension, as does `with_dimension`.
    return convert(result if result.ndim == input.ndim else reshape(result, shape=tuple(input.shape)), input.dtype)
