"""Compare values, and say where they differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pliant.core import dtypes
from pliant.core.number import read_array
from pliant.core.tensor import Tensor

# Relative and absolute, as in PyTorch. Other dtypes must match exactly.
_TOLERANCES = {
    **{name: (0.0, 0.0) for name in dtypes.BY_NAME if name.startswith("float8")},
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "complex64": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
    "complex128": (1e-7, 1e-7),
}


def as_array(value: object) -> np.ndarray:
    """A copy of the elements of a tensor, an array or a number. Those of a jagged tensor are its values."""
    return np.array(read_array(value._unwrap()) if isinstance(value, Tensor) else value)


def is_inexact(array: np.ndarray) -> bool:
    """Whether `array` is floating-point or complex."""
    return array.dtype.name in _TOLERANCES


def widened(array: np.ndarray) -> np.ndarray:
    """An inexact array in double precision, and any other as it is."""
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64) if is_inexact(array) else array


def difference(actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float, equal_nan: bool) -> str | None:
    """How two arrays differ in shape or in elements, or `None` if they are close."""
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, but {expected.shape} was expected"
    actual, expected = widened(actual), widened(expected)
    with np.errstate(all="ignore"):
        differs = actual != expected
        if rtol or atol or is_inexact(actual):
            differs &= ~np.isclose(actual, expected, rtol, atol, equal_nan)
        if not differs.any():
            return None
        distance = np.nan_to_num(abs(actual.astype(complex) - expected), nan=np.inf)
    worst = tuple(map(int, np.unravel_index(np.where(differs, distance, -1).argmax(), actual.shape)))
    return (
        f"element {worst} is {actual[worst].item()}, but {expected[worst].item()} was expected; "
        f"{differs.sum()} of {differs.size} elements differ by more than rtol={rtol:.2g} and atol={atol:.2g}"
    )


def _pairs(actual: object, expected: object, path: str) -> Iterator[tuple[object, object, str]]:
    """The values at the same place in two nested structures, with that place."""
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if actual.keys() != expected.keys():
            raise AssertionError(f"actual{path} has the keys {list(actual)}, but {list(expected)} were expected")
        keys: Any = actual
    elif any(isinstance(x, Tensor) and x._is_wrapper for x in (actual, expected)):
        actual, expected = (x.unbind() if isinstance(x, Tensor) else x for x in (actual, expected))
        yield from _pairs(actual, expected, path)
        return
    elif isinstance(actual, Sequence) and isinstance(expected, Sequence) and not isinstance(actual, str):
        if len(actual) != len(expected):
            raise AssertionError(f"actual{path} has {len(actual)} items, but {len(expected)} were expected")
        keys = range(len(actual))
    else:
        yield actual, expected, path
        return
    for key in keys:
        yield from _pairs(actual[key], expected[key], f"{path}[{key!r}]")


def assert_close(
    actual: object,
    expected: object,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_dtype: bool = True,
    check_device: bool = True,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise `AssertionError` unless `abs(actual - expected) <= atol + rtol * abs(expected)` everywhere.

    Both are tensors, NumPy arrays, numbers or `None`, or sequences and mappings of those. The default tolerances are
    those of the coarser dtype. `msg` replaces the message, or is a function that rewrites it.
    """
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close: give both rtol and atol, or neither")
    for left, right, path in _pairs(actual, expected, ""):
        arrays = as_array(left), as_array(right)
        if any(array.dtype.kind in "OSU" for array in arrays):
            is_same = type(left) is type(right) and left == right
            problem = None if is_same else f"it is {left!r}, but {right!r} was expected"
        elif check_device and isinstance(left, Tensor) and isinstance(right, Tensor) and left.device != right.device:
            problem = f"it is on {left.device}, but was expected on {right.device}"
        elif check_dtype and arrays[0].dtype != arrays[1].dtype:
            problem = f"the dtype is {arrays[0].dtype}, but {arrays[1].dtype} was expected"
        else:
            defaults = max(_TOLERANCES.get(array.dtype.name, (0, 0)) for array in arrays)
            problem = difference(*arrays, *(defaults if rtol is None or atol is None else (rtol, atol)), equal_nan)
        if problem is not None:
            message = f"actual{path}: {problem}"
            raise AssertionError(msg(message) if callable(msg) else msg or message)
