"""Inputs that share memory, when a program writes to one of them.

Each stays an input of its own, with its own history. After a write to one, the others take over the elements that
they share with it. Which elements those are is worked out on each call and passed in, so one program serves every
way in which two tensors can overlap.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from pliant.autograd.mutation import root_of, write
from pliant.capture.boundary.overlap import overlap
from pliant.core.arrays import Array, address_of
from pliant.core.tensor import Tensor
from pliant.primitives.creation import full
from pliant.primitives.views import concatenate


def _addresses(array: Array) -> np.ndarray:
    addresses = np.array(address_of(array), np.int64)
    for size, stride in zip(array.shape, array.strides):
        addresses = addresses[..., None] + np.arange(size) * stride
    return addresses


def shared_positions(written: Array, other: Array) -> np.ndarray:
    """For each element of `other`, its row-major position in `written`, or `written.size` if it is not there."""
    if not written.size:
        return np.zeros(other.shape, np.int64)
    known, wanted = _addresses(written).ravel(), _addresses(other)
    order = np.argsort(known, kind="stable")
    nearest = order[np.searchsorted(known, wanted, sorter=order).clip(max=written.size - 1)]
    return np.asarray(np.where(known[nearest] == wanted, nearest, written.size), np.int64, order="C")


def share_whole_elements(left: Array, right: Array) -> bool:
    """Whether two arrays read whatever memory they share in the same way."""
    distance = address_of(left) - address_of(right)
    return left.dtype == right.dtype and distance % left.itemsize == 0


def share_history(left: Tensor, right: Tensor) -> bool:
    """Whether gradients see a write to one tensor in the other."""
    return root_of(left) is root_of(right)


def overlap_only_as_known(
    arrays: Sequence[Array], written: Collection[int], pairs: Collection[tuple[int, int]]
) -> bool:
    """Whether the arrays at the positions in `written` overlap no others than `pairs` allows."""
    return all(
        share_whole_elements(arrays[first], other) if (first, second) in pairs else not overlap(arrays[first], other)
        for first in written
        for second, other in enumerate(arrays)
        if second != first
    )


def pass_on_write(written: Tensor, other: Tensor, positions: Tensor) -> None:
    """Give `other` the elements that it shares with `written`."""
    elements = concatenate(written.reshape(written.numel()), full(shape=(1,), value=0, dtype=written.dtype), axis=0)
    write(other, other.where(positions == written.numel(), elements[positions]), allow_overlap=True)
