"""Run one primitive at once. A view is arithmetic on strides, and anything else is a program of one node.

Such a program has a symbol for each distinct size of the call other than 0 and 1, so it serves all calls whose sizes
are equal in the same places.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from pliant.backends.cuda.executable import Executable
from pliant.backends.cuda.gpu import Gpu
from pliant.core import dispatch, dtypes
from pliant.core.arrays import Array, DeviceArray, contiguous, on_host
from pliant.core.contract import SIZE, SIZES
from pliant.core.layout import reshaped_strides
from pliant.core.primitive import Primitive, ViewPrimitive
from pliant.core.types import Params, TensorType
from pliant.graph.ir import Graph, Node, Value, map_sizes, parameter_key
from pliant.primitives import views
from pliant.primitives.checks import ensure_all
from pliant.primitives.creation import full, literal
from pliant.primitives.reductions import reduce_min
from pliant.primitives.reinterpretation import reinterpret
from pliant.primitives.transfer import transfer
from pliant.sizes.expression import Extent, Symbol

# What an op makes for itself stays on the host up to this size. It often ends there, as jagged offsets do.
_LARGEST_ON_HOST = 256
_MOST_PROGRAMS = 2048


def evaluate(gpu: Gpu, primitive: Primitive, arrays: Sequence[Array], params: Params) -> tuple[Array, ...]:
    """The results of a primitive that has an operand on the GPU, or that an op on the GPU calls."""
    if primitive is transfer:
        (array,) = arrays
        if params["device"] == "cuda":
            return (_filled(gpu, array),)
        return (on_host(array) if isinstance(array, DeviceArray) else array.copy(),)
    if DeviceArray not in map(type, arrays) and not _makes_much(primitive, arrays, params):
        return dispatch.evaluate(primitive, list(map(on_host, arrays)), params)
    if isinstance(primitive, ViewPrimitive):
        assert isinstance(arrays[0], DeviceArray)
        return (_view(primitive, arrays[0], params),)
    if primitive is literal:
        return (_filled(gpu, params["array"]),)
    if primitive is full:
        element = dispatch.evaluate(full, (), {**params, "shape": ()})[0]
        return (_filled(gpu, np.broadcast_to(element, params["shape"])),)
    if (
        primitive is ensure_all
        and evaluate(gpu, reduce_min, arrays[:1], {"axes": tuple(range(arrays[0].ndim))})[0].item()
    ):
        return ()
    is_alone = primitive.is_collective or any(isinstance(param, Graph) for param in params.values())
    if primitive is ensure_all or primitive.signature is None or is_alone:
        return tuple(_filled(gpu, x) for x in dispatch.evaluate(primitive, list(map(on_host, arrays)), params))
    return _Call(gpu, primitive, arrays, params).run()


def _filled(gpu: Gpu, source: Array) -> DeviceArray:
    result = gpu.empty(source.shape, source.dtype)
    result[...] = source
    return result


def _makes_much(primitive: Primitive, arrays: Sequence[Array], params: Params) -> bool:
    """Whether a primitive makes a large result from numbers alone, as a draw does from the generator's state."""
    if primitive.is_view or primitive.has_many_results or any(array.ndim for array in arrays):
        return False
    result = primitive.infer(*(TensorType((), dtypes.BY_NUMPY[array.dtype]) for array in arrays), **params)
    return math.prod(result.shape) > _LARGEST_ON_HOST


def _view(primitive: ViewPrimitive, array: DeviceArray, params: Params) -> DeviceArray:
    shape, dtype = primitive.infer(TensorType(array.shape, dtypes.BY_NUMPY[array.dtype]), **params)
    width = dtype.itemsize
    if primitive is views.as_real:
        return array.restrided(0, shape, (*array.strides, width), dtype.numpy)
    if primitive is views.as_complex or (primitive is reinterpret and width != array.itemsize):
        has_gaps = array.shape[-1] > 1 and array.strides[-1] != array.itemsize
        if has_gaps or any(number % width for number in (array.address, *array.strides[:-1])):
            array = array.copy()
        return array.restrided(0, shape, (*array.strides[:-1], width)[: len(shape)], dtype.numpy)
    if primitive is views.reshape:
        steps = tuple(stride // width for stride in array.strides)
        if array.flags.c_contiguous or (kept := reshaped_strides(array.shape, steps, shape, bool)) is None:
            return (array if array.flags.c_contiguous else array.copy()).restrided(0, shape)
        return array.restrided(0, shape, tuple(step * width for step in kept))
    offset = 0
    if primitive is views.take_slice:
        offset = params["start"] * array.strides[params["axis"]]
    elif primitive is views.affine:
        offset = sum(start * stride for start, stride in zip(params["origin"], array.strides))
    strides = primitive.strides(array.shape, array.strides, bool, **params)
    return array.restrided(offset if math.prod(shape) else 0, shape, strides, dtype.numpy)


@dataclass(frozen=True)
class _Size:
    """The place of a size among those that a program is passed."""

    place: int
    is_negative: bool


@dataclass(frozen=True)
class _Form:
    """All that a program depends on."""

    primitive: Primitive
    # The dtype and the shape of each operand. One with gaps is passed as a vector, with a length, origin and steps.
    operands: tuple[tuple[np.dtype, tuple[int | _Size, ...], tuple[int | _Size, ...] | None], ...]
    key: Hashable
    params: Params = field(compare=False)


class _Call:
    """One call, split into its form and what the program is passed."""

    def __init__(self, gpu: Gpu, primitive: Primitive, arrays: Sequence[Array], params: Params) -> None:
        assert primitive.signature is not None
        self._sizes: list[int] = []
        self._known: dict[int, _Size] = {}
        self._arrays: list[Array] = []
        operands = tuple(self._operand(gpu, array) for array in arrays)
        kinds = primitive.signature.params
        own = {
            name: map_sizes(param, self._size, int) if kinds.get(name) in (SIZE, SIZES) else param
            for name, param in params.items()
        }
        self._form = _Form(primitive, operands, parameter_key(tuple(own.items())), own)

    def _size(self, size: int, is_shared: bool = True) -> int | _Size:
        if size in (0, 1):
            return size
        if not (is_shared and size in self._known):
            self._sizes.append(size)
        made = _Size(len(self._sizes) - 1, size < 0)
        return self._known.setdefault(size, made) if is_shared else made

    def _operand(
        self, gpu: Gpu, array: Array
    ) -> tuple[np.dtype, tuple[int | _Size, ...], tuple[int | _Size, ...] | None]:
        if isinstance(array, np.ndarray) and not array.flags.c_contiguous:
            array = gpu.upload(array)
        shape, width = tuple(map(self._size, array.shape)), array.itemsize
        if isinstance(array, np.ndarray) or array.flags.c_contiguous or any(step % width for step in array.strides):
            self._arrays.append(contiguous(array))
            return array.dtype, shape, None
        low, high = array.bounds()
        self._arrays.append(array.restrided(low - array.address, ((high - low) // width,)))
        steps = (stride if size > 1 else 0 for size, stride in zip(array.shape, array.strides))
        numbers = (high - low, array.address - low, *steps)
        return array.dtype, shape, tuple(self._size(number // width, is_shared=False) for number in numbers)

    def run(self) -> tuple[Array, ...]:
        return tuple(_program(self._form)(self._arrays, self._sizes))


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _program(form: _Form) -> Executable:
    graph, symbols = Graph(), {}

    def symbol(size: _Size) -> Extent:
        if size.place not in symbols:
            symbols[size.place] = Symbol(f"s{size.place}", None if size.is_negative else 2)
        return symbols[size.place]

    def add(primitive: Primitive, inputs: Sequence[Value], params: Params) -> list[Value]:
        results = [Value(*each, on_gpu=True) for each in primitive.result_types((x.type for x in inputs), params)]
        graph.nodes.append(Node(primitive, tuple(inputs), params, tuple(results)))
        return results

    operands = []
    for dtype, *sizes in form.operands:
        shape, layout = map_sizes(tuple(sizes), symbol, _Size)
        graph.inputs.append(Value(shape if layout is None else layout[:1], dtypes.BY_NUMPY[dtype], on_gpu=True))
        operands.append(graph.inputs[-1])
        if layout is not None:
            view = {"shape": shape, "origin": layout[1:2], "steps": tuple((step,) for step in layout[2:])}
            operands[-1:] = add(views.affine, operands[-1:], view)
    graph.outputs = add(
        form.primitive, operands, {name: map_sizes(x, symbol, _Size) for name, x in form.params.items()}
    )
    graph.size_inputs = [symbols[place] for place in sorted(symbols)]
    return Executable(graph)
