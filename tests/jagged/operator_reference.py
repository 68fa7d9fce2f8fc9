"""FBGEMM's operators in plain NumPy, one row or one entry at a time."""

import itertools

import numpy as np


def rows_of(offsets, limit=None):
    """The slice of each row, cut to `limit` entries."""
    pairs = itertools.pairwise(offsets.tolist())
    return [slice(start, stop if limit is None else min(stop, start + limit)) for start, stop in pairs]


def places(offsets, widths):
    """Pairs of an index into the padded tensor and the entry that belongs there."""
    found = [((row,), row) for row in range(len(offsets[0]) - 1)]
    for level, width in zip(offsets, widths):
        rows = rows_of(level, width)
        found = [
            ((*place, position), entry)
            for place, row in found
            for position, entry in enumerate(range(rows[row].start, rows[row].stop))
        ]
    return found


def pad(values, offsets, widths, padding=0):
    dense = np.full((len(offsets[0]) - 1, *widths, *values.shape[1:]), padding, values.dtype)
    for place, entry in places(offsets, widths):
        dense[place] = values[entry]
    return dense


def unpad(dense, offsets, total):
    values = np.zeros((total, *dense.shape[len(offsets) + 1 :]), dense.dtype)
    for place, entry in places(offsets, dense.shape[1:]):
        values[entry] = dense[place]
    return values


def vector_product(v, values, offsets):
    heads = len(v) // (len(offsets) - 1) if len(v) else 1
    width = values.shape[1] // heads
    result = np.zeros((len(v), width), v.dtype)
    for (row, part), head in itertools.product(enumerate(rows_of(offsets, v.shape[1])), range(heads)):
        block = values[part, head * width : (head + 1) * width]
        result[row * heads + head] = v[row * heads + head, : len(block)] @ block
    return result


def softmax(values, offsets, limit):
    result = np.zeros_like(values)
    for part in rows_of(offsets, limit):
        result[part] = np.exp(values[part]) / np.exp(values[part]).sum(0)
    return result


def jagged_jagged_bmm(x, y, offsets, limit):
    result = np.zeros((len(offsets) - 1, x.shape[1], y.shape[1]), x.dtype)
    for row, part in enumerate(rows_of(offsets, limit)):
        result[row] = x[part].T @ y[part]
    return result


def jagged_dense_bmm(x, offsets, y, limit):
    result = np.zeros((len(x), y.shape[2]), x.dtype)
    for row, part in enumerate(rows_of(offsets, limit)):
        result[part] = x[part] @ y[row]
    return result


def split(values, lengths):
    return [values[part] for part in rows_of(np.cumsum([0, *lengths]))]


def joined(rows, like):
    """The values and the lengths of a list of rows."""
    return np.concatenate([like[:0], *rows]), np.array([len(row) for row in rows], np.int64)
