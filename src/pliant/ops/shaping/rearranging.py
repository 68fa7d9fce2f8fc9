"""Moving, reversing, repeating and broadcasting dimensions."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.tensor import Size, Tensor
from pliant.ops.arguments import (
    axes_of,
    axis_of,
    expect_tensor,
    given_sizes,
    listed,
    shape_of,
    size_of,
    sizes_of,
    tensors_of,
)
from pliant.ops.promotion import broadcast_into, broadcast_shape
from pliant.ops.shaping.joining import cat
from pliant.ops.shaping.shapes import expand, part, reshape, transpose, view_under
from pliant.ops.types import Sizes
from pliant.primitives import views as primitive
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import conjugate, copy
from pliant.primitives.sized import is_jagged
from pliant.primitives.views import replaced
from pliant.sizes import is_batch, prove, require, shown, sym_max

__all__ = [
    "adjoint",
    "broadcast_shapes",
    "broadcast_tensors",
    "broadcast_to",
    "diff",
    "flip",
    "fliplr",
    "flipud",
    "meshgrid",
    "movedim",
    "ravel",
    "roll",
    "swapaxes",
    "tile",
]


def unit_steps(rank: int) -> tuple[tuple[int, ...], ...]:
    """The `steps` of the affine view that changes nothing."""
    return tuple(replaced((0,) * rank, axis, 1) for axis in range(rank))


def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """A view in which the dimensions `source` stand at `destination`. The others keep their order."""
    rank = expect_tensor("movedim", input).ndim
    sources, destinations = ([axis_of("movedim", dim, rank) for dim in listed(dims)] for dims in (source, destination))
    if not len(sources) == len(destinations) == len(set(sources)) == len(set(destinations)):
        raise RuntimeError(
            f"movedim: source {source} and destination {destination} must name equally many dimensions, each once"
        )
    moved = dict(zip(destinations, sources))
    others = (axis for axis in range(rank) if axis not in sources)
    return primitive.permute(input, axes=tuple(moved[axis] if axis in moved else next(others) for axis in range(rank)))


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`, under NumPy's name."""
    return transpose(input, axis0, axis1)


def _reversed_dimensions(self: Tensor) -> Tensor:
    """A view with the dimensions in reverse order."""
    return primitive.permute(self, axes=tuple(reversed(range(self.ndim))))


def _transposed_matrices(self: Tensor) -> Tensor:
    """A view with the last two dimensions exchanged."""
    if self.ndim == 1:
        raise RuntimeError(f"mT, mH: expected a matrix or a batch of them, not shape {shown(self.shape)}; unsqueeze it")
    return transpose(self, -2 if self.ndim else -1, -1)


def adjoint(input: Tensor) -> Tensor:
    """The conjugate transpose of each matrix in a batch."""
    return conjugate(_transposed_matrices(expect_tensor("adjoint", input)))


def _adjoint_of_matrix(self: Tensor) -> Tensor:
    """The conjugate transpose of a matrix."""
    if self.ndim not in (0, 2):
        raise RuntimeError(f"H: expected a matrix, not shape {shown(self.shape)}; use mH for a batch of matrices")
    return adjoint(self)


T = property(_reversed_dimensions)
mT = property(_transposed_matrices)
H = property(_adjoint_of_matrix)
mH = property(adjoint)


def ravel(input: Tensor) -> Tensor:
    """The elements as a contiguous vector."""
    return reshape(input, (expect_tensor("ravel", input).shape.numel(),)).contiguous()


def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """`reshape` to the shape of `other`."""
    return reshape(self, expect_tensor("reshape_as", other, "other").shape)


def view_as(self: Tensor, other: Tensor) -> Tensor:
    """`view` under the shape of `other`."""
    return view_under(self, expect_tensor("view_as", other, "other").shape)


def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """`expand` to the shape of `other`."""
    return expand(self, expect_tensor("expand_as", other, "other").shape)


def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """A view of `input` expanded to `size`."""
    return expand(expect_tensor("broadcast_to", input), size)


def broadcast_shapes(*shapes: Sizes) -> Size:
    """The shape to which tensors of all these shapes broadcast."""
    return Size(broadcast_shape("broadcast_shapes", (), *(shape_of("broadcast_shapes", (shape,)) for shape in shapes)))


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors, all expanded to one shape."""
    op = "broadcast_tensors"
    given = tensors_of(op, tensors)
    shape = broadcast_shape(op, (), *(tensor.shape for tensor in given))
    return tuple(broadcast_into(op, tensor, shape) for tensor in given)


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str | None = None) -> tuple[Tensor, ...]:
    """Views of the vectors, each spread over their grid. With `indexing="xy"` the first runs along the columns."""
    vectors = tensors_of("meshgrid", tensors)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f"meshgrid: indexing must be 'ij' or 'xy', not {indexing!r}")
    if not vectors or any(vector.ndim > 1 or vector.dtype is not vectors[0].dtype for vector in vectors):
        found = [(shown(vector.shape), vector.dtype) for vector in vectors]
        raise RuntimeError(f"meshgrid: expected one or more 0-d or 1-d tensors of one dtype, but got {found}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = tuple(vectors[axis].shape.numel() for axis in axes)
    lines = (primitive.reshape(x, shape=replaced((1,) * len(axes), a, shape[a])) for x, a in zip(vectors, axes))
    return tuple(primitive.expand(line, shape=shape) for line in lines)


def flip(input: Tensor, *dims: Sizes) -> Tensor:
    """A copy with the order of the entries along `dims` reversed."""
    dims = given_sizes("flip", dims)
    rank, shape = expect_tensor("flip", input).ndim, tuple(input.shape)
    axes = axes_of("flip", dims, rank) if dims else ()
    if not axes:
        return copy(input)
    origin = tuple(size - 1 if axis in axes else 0 for axis, size in enumerate(shape))
    steps = tuple(replaced((0,) * rank, axis, -1 if axis in axes else 1) for axis in range(rank))
    return copy(primitive.affine(input, shape=shape, origin=origin, steps=steps))


def _flip_one(op: str, input: Tensor, axis: int) -> Tensor:
    if expect_tensor(op, input).ndim <= axis:
        raise RuntimeError(f"{op}: expected at least {axis + 1} dimensions, but got shape {shown(input.shape)}")
    return flip(input, axis)


def flipud(input: Tensor) -> Tensor:
    """A copy with the rows reversed."""
    return _flip_one("flipud", input, 0)


def fliplr(input: Tensor) -> Tensor:
    """A copy with the columns reversed."""
    return _flip_one("fliplr", input, 1)


def roll(input: Tensor, shifts: Sizes, dims: int | Sequence[int] | None = None) -> Tensor:
    """A copy with the entries along `dims` moved by `shifts`, wrapping around. Without `dims` it moves flattened."""
    shape, amounts = tuple(expect_tensor("roll", input).shape), sizes_of((shifts,))
    dims = () if dims is None else listed(dims)
    if len(amounts) != max(len(dims), 1):
        raise RuntimeError(f"roll: expected one shift for each dimension, but got shifts {shifts} and dims {dims}")
    if not dims:
        return primitive.reshape(roll(primitive.reshape(input, shape=(input.shape.numel(),)), amounts, 0), shape=shape)
    if not shape:
        raise IndexError(f"roll: dimension {dims} was given, but the tensor has no dimensions")
    for amount, dim in zip(amounts, dims):
        axis = axis_of("roll", dim, len(shape))
        size = shape[axis]
        wrapped = amount % sym_max(size, 1)
        pieces = part(input, axis, size - wrapped, wrapped), part(input, axis, 0, size - wrapped)
        input = primitive.concatenate(*pieces, axis=axis)
    return input


def _repeated(op: str, input: Tensor, counts: tuple[int, ...]) -> Tensor:
    shape = (1,) * (len(counts) - input.ndim) + tuple(input.shape)
    for count in counts:
        require(count >= 0, op + ": the numbers of repeats {} must not be negative", counts)
    for axis, size in enumerate(shape):
        if is_jagged(size) and not prove(counts[axis] == 1):
            # One gather, where an expansion and a merge of the jagged dimension would take two.
            entries = iota(length=counts[axis] * size) % sym_max(size, 1)
            return _repeated(op, input.index_select(axis - len(shape), entries), replaced(counts, axis, 1))
    # Each repeated dimension gets a new one before it, along which the input is expanded.
    groups = [
        (size,) if prove(count == 1) and not is_batch(count) else (count, size) for count, size in zip(counts, shape)
    ]
    spaced = primitive.reshape(input, shape=tuple(n for group in groups for n in (1, group[-1])[-len(group) :]))
    copies = copy(primitive.expand(spaced, shape=tuple(itertools.chain(*groups))))
    return primitive.reshape(copies, shape=tuple(count * size for count, size in zip(counts, shape)))


def repeat(self: Tensor, *repeats: Sizes) -> Tensor:
    """Whole copies of this tensor side by side: so many along each dimension, new leading ones included."""
    counts = given_sizes("repeat", repeats)
    if len(counts) < self.ndim:
        raise RuntimeError(
            f"repeat: got {len(counts)} numbers for {self.ndim} dimensions; give one for each, or use tile()"
        )
    return _repeated("repeat", self, counts)


def tile(input: Tensor, *dims: Sizes) -> Tensor:
    """Like `repeat`, but leading dimensions for which no number is given stay as they are."""
    counts = given_sizes("tile", dims)
    return _repeated("tile", input, (1,) * (expect_tensor("tile", input).ndim - len(counts)) + counts)


def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of the windows of `size` entries along `dimension`, `step` apart. A new last dimension runs over each."""
    axis, size, step = axis_of("unfold", dimension, self.ndim), size_of(size), size_of(step)
    length = self.shape[axis] if self.ndim else 1
    template = "unfold: a window of size {} does not fit in dimension {} of size {}"
    require((size >= 0) & (size <= length), template, size, axis, length)
    require(step > 0, "unfold: the step must be greater than 0, not {}", step)
    if not self.ndim:
        return part(primitive.reshape(self, shape=(1,)), 0, 0, size)
    steps, origin = unit_steps(self.ndim), (0,) * self.ndim
    return primitive.affine(
        self,
        shape=(*replaced(tuple(self.shape), axis, (length - size) // step + 1), size),
        origin=origin,
        steps=(*replaced(steps, axis, replaced(origin, axis, step)), steps[axis]),
    )


def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """The differences between neighbours along `dim`, taken `n` times. Booleans give whether they differ."""
    if not expect_tensor("diff", input).ndim or n < 0:
        raise RuntimeError(f"diff: expected a dimension and n >= 0, but got shape {shown(input.shape)} and n={n}")
    axis = axis_of("diff", dim, input.ndim)
    if n == 0:
        return copy(input)
    if prepend is not None or append is not None:
        input = cat([piece for piece in (prepend, input, append) if piece is not None], axis)
    combine = operator.xor if input.dtype is dtypes.bool else operator.sub
    for _ in range(n):
        size = input.shape[axis]
        length = sym_max(size - 1, 0)
        input = combine(part(input, axis, size - length, length), part(input, axis, 0, length))
    return input
