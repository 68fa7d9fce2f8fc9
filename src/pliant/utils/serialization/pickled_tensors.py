"""PyTorch's tensors, made from what a pickle says about them.

A tensor is a call on a *storage*: a run of elements that tensors may share, and that stands here as a vector.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pliant.core import dtypes
from pliant.core.dtypes import DType
from pliant.core.number import read_array
from pliant.core.storage import Storage
from pliant.core.tensor import Size, Tensor, from_data
from pliant.jagged.construction import from_list, from_offsets
from pliant.nn.parameter import Parameter
from pliant.ops.conversion import TYPE_NAMES
from pliant.ops.placement import Device
from pliant.ops.sparse.construction import sparse_compressed_tensor, sparse_coo_tensor
from pliant.ops.sparse.patterns import Layout
from pliant.utils.serialization.limits import OBJECT_BYTES, Allowance
from pliant.utils.serialization.pickled_values import counts, plain_vocabulary
from pliant.utils.serialization.placeholder import Placeholder
from pliant.utils.serialization.plain_pickle import Vocabulary, expect
from pliant.utils.serialization.source import elements_of

# A quantized tensor stays a placeholder, whose arguments hold its integers and their scale.
_STORAGE_DTYPES = {f"{name}Storage": dtype for dtype, name in TYPE_NAMES.items()} | {
    "QInt8Storage": dtypes.int8,
    "QInt32Storage": dtypes.int32,
    **dict.fromkeys(("UntypedStorage", "QUInt8Storage", "QUInt4x2Storage", "QUInt2x4Storage"), dtypes.uint8),
}


def storage_dtype(kind: object) -> DType:
    """The dtype of the elements of a class of storages."""
    return _STORAGE_DTYPES[expect(kind, Placeholder).class_name.rpartition(".")[2]]


def part_of_storage(storage: Tensor, start: object, length: object) -> Tensor:
    """A storage that lies in another, as PyTorch had them before its release 0.4."""
    first, count = counts((start, length))
    return strided(storage, first, (count,), (1,))


def _elements(storage: object) -> np.ndarray:
    elements = read_array(expect(storage, Tensor)) if type(storage) is Tensor else None
    if elements is None or elements.ndim != 1 or not elements.flags.c_contiguous:
        raise ValueError("a tensor is described wrongly")
    return elements


def strided(storage: Tensor, offset: object, shape: object, strides: object) -> Tensor:
    """The tensor that lies in `storage` like this."""
    elements, (start,), sizes, steps = _elements(storage), counts((offset,)), counts(shape), counts(strides)
    if len(sizes) != len(steps):
        raise ValueError("a tensor is described wrongly")
    if 0 in sizes:
        return from_data(np.empty(sizes, elements.dtype))
    # A dimension of size 1 may have any stride.
    steps = tuple(step if size > 1 else min(step, elements.size) for size, step in zip(sizes, steps))
    length = 1 + sum((size - 1) * step for size, step in zip(sizes, steps))
    if start + length > elements.size:
        raise ValueError(
            f"a tensor of shape {sizes}, strides {steps} and offset {start} overruns its storage of "
            f"{elements.size} elements"
        )
    window, in_bytes = elements[start : start + length], [step * elements.itemsize for step in steps]
    return from_data(np.ndarray(sizes, elements.dtype, window, strides=in_bytes), storage._storage)


def _parameter(data: object = None, requires_grad: object = True, *hooks_and_attributes: object) -> object:
    if not isinstance(data, Tensor):
        return NotImplemented
    is_trained = bool(expect(requires_grad, int))
    return data.requires_grad_(is_trained) if data._is_wrapper else Parameter(data, is_trained)


class _Tensors:
    """The functions that PyTorch names for its tensors. Whatever they copy is counted."""

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self.makers: dict[str, Callable[..., object]] = {
            "torch._utils._rebuild_tensor": self.dense,
            "torch._utils._rebuild_tensor_v2": self.dense,
            "torch._utils._rebuild_tensor_v3": self.dense_over_bytes,
            "torch._utils._rebuild_device_tensor_from_numpy": self.from_another_device,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": self.from_another_device,
            "torch._utils._rebuild_sparse_tensor": self.sparse,
            "torch._utils._rebuild_nested_tensor": self.nested,
            "torch.nested._internal.nested_tensor._rebuild_njt": self.jagged,
            "torch._tensor._rebuild_from_type_v2": self.of_a_subclass,
        }

    def _copied(self, tensor: object) -> Tensor:
        dense = expect(tensor, Tensor)
        self.allowance.spend(8 * read_array(dense).size)
        return dense

    def dense(
        self, storage: Tensor, offset: object, shape: object, strides: object, requires_grad: object = False, *rest: Any
    ) -> Tensor:
        tensor, flags = strided(storage, offset, shape, strides), expect(rest[1] if rest[1:] else {}, dict)
        # PyTorch saves a pending conjugation or negation as a flag.
        for flag, resolve in (("conj", np.conjugate), ("neg", np.negative)):
            if flags.get(flag) is True:
                self.allowance.spend(_elements(storage).nbytes)
                storage = from_data(resolve(_elements(storage)).astype(storage.dtype.numpy, copy=False), Storage())
                tensor = strided(storage, offset, shape, strides)
        return tensor.requires_grad_(requires_grad is True)

    def dense_over_bytes(self, storage: Tensor, *arguments: Any) -> object:
        """A tensor of a dtype that has no class of storages."""
        offset, shape, strides, requires_grad, hooks, dtype, *flags = arguments
        if not isinstance(dtype, DType) or dtype is dtypes.bool or storage.dtype is not dtypes.uint8:
            return NotImplemented
        raw = _elements(storage)
        whole = raw[: raw.size - raw.size % dtype.itemsize]
        self.allowance.spend(0 if whole.view(dtype.numpy).flags.aligned else whole.size)
        typed = from_data(elements_of(whole, dtype.numpy), storage._storage)
        return self.dense(typed, offset, shape, strides, requires_grad, hooks, *flags)

    def from_another_device(self, data: object, dtype: object, device: object, requires_grad: object) -> object:
        if not isinstance(dtype, DType):
            return NotImplemented
        array = data if isinstance(data, np.ndarray) else read_array(expect(data, Tensor))
        self.allowance.spend(array.size * dtype.itemsize)
        return from_data(array.astype(dtype.numpy, order="C")).requires_grad_(requires_grad is True)

    def of_a_subclass(self, maker: object, kind: object, arguments: object, attributes: object) -> object:
        """A tensor that had a class or attributes of its own, as a module's buffer does. They are dropped."""
        function = self.makers.get(expect(maker, Placeholder).class_name)
        return NotImplemented if function is None else function(*expect(arguments, tuple))

    def sparse(self, layout: object, parts: object) -> object:
        match layout, parts:
            case Layout.sparse_coo, (indices, values, size, *flag):
                is_coalesced = any(each is True for each in flag)
                indices, values = self._copied(indices), self._copied(values)
                return sparse_coo_tensor(indices, values, counts(size), is_coalesced=is_coalesced)
            case Layout() as compressed, (starts, indices, values, size):
                starts, indices, values = map(self._copied, (starts, indices, values))
                return sparse_compressed_tensor(starts, indices, values, counts(size), layout=compressed)
        return NotImplemented

    def jagged(self, keywords: object) -> object:
        match keywords:
            case {"values": Tensor() as values, "offsets": offsets, "lengths": None, "_ragged_idx": int(axis)}:
                leaf = values.detach().movedim(axis - 1, 0).detach().requires_grad_(values.requires_grad)
                rows = from_offsets(leaf, self._copied(offsets))
                return rows if axis == 1 else rows.movedim(1, axis)
        return NotImplemented

    def nested(self, storage: Tensor, shapes: object, strides: object, offsets: object) -> object:
        """The older kind of nested tensor, if its rows differ in their first dimension alone."""
        tables = [self._copied(table) for table in (offsets, shapes, strides)]
        self.allowance.spend(OBJECT_BYTES * sum(table.numel() + len(table) for table in tables))
        layouts = zip(*(table.tolist() for table in tables), strict=True)
        rows = [self._copied(strided(storage, *layout)) for layout in layouts]
        is_jagged = len({(row.ndim, row.shape[1:]) for row in rows}) == 1 and rows[0].ndim
        return from_list(rows) if is_jagged else NotImplemented


def _device(name: object, index: object = None) -> Device:
    return Device(expect(name, str), expect(index, int | None))


def _first(value: object, *type_names: object) -> object:
    return value


def pytorch_vocabulary(allowance: Allowance, encoding: str) -> Vocabulary:
    """What a pickle of PyTorch's may name."""
    plain, layouts = plain_vocabulary(allowance, encoding), {f"torch.{layout.name}": layout for layout in Layout}
    makers: dict[str, Callable[..., object]] = {
        **plain.makers,
        **_Tensors(allowance).makers,
        "torch._utils._rebuild_parameter": _parameter,
        "torch._utils._rebuild_parameter_with_state": _parameter,
        "torch.nn.parameter.Parameter": _parameter,
        "torch.serialization._get_layout": lambda name: layouts.get(expect(name, str), NotImplemented),
        "torch.Size": lambda sizes: Size(counts(sizes)),
        "torch.device": _device,
        # TorchScript notes the types of containers like this.
        "torch.jit._pickle.restore_type_tag": _first,
        **{f"torch.jit._pickle.build_{kind}list": _first for kind in ("int", "double", "bool", "tensor")},
    }
    return plain._replace(constants={f"torch.{name}": dtype for name, dtype in dtypes.BY_NAME.items()}, makers=makers)
