"""Read what `torch.save` and `torch.jit.save` wrote, without PyTorch and without running code from the file.

Each of its three formats holds a pickle, and apart from that the storages of its tensors. The zip format has each
storage in an entry of its own, the one before release 1.6 has them after the pickle, and the first one is a tar file.
"""

from __future__ import annotations

import io
import re
import struct
import tarfile
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor, from_data
from pliant.utils.serialization.limits import OBJECT_BYTES, Allowance
from pliant.utils.serialization.pickled_tensors import part_of_storage, pytorch_vocabulary, storage_dtype, strided
from pliant.utils.serialization.pickled_values import counts
from pliant.utils.serialization.placeholder import Placeholder
from pliant.utils.serialization.plain_pickle import Vocabulary, expect, read_pickle
from pliant.utils.serialization.source import Source, elements_of, filled

# How much of a file shows its format.
HEAD_BYTES = 512

_ZIP_START = b"PK\x03\x04"
_OLDER_MAGIC = 0x1950A86A20F9469CFC6C
_OLDER_VERSION = 1001
# A class of TorchScript's source, with the names of its parameters, and in later releases of its buffers.
_SCRIPT_CLASS = re.compile(r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\n(?:  __buffers__ = \[(.*))?", re.M)


def _reader_for(head: bytes) -> Callable[[Source, Vocabulary], object] | None:
    if head[4:9] == b"\0\0\0\0{":
        # This is a safetensors file, whose first bytes are a length, and so may be any.
        return None
    if head.startswith(_ZIP_START):
        return _read_zip
    if _OLDER_MAGIC.to_bytes(10, "little") in head[:24] or head.startswith(b"L%d" % _OLDER_MAGIC):
        return _read_older
    return _read_tar if head[257:265] in (b"ustar\x0000", b"ustar  \0") else None


def is_checkpoint(head: bytes) -> bool:
    """Whether a file begins as one of PyTorch's does."""
    return _reader_for(head) is not None


def read_checkpoint(source: Source, encoding: str) -> object:
    """What a file holds. `encoding` is that of the strings that Python 2 wrote."""
    reader = _reader_for(source.peek_at(0, HEAD_BYTES))
    assert reader is not None
    source.seek(0)
    return reader(source, pytorch_vocabulary(Allowance(source.size), encoding))


class _Storages:
    """The storages of one file, each read when the pickle first mentions it."""

    def __init__(self, fetch: Callable[[str, int], np.ndarray], is_big_endian: bool = False) -> None:
        # It gives the bytes of the storage with a key, whose length the pickle claims to know.
        self.fetch = fetch
        self.is_big_endian = is_big_endian
        self.by_key: dict[str, Tensor] = {}

    def __call__(self, identity: object) -> object:
        match identity:
            case ("module", kind, _, _):
                # The older format has the source of each module's class.
                return kind
            case ("storage", kind, str(key), _, count) | ("storage", kind, str(key), _, count, None):
                return self._storage(key, storage_dtype(kind), *counts((count,)))
            case ("storage", kind, str(key), _, count, (_, start, length)):
                return part_of_storage(self._storage(key, storage_dtype(kind), *counts((count,))), start, length)
        raise ValueError("a storage is described wrongly")

    def _storage(self, key: str, dtype: DType, count: int) -> Tensor:
        if not count:
            return from_data(np.empty(0, dtype.numpy))
        if key not in self.by_key:
            elements = elements_of(self.fetch(key, count * dtype.itemsize), dtype.numpy)
            self.by_key[key] = from_data(elements.byteswap(inplace=True) if self.is_big_endian else elements)
        storage = self.by_key[key]
        if (storage.dtype, len(storage)) != (dtype, count):
            raise ValueError(f"storage {key!r} is described in two different ways")
        return storage


class _Archive:
    """The entries of a zip file that lie in the folder of its one checkpoint."""

    def __init__(self, source: Source, allowance: Allowance) -> None:
        self.source, self.allowance = source, allowance
        try:
            self.zip = zipfile.ZipFile(source)
        except zipfile.BadZipFile as error:
            raise ValueError(f"it has no index of entries at its end, so it may have been cut short: {error}") from None
        paths = [name.rpartition("/") for name in self.zip.namelist()]
        folders = [folder + slash for folder, slash, name in paths if name == "data.pkl"]
        if len(folders) != 1:
            raise ValueError(
                f"it is a zip archive with {len(folders)} entries called data.pkl; if it holds files, unpack it"
            )
        inside = (entry for entry in self.zip.infolist() if entry.filename.startswith(folders[0]))
        self.entries = {entry.filename.removeprefix(folders[0]): entry for entry in inside}
        if sum(entry.compress_size for entry in self.entries.values()) > source.size:
            raise ValueError("the entries are larger than the file")
        # PyTorch can be told to leave the checksums out.
        self.has_checksums = any(entry.CRC for entry in self.entries.values())

    def read(self, name: str, length: int | None = None) -> np.ndarray:
        """The bytes of an entry."""
        entry = self.entries[name]
        if length not in (None, entry.file_size):
            raise ValueError(f"{name} should have {length} bytes, but has {entry.file_size}")
        if entry.compress_type == zipfile.ZIP_DEFLATED:
            self.allowance.spend(entry.file_size)
            with self.zip.open(entry) as opened:
                contents, checksum = filled(opened, entry.file_size)
        elif entry.compress_type == zipfile.ZIP_STORED and entry.compress_size == entry.file_size:
            # The entry's own header ends with two lengths, of the name and the padding that precede the contents.
            start = (
                entry.header_offset + 30 + sum(struct.unpack("<26xHH", self.source.peek_at(entry.header_offset, 30)))
            )
            if not self.has_checksums:
                return self.source.view(start, entry.file_size)
            contents, checksum = self.source.take(start, entry.file_size)
        else:
            raise ValueError(f"{name} is compressed in an unknown way")
        if checksum != entry.CRC:
            raise ValueError(f"the checksum of {name} does not match its contents")
        return contents


def _read_zip(source: Source, vocabulary: Vocabulary) -> object:
    archive = _Archive(source, vocabulary.allowance)
    order = archive.read("byteorder").tobytes() if "byteorder" in archive.entries else b"little"
    storages = _Storages(lambda key, size: archive.read(f"data/{key}", size), {b"little": False, b"big": True}[order])
    if "constants.pkl" in archive.entries:
        vocabulary = vocabulary._replace(finishers={**vocabulary.finishers, **_script_modules(archive)})
    return read_pickle(io.BytesIO(archive.read("data.pkl").tobytes()), vocabulary, storages)


def _script_modules(archive: _Archive) -> dict[str, Callable[[Placeholder, Any], object]]:
    """For each class of modules in a TorchScript archive, a function that sorts its attributes as a module does."""
    registered: dict[str, tuple[set[str], set[str] | None]] = {}
    for path in archive.entries:
        if path.startswith("code/") and path.endswith(".py"):
            home = path.removeprefix("code/").removesuffix(".py").replace("/", ".")
            for found in _SCRIPT_CLASS.finditer(archive.read(path).tobytes().decode()):
                archive.allowance.spend(len(home) + OBJECT_BYTES * found[0].count('"'))
                buffers = None if found[3] is None else set(found[3].split('"')[1::2])
                registered[f"{home}.{found[1]}"] = set(found[2].split('"')[1::2]), buffers

    def sort(module: Placeholder, state: object) -> object:
        parameters, buffers = registered[module.class_name]
        attributes: dict[object, Any] = {"_parameters": {}, "_buffers": {}, "_modules": {}}
        for name, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, Placeholder) and value.class_name in registered:
                attributes["_modules"][name] = value
            elif name in parameters or (isinstance(value, Tensor) if buffers is None else name in buffers):
                attributes["_parameters" if name in parameters else "_buffers"][name] = value
            else:
                attributes.setdefault(name, value)
        module.saved_state = attributes if isinstance(state, dict) else state
        return module

    return dict.fromkeys(registered, sort)


def _read_older(source: Source, vocabulary: Vocabulary) -> object:
    _, version, _ = (read_pickle(source, vocabulary) for _ in range(3))
    if type(version) is not int or version != _OLDER_VERSION:
        raise ValueError("its version is unknown")
    start, itemsizes = source.tell(), {}

    def note(identity: object) -> object:
        match identity:
            case ("storage", kind, str(key), *_):
                itemsizes[key] = storage_dtype(kind).itemsize
        return Placeholder("")

    # Only the pickle knows the size of an element, so a first reading, which makes nothing, finds the storages.
    read_pickle(source, vocabulary._replace(makers={}, finishers={}), note)
    stored = {}
    for key in expect(read_pickle(source, vocabulary), list):
        stored[key] = _counted_bytes(source, itemsizes[expect(key, str)])

    def fetch(key: str, length: int) -> np.ndarray:
        if len(stored[key]) != length:
            raise ValueError(f"storage {key!r} should have {length} bytes, but has {len(stored[key])}")
        return stored.pop(key)

    end = source.tell()
    source.seek(start)
    value = read_pickle(source, vocabulary, _Storages(fetch))
    # Several of these may follow each other in one file.
    source.seek(end)
    return value


def _counted_bytes(source: Source, itemsize: int) -> np.ndarray:
    """The elements that come next, after their count."""
    length = struct.unpack("<Q", source.read(8))[0] * itemsize
    start = source.tell()
    contents = source.view(start, length)
    source.seek(start + length)
    return contents


def _read_tar(source: Source, vocabulary: Vocabulary) -> object:
    with tarfile.open(fileobj=source, mode="r:") as archive:
        starts = {member.name: member.offset_data for member in archive}
    if not {"storages", "tensors", "pickle"} <= starts.keys():
        raise ValueError("it is a tar archive without PyTorch's entries; if it holds files, unpack it")
    objects: dict[int, Tensor] = {}
    source.seek(starts["storages"])
    for _ in range(read_pickle(source, vocabulary)):
        key, _, kind = read_pickle(source, vocabulary)
        dtype = storage_dtype(kind)
        objects[expect(key, int)] = from_data(elements_of(_counted_bytes(source, dtype.itemsize), dtype.numpy))
    for key, whole, start, length in expect(read_pickle(source, vocabulary), list):
        objects[expect(key, int)] = part_of_storage(objects[expect(whole, int)], start, length)
    source.seek(starts["tensors"])
    for _ in range(read_pickle(source, vocabulary)):
        key, storage, _ = read_pickle(source, vocabulary)
        (rank,) = struct.unpack("<I4x", source.read(8))
        *layout, offset = struct.unpack(f"<{2 * rank + 1}q", source.read(8 * (2 * rank + 1)))
        objects[expect(key, int)] = strided(objects[expect(storage, int)], offset, layout[:rank], layout[rank:])
    source.seek(starts["pickle"])
    # A tuple is the class of a module, with its source.
    return read_pickle(source, vocabulary, lambda key: key[0] if isinstance(key, tuple) else objects[int(key)])
