"""Tensors as text, laid out as PyTorch lays them out."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from pliant.core import dtypes
from pliant.core.number import peek_array
from pliant.core.tensor import Tensor

__all__ = ["set_printoptions"]

_OPENING = "tensor("


@dataclasses.dataclass(frozen=True)
class _Options:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {"default": _Options(), "short": _Options(precision=2, edgeitems=2), "full": _Options(threshold=math.inf)}
_options = _Options()


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print. One of more than `threshold` elements shows `edgeitems` at each end of a dimension.

    `profile` is "default", "short" or "full", and the other arguments override it.
    """
    global _options
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"set_printoptions: the profile must be one of {', '.join(_PROFILES)}, not {profile!r}")
    given = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems, "linewidth": linewidth}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    _options = dataclasses.replace(_options if profile is None else _PROFILES[profile], sci_mode=sci_mode, **changes)


class _Notation:
    """One way of writing real numbers, and one width, that suit all of those shown."""

    def __init__(self, shown: np.ndarray) -> None:
        self.specification = ""
        if shown.dtype.kind not in "biu":
            shown = shown.astype(np.float64)
            shown = shown[np.isfinite(shown) & (shown != 0)]
            self.specification = self._specification(np.abs(shown))
        self.width = max((len(format(value, self.specification)) for value in shown.ravel().tolist()), default=1)

    @staticmethod
    def _specification(magnitudes: np.ndarray) -> str:
        is_scientific = False
        if magnitudes.size:
            smallest, largest = float(magnitudes.min()), float(magnitudes.max())
            is_spread = largest / smallest > 1000 or largest > 1e8 or smallest < 1e-4
            is_scientific = is_spread if _options.sci_mode is None else _options.sci_mode
        if is_scientific:
            return f".{_options.precision}e"
        return "#.0f" if (magnitudes == np.ceil(magnitudes)).all() else f".{_options.precision}f"

    def __call__(self, value: complex) -> str:
        return format(value, self.specification).rjust(self.width)


class _Layout:
    """The nested brackets of one array."""

    def __init__(self, array: np.ndarray) -> None:
        edge = _options.edgeitems
        self.is_cut = [array.size > _options.threshold and size > 2 * edge for size in array.shape]
        for axis, size in enumerate(array.shape):
            if self.is_cut[axis]:
                array = array[(slice(None),) * axis + ([*range(edge), *range(size - edge, size)],)]
        self.shown = array
        self.parts = [_Notation(part) for part in ((array.real, array.imag) if array.dtype.kind == "c" else (array,))]

    def _number(self, value: complex) -> str:
        if len(self.parts) == 1:
            return self.parts[0](value)
        imaginary = self.parts[1](value.imag).lstrip()
        return f"{self.parts[0](value.real)}{'' if imaginary.startswith('-') else '+'}{imaginary}j"

    def text(self, entries: Any, axis: int = 0) -> str:
        """The text of nested lists that start at `axis`."""
        inner_rank, indent = self.shown.ndim - axis - 1, len(_OPENING) + axis
        if inner_rank < 0:
            return self._number(entries)
        items = [self.text(entry, axis + 1) for entry in entries]
        if self.is_cut[axis]:
            items.insert(_options.edgeitems, " ..." if items and not inner_rank else "...")
        if not inner_rank:
            count = max(1, (_options.linewidth - indent) // (sum(part.width + 1 for part in self.parts) + 1))
            items = [", ".join(items[start : start + count]) for start in range(0, len(items), count)]
        return "[" + ("," + "\n" * max(inner_rank, 1) + " " * (indent + 1)).join(items) + "]"


def _with_notes(text: str, notes: list[str]) -> str:
    column = len(text) - text.rfind("\n") + 1
    for note in notes:
        fits = column + len(note) + 2 <= _options.linewidth
        text += (", " if fits else ",\n" + " " * len(_OPENING)) + note
        column = (column + 2 if fits else len(_OPENING)) + len(note)
    return text + ")"


def __repr__(self: Tensor) -> str:
    array, implied = peek_array(self), [dtypes.get_default_dtype()]
    notes = []
    if array is None:
        body, implied = "...", []
        if self.is_meta:
            notes, implied = ["device='meta'"], [dtypes.get_default_dtype()]
        notes.append(f"size={tuple(self.shape)}")
    elif not array.size:
        body = "[]"
        notes += [f"size={array.shape}"] if array.ndim != 1 else []
    else:
        layout = _Layout(array)
        body, implied = layout.text(layout.shown.tolist()), [dtypes.default_of(self.dtype.kind)]
    if self.is_cuda:
        notes.insert(0, f"device='{self.device}'")
    if self.dtype not in implied:
        notes.append(f"dtype={self.dtype}")
    if self.requires_grad:
        notes.append("requires_grad=True" if self.is_leaf else f"grad_fn=<{self.grad_fn.name()}>")
    return _with_notes(_OPENING + body, notes)


def __format__(self: Tensor, specification: str) -> str:
    if self.ndim == 0 and type(self) is Tensor and not self.is_meta:
        return format(self.item(), specification)
    return object.__format__(self, specification)
