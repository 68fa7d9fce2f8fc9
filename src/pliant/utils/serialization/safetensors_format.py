"""Named arrays as a safetensors file: the length of a header, that header as JSON, and then the elements.

The format's own library takes each array as one copy in memory, and maps files only for PyTorch. Here an array passes
in pieces. A file of Pliant's also has a checksum in its metadata, over the rest of that and over every array.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, NamedTuple

import numpy as np

from pliant.core import dtypes
from pliant.utils.files import Draft, write_all
from pliant.utils.serialization.limits import parse_json
from pliant.utils.serialization.placeholder import Placeholder
from pliant.utils.serialization.source import PIECE, Source, elements_of

METADATA = "__metadata__"
CHECKSUM = "pliant.checksum"

_DTYPES = {
    "BOOL": dtypes.bool,
    "BF16": dtypes.bfloat16,
    "C64": dtypes.complex64,
    "F8_E4M3": dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": dtypes.float8_e4m3fnuz,
    "F8_E5M2": dtypes.float8_e5m2,
    "F8_E5M2FNUZ": dtypes.float8_e5m2fnuz,
    "F8_E8M0": dtypes.float8_e8m0fnu,
    **{f"F{bits}": dtypes.BY_NAME[f"float{bits}"] for bits in (16, 32, 64)},
    **{f"I{bits}": dtypes.BY_NAME[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": dtypes.BY_NAME[f"uint{bits}"] for bits in (8, 16, 32, 64)},
}
_CODES = {dtype.name: code for code, dtype in _DTYPES.items()}
# The format's dtypes that Pliant lacks, with their bits.
_PACKED = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class Entry(NamedTuple):
    """An array in a file. `start` and `stop` count bytes from the end of the header."""

    code: str
    shape: list[int]
    start: int
    stop: int


def can_store(dtype: np.dtype) -> bool:
    """Whether the format has this dtype."""
    return dtype.name in _CODES


def checksum_of(metadata: Mapping[str, str], entries: Mapping[str, Entry], checksums: Mapping[str, int]) -> str:
    """What a file's checksum should be, given that of each array. Their order in the file does not matter."""
    described = [(name, entry.code, entry.shape, checksums[name]) for name, entry in sorted(entries.items())]
    others = sorted((key, text) for key, text in metadata.items() if key != CHECKSUM)
    return f"crc32:{zlib.crc32(json.dumps([others, described]).encode()):08x}"


def _pieces(array: np.ndarray) -> Iterator[bytes]:
    """Copies of the elements, in order and little-endian."""
    if array.nbytes <= PIECE:
        yield np.ascontiguousarray(array, None if array.dtype.isnative else array.dtype.newbyteorder()).tobytes()
    elif len(array) == 1:
        yield from _pieces(array[0])
    else:
        step = max(PIECE * len(array) // array.nbytes, 1)
        for start in range(0, len(array), step):
            yield from _pieces(array[start : start + step])


def write(file: IO[bytes], arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    """Write `arrays`, with `metadata` and a checksum."""
    entries, position = {}, 0
    # With the widest elements first, each array is aligned.
    for name, array in sorted(arrays.items(), key=lambda pair: -pair[1].itemsize):
        entries[name] = Entry(_CODES[array.dtype.name], list(array.shape), position, position + array.nbytes)
        position += array.nbytes

    def header(checksums: Mapping[str, int]) -> bytes:
        fields: dict[str, object] = {METADATA: {**metadata, CHECKSUM: checksum_of(metadata, entries, checksums)}}
        for name in arrays:
            code, shape, *offsets = entries[name]
            fields[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
        text = json.dumps(fields, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    def pass_over(should_write: bool) -> dict[str, int]:
        checksums = dict.fromkeys(entries, 0)
        for name in entries:
            for piece in _pieces(arrays[name]):
                checksums[name] = zlib.crc32(piece, checksums[name])
                if should_write:
                    write_all(file, piece)
        return checksums

    # Another thread may be training. The checksum must be that of the bytes written, or the file would never open.
    expected = dict.fromkeys(entries, 0) if isinstance(file, Draft) else pass_over(should_write=False)
    write_all(file, header(expected))
    written = pass_over(should_write=True)
    if isinstance(file, Draft):
        file.seek(0)
        write_all(file, header(written))
    elif changed := [name for name in entries if written[name] != expected[name]]:
        raise RuntimeError(f"save: {changed[0]!r} changed while it was written; save a copy of it, or save to a path")


class Reader:
    """A file whose header has been checked: its arrays fill the rest exactly."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._data_start = 8 + int.from_bytes(source.peek_at(0, 8), "little")
        if source.read(1) not in (b"{", b" ") or self._data_start > source.size:
            raise ValueError("it has no complete header")
        header = parse_json(source.peek_at(8, self._data_start - 8))
        self.metadata: dict[str, str] = header.pop(METADATA, None) or {}
        if not all(isinstance(text, str) for text in self.metadata.values()):
            raise ValueError("its metadata is not all text")
        self.entries = {name: _entry(name, fields) for name, fields in header.items()}
        position = 0
        for start, stop in sorted((entry.start, entry.stop) for entry in self.entries.values()):
            if start != position:
                raise ValueError(f"its tensors overlap or leave a gap, at byte {position}")
            position = stop
        if (size := self._data_start + position) != source.size:
            raise ValueError(f"it should have {size:,} bytes" + ", so it was cut short" * (size > source.size))

    def checked_array(self, name: str, checksum: int = 0) -> tuple[np.ndarray, int]:
        """An array, and the CRC-32 that continues `checksum` over its bytes."""
        code, shape, start, stop = self.entries[name]
        raw, checksum = self._source.take(self._data_start + start, stop - start, checksum)
        return elements_of(raw, _DTYPES[code].numpy).reshape(shape), checksum

    def array(self, name: str) -> np.ndarray | Placeholder:
        """An array. One of a dtype that Pliant lacks is a placeholder, with its bytes and its shape."""
        code, shape, start, stop = self.entries[name]
        raw = self._source.view(self._data_start + start, stop - start)
        if code in _PACKED:
            return Placeholder(f"safetensors.{code}", (raw, shape))
        return elements_of(raw, _DTYPES[code].numpy).reshape(shape)

    def dtype_name(self, name: str) -> str:
        """NumPy's name for the dtype of an array."""
        return _DTYPES[self.entries[name].code].name


def _entry(name: str, fields: object) -> Entry:
    match fields:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, stop]} if len(shape) <= 64:
            if code not in _DTYPES and code not in _PACKED:
                raise ValueError(f"tensor {name[:100]!r} has the unknown dtype {code[:20]!r}")
            bits = _PACKED.get(code) or 8 * _DTYPES[code].itemsize
            are_counts = all(type(count) is int and 0 <= count < 2**63 for count in (*shape, start, stop))
            if are_counts and math.prod(shape) * bits == 8 * (stop - start):
                return Entry(code, shape, start, stop)
    raise ValueError(f"the shape, dtype and place of tensor {name[:100]!r} do not fit together")
