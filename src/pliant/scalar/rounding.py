"""What a conversion between dtypes gives, for the evaluation of primitives and for constants alike."""

from __future__ import annotations

import numpy as np

_LARGEST_E4M3 = np.float32(448)


def is_narrow_float(dtype: np.dtype) -> bool:
    """Whether `dtype` is a float of 8 or 16 bits, which is stored narrow and computed in float32."""
    return dtype.itemsize <= 2 and dtype.kind not in "biu"


def converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`values` rounded or wrapped to `dtype` as PyTorch does it, in new and contiguous memory."""
    if values.dtype == dtype:
        return values.copy()
    is_to_float8 = dtype.itemsize == 1 and is_narrow_float(dtype)
    # The dtypes that NumPy does not define convert to few others, and treat numbers out of range in their own ways.
    if is_to_float8 or values.dtype.isbuiltin == 2:
        values = values.astype(np.float32)
    if is_to_float8 and dtype.name == "float8_e4m3fn":
        # It has no infinity, so what is too large becomes its largest number.
        values = np.asarray(np.clip(values, -_LARGEST_E4M3, _LARGEST_E4M3))
    elif is_to_float8 and dtype.name == "float8_e8m0fnu":
        # It is an exponent alone. The sign is dropped, and a tie goes up unless the number is subnormal.
        magnitude = values.view(np.uint32) & 0x7FFFFFFF
        exponent = np.minimum((magnitude + 0x400000 - (magnitude < 0x800000)) >> 23, 0xFF)
        return np.array(exponent, np.uint8, order="C").view(dtype)
    return values.astype(dtype, order="C")
