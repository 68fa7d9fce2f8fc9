"""`save` and `load`: nested containers of tensors and plain values, as one safetensors file.

Its metadata holds the format's version, a checksum, and the structure of the object. `load` also reads the checkpoints
of other programs, and runs no code from any file.
"""

from __future__ import annotations

import json
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_cpu
from pliant.ops.making.creation import from_numpy
from pliant.ops.placing import device_type
from pliant.utils.files import File, writing
from pliant.utils.serialization import safetensors_format
from pliant.utils.serialization.classes import add_safe_globals, safe_globals
from pliant.utils.serialization.limits import Allowance, Refusal, parse_json, too_deep
from pliant.utils.serialization.placeholder import Placeholder
from pliant.utils.serialization.plain_pickle import placeholders_in
from pliant.utils.serialization.pytorch_files import HEAD_BYTES, is_checkpoint, read_checkpoint
from pliant.utils.serialization.safetensors_format import CHECKSUM, Reader, checksum_of
from pliant.utils.serialization.shards import is_index, read_shards
from pliant.utils.serialization.source import Source, reading
from pliant.utils.serialization.structure import Decoder, Encoder

__all__ = ["Placeholder", "add_safe_globals", "load", "safe_globals", "save"]

FORMAT_VERSION = 2

_VERSION, _STRUCTURE, _STRUCTURE_ARRAY = "pliant.version", "pliant.structure", "pliant.structure_array"
# Other readers take a header of 100 MB at most, so a longer structure is stored as an array.
_LONGEST_STRUCTURE = 1 << 24
# What damaged bytes can make Python's readers, NumPy and the constructors of tensors raise.
_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, EOFError, RuntimeError),
    *(struct.error, tarfile.TarError, zipfile.BadZipFile, zlib.error),
)


def save(
    obj: object,
    f: File,
    pickle_module: object = None,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Write nested containers of tensors, arrays and plain values to a path or a binary file.

    A path is replaced atomically. Tensors that share memory are saved, and loaded, as separate tensors. A whole module
    is saved as its attributes and the name of its class, and what its parts share stays shared. PyTorch's options
    choose among its own formats, and have no effect.
    """
    if state.interpreter is not None:
        raise RuntimeError("save: cannot save from inside a compiled function; return the values and save them outside")
    encoder = Encoder()
    structure = json.dumps(encoder.encode(obj), separators=(",", ":"))
    # Without "format", transformers before its release 5 refuses a file.
    metadata = {"format": "pt", _VERSION: str(FORMAT_VERSION)}
    if len(structure) <= _LONGEST_STRUCTURE:
        metadata[_STRUCTURE] = structure
    else:
        metadata[_STRUCTURE_ARRAY] = encoder.store_bytes(structure.encode(), _STRUCTURE)
    with writing(f) as file:
        safetensors_format.write(file, encoder.arrays, metadata)


def load(
    f: File,
    map_location: object = None,
    pickle_module: object = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    encoding: str = "utf-8",
    errors: str = "strict",
    fix_imports: bool = True,
) -> Any:
    """Read what `save` or PyTorch wrote, any other safetensors file as a dict of tensors, or the index of shards.

    No code in a file is ever run. An object of an unknown class becomes a `Placeholder`, or with `weights_only=True`
    raises. `weights_only=False` lets a file of Pliant's hold modules of any class that the program has defined.
    With `mmap`, tensors lie in a private mapping of the file. They load on the CPU, unless `map_location` names the
    GPU. `encoding` is that of the strings that Python 2 wrote, and the other options of pickle have no effect.
    """
    device: Any = None if callable(map_location) or isinstance(map_location, Mapping) else map_location
    if not (is_for_gpu := device_type("load", device) == "cuda"):
        expect_cpu("load", device)
    "".encode(encoding)  # An unknown encoding is not the file's fault.
    try:
        loaded = _read(f, _Options(weights_only, bool(mmap), encoding))
    except Refusal as refusal:
        raise RuntimeError(f"load: {refusal}") from None
    if is_for_gpu:
        _move_to_gpu(loaded)
    return loaded


def _move_to_gpu(loaded: object) -> None:
    """Give each tensor in what has just been read a copy of its elements on the GPU."""
    pending, seen = [loaded], set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            dense = value._unwrap()
            dense.data = dense.data.cuda()
        elif isinstance(value, Mapping | list | tuple):
            pending += value.values() if isinstance(value, Mapping) else value
        elif not isinstance(value, type | FunctionType):
            pending += getattr(value, "__dict__", {}).values()


class _Options(NamedTuple):
    weights_only: bool | None
    should_map: bool
    encoding: str


def _read(file: File, options: _Options, may_be_index: bool = True) -> object:
    with reading(file, options.should_map) as source:
        head = source.peek_at(0, HEAD_BYTES)
        try:
            if not (may_be_index and is_index(head)):
                return _contents(source, head, options)
            path = getattr(file, "name", None) if hasattr(file, "read") else file
            return read_shards(source.peek_at(0, source.size), path, lambda shard: _read(shard, options, False))
        except RecursionError:
            raise too_deep() from None
        except _DAMAGE as error:
            raise Refusal(_explanation(error, head, source.size)) from None


def _explanation(error: Exception, head: bytes, size: int) -> str:
    reason = str(error)[:300] if type(error) is ValueError else f"{type(error).__name__}: {str(error)[:300]}"
    if is_checkpoint(head):
        return f"the PyTorch file is damaged: {reason}"
    # The first bytes often show what was saved in its place: a web page, or a pointer of Git LFS.
    return (
        f"the file is damaged, or is neither a safetensors file nor one of PyTorch's: {reason}; it has {size:,} bytes, "
        f"and begins with {head[:32]!r}"
    )


def _contents(source: Source, head: bytes, options: _Options) -> object:
    if is_checkpoint(head):
        value = read_checkpoint(source, options.encoding)
        placeholders = placeholders_in(value)
    else:
        value, placeholders = _read_safetensors(source, options)
    if options.weights_only and placeholders:
        raise Refusal(
            f"the file refers to {placeholders[0].class_name[:200]!r}, which Pliant refuses with weights_only=True; "
            "leave that out, and such an object becomes an inert placeholder"
        )
    return value


def _read_safetensors(source: Source, options: _Options) -> tuple[object, list[Placeholder]]:
    reader = Reader(source)
    if not any(key.startswith("pliant.") for key in reader.metadata):
        found = {name: reader.array(name) for name in reader.entries}
        tensors = {name: from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in found.items()}
        return tensors, [x for x in found.values() if isinstance(x, Placeholder)]
    arrays, name = _checked_arrays(reader), reader.metadata.get(_STRUCTURE_ARRAY)
    decoder = Decoder(arrays, options.weights_only is False, Allowance(source.size))
    try:
        structure = parse_json(reader.metadata[_STRUCTURE].encode() if name is None else arrays.pop(name).tobytes())
        return decoder.decode(structure), decoder.placeholders
    except RecursionError:
        raise too_deep() from None
    except _DAMAGE as error:
        raise ValueError(f"its structure is not valid ({error})") from None


def _checked_arrays(reader: Reader) -> dict[str, np.ndarray]:
    """The arrays of a file of Pliant's, if they match its checksum."""
    version, arrays, checksums = reader.metadata.get(_VERSION, ""), {}, {}
    if version == "1":
        # It has one running checksum, over a description and then the arrays by name.
        described = [(name, reader.dtype_name(name), entry.shape) for name, entry in sorted(reader.entries.items())]
        total = zlib.crc32(json.dumps([reader.metadata[_STRUCTURE], described]).encode())
        for name, *_ in described:
            arrays[name], total = reader.checked_array(name, total)
        checksum = f"crc32:{total:08x}"
    elif version == "2":
        for name in reader.entries:
            arrays[name], checksums[name] = reader.checked_array(name)
        checksum = checksum_of(reader.metadata, reader.entries, checksums)
    else:
        raise Refusal(
            f"the file has format version {version[:20]!r}, but this release reads versions 1 and 2; upgrade Pliant"
        )
    if checksum != reader.metadata.get(CHECKSUM):
        raise ValueError("its checksum does not match its contents")
    return arrays
