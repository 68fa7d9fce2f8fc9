"""Read what `torch.save` wrote, without PyTorch and without running code from the file.

Both of its formats hold a pickle in which a tensor is a call on a *storage*: a numbered run of elements, which tensors
may share. The zip format has each storage in an entry of its own. The older one has them after the pickle.
"""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pliant.core import dtypes
from pliant.core.dtypes import DType
from pliant.core.storage import Storage
from pliant.core.tensor import Size, Tensor, from_data
from pliant.interop.plain_pickle import Maker, Refused, read_pickle
from pliant.nn.parameter import Parameter
from pliant.ops.conversion import TYPE_NAMES
from pliant.ops.placement import Device

_ZIP_START = b"PK\x03\x04"
_OLDER_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_OLDER_VERSION = 1001

# What damaged bytes can make the zip reader, the pickle reader and NumPy raise.
_DAMAGE = (
    *(ValueError, TypeError, LookupError, OverflowError, EOFError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error),
)


def is_checkpoint(contents: bytes) -> bool:
    """Whether a file begins as one of PyTorch's does."""
    return contents.startswith(_ZIP_START) or _OLDER_MAGIC in contents[:24]


def read_checkpoint(contents: bytes) -> Any:
    """The tensors and plain containers in a file."""
    try:
        value = _read_zip(contents) if contents.startswith(_ZIP_START) else _read_older(contents)
        _refuse_loose_parts(value)
        return value
    except Refused as refusal:
        raise RuntimeError(
            f"load: the file refers to {str(refusal)[:200]!r}, which Pliant refuses: it reads only tensors of its own "
            "dtypes and plain containers, and runs no code from a file. In PyTorch, save the state_dict() instead"
        ) from None
    except _DAMAGE as error:
        raise RuntimeError(f"load: the PyTorch file is damaged: {type(error).__name__}: {str(error)[:200]}") from None


@dataclass
class _Block:
    """A storage, and the counters that the tensors over it share."""

    elements: np.ndarray
    counters: Storage


# Gives the bytes of the storage with this key, whose length the pickle claims to know.
Fetch = Callable[[str, int], bytes]


class _Blocks:
    """The storages of one file, each read when the pickle first mentions it."""

    def __init__(self, fetch: Fetch, is_big_endian: bool = False) -> None:
        self.fetch = fetch
        self.is_big_endian = is_big_endian
        self.by_key: dict[str, _Block] = {}

    def __call__(self, identity: Any) -> _Block:
        match identity:
            case ("storage", DType() as dtype, str(key), _, int(count), *rest) if count >= 0 and len(rest) <= 1:
                block = self._block(key, dtype, count)
            case _:
                raise ValueError("a storage is described wrongly")
        match rest:
            case [] | [None]:
                return block
            case [(_, int(start), int(length))] if 0 <= start <= start + length <= count:
                return _Block(block.elements[start : start + length], block.counters)
        raise ValueError(f"a part of storage {key!r} lies outside it")

    def _block(self, key: str, dtype: DType, count: int) -> _Block:
        if key not in self.by_key or not count:
            elements = np.frombuffer(self.fetch(key, count * dtype.itemsize), dtype.numpy, count)
            if dtype is dtypes.bool:
                # Generated code takes a bool to be a byte of 0 or 1.
                elements = elements.view(np.uint8) != 0
            self.by_key[key] = _Block(elements.byteswap() if self.is_big_endian else elements.copy(), Storage())
        block = self.by_key[key]
        if (block.elements.dtype, block.elements.size) != (dtype.numpy, count):
            raise ValueError(f"storage {key!r} is described in two different ways")
        return block


def _read_zip(contents: bytes) -> Any:
    archive = zipfile.ZipFile(io.BytesIO(contents))
    # A checkpoint's entries lie in one folder, which is named after the file.
    folders = [name.removesuffix("data.pkl") for name in archive.namelist() if name.endswith("/data.pkl")]
    if len(folders) != 1:
        raise ValueError(
            f"it is a zip archive with {len(folders)} entries called data.pkl; if it holds files, unpack it"
        )
    (folder,) = folders
    entries = {x.filename.removeprefix(folder): x for x in archive.infolist() if x.filename.startswith(folder)}
    if "constants.pkl" in entries:
        raise Refused("torch.jit.ScriptModule")
    if sum(entry.compress_size for entry in entries.values()) > len(contents):
        raise ValueError("the entries are larger than the file")

    def read(name: str, length: int | None = None) -> bytes:
        entry = entries[name]
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed in an unknown way")
        if length not in (None, entry.file_size):
            raise ValueError(f"{name} should have {length} bytes, but has {entry.file_size}")
        with archive.open(entry) as opened:
            return opened.read(entry.file_size)

    is_big_endian = "byteorder" in entries and {b"little": False, b"big": True}[read("byteorder")]
    blocks = _Blocks(lambda key, length: read(f"data/{key}", length), is_big_endian)
    return read_pickle(io.BytesIO(read("data.pkl")), _NAMES, blocks)


def _read_older(contents: bytes) -> Any:
    file = io.BytesIO(contents)
    _, version, _ = (read_pickle(file, {}) for _ in range(3))
    if type(version) is not int or version != _OLDER_VERSION:
        raise ValueError("its version is unknown")
    start, room = file.tell(), len(contents)

    def blank(key: str, length: int) -> bytes:
        nonlocal room
        room -= length
        if room < 0:
            raise ValueError(f"storage {key!r} is larger than what is left of the file")
        return bytes(length)

    # Only the pickle knows the size of an element, so a first reading over blanks finds where each storage lies.
    blanks = _Blocks(blank)
    read_pickle(file, _NAMES, blanks)
    keys, stored = read_pickle(file, {}), {}
    if type(keys) is not list or not all(type(key) is str for key in keys):
        raise ValueError("the list of storages is missing")
    for key in keys:
        elements = blanks.by_key.pop(key).elements
        count = int.from_bytes(file.read(8), "little")
        stored[key] = file.read(elements.nbytes)
        if (count, len(stored[key])) != (elements.size, elements.nbytes):
            raise ValueError(f"storage {key!r} does not have the {elements.size} elements that it should")
    file.seek(start)
    return read_pickle(file, _NAMES, _Blocks(lambda key, length: stored[key]))


def _refuse_loose_parts(value: Any) -> None:
    """A storage or a class that was saved for its own sake, and not as part of a tensor, has no meaning here."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, _Block | Maker | type):
            raise Refused("torch.Storage" if isinstance(item, _Block) else "a class or a function")
        if isinstance(item, tuple | list | set | frozenset | dict) and id(item) not in seen:
            seen.add(id(item))
            pending += [*item, *item.values()] if isinstance(item, dict) else item


def _counts(values: Any) -> tuple[int, ...]:
    if not isinstance(values, tuple | list) or not all(type(value) is int and value >= 0 for value in values):
        raise ValueError("a size, stride or offset is not a whole number")
    return tuple(values)


def _tensor(
    block: Any, offset: Any, shape: Any, strides: Any, requires_grad: Any = False, hooks: Any = None, flags: Any = None
) -> Tensor:
    (offset,), shape, strides = _counts((offset,)), _counts(shape), _counts(strides)
    if not isinstance(block, _Block) or len(shape) != len(strides) or not isinstance(flags, dict | None):
        raise ValueError("a tensor is described wrongly")
    elements, counters = block.elements, block.counters
    if 0 in shape:
        return from_data(np.empty(shape, elements.dtype)).requires_grad_(requires_grad is True)
    # A dimension of size 1 may have any stride.
    strides = [stride if size > 1 else min(stride, elements.size) for size, stride in zip(shape, strides)]
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    if offset + length > elements.size:
        raise ValueError(
            f"a tensor of shape {shape}, strides {tuple(strides)} and offset {offset} overruns its storage of "
            f"{elements.size} elements"
        )
    elements = elements[offset : offset + length]
    # PyTorch saves a pending conjugation or negation as a flag.
    for flag, resolve in (("conj", np.conjugate), ("neg", np.negative)):
        if flags and flags.get(flag) is True:
            elements, counters = resolve(elements).astype(elements.dtype, copy=False), Storage()
    array = np.ndarray(shape, elements.dtype, elements, strides=[stride * elements.itemsize for stride in strides])
    return from_data(array, counters).requires_grad_(requires_grad is True)


def _tensor_of_bytes(
    block: Any, offset: Any, shape: Any, strides: Any, requires_grad: Any, hooks: Any, dtype: Any, flags: Any = None
) -> Tensor:
    """A tensor of a dtype that has no class of storage."""
    if not isinstance(block, _Block) or not isinstance(dtype, DType) or dtype is dtypes.bool:
        raise ValueError("a tensor is described wrongly")
    typed = _Block(block.elements.view(dtype.numpy), block.counters)
    return _tensor(typed, offset, shape, strides, requires_grad, hooks, flags)


def _parameter(data: Any, requires_grad: Any, hooks: Any, attributes: Any = None) -> Tensor:
    return Parameter(data, requires_grad is True)


def _with_attributes(maker: Any, kind: Any, arguments: Any, attributes: Any) -> Tensor:
    """A tensor that had attributes of its own, such as a module's buffer. They are dropped."""
    if maker is not _TENSOR or type(arguments) is not tuple:
        raise ValueError("a tensor is described wrongly")
    return _tensor(*arguments)


def _device(name: Any, index: Any = None) -> Device:
    if not isinstance(name, str) or not isinstance(index, int | None):
        raise ValueError("a device is described wrongly")
    return Device(name, index)


_TENSOR = Maker(_tensor)
_NAMES = {
    "torch._utils._rebuild_tensor": _TENSOR,
    "torch._utils._rebuild_tensor_v2": _TENSOR,
    "torch._utils._rebuild_tensor_v3": Maker(_tensor_of_bytes),
    "torch.storage.UntypedStorage": dtypes.uint8,
    "torch._utils._rebuild_parameter": Maker(_parameter),
    "torch._utils._rebuild_parameter_with_state": Maker(_parameter),
    "torch._tensor._rebuild_from_type_v2": Maker(_with_attributes),
    "torch.Tensor": Tensor,
    "torch.Size": Maker(lambda sizes: Size(_counts(sizes))),
    "torch.device": Maker(_device),
    **{f"torch.{name}": dtype for name, dtype in dtypes.BY_NAME.items()},
    **{f"{home}.{name}Storage": dtype for dtype, name in TYPE_NAMES.items() for home in ("torch", "torch.cuda")},
}
