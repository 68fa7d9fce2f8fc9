"""`save` and `load`: nested containers of tensors and plain values, as one safetensors file.

Each tensor is stored under its dotted path, so that any safetensors reader opens a saved state dict. The metadata holds
the format version, a checksum, and the structure as JSON. In the structure `null`, booleans, ints and strings stand for
themselves, and anything else is a list that begins with a tag. Loading runs no code from the file.
"""

from __future__ import annotations

import collections
import enum
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from pliant.core import dtypes
from pliant.core.number import read_array
from pliant.core.state import state
from pliant.core.tensor import Size, Tensor
from pliant.interop.checkpoints import is_checkpoint, read_checkpoint
from pliant.nn.modules.hooks import Hooks
from pliant.nn.modules.module import Module
from pliant.nn.parameter import Parameter
from pliant.ops.arguments import expect_cpu
from pliant.ops.creation import from_numpy
from pliant.ops.placement import Device
from pliant.utils.files import File, read_all, write_atomically
from pliant.utils.whole_modules import (
    Unavailable,
    add_safe_globals,
    class_named,
    functions,
    name_of_class,
    safe_globals,
)

__all__ = ["add_safe_globals", "load", "safe_globals", "save"]

FORMAT_VERSION = 1

_SEQUENCES: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "size": Size,
    "set": set,
    "frozenset": frozenset,
    "hooks": Hooks,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": collections.OrderedDict, "counter": collections.Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
# NumPy's dtype for each of the format's. Only arrays have the wider unsigned ones, as NumPy's random state does.
_STORED_DTYPES = {
    "BOOL": np.dtype(np.bool_),
    "BF16": dtypes.bfloat16.numpy,
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def save(obj: Any, f: File) -> None:
    """Write nested dicts, lists and tuples of tensors, arrays, numbers and strings to a path or a binary file.

    A path is replaced atomically. Tensors that share memory are saved, and loaded, as separate tensors. A whole module
    is saved as its attributes and the name of its class, and what its parts share stays shared.
    """
    if state.interpreter is not None:
        raise RuntimeError("save: cannot save from inside a compiled function; return the values and save them outside")
    encoder = _Encoder()
    try:
        structure = json.dumps(encoder.encode(obj, ""), separators=(",", ":"))
    except RecursionError:
        raise ValueError("save: the object contains itself, or is nested too deeply") from None
    metadata = {
        "pliant.version": str(FORMAT_VERSION),
        "pliant.structure": structure,
        "pliant.checksum": _checksum(structure, encoder.arrays),
    }
    write_atomically(f, safetensors.numpy.save(encoder.arrays, metadata))


def load(f: File, map_location: Any = None, *, weights_only: bool | None = None, mmap: bool | None = None) -> Any:
    """Read what `save` or PyTorch's `save` wrote. Any other safetensors file gives a dict of its tensors.

    No code in a file is ever run. `weights_only=False` lets a file of Pliant's hold modules of any class that the
    program has defined. Tensors load on the CPU, so `map_location` has nothing to change, and `mmap` is a speed hint.
    """
    if not callable(map_location) and not isinstance(map_location, Mapping):
        expect_cpu("load", map_location)
    contents = read_all(f)
    if is_checkpoint(contents):
        return read_checkpoint(contents)
    arrays, metadata = _parse(contents)
    if not any(key.startswith("pliant.") for key in metadata):
        return {name: _tensor_of(name, array) for name, array in arrays.items()}
    version, structure = metadata.get("pliant.version", ""), metadata.get("pliant.structure", "")
    if version != str(FORMAT_VERSION):
        raise RuntimeError(
            f"load: the file has format version {version[:20]!r}, but this release reads version {FORMAT_VERSION}; "
            "upgrade Pliant"
        )
    if metadata.get("pliant.checksum") != _checksum(structure, arrays):
        raise _damaged("its checksum does not match its contents")
    try:
        return _Decoder(arrays, allows_any_class=weights_only is False).decode(json.loads(structure))
    except Unavailable as error:
        raise RuntimeError(str(error)) from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError) as error:
        raise _damaged(f"its structure is not valid ({error})") from None


def _damaged(reason: str) -> RuntimeError:
    return RuntimeError(f"load: the file is damaged, or is neither a safetensors file nor one of PyTorch's: {reason}")


def _checksum(structure: str, arrays: Mapping[str, np.ndarray]) -> str:
    names = sorted(arrays)
    total = zlib.crc32(json.dumps([structure, [(n, arrays[n].dtype.name, arrays[n].shape) for n in names]]).encode())
    for name in names:
        total = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, total)
    return f"crc32:{total:08x}"


def _parse(contents: bytes) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata of a safetensors file."""
    try:
        entries = dict(safetensors.deserialize(contents))
        # The library has checked the header, but gives its metadata only for paths.
        header = json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])
        arrays = {name: _array_of(name, entries[name]) for name in header if name != "__metadata__"}
    except (safetensors.SafetensorError, ValueError) as error:
        # The first bytes often show what was saved in its place: a web page, or a pointer of Git LFS.
        raise _damaged(f"{error}; it has {len(contents)} bytes, and begins with {contents[:32]!r}") from None
    return arrays, header.get("__metadata__") or {}


def _array_of(name: str, entry: Mapping[str, Any]) -> np.ndarray:
    if entry["dtype"] not in _STORED_DTYPES:
        raise _unknown_dtype(name, entry["dtype"])
    array = np.frombuffer(entry["data"], _STORED_DTYPES[entry["dtype"]]).reshape(entry["shape"])
    if array.dtype == np.bool_:
        # Generated code takes a bool to be a byte of 0 or 1.
        return np.asarray(array.view(np.uint8) != 0)
    return np.require(array, requirements=("A", "W"))


def _tensor_of(name: str, array: np.ndarray) -> Tensor:
    if array.dtype.name not in dtypes.BY_NAME:
        raise _unknown_dtype(name, array.dtype.name)
    return from_numpy(array)


def _unknown_dtype(name: str, dtype: str) -> RuntimeError:
    return RuntimeError(f"load: tensor {name!r} has dtype {dtype}, which Pliant does not have")


class _Encoder:
    """Splits an object into its structure and its arrays."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        # The number of each module, and of each tensor inside one, by its id.
        self.parts: dict[int, int] = {}
        self.module_depth = 0

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, Module) or (self.module_depth and isinstance(value, Tensor)):
            return self._part(value, path)
        # A masked array would come back without its mask, and a member of an enumeration as a bare value.
        if isinstance(value, np.ma.MaskedArray | enum.Enum):
            raise self._refusal(value, path)
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            return [tag, *self._store(np.asarray(value, value.dtype.newbyteorder("=")), path)]
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, float):
            return ["float", value.hex()]
        if isinstance(value, complex):
            return ["complex", value.real.hex(), value.imag.hex()]
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if isinstance(value, dtypes.DType):
            return ["dtype", value.name]
        if isinstance(value, Device):
            return ["device", str(value)]
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, Mapping):
            pairs = [[self.encode(key, path), self.encode(item, _joined(path, key))] for key, item in value.items()]
            return [_TAGS.get(type(value), "dict"), *pairs]
        if type(value) in _TAGS:
            return [_TAGS[type(value)], *(self.encode(item, _joined(path, place)) for place, item in enumerate(value))]
        if callable(value) and (names := [name for name, function in functions().items() if function is value]):
            return ["function", names[0]]
        raise self._refusal(value, path)

    def _refusal(self, value: Any, path: str) -> TypeError:
        remedy = "its state_dict()" if hasattr(value, "state_dict") else "tensors, numbers, strings, lists and dicts"
        remedy = "the module's state_dict()" if self.module_depth else remedy
        return TypeError(f"save: cannot save the {type(value).__name__} at {_place(path)}; save {remedy} instead")

    def _part(self, part: Module | Tensor, path: str) -> list[Any]:
        if id(part) in self.parts:
            return ["part", self.parts[id(part)]]
        number = self.parts[id(part)] = len(self.parts)
        if isinstance(part, Tensor):
            return ["part", number, self._tensor(part, path)]
        self.module_depth += 1
        attributes = self.encode(part.__getstate__(), path)
        self.module_depth -= 1
        return ["module", number, name_of_class(type(part)), attributes]

    def _tensor(self, tensor: Tensor, path: str) -> list[Any]:
        if tensor._is_wrapper:
            raise TypeError(f"save: the tensor at {_place(path)} is jagged; save its values() and offsets()")
        tag = "parameter" if isinstance(tensor, Parameter) else "tensor"
        return [tag, *self._store(read_array(tensor), path), tensor.requires_grad]

    def _store(self, array: np.ndarray, path: str) -> tuple[str, bool]:
        """The name under which `array` is kept, and whether it is kept as pairs of real and imaginary parts."""
        is_paired = array.dtype in (np.complex64, np.complex128)
        if not is_paired and array.dtype not in _STORED_DTYPES.values():
            raise TypeError(f"save: cannot save the array of {array.dtype} at {_place(path)}; save its tolist()")
        name = path.encode(errors="replace").decode() or "tensor"
        while name in self.arrays or name == "__metadata__":
            name += "'"
        self.arrays[name] = np.asarray(np.stack([array.real, array.imag], -1) if is_paired else array, order="C")
        return name, is_paired


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _place(path: str) -> str:
    return repr(path) if path else "the top"


class _Decoder:
    """Puts a structure and its arrays together again."""

    def __init__(self, arrays: dict[str, np.ndarray], allows_any_class: bool) -> None:
        self.arrays = arrays
        self.allows_any_class = allows_any_class
        self.parts: dict[int, Any] = {}

    def decode(self, node: Any) -> Any:
        match node:
            case None | int() | str():
                return node
            case ["float", str(digits)]:
                return float.fromhex(digits)
            case ["complex", str(real), str(imaginary)]:
                return complex(float.fromhex(real), float.fromhex(imaginary))
            case ["bytes", str(digits)]:
                return bytes.fromhex(digits)
            case ["dtype", str(name)]:
                return dtypes.BY_NAME[name]
            case ["device", str(name)]:
                return Device(name)
            case ["function", str(name)]:
                return functions()[name]
            case ["part", int(number)]:
                return self.parts[number]
            case ["part", int(number), tensor]:
                return self.parts.setdefault(number, self.decode(tensor))
            case ["module", int(number), str(name), attributes]:
                module: Module = object.__new__(class_named(name, self.allows_any_class))
                self.parts[number] = module
                getattr(module, "__setstate__", vars(module).update)(self.decode(attributes))
                return module
            case ["array" | "scalar" as tag, str(name), bool(is_paired)]:
                array = self._take(name, is_paired)
                return array if tag == "array" else array[()]
            case ["tensor" | "parameter" as tag, str(name), bool(is_paired), bool(requires_grad)]:
                tensor = from_numpy(self._take(name, is_paired))
                return Parameter(tensor, requires_grad) if tag == "parameter" else tensor.requires_grad_(requires_grad)
            case [str(tag), *items] if tag in _SEQUENCES:
                return _SEQUENCES[tag](map(self.decode, items))
            case [str(tag), *pairs] if tag in _MAPPINGS:
                return _MAPPINGS[tag]({self.decode(key): self.decode(item) for key, item in pairs})
        raise ValueError(f"unknown entry {str(node)[:40]}")

    def _take(self, name: str, is_paired: bool) -> np.ndarray:
        array = self.arrays.pop(name)
        if not is_paired:
            return array
        if array.dtype not in (np.float32, np.float64):
            raise ValueError(f"complex tensor {name!r} has parts of dtype {array.dtype}")
        return array.view(dtypes.BY_NUMPY[array.dtype].to_complex().numpy).reshape(array.shape[:-1])
