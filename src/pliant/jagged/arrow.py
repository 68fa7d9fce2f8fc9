"""Arrow list arrays, which store rows as values and offsets too. PyArrow is imported on first use."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

import numpy as np

from pliant.core.dtypes import from_numpy_dtype
from pliant.core.tensor import Tensor, from_data
from pliant.jagged.construction import from_offsets
from pliant.jagged.tensor import JaggedTensor
from pliant.primitives.views import concatenate


def _pyarrow(op: str) -> ModuleType:
    try:
        return importlib.import_module("pyarrow")
    except ImportError:
        raise ImportError(f"{op}: this needs PyArrow; install it with `pip install pyarrow`") from None


def _parts(array: Any, types: ModuleType) -> tuple[np.ndarray, list[np.ndarray]]:
    """The values of a list array, and the offsets of each of its levels."""
    offsets: list[np.ndarray] = []
    dense_shape: list[int] = []
    while True:
        if array.null_count:
            # PyArrow fills only the outermost level.
            remedy = "replace them in its to_pylist(), and give that to from_list()" if offsets else "use fill_null([])"
            raise ValueError(f"from_arrow: {array.null_count} of the {array.type} entries are null; {remedy}")
        if types.is_fixed_size_list(array.type) and offsets:
            dense_shape.append(array.type.list_size)
        elif (types.is_list(array.type) or types.is_large_list(array.type)) and not dense_shape:
            # A slice of an array shares its buffers, so its offsets need not start at 0.
            starts = array.offsets.to_numpy().astype(np.int64) if len(array) else np.zeros(1, np.int64)
            offsets.append(starts - starts[0])
        else:
            break
        array = array.flatten()
    is_number = types.is_integer(array.type) or types.is_floating(array.type) or types.is_boolean(array.type)
    if not offsets or not is_number:
        raise TypeError(f"from_arrow: expected lists of numbers or of fixed-size lists of them, but found {array.type}")
    # Arrow packs booleans into bits, so those alone are copied.
    return array.to_numpy(zero_copy_only=False).reshape(offsets[-1][-1], *dense_shape), offsets


def from_arrow(array: object) -> Tensor:
    """A jagged tensor over the memory of an Arrow list array, which is read-only.

    Lists of lists give nested dimensions, and fixed-size lists dense ones. A column of several chunks lies in several
    blocks of memory, so it is copied into one; convert each chunk on its own to avoid that.
    """
    pyarrow = _pyarrow("from_arrow")
    if isinstance(array, pyarrow.ChunkedArray):
        chunks = [from_arrow(chunk) for chunk in array.chunks if len(chunk)] or [
            from_arrow(pyarrow.array([], array.type))
        ]
        return chunks[0] if len(chunks) == 1 else concatenate(*chunks, axis=0)
    if not isinstance(array, pyarrow.Array):
        raise TypeError(f"from_arrow: expected a pyarrow Array or ChunkedArray, not {type(array).__name__}")
    values, offsets = _parts(array, pyarrow.types)
    from_numpy_dtype(values.dtype)
    return from_offsets(from_data(values if values.flags.aligned else values.copy()), offsets)


def to_arrow(x: Tensor) -> object:
    """An Arrow array of large lists, from a tensor of shape `(B, j, ...)`. Contiguous values are not copied."""
    pyarrow = _pyarrow("to_arrow")
    if not isinstance(x, JaggedTensor) or x._packing.axes != tuple(range(len(x._packing.axes))):
        raise ValueError("to_arrow: expected a jagged tensor with the batch first and the dense dimensions last")
    values = x._values.numpy(force=True)
    if values.dtype.isbuiltin == 2 or x.dtype.is_complex:
        remedy = "pliant.view_as_real()" if x.dtype.is_complex else "float()"
        raise TypeError(f"to_arrow: Arrow has no {x.dtype}; convert the tensor with {remedy} first")
    array = pyarrow.array(values.reshape(-1))
    for axis in reversed(range(1, values.ndim)):
        array = pyarrow.FixedSizeListArray.from_arrays(array, values.shape[axis])
    for level in reversed(x._packing.level.chain[1:]):
        array = pyarrow.LargeListArray.from_arrays(level.offsets().numpy(force=True), array)
    return array
