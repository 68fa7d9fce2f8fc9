"""An object as its arrays and, in JSON, its structure.

Each tensor is stored under its dotted path, so that any safetensors reader opens a saved state dict. In the structure,
`null`, booleans, numbers and strings stand for themselves, and anything else is a list that begins with a tag.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import datetime
import enum
import pathlib
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from pliant.core import dtypes
from pliant.core.number import read_array
from pliant.core.tensor import Size, Tensor
from pliant.jagged.tensor import JaggedTensor, Structure
from pliant.nn.modules.hooks import Hooks
from pliant.nn.modules.module import Module
from pliant.nn.parameter import Parameter, is_lazy
from pliant.ops.making.creation import from_numpy
from pliant.ops.placement import Device
from pliant.ops.sparse.construction import sparse_compressed_tensor, sparse_coo_tensor
from pliant.ops.sparse.patterns import Layout
from pliant.ops.sparse.tensor import SparseTensor
from pliant.utils.serialization.classes import class_named, functions, is_record, name_of_class
from pliant.utils.serialization.limits import DEEPEST_SAVED, Allowance
from pliant.utils.serialization.placeholder import Placeholder
from pliant.utils.serialization.safetensors_format import METADATA, can_store

_SEQUENCES: dict[str, Callable[[Iterable[Any]], object]] = {
    "list": list,
    "tuple": tuple,
    "size": Size,
    "set": set,
    "frozenset": frozenset,
    "hooks": Hooks,
}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": collections.OrderedDict, "counter": collections.Counter}
_NAMESPACES: dict[str, type] = {"namespace": argparse.Namespace, "simple_namespace": types.SimpleNamespace}
_PATHS: dict[str, type] = {
    "path": pathlib.PosixPath,
    "posix_path": pathlib.PurePosixPath,
    "windows_path": pathlib.PureWindowsPath,
}
_RANGES: dict[str, type] = {"range": range, "slice": slice}
_TIMES: dict[str, Any] = {"date": datetime.date, "time": datetime.time, "datetime": datetime.datetime}
_TAGS: dict[object, str] = {
    kind: tag for kinds in (_SEQUENCES, _MAPPINGS, _NAMESPACES, _PATHS, _RANGES, _TIMES) for tag, kind in kinds.items()
}
# The parts of a sparse tensor, which are also the names of its methods.
_SPARSE_PARTS = {
    Layout.sparse_coo: ("_indices", "_values"),
    Layout.sparse_csr: ("crow_indices", "col_indices", "values"),
    Layout.sparse_csc: ("ccol_indices", "row_indices", "values"),
}
# Bytes and strings that are longer are stored as arrays, and so are not copied into the JSON.
_LONGEST_TEXT = 1 << 16
_THEMSELVES = frozenset((float, bool, type(None)))


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _place(path: str) -> str:
    return repr(path) if path else "the top"


def _contents_of(record: Any) -> object:
    """The value of a member of an enumeration, or else the fields by name."""
    if isinstance(record, enum.Enum):
        return record.value
    if isinstance(record, tuple):
        return dict(zip(type(record)._fields, record))  # type: ignore[attr-defined]
    names = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
    return {name: getattr(record, name) for name in names} | getattr(record, "__dict__", {})


def _record(kind: Any, contents: Any) -> object:
    """The inverse of `_contents_of`."""
    if issubclass(kind, enum.Enum):
        return kind(contents)
    if issubclass(kind, tuple):
        return kind._make(contents[name] for name in kind._fields)
    record = object.__new__(kind)
    for name, value in contents.items():
        object.__setattr__(record, name, value)
    return record


class Encoder:
    """Splits an object into its structure and its arrays, which share its memory."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        # Each module and placeholder, and each tensor inside one, with its number, by its id.
        self._parts: dict[int, tuple[int, object]] = {}
        self._module_depth = 0

    def encode(self, value: object, path: str = "", depth: int = 0) -> object:
        """The structure of `value`, which lies under `path`."""
        if depth > DEEPEST_SAVED:
            raise ValueError(
                f"save: the object at {_place(path[:100])} contains itself, or is nested more than {DEEPEST_SAVED} "
                "levels deep; save a flatter structure"
            )
        if type(value) in _THEMSELVES:
            return value
        depth += 1
        if isinstance(value, Module | Placeholder) or (self._module_depth and isinstance(value, Tensor)):
            return self._part(value, path, depth)
        # Loops in place of comprehensions keep a level of nesting to one frame of Python's stack.
        node: list[object] = [_TAGS.get(type(value), "dict")]
        if type(value) not in _TAGS and is_record(type(value)):
            node = ["record", name_of_class(type(value)), self.encode(_contents_of(value), path, depth)]
        elif isinstance(value, range | slice):
            node.append(self.encode((value.start, value.stop, value.step), path, depth))
        elif isinstance(value, Mapping):
            for key, item in value.items():
                node.append([self.encode(key, path, depth), self.encode(item, _joined(path, key), depth)])
            if isinstance(value, collections.OrderedDict) and hasattr(value, "_metadata"):
                node = ["state_dict", self.encode(value._metadata, _joined(path, "_metadata"), depth), *node[1:]]
        elif isinstance(value, list | tuple | set | frozenset | collections.deque):
            if type(value) is collections.deque:
                node = ["deque", value.maxlen]
            elif type(value) not in _TAGS:
                raise self._refusal(value, path)
            for place, item in enumerate(value):
                node.append(item if type(item) in _THEMSELVES else self.encode(item, _joined(path, place), depth))
        elif node[0] in _NAMESPACES:
            node.append(self.encode(vars(value), path, depth))
        else:
            return self._leaf(value, path)
        return node

    def _leaf(self, value: object, path: str) -> object:
        match value:
            case np.ma.MaskedArray():
                raise TypeError(f"save: cannot save the masked array at {_place(path)}; save its tolist() instead")
            case np.ndarray() | np.generic() if value.dtype.kind in "SUMm" and not isinstance(value, str | bytes):
                described = value.dtype.str, value.shape, isinstance(value, np.generic)
                return ["raw_array", self.store_bytes(value.tobytes(), path), *described]
            case str() if len(value) > _LONGEST_TEXT:
                return ["long_string", self.store_bytes(value.encode(errors="surrogatepass"), path)]
            case bytes() if len(value) > _LONGEST_TEXT:
                return ["long_bytes", self.store_bytes(value, path)]
            case bytes():
                return ["bytes", value.hex()]
            case bytearray():
                return ["bytearray", self.store_bytes(value, path)]
            case np.ndarray() | np.generic() if not isinstance(value, str):
                return ["array" if isinstance(value, np.ndarray) else "scalar", *self._store(np.asarray(value), path)]
            # Python limits how many decimal digits it converts.
            case int() if value.bit_length() > 1024:
                return ["int", hex(value)]
            case None | int() | float() | str():
                return value
            case complex():
                return ["complex", value.real.hex(), value.imag.hex()]
            case dtypes.DType():
                return ["dtype", value.name]
            case datetime.date() | datetime.time() if type(value) in _TAGS:
                return [_TAGS[type(value)], value.isoformat()]
            case datetime.timedelta() if type(value) is datetime.timedelta:
                return ["timedelta", value.days, value.seconds, value.microseconds]
            case Device():
                return ["device", str(value)]
            case pathlib.PurePath() if type(value) in _TAGS:
                return [_TAGS[type(value)], str(value)]
            case Tensor():
                return self._tensor(value, path)
            case _ if callable(value) and (names := [name for name, known in functions().items() if known is value]):
                return ["function", names[0]]
        raise self._refusal(value, path)

    def _refusal(self, value: object, path: str) -> TypeError:
        remedy = "tensors, numbers, strings, lists and dicts"
        if self._module_depth:
            remedy = "the module's state_dict()"
        elif methods := [name for name in ("state_dict", "get_state") if hasattr(value, name)]:
            remedy = f"its {methods[0]}()"
        elif hasattr(value, "__dlpack__") and hasattr(value, "detach"):
            remedy = "pliant.from_dlpack(value.detach())"
        elif type(value).__module__ != "builtins" and getattr(value, "__dict__", None) and not callable(value):
            remedy = "vars(value)"
        return TypeError(f"save: cannot save the {type(value).__name__} at {_place(path)}; save {remedy} instead")

    def _part(self, part: Module | Placeholder | Tensor, path: str, depth: int) -> list[object]:
        if id(part) in self._parts:
            return ["part", self._parts[id(part)][0]]
        number = len(self._parts)
        self._parts[id(part)] = number, part
        if isinstance(part, Tensor):
            return ["part", number, self._tensor(part, path)]
        self._module_depth += 1
        if isinstance(part, Module):
            node = ["module", number, name_of_class(type(part)), self.encode(part.__getstate__(), path, depth)]
        else:
            contents = part.arguments, part.saved_state, part.entries, part.elements
            node = ["placeholder", number, part.class_name, self.encode(contents, path, depth)]
        self._module_depth -= 1
        return node

    def _tensor(self, tensor: Tensor, path: str) -> list[object]:
        if isinstance(tensor, JaggedTensor):
            (values, *offsets), structure = tensor._flatten()
            parts = [self._tensor(values, _joined(path, "values"))]
            parts += (self._tensor(x, _joined(path, f"offsets.{level}")) for level, x in enumerate(offsets))
            return ["jagged", structure.axes, structure.origin_depths, *parts]
        if isinstance(tensor, SparseTensor):
            plain, layout = tensor.detach(), tensor.layout
            parts = [self._tensor(getattr(plain, x)(), _joined(path, x.lstrip("_"))) for x in _SPARSE_PARTS[layout]]
            is_coalesced = tensor.is_sparse and tensor.is_coalesced()
            return ["sparse", layout.name, tuple(tensor.shape), is_coalesced, tensor.requires_grad, *parts]
        if tensor._is_wrapper or is_lazy(tensor):
            raise TypeError(f"save: the tensor at {_place(path)} has no elements; give it some, or leave it out")
        tag = "parameter" if isinstance(tensor, Parameter) else "tensor"
        return [tag, *self._store(read_array(tensor), path), tensor.requires_grad]

    def store_bytes(self, contents: bytes | bytearray, path: str) -> str:
        """The name under which `contents` are kept."""
        return self._store(np.frombuffer(contents, np.uint8), path)[0]

    def _store(self, array: np.ndarray, path: str) -> tuple[str, bool]:
        """The name under which `array` is kept, and whether it is kept as pairs of real and imaginary parts."""
        is_paired = array.dtype.name == "complex128"
        if not is_paired and not can_store(array.dtype):
            raise TypeError(f"save: cannot save the array of {array.dtype} at {_place(path)}; save its tolist()")
        name = path.encode(errors="replace").decode() or "tensor"
        while name in self.arrays or name == METADATA:
            name += f"'{len(self.arrays)}"
        self.arrays[name] = array[..., None].view(array.real.dtype) if is_paired else array
        return name, is_paired


class Decoder:
    """Puts a structure and its arrays together again."""

    def __init__(self, arrays: dict[str, np.ndarray], allows_any_class: bool, allowance: Allowance) -> None:
        self._arrays = arrays
        self._allows_any_class = allows_any_class
        self._allowance = allowance
        self._parts: dict[int, object] = {}
        self.placeholders: list[Placeholder] = []

    def decode(self, node: Any) -> Any:
        """The object with this structure."""
        match node:
            case None | int() | float() | str():
                return node
            case [str(tag), *items] if tag in _SEQUENCES:
                return _SEQUENCES[tag](list(map(self.decode, items)))
            case [str(tag), *pairs] if tag in _MAPPINGS:
                return _MAPPINGS[tag]({self.decode(key): self.decode(item) for key, item in pairs})
            case ["state_dict", metadata, *pairs]:
                state = collections.OrderedDict({self.decode(key): self.decode(item) for key, item in pairs})
                vars(state)["_metadata"] = self.decode(metadata)
                return state
            case ["deque", int() | None as longest, *items]:
                return collections.deque(list(map(self.decode, items)), longest)
            case [str(tag), attributes] if tag in _NAMESPACES:
                namespace = _NAMESPACES[tag]()
                vars(namespace).update(self.decode(attributes))
                return namespace
            case ["part", int(number)]:
                return self._parts[number]
            case ["part", int(number), ["tensor" | "parameter" | "jagged" | "sparse", *_] as tensor]:
                return self._parts.setdefault(number, self._tensor(tensor))
            case ["module", int(number), str(name), attributes]:
                if (kind := class_named(name, self._allows_any_class)) is None:
                    placeholder = self._placeholder(number, name.replace(":", "."))
                    placeholder.saved_state = self.decode(attributes)
                    return placeholder
                module = self._parts[number] = object.__new__(kind)
                getattr(module, "__setstate__", vars(module).update)(self.decode(attributes))
                return module
            case ["record", str(name), contents]:
                if (kind := class_named(name, self._allows_any_class)) is not None:
                    return _record(kind, self.decode(contents))
                placeholder = self._placeholder(-1, name.replace(":", "."))
                placeholder.saved_state = self.decode(contents)
                return placeholder
            case [str(tag), bounds] if tag in _RANGES:
                return _RANGES[tag](*self.decode(bounds))
            case ["placeholder", int(number), str(name), contents]:
                placeholder = self._placeholder(number, name)
                placeholder.arguments, placeholder.saved_state, entries, elements = self.decode(contents)
                placeholder.entries, placeholder.elements = dict(entries), list(elements)
                return placeholder
        return self._leaf(node)

    def _placeholder(self, number: int, name: str) -> Placeholder:
        placeholder = self._parts[number] = Placeholder(name, ())
        self.placeholders.append(placeholder)
        return placeholder

    def _leaf(self, node: object) -> object:
        match node:
            case ["float", str(digits)]:
                return float.fromhex(digits)
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["complex", str(real), str(imaginary)]:
                return complex(float.fromhex(real), float.fromhex(imaginary))
            case ["bytes", str(digits)]:
                return bytes.fromhex(digits)
            case ["long_bytes" | "bytearray" as tag, str(name)]:
                return (bytes if tag == "long_bytes" else bytearray)(self._arrays.pop(name).data)
            case ["long_string", str(name)]:
                return str(self._arrays.pop(name).data, errors="surrogatepass")
            case ["dtype", str(name)]:
                return dtypes.BY_NAME[name]
            case ["device", str(name)]:
                return Device(name)
            case ["function", str(name)]:
                return functions()[name]
            case [str(tag), str(text)] if tag in _PATHS:
                return _PATHS[tag](text)
            case [str(tag), str(text)] if tag in _TIMES:
                return _TIMES[tag].fromisoformat(text)
            case ["timedelta", int(days), int(seconds), int(microseconds)]:
                return datetime.timedelta(days, seconds, microseconds)
            case ["raw_array", str(name), str(code), list(shape), bool(is_scalar)] if code[1:2] in ("S", "U", "M", "m"):
                array = self._arrays.pop(name).view(np.dtype(code)).reshape(shape)
                return array[()] if is_scalar else array
            case ["array" | "scalar" as tag, str(name), bool(is_paired)]:
                array = self._take(name, is_paired)
                return array if tag == "array" else array[()]
        return self._tensor(node)

    def _tensor(self, node: Any) -> Tensor:
        match node:
            case ["tensor" | "parameter" as tag, str(name), bool(is_paired), bool(requires_grad)]:
                tensor = from_numpy(self._take(name, is_paired))
                return Parameter(tensor, requires_grad) if tag == "parameter" else tensor.requires_grad_(requires_grad)
            case ["jagged", list(axes), list(origin_depths), *parts]:
                return self._jagged(Structure(tuple(axes), tuple(origin_depths)), *map(self._tensor, parts))
            case ["sparse", "sparse_coo", list(shape), bool(is_coalesced), bool(requires_grad), indices, values]:
                tensors = self._tensor(indices), self._tensor(values)
                return sparse_coo_tensor(*tensors, shape, is_coalesced=is_coalesced).requires_grad_(requires_grad)
            case ["sparse", str(layout), list(shape), _, bool(requires_grad), starts, indices, values]:
                starts, indices, values = map(self._tensor, (starts, indices, values))
                tensor = sparse_compressed_tensor(starts, indices, values, shape, layout=Layout[layout])
                return tensor.requires_grad_(requires_grad)
        raise ValueError(f"unknown entry {str(node)[:40]}")

    def _jagged(self, structure: Structure, values: Tensor, *offsets: Tensor) -> Tensor:
        """Compiled code trusts a jagged tensor's offsets, so they are checked here."""
        axes, depths = structure.axes, structure.origin_depths
        shown = [axis for axis in axes if axis is not None]
        is_valid = (
            len(axes) - 1 == len(depths) == len(offsets) < 64
            and (axes[-1] is not None or not offsets)
            and len(set(shown)) == len(shown)
            and all(type(axis) is int and 0 <= axis < values.ndim - 1 + len(shown) for axis in shown)
            and all(type(origin) is int and 0 < origin <= depth for depth, origin in enumerate(depths, 1))
            and all(x.dtype is dtypes.int64 and x.ndim == 1 and len(x) and x[0] == 0 for x in offsets)
            and all((x[:-1] <= x[1:]).all() for x in offsets)
        )
        if not is_valid:
            raise ValueError("the offsets or the axes of a jagged tensor are wrong")
        most_entries = 0
        for depth, (origin, vector) in enumerate(zip(depths, offsets), 1):
            if origin == depth:
                most_entries = int(vector[-1])
            else:
                # Such a level repeats its lengths for each entry of the level above.
                self._allowance.spend(8 * most_entries)
                most_entries *= int(np.diff(read_array(vector)).max(initial=0))
        # Nothing else may write to offsets, and these may lie in a mapping.
        return structure.unflatten([values, *(vector.clone() for vector in offsets)])

    def _take(self, name: str, is_paired: bool) -> np.ndarray:
        array = self._arrays.pop(name)
        if not is_paired:
            return array
        if array.dtype not in (np.float32, np.float64):
            raise ValueError(f"complex tensor {name!r} has parts of dtype {array.dtype}")
        return array.view(dtypes.BY_NUMPY[array.dtype].to_complex().numpy).reshape(array.shape[:-1])
