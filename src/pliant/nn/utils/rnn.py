"""Padding and packing, as PyTorch's recurrent models do them.

A `PackedSequence` is a jagged tensor with time outermost: step `t` holds one entry of each sequence that is still
running, the longest first. Everything here goes through the usual jagged tensor, of shape `(B, j, ...)`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from pliant import jagged
from pliant.core import dtypes
from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.nn.functional.operands import expect_choice
from pliant.ops.arguments import expect_tensor, size_of
from pliant.ops.making.creation import arange, as_tensor
from pliant.primitives.checks import ensure
from pliant.primitives.indexing import gather
from pliant.sizes import require, require_equal

__all__ = [
    "PackedSequence",
    "invert_permutation",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


class _Fields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


def _converter(name: str) -> Callable[..., PackedSequence]:
    def method(self: PackedSequence, *args: object, **kwargs: object) -> PackedSequence:
        data = getattr(self.data, name)(*args, **kwargs)
        return self if data is self.data else self._replace(data=data)

    method.__doc__ = f"These sequences, with `{name}` applied to their data."
    return method


class PackedSequence(_Fields):
    """Sequences of different lengths, one time step after another. `batch_sizes` counts the entries of each step."""

    __slots__ = ()

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor | None = None,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> PackedSequence:
        if batch_sizes is None:
            data, batch_sizes = data
        if unsorted_indices is None:
            unsorted_indices = invert_permutation(sorted_indices)
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    to, cpu, cuda, pin_memory = map(_converter, ("to", "cpu", "cuda", "pin_memory"))
    half, float, double = map(_converter, ("half", "float", "double"))
    byte, char, short, int, long = map(_converter, ("byte", "char", "short", "int", "long"))
    is_cuda = False

    def to_jagged(self) -> Tensor:
        """A copy of shape `(B, j, ...)`, with the sequences in their original order."""
        counts = expect_tensor("PackedSequence", self.batch_sizes, "batch_sizes")
        steps: Any = jagged.from_lengths(self.data, counts)
        template = "PackedSequence: batch_sizes must never increase, but {} is followed by {}"
        ensure(counts[:-1] >= counts[1:], template, counts[:-1], counts[1:])
        batch, ranks = counts.amax(initial=0), self.unsorted_indices
        if ranks is None:
            ranks = arange(read_number(batch, 0))
        else:
            count = ranks.shape[0]
            template = "PackedSequence: the indices must be an ordering of the {} sequences"
            ensure((ranks.sort().values == arange(count)) & (batch == count), template, batch)
        rows = jagged.from_lengths(self.data, (counts > ranks.unsqueeze(1)).sum(1))
        sources = gather(steps.offsets(), _places(rows)) + gather(ranks, _owners(rows))
        return rows._rewrap(gather(self.data, sources))


def _owners(x: Any) -> Tensor:
    """For each entry of a jagged tensor, the number of its row."""
    return x._packing.level.positions(0)


def _places(x: Any) -> Tensor:
    """For each entry of a jagged tensor, its position in its row."""
    return x._packing.level.positions(1)


def repacked(rows: Any, like: PackedSequence) -> PackedSequence:
    """The inverse of `like.to_jagged()`, for a jagged tensor with the same lengths."""
    steps, order = jagged.from_lengths(rows.values(), like.batch_sizes), like.unsorted_indices
    sequences = _places(steps) if order is None else gather(order.argsort(), _places(steps))
    return like._replace(data=gather(rows.values(), gather(rows.offsets(), sequences) + _owners(steps)))


def _packed(op: str, rows: Any, enforce_sorted: bool) -> PackedSequence:
    lengths = rows.lengths()
    require(lengths.shape[0] > 0, op + ": cannot pack a batch of no sequences")
    ensure(lengths > 0, op + ": every length must be greater than 0, but one is {}", lengths)
    order = None
    if enforce_sorted:
        template = op + ": the length {} is followed by {}; sort them in decreasing order or pass enforce_sorted=False"
        ensure(lengths[:-1] >= lengths[1:], template, lengths[:-1], lengths[1:])
    else:
        order = lengths.argsort(descending=True, stable=True)
    steps = arange(read_number(lengths.amax(), 1))
    return repacked(rows, PackedSequence(rows.values(), (lengths > steps.unsqueeze(1)).sum(1), order))


def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    """The ordering that undoes `permutation`."""
    return None if permutation is None else permutation.argsort()


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack the first `lengths[b]` entries of each sequence of a `(T, B, ...)` tensor, or a `(B, T, ...)` one."""
    op = "pack_padded_sequence"
    lengths = as_tensor(lengths, dtypes.int64)
    if expect_tensor(op, input).ndim < 2 or lengths.ndim != 1:
        shapes = f"{tuple(input.shape)} and {tuple(lengths.shape)}"
        raise RuntimeError(f"{op}: expected a batch of sequences and a vector of lengths, but got shapes {shapes}")
    padded = input if batch_first else input.transpose(0, 1)
    count, (batch, time) = lengths.shape[0], padded.shape[:2]
    require_equal(count, batch, op + ": got {} lengths for {} sequences; check batch_first", count, batch)
    template = op + ": the length {} is not between 1 and the padded length {}"
    ensure((lengths > 0) & (lengths <= time), template, lengths, values=(time,))
    return _packed(op, jagged.from_padded(padded, lengths), enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The inverse of `pack_padded_sequence`: the padded batch, and the lengths."""
    time = longest = sequence.batch_sizes.shape[0]
    if total_length is not None:
        time = size_of(total_length)
        template = "pad_packed_sequence: total_length is {}, but the longest sequence has {} entries"
        require(time >= longest, template, time, longest, error=ValueError)
    rows: Any = sequence.to_jagged()
    return _arranged(rows.to_padded(padding_value, time), batch_first), rows.lengths()


def _arranged(padded: Tensor, batch_first: bool) -> Tensor:
    return padded if batch_first else padded.transpose(0, 1).clone()


def _rows_of(op: str, sequences: Iterable[Tensor]) -> Any:
    if isinstance(sequences, Tensor) and sequences._is_wrapper:
        return sequences
    listed = [expect_tensor(op, sequence, "sequences") for sequence in sequences]
    if not listed:
        raise RuntimeError(f"{op}: received an empty list of sequences")
    try:
        return jagged.from_list(listed, dtype=listed[0].dtype)
    except ValueError as error:
        raise RuntimeError(str(error).replace("from_list", op)) from None


def pad_sequence(
    sequences: Iterable[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Stack sequences, or the rows of a jagged tensor, padding each to the longest."""
    expect_choice("pad_sequence", "padding_side", padding_side, ("left", "right"), RuntimeError)
    rows = _rows_of("pad_sequence", sequences)
    if padding_side == "left":
        return _arranged(rows.flip(1).to_padded(padding_value).flip(1), batch_first)
    return _arranged(rows.to_padded(padding_value), batch_first)


def unpad_sequence(padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False) -> list[Tensor]:
    """The inverse of `pad_sequence`."""
    padded = padded_sequences if batch_first else padded_sequences.transpose(0, 1)
    return list(jagged.from_padded(padded, lengths).unbind())


def pack_sequence(sequences: Iterable[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack sequences, or the rows of a jagged tensor."""
    return _packed("pack_sequence", _rows_of("pack_sequence", sequences), enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The inverse of `pack_sequence`."""
    return list(packed_sequences.to_jagged().unbind())
