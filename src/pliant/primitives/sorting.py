"""Putting elements in order, and finding places in that order. NaN counts as the largest value."""

from __future__ import annotations

import numpy as np

from pliant import scalar
from pliant.core import dtypes
from pliant.core.contract import FLAG, REAL_KINDS, SIZE, Conditions, Signature, have_ranks, spreads_to
from pliant.core.primitive import Index, Operand, Primitive, TensorType
from pliant.primitives.elementwise import broadcast_element
from pliant.scalar import Element, Scalar
from pliant.sizes.expression import Extent


class Argsort(Primitive):
    """For each row of a real matrix, the positions of its first `count` elements in sorted order.

    The sort is stable in both directions: equal elements keep their order.
    """

    signature = Signature("T", REAL_KINDS, count=SIZE, descending=FLAG)
    jagged_rule = "argsort"
    is_differentiable = False

    def requires(self, rows: TensorType, *, count: Extent, descending: bool) -> Conditions:
        yield have_ranks([rows], 2)
        yield rows.shape[1] - count

    def infer(self, rows: TensorType, *, count: Extent, descending: bool) -> TensorType:
        return TensorType((rows.shape[0], count), dtypes.int64)

    def evaluate(self, rows: np.ndarray, *, count: int, descending: bool) -> np.ndarray:
        keys = _ordered_integers(rows)
        keys = ~keys if descending else keys
        length = rows.shape[1]
        if keys.itemsize == 8 or length >= 2**32:
            return np.argsort(keys, axis=1, kind="stable")[:, :count].astype(np.int64, copy=False)
        # With its position in the low bits every key is distinct, so NumPy's much faster unstable sorts will do.
        tagged = keys.astype(np.int64)
        tagged <<= 32
        tagged |= np.arange(length)
        if 0 < count < length:
            tagged.partition(count - 1, axis=1)
        return np.sort(tagged[:, :count], axis=1) & 0xFFFFFFFF


def _ordered_integers(values: np.ndarray) -> np.ndarray:
    """Integers that compare as `values` do, with the two zeros equal and every NaN largest."""
    if values.dtype.kind != "f":
        return values
    bits = values.view(f"i{values.itemsize}")
    largest = np.iinfo(bits.dtype).max
    keys = (bits & largest) * np.sign(bits)
    keys[np.isnan(values)] = largest
    return keys


class ArgsortRows(Primitive):
    """The stable order of the rows of a real matrix, which compare as words do in a dictionary."""

    signature = Signature("T", REAL_KINDS)
    is_differentiable = False

    def requires(self, rows: TensorType) -> Conditions:
        yield have_ranks([rows], 2)

    def infer(self, rows: TensorType) -> TensorType:
        return TensorType(rows.shape[:1], dtypes.int64)

    def evaluate(self, rows: np.ndarray) -> np.ndarray:
        order = np.lexsort(rows.T[::-1]) if rows.size else np.arange(len(rows))
        return order.astype(np.int64, copy=False)


class SearchSorted(Primitive):
    """For each of `values`, how many elements of its sorted row are smaller, or with `right` no larger.

    Both are matrices of one dtype. `rows` has as many rows as `values`, or the literal 1. NaN goes after everything.
    """

    signature = Signature("TT", REAL_KINDS, right=FLAG)
    jagged_rule = "search_sorted"
    is_differentiable = False

    def requires(self, rows: TensorType, values: TensorType, *, right: bool) -> Conditions:
        yield have_ranks([rows, values], 2, 2)
        yield from spreads_to(rows.shape[:1], values.shape[:1])

    def infer(self, rows: TensorType, values: TensorType, *, right: bool) -> TensorType:
        return TensorType(values.shape, dtypes.int64)

    def evaluate(self, rows: np.ndarray, values: np.ndarray, *, right: bool) -> np.ndarray:
        length = rows.shape[1]
        if len(rows) == 1:
            counts = np.searchsorted(rows[0], values, "right" if right else "left").astype(np.int64, copy=False)
        else:
            # NumPy searches one row at a time, so all rows bisect together here, one bit of the answer in each step.
            counts = np.zeros(values.shape, np.int64)
            for bit in reversed(range(length.bit_length())):
                candidates = np.minimum(counts + (1 << bit), length)
                probed = np.take_along_axis(rows, candidates - 1, 1)
                counts = np.where(probed <= values if right else probed < values, candidates, counts)
        return np.where(np.isnan(values), length, counts) if values.dtype.kind == "f" else counts

    def element(self, index: Index, rows: Operand, values: Operand, *, right: bool) -> Element:
        value = values[index]

        def is_beyond(position: Extent) -> Scalar:
            probed = broadcast_element(rows, (index[0], position))
            is_before = probed <= value if right else probed < value
            return ~is_before & value.equals(value) if values.dtype.is_inexact else ~is_before

        return scalar.search(0, rows.shape[1], is_beyond)


argsort = Argsort("argsort")
argsort_rows = ArgsortRows("argsort_rows")
search_sorted = SearchSorted("search_sorted")
