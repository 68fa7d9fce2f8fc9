"""The bytes of a file that is being loaded. No read asks for more memory than the file has bytes."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np

from pliant.utils.files import File

# Files are read and written in pieces of this many bytes, which stay in the cache for their checksum.
PIECE = 1 << 20
_PLAIN_FILES = (io.BufferedReader, io.BufferedRandom, io.FileIO, io.BytesIO)


class Source(io.BufferedIOBase):
    """A seekable file, from the position that it has now to its end."""

    def __init__(self, file: IO[bytes], is_mapped: bool = False) -> None:
        self._file, self._start, self._position = file, file.tell(), 0
        self.size = max(file.seek(0, os.SEEK_END) - self._start, 0)
        self._mapping: np.ndarray | None = None
        if is_mapped and self.size:
            # A write to a tensor copies its page, and so never reaches the file.
            self._mapping = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
        self.seek(0)

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = min(max(offset + (0, self._position, self.size)[whence], 0), self.size)
        self._file.seek(self._start + self._position)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = self.size - self._position
        size = left if size is None or size < 0 else min(size, left)
        contents = self._file.read(size)
        # An unbuffered file may give less.
        while len(contents) < size and (more := self._file.read(size - len(contents))):
            contents += more
        self._position += len(contents)
        return contents

    def readline(self, size: int | None = -1) -> bytes:
        line = self._file.readline(-1 if size is None else size)
        self._position += len(line)
        return line

    def peek_at(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes from `offset` on."""
        self.seek(offset)
        return self.read(length)

    def take(self, offset: int, length: int, checksum: int = 0) -> tuple[np.ndarray, int]:
        """`length` bytes from `offset` on, in writable memory, and the CRC-32 that continues `checksum` over them."""
        if not 0 <= offset <= offset + length <= self.size:
            raise ValueError(f"it should have {offset + length:,} bytes or more, so it may have been cut short")
        self.seek(offset)
        if self._mapping is None:
            return filled(self, length, checksum)
        # Reading through the mapping would make all of it resident.
        for start in range(0, length, PIECE):
            checksum = zlib.crc32(self.read(min(PIECE, length - start)), checksum)
        return self._mapping[self._start + offset :][:length], checksum

    def view(self, offset: int, length: int) -> np.ndarray:
        """`take`, for bytes that have no checksum to be compared with. A mapping is not read."""
        if self._mapping is not None and 0 <= offset <= offset + length <= self.size:
            return self._mapping[self._start + offset :][:length]
        return self.take(offset, length)[0]


def filled(file: IO[bytes] | Source, length: int, checksum: int = 0) -> tuple[np.ndarray, int]:
    """The next `length` bytes of `file` as a new array, and the CRC-32 that continues `checksum` over them."""
    array = np.empty(length, np.uint8)
    for start in range(0, length, PIECE):
        piece = file.read(min(PIECE, length - start))
        array.data[start : start + PIECE] = piece
        checksum = zlib.crc32(piece, checksum)
    return array, checksum


def elements_of(raw: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The elements that a vector of bytes holds, in a form that generated code can read. They may share its memory."""
    elements = np.require(raw.view(dtype), requirements="A")
    if dtype == np.bool_ and raw.max(initial=0) > 1:
        np.minimum(raw, 1, out=raw)
    return elements


@contextlib.contextmanager
def reading(file: File, should_map: bool = False) -> Iterator[Source]:
    """`file` as a `Source`. Only what is a regular file is mapped."""
    with contextlib.ExitStack() as cleanup:
        opened = cleanup.enter_context(open(file, "rb")) if isinstance(file, str | bytes | os.PathLike) else file
        if isinstance(opened, io.TextIOBase) or not hasattr(opened, "read"):
            raise TypeError(f"load: expected a path or a file opened with 'rb', not a {type(file).__name__}")
        # A pipe cannot seek, and a decompressor does so by starting again.
        if not (isinstance(opened, _PLAIN_FILES) and opened.seekable()):
            opened = io.BytesIO(opened.read())
        yield Source(opened, should_map and isinstance(getattr(opened, "raw", opened), io.FileIO))
