"""Between values and padded tensors, and arithmetic between the two."""

from __future__ import annotations

from collections.abc import Sequence

from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.jagged.arguments import as_size, checked_offsets, expect_shape, expect_tensor, integers, offsets_of, widened
from pliant.jagged.construction import MAX_LEVELS
from pliant.jagged.padding import Layout
from pliant.primitives.elementwise import convert
from pliant.primitives.views import reshape, with_rank
from pliant.sizes import require

Offsets = Sequence[Tensor]


def _level_count(op: str, offsets: object) -> int:
    """The number of levels in a list of offsets."""
    if not isinstance(offsets, list | tuple):
        raise TypeError(f"{op}: expected a list of offsets, one for each level, not a {type(offsets).__name__}")
    if not 1 <= len(offsets) <= MAX_LEVELS:
        raise RuntimeError(f"{op}: expected 1 to {MAX_LEVELS} levels of offsets, but got {len(offsets)}")
    return len(offsets)


def _layout(op: str, offsets: Offsets, widths: Sequence[int], total: int | None) -> Layout:
    """A layout from unchecked arguments. Without a `total`, the values end with the last row."""
    if _level_count(op, offsets) != len(widths):
        raise RuntimeError(f"{op}: got {len(widths)} maximum lengths for {len(offsets)} levels; give one for each")
    levels = [checked_offsets(op, offsets[-1], total)]
    for vector in reversed(offsets[:-1]):
        levels.insert(0, checked_offsets(op, vector, levels[0].shape[0] - 1))
    total = read_number(levels[-1][-1], 0) if total is None else total
    return Layout(levels[0].shape[0] - 1, levels, [as_size(op, "a maximum length", width) for width in widths], total)


def _joint_layout(op: str, values: Tensor, offsets: Offsets, dense: Tensor) -> Layout:
    """The layout in which `values` pad to the shape of `dense`."""
    levels = _level_count(op, offsets)
    expect_tensor(op, "the values", values)
    expect_tensor(op, "the dense operand", dense, levels + values.ndim)
    layout = _layout(op, offsets, dense.shape[1 : levels + 1], values.shape[0])
    expect_shape(op, "the dense operand", dense, (*layout.shape, *values.shape[1:]))
    return layout


def _padded(op: str, values: Tensor, offsets: Offsets, widths: Sequence[int], padding: complex) -> Tensor:
    layout = _layout(op, offsets, widths, values.shape[0])
    return reshape(layout.pad(values, padding), shape=(*layout.shape, *values.shape[1:]))


def jagged_to_padded_dense(
    values: Tensor, offsets: Offsets, max_lengths: Sequence[int], padding_value: float = 0.0
) -> Tensor:
    """A tensor of shape `(B, *max_lengths, ...)`, with `padding_value` after each row. A longer row is cut."""
    op = "jagged_to_padded_dense"
    expect_tensor(op, "the values", values)
    if not isinstance(max_lengths, list | tuple):
        raise TypeError(f"{op}: max_lengths must be a list, with an int for each level of offsets")
    return _padded(op, values, offsets, max_lengths, padding_value)


def jagged_2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int) -> Tensor:
    """`jagged_to_padded_dense` for one level of `(total, D)` values, padded with zeros."""
    expect_tensor("jagged_2d_to_dense", "the values", values, 2)
    return _padded("jagged_2d_to_dense", values, [offsets], [max_sequence_length], 0)


def jagged_1d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: int) -> Tensor:
    """`jagged_to_padded_dense` for one level of a vector of values."""
    expect_tensor("jagged_1d_to_dense", "the values", values, 1)
    return _padded("jagged_1d_to_dense", values, [offsets], [max_sequence_length], padding_value)


def _stacked(
    op: str, values: Tensor, lengths: Tensor, bounds: Sequence[int], widths: Sequence[int], padding: complex
) -> list[Tensor]:
    lengths = integers(op, "the lengths", lengths, 2)
    if len(bounds) != len(widths) + 1:
        raise RuntimeError(f"{op}: {len(widths)} keys need {len(widths) + 1} offsets, but there are {len(bounds)}")
    expect_shape(op, "the lengths", lengths, (len(widths), lengths.shape[1]))
    bounds = [as_size(op, "the offset of a key", bound) for bound in bounds]
    results = []
    for key, (start, stop, width) in enumerate(zip(bounds, bounds[1:], widths)):
        template = op + ": key {} has the entries from {} to {}, which is not a range of the {} values"
        require(
            (start <= stop) & (stop <= values.shape[0]), template, key, start, stop, values.shape[0], error=ValueError
        )
        offsets = offsets_of(op, lengths[key], stop - start)
        results.append(_padded(op, values.narrow(0, start, stop - start), [offsets], [width], padding))
    return results


def stacked_jagged_2d_to_dense(
    values: Tensor,
    lengths: Tensor,
    offset_per_key: Sequence[int],
    max_lengths_per_key: Sequence[int],
    padding_value: int = 0,
) -> list[Tensor]:
    """For each key, its part of the `(total, D)` values padded to its own length. `lengths` is `(keys, B)`."""
    op = "stacked_jagged_2d_to_dense"
    expect_tensor(op, "the values", values, 2)
    return _stacked(op, values, lengths, offset_per_key, max_lengths_per_key, padding_value)


def stacked_jagged_1d_to_dense(
    values: Tensor,
    lengths: Tensor,
    offset_per_key: Sequence[int],
    max_lengths_per_key: Sequence[int],
    padding_value: int,
) -> list[Tensor]:
    """`stacked_jagged_2d_to_dense` for a vector of values."""
    op = "stacked_jagged_1d_to_dense"
    expect_tensor(op, "the values", values, 1)
    return _stacked(op, values, lengths, offset_per_key, max_lengths_per_key, padding_value)


def dense_to_jagged(dense: Tensor, x_offsets: Offsets, total_L: int | None = None) -> tuple[Tensor, list[Tensor]]:
    """The values that pad to `dense`, and the offsets. Entries that `dense` has no room for are 0.

    `total_L` is the number of values. It defaults to the last offset.
    """
    op = "dense_to_jagged"
    levels = _level_count(op, x_offsets)
    expect_tensor(op, "the dense operand", dense)
    if dense.ndim <= levels:
        raise RuntimeError(f"{op}: {levels} levels need more than {dense.ndim} dimensions: the batch, and one for each")
    total = None if total_L is None else as_size(op, "total_L", total_L)
    layout = _layout(op, x_offsets, dense.shape[1 : levels + 1], total)
    expect_shape(op, "the dense operand", dense, (*layout.shape, *dense.shape[levels + 1 :]))
    return layout.unpad(dense), list(x_offsets)


def jagged_dense_elementwise_add(x_values: Tensor, x_offsets: Offsets, y: Tensor) -> Tensor:
    """`y` plus `x`, which is padded with zeros, or cut, to the shape of `y`."""
    op = "jagged_dense_elementwise_add"
    layout = _joint_layout(op, x_values, x_offsets, y)
    values, dense = widened(op, x_values, y)
    return reshape(convert(layout.pad(values, fuses=True) + layout.flattened(dense), y.dtype), shape=tuple(y.shape))


def jagged_dense_elementwise_add_jagged_output(
    x_values: Tensor, x_offsets: Offsets, y: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The values of `x + y`, and the offsets. Entries beyond the lengths of `y` are unchanged."""
    op = "jagged_dense_elementwise_add_jagged_output"
    layout = _joint_layout(op, x_values, x_offsets, y)
    values, others = widened(op, x_values, layout.unpad(y, fuses=True))
    return convert(values + others, y.dtype), list(x_offsets)


def jagged_dense_dense_elementwise_add_jagged_output(
    x_values: Tensor, x_offsets: Offsets, y_0: Tensor, y_1: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The values of `x + y_0 + y_1`, and the offsets. Entries beyond the dense lengths are unchanged."""
    op = "jagged_dense_dense_elementwise_add_jagged_output"
    layout = _joint_layout(op, x_values, x_offsets, y_0)
    expect_shape(op, "y_1", y_1, y_0.shape)
    values, first, second = widened(op, x_values, y_0, y_1)
    # With the dense operands added first, their gradient is padded once. Compiled code adds only what is read.
    return convert(values + layout.unpad(first + second, fuses=True), y_0.dtype), list(x_offsets)


def jagged_dense_elementwise_mul(x_values: Tensor, x_offsets: Offsets, y: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The values of `x * y`, and the offsets. Entries beyond the lengths of `y` are 0."""
    op = "jagged_dense_elementwise_mul"
    layout = _joint_layout(op, x_values, x_offsets, y)
    values, factors = widened(op, x_values, layout.unpad(y, fuses=True))
    product = (values * factors).where(with_rank(layout.places >= 0, values.ndim), 0)
    return convert(product, y.dtype), list(x_offsets)
