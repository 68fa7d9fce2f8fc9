"""Take the padding out of a model's arguments, and put it back into whatever leaves the call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pliant
from pliant import jagged
from pliant.core.tensor import Tensor
from pliant.jagged.levels import Level
from pliant.jagged.tensor import JaggedTensor
from pliant.primitives.checks import ensure
from pliant.sizes import prove, require, require_equal


class Padding(NamedTuple):
    """Where the rows lay in a padded batch."""

    is_real: Tensor
    # The mask as the model gets it: jagged, and all ones.
    ones: JaggedTensor


def take_out(mask: Tensor | None, sequences: Mapping[str, Tensor]) -> list[Tensor]:
    """Stands for `unpadded` in followed code. Its model also notes the padding, for the results."""
    raise NotImplementedError("without_padding: this runs only as part of a compiled call")


def unpadded(mask: Tensor | None, sequences: Mapping[str, Tensor]) -> tuple[list[Tensor], Padding]:
    """The real positions of each of `sequences`, as jagged tensors with the same rows."""
    for name, sequence in sequences.items():
        if not isinstance(sequence, Tensor) or sequence.ndim < 2:
            raise ValueError(f"without_padding: {name} must be a tensor of shape (batch, length, ...)")
    if mask is None:
        mask = pliant.ones(next(iter(sequences.values())).shape[:2], dtype=pliant.int64)
    template = "without_padding: the mask must hold only 0 and 1, but has {}"
    ensure((mask == 0) | (mask == 1), template, mask, error=ValueError)
    is_real, (batch, width) = mask != 0, mask.shape
    rows, columns = is_real.nonzero(as_tuple=True)
    ones = jagged.from_lengths(mask.new_ones(rows.shape), is_real.sum(1))
    assert isinstance(ones, JaggedTensor)
    taken = []
    for name, sequence in sequences.items():
        template = f"without_padding: {name} has shape {{}}, which does not fit a mask of shape {{}}"
        shapes, count = (tuple(sequence.shape), tuple(mask.shape)), sequence.shape[0]
        require_equal(sequence.shape[1], width, template, *shapes, error=ValueError)
        # Positions may be given once for all rows.
        is_shared = name.endswith("position_ids") and not prove(count == batch)
        require((count == batch) | (count == 1) if is_shared else count == batch, template, *shapes, error=ValueError)
        taken.append(ones._rewrap(sequence[rows.clamp(max=count - 1) if is_shared else rows, columns]))
    return taken, Padding(is_real, ones)


def _padding_of(level: Level, paddings: Sequence[Padding]) -> Padding:
    """The padding that a jagged dimension had, which has to have the lengths of its rows still."""
    for padding in paddings:
        if level.origin is padding.ones._packing.level:
            return padding
    # A reshape may have made the level anew.
    alike = (each for each in paddings if prove(level.origin.total() == each.ones._packing.level.total()))
    padding, lengths = next(alike, paddings[-1]), level.origin.lengths()
    if level.origin.depth != 1:
        raise NotImplementedError("a result has rows inside its rows, which no mask gives places to")
    given = padding.ones._packing.level.lengths()
    template = "a result has {} positions in a row of {} tokens, so the mask does not say where they belong"
    ensure(lengths == given, template, lengths, given, error=NotImplementedError)
    return padding


def padded(tensor: Tensor, paddings: Sequence[Padding]) -> Tensor:
    """A jagged tensor with each entry where its token was, and zeros elsewhere."""
    assert isinstance(tensor, JaggedTensor)
    level, (batch, *axes) = tensor._packing
    if batch is None or None in axes:
        raise NotImplementedError(f"a tensor of shape {tuple(tensor.shape)}, which has no batch, outlives the call")
    levels = dict(zip(axes, level.chain[1:]))
    masks = {axis: _padding_of(each, paddings).is_real for axis, each in levels.items() if each.width is None}
    dense = tensor.to_padded(0, [masks[x].shape[1] if x in masks else levels[x].width for x in sorted(axes)])
    for axis, is_real in masks.items():
        # In a row that has any padding, the last position now holds zeros.
        sources = (is_real.cumsum(1) - 1).where(is_real, is_real.shape[1] - 1)
        rows = pliant.arange(is_real.shape[0])[:, None]
        dense = dense.movedim((batch, axis), (0, 1))[rows, sources].movedim((0, 1), (batch, axis))
    return dense.contiguous()
