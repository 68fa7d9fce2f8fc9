"""Lazy mode: record ops as ordinary code runs, and run them as one compiled program when a value is needed.

There are no stand-ins here. The user's own tensors hold graph values while their ops are pending, and are given
arrays at the next sync, so histories, gradients and identities need no translation. A tensor whose size depends on
data keeps its symbolic shape until the block ends, which lets the next program serve every size too.

Memory that NumPy can reach may change before the sync, and may be read before it. So an op takes a copy of it, and a
write to it runs at once. So does every op on the GPU.
"""

from __future__ import annotations

import collections
import contextlib
import math
import sys
import time
import traceback
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from pliant.autograd.graph_derivative import symbols_needed
from pliant.backends.cpu.executable import Executable
from pliant.capture.boundary.overlap import Footprint, is_writable
from pliant.capture.statistics import count
from pliant.core import dtypes
from pliant.core.arrays import Array, DeviceArray, is_array, is_in_host_memory, on_host
from pliant.core.dispatch import evaluate, evaluate_on_gpu
from pliant.core.lending import is_lent
from pliant.core.location import is_internal
from pliant.core.locks import fork_safe_lock
from pliant.core.number import SymFloat
from pliant.core.primitive import Primitive
from pliant.core.state import setting, state
from pliant.core.storage import DataStorage, Storage
from pliant.core.tensor import Tensor, escaped
from pliant.core.types import Number, Params
from pliant.graph.ir import Graph, Value, live_nodes, map_sizes, sizes_in
from pliant.graph.size_nodes import item
from pliant.graph.tracer import Tracer, parameter_key
from pliant.primitives.creation import full, literal
from pliant.primitives.elementwise import convert
from pliant.primitives.indexing import Gather
from pliant.primitives.transfer import transfer
from pliant.primitives.views import detach
from pliant.sizes import SymBool, SymInt, prove
from pliant.sizes.arithmetic import substitute
from pliant.sizes.expression import Extent, Symbol, oldest_first, symbols_of
from pliant.sizes.scope import current_scope, using_scope
from pliant.sizes.symbolic import unwrap, wrap

__all__ = ["lazy", "sync"]

# A constant tensor of more elements is computed inside the program instead of being stored.
_LARGEST_FILL = 2**16
# The functions that lie between a request for text and the question whether to show a value.
_FORMATTERS = frozenset({"__format__", "__str__", "formats_values", "shows_value"})
_LARGEST_COPY = 2**20
_MOST_PROGRAMS = 256
_programs: collections.OrderedDict[Hashable, Executable] = collections.OrderedDict()
_programs_lock = fork_safe_lock()
# What `_Fingerprint` puts in place of a graph's first symbol, its second, and so on.
_placeholders: dict[int, Symbol] = {}


class _Fingerprint:
    """Describes graphs so that two recordings of the same ops compare equal."""

    def __init__(self) -> None:
        self._symbols: dict[Symbol, Extent] = {}
        self._bounds: list[Hashable] = []

    def size(self, size: Extent) -> Extent:
        for symbol in oldest_first(symbols_of(size) - self._symbols.keys()):
            position = len(self._symbols)
            self._symbols[symbol] = _placeholders.setdefault(position, Symbol(f"n{position}", lower=None))
            self._bounds.append((position, map_sizes((symbol.lower, symbol.upper), self.size)))
        return substitute(size, self._symbols)

    def of(self, graph: Graph) -> Hashable:
        positions = {value: position for position, value in enumerate(graph.inputs)}
        parts: list[Hashable] = [
            map_sizes((*(tuple(value.type) for value in graph.inputs), *graph.size_inputs), self.size)
        ]
        for node in graph.nodes:
            params = map_sizes(map_sizes(tuple(node.params.items()), self.of, Graph), self.size)
            shapes = map_sizes((*(value.shape for value in node.outputs), *node.defines), self.size)
            parts.append((node.primitive, *(positions[value] for value in node.inputs), parameter_key(params), shapes))
            positions.update((value, position) for position, value in enumerate(node.outputs, len(positions)))
        return (*parts, tuple(positions[value] for value in graph.outputs), tuple(self._bounds))


def _executable(graph: Graph, updates: dict[int, int]) -> Executable:
    with _programs_lock:
        key = (_Fingerprint().of(graph), tuple(updates.items()))
        if key not in _programs:
            start = time.perf_counter()
            _programs[key] = Executable(graph, updates)
            count(compiles=1, compile_seconds=time.perf_counter() - start)
            if len(_programs) > _MOST_PROGRAMS:
                _programs.popitem(last=False)
        _programs.move_to_end(key)
        return _programs[key]


def _move_to(tensor: Tensor, counters: Storage) -> None:
    """Give a tensor other counters for the same memory. What has saved it stays valid."""
    tensor._version_shift += tensor._storage.version - counters.version
    tensor._storage = counters


def _is_static(param: object) -> bool:
    return not any(True for _ in sizes_in(map_sizes(param, unwrap, SymInt | SymBool)))


class Recorder(Tracer):
    """The interpreter inside `lazy()`."""

    keeps_tape = True

    def __init__(self) -> None:
        super().__init__()
        # A long loop makes symbols without end, so none is kept longer than something mentions it.
        self.replacements = weakref.WeakKeyDictionary()  # type: ignore[assignment]
        self.ones = weakref.WeakSet()
        self._settled: weakref.WeakKeyDictionary[Symbol, Extent] = weakref.WeakKeyDictionary()
        # The tensors that hold graph values, oldest first. Those that nothing refers to need not be computed.
        self._pending: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._start()

    def _start(self) -> None:
        self.graph = Graph()
        self.children = []
        self.producers = {}
        self.facts.clear()
        self._forget()
        self._recorded.clear()
        self._arrays: dict[Value, np.ndarray] = {}
        self._inputs: dict[int, Value] = {}  # by the identity of the array
        self._owners: dict[Value, Storage] = {}  # of the values that were carried over from the last sync
        # The memory to which each written eager tensor returns.
        self._homes: dict[Tensor, np.ndarray] = {}
        self._read = Footprint((), ())
        self._written = Footprint((), ())
        self._written_storages: set[Storage] = set()
        # By the identity of an array that NumPy can reach: the array, and its latest copy.
        self._copies: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._owes_write = False
        # During a write: the tensor that it gives a new value, and the old one.
        self._replacing: tuple[Tensor, object] | None = None

    def _input(self, array: np.ndarray, shape: tuple[Extent, ...]) -> Value:
        if id(array) not in self._inputs:
            value = self._inputs[id(array)] = Value(shape, dtypes.BY_NUMPY[array.dtype])
            self._arrays[value] = array
            self._read.add(array)
            self.producers[value] = None
        return self._inputs[id(array)]

    def _as_it_is(self, array: np.ndarray) -> np.ndarray:
        """An array that will still have the present elements of `array` at the sync."""
        if not is_lent(array):
            return array
        known = self._copies.get(id(array))
        if known is None or known[1].tobytes() != array.tobytes():
            known = self._copies[id(array)] = array, array.copy()
        return known[1]

    # The interpreter of primitives.

    def adopt(self, tensor: Tensor) -> Tensor:
        data = tensor._data
        if type(data) is DeviceArray:
            return tensor
        if is_in_host_memory(data):
            # An empty view overlaps nothing, but its history still follows its base.
            if self._homes and (tensor._storage in self._written_storages or self._written.touches(data)):
                self.sync()
        elif id(tensor) not in self._pending:
            escaped(tensor)
        elif self._owners.get(data) is tensor._storage and is_lent(self._arrays[data]):
            self._release(tensor, is_final=True)
        return tensor

    def created(self, tensor: Tensor) -> None:
        self._pending[id(tensor)] = tensor

    def defers_write(self, target: Tensor, value: Tensor) -> bool:
        if DeviceArray in (type(target._data), type(value._data)):
            self._settle([target, value])
            return False
        # Filling in a batch, as by `mask[:count] = 1`, would otherwise make each step's program different.
        has_arrays = is_in_host_memory(target._data) and is_in_host_memory(value._data)
        return not has_arrays or self._read.touches(target._data)

    def writing(self, tensor: Tensor) -> None:
        array = tensor._data
        if is_in_host_memory(array) and tensor._view is None:
            if not is_writable(array):
                raise RuntimeError("this tensor is read-only, or its elements share memory; clone() it before writing")
            self._input(array, array.shape)
            self._homes[tensor] = array
            self._owes_write |= is_lent(array)
            self._written.add(array)
            self._written_storages.add(tensor._storage)
            tensor._storage.strides = tuple(stride // array.itemsize for stride in array.strides)
        elif tensor._view is None:
            self._replacing = tensor, array
        self._pending[id(tensor)] = tensor

    def written(self, storage: Storage) -> None:
        replacing, self._replacing = self._replacing, None
        if replacing is not None and storage.has_unversioned_writes:
            # A derivative keeps its op's result under another name, and sees what is written through `.data`.
            base, old = replacing
            for alias in [each for each in self._pending.values() if each._storage is storage and each._data is old]:
                alias._data = base._data if alias._view is None else old
        if self._owes_write:
            self.sync()

    def reshaping(self, tensor: Tensor, op: str) -> None:
        if tensor in self._homes:
            self.sync()

    def rebinding(self, tensor: Tensor) -> Tensor:
        former = tensor._step_aside()
        self._pending.pop(id(tensor), None)
        if tensor in self._homes:
            self._homes[former] = self._homes.pop(tensor)
        return former

    def value_of(self, tensor: Tensor) -> Value:
        data = tensor._data
        return self._input(self._as_it_is(data), data.shape) if is_in_host_memory(data) else super().value_of(tensor)

    def overwrite(self, old: Tensor, new: Tensor) -> Value:
        # The tape holds the histories, and these graphs are never differentiated.
        return self.value_of(new)

    def run(self, primitive: Primitive, inputs: Sequence[Tensor], params: Params) -> tuple[Value | Array, ...]:
        if primitive is transfer or any(type(tensor._data) is DeviceArray for tensor in inputs):
            self._settle(inputs)
            settled = self._settled_params(params)
            with setting(interpreter=None), using_scope(None):
                return evaluate_on_gpu(primitive, [tensor._data for tensor in inputs], settled)
        # Numbers, literals and slices of a data set differ from step to step, so they must be inputs of the program.
        is_input = primitive is literal or (primitive is full and prove(math.prod(params["shape"]) <= _LARGEST_FILL))
        if is_input or (primitive.is_view and is_in_host_memory(inputs[0]._data)):
            params = {name: map_sizes(param, unwrap, SymInt | SymBool) for name, param in params.items()}
            if _is_static(tuple(params.values())):
                return evaluate(primitive, [tensor._data for tensor in inputs], params)
        # A view has to follow the memory, and a few rows of a data set are not worth a copy of all of it.
        if inputs and is_in_host_memory(source := inputs[0]._data):
            picks_rows = isinstance(primitive, Gather) and source.nbytes > _LARGEST_COPY
            if (primitive.is_view or picks_rows) and is_lent(source):
                return self._run_now(primitive, inputs, params)
        return super().run(primitive, inputs, params)

    def _settle(self, tensors: Sequence[Tensor]) -> None:
        """Give tensors their arrays, for an op on the GPU. That has a queue of its own, so its ops are not recorded."""
        self.sync()
        for tensor in tensors:
            if not is_array(tensor._data):
                self._release(tensor, is_final=True)

    def _run_now(self, primitive: Primitive, inputs: Sequence[Tensor], params: Params) -> tuple[np.ndarray, ...]:
        self.sync()
        return evaluate(primitive, list(map(self._array_of, inputs)), self._settled_params(params))

    def _settled_params(self, params: Params) -> Params:
        unwrapped = {name: map_sizes(param, unwrap, SymInt | SymBool) for name, param in params.items()}
        return {name: map_sizes(param, self._value_of_size) for name, param in unwrapped.items()}

    def read(self, tensor: Tensor, lower: int | None = None, upper: int | None = None) -> Number:
        # An op that counts elements gives bounds. Anything else is the user's code, which wants a real number.
        if (lower is None and upper is None) or type(tensor._data) is DeviceArray:
            return (tensor._data if is_array(tensor._data) else self.freeze(tensor)).item()
        node = self.record(item, (self.value_of(convert(tensor, dtypes.int64)),), {}, True)
        if not node.defines:
            node.defines = (self.new_symbol("u", *(None if x is None else unwrap(x) for x in (lower, upper))),)
        return wrap(node.defines[0])

    def freeze(self, tensor: Tensor) -> np.ndarray:
        self.sync()
        return self._array_of(tensor)

    def peek(self, tensor: Tensor) -> np.ndarray:
        return self.freeze(tensor)

    def hint(self, size: Extent) -> int | None:
        if not all(symbol in self._settled for symbol in symbols_of(size)):
            self.sync()
        value = self._value_of_size(size)
        return value if isinstance(value, int) else None

    def formats_values(self) -> bool:
        # The user's code runs every time, so its text can show values. Pliant's own messages show the symbols.
        codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        return not is_internal(next(code for code in codes if code.co_name not in _FORMATTERS).co_filename)

    def as_float(self, size: Extent) -> float | SymFloat:
        return float(size) if isinstance(size, int) else super().as_float(size)

    # Running what was recorded.

    def sync(self) -> None:
        """Run the pending ops. If one raises, none has had any effect, and their results cannot be used."""
        tensors = list(self._pending.values())
        if not (tensors or self.graph.nodes):
            return
        try:
            with self.recording():
                arrays = self._run([tensor for tensor in tensors if tensor._view is None])
        except BaseException:
            self._pending.clear()
            raise
        finally:
            for tensor, home in self._homes.items():
                tensor._data, tensor._storage.strides = home, None
                self._pending.pop(id(tensor), None)
            self._start()
        for tensor, array in arrays.items():
            shape = tuple(map(self.simplify, tensor._data.shape))
            tensor._data = array if _is_static(shape) else self._input(array, shape)
        for tensor in tensors:
            self._release(tensor, is_final=False)

    def _run(self, roots: list[Tensor]) -> dict[Tensor, np.ndarray]:
        """The array of each of `roots` that has no home. Those that have one are written to it."""
        # Tensors with one value share an array only if they share storage.
        written = {(tensor._storage, tensor._data): home for tensor, home in self._homes.items()}
        keys = {tensor: (tensor._storage, tensor._data) for tensor in roots if tensor not in self._homes}
        found = dict(written)
        found.update(((storage, value), self._arrays[value]) for value, storage in self._owners.items())
        computed = list(dict.fromkeys(key for key in keys.values() if key not in found))
        symbols = [symbol for node in self.graph.nodes for symbol in node.defines]
        params = [{"shape": (), "value": symbol, "dtype": dtypes.int64} for symbol in symbols]
        outputs = [value for _, value in computed] + [self.record(full, (), each, True).outputs[0] for each in params]
        targets = {len(outputs) + i: self._inputs[id(home)] for i, home in enumerate(written.values())}
        results = self._call([*outputs, *(value for _, value in written)], targets)
        found.update(zip(computed, results))
        self._settled.update(zip(symbols, map(int, results[len(computed) :])))
        return {tensor: found[key] for tensor, key in keys.items()}

    def _call(self, outputs: list[Value], targets: dict[int, Value]) -> list[np.ndarray]:
        nodes = live_nodes(self.graph.nodes, outputs)
        if not nodes and not outputs:
            return []
        used = [*(value for node in nodes for value in node.inputs), *outputs, *targets.values()]
        inputs = [value for value in dict.fromkeys(used) if value in self._arrays]
        shown = {size for value in inputs for size in value.shape}
        sizes = [each for each in symbols_needed(nodes, inputs) if each in self._settled and each not in shown]
        updated = set(targets.values())
        arrays = [self._arrays[value] for value in inputs]
        # What was read through another tensor before a write must not see that write.
        passed = [
            array.copy()
            if not array.flags.c_contiguous or (value not in updated and self._written.touches(array))
            else array
            for value, array in zip(inputs, arrays)
        ]
        updates = {position: inputs.index(value) for position, value in targets.items()}
        with setting(interpreter=None), using_scope(None):
            executable = _executable(Graph(inputs, sizes, nodes, outputs), updates)
            results = executable(passed, [wrap(self._value_of_size(symbol)) for symbol in sizes])
        for position in updates.values():
            if passed[position] is not arrays[position]:
                np.copyto(arrays[position], passed[position])
        count(syncs=1)
        return results

    def _value_of_size(self, size: Extent) -> Extent:
        return substitute(size, self._settled)

    def _array_of(self, tensor: Tensor) -> np.ndarray:
        """The elements of a tensor that has no pending op."""
        view = tensor._view
        if is_array(tensor._data):
            return on_host(tensor._data)
        if view is None:
            return self._arrays[tensor._data]
        return evaluate(view.primitive, [self._array_of(view.parent)], self._settled_params(view.params))[0]

    def _release(self, tensor: Tensor, is_final: bool) -> None:
        """Give a tensor its array, unless its size is to stay symbolic."""
        view = tensor._view
        if not is_array(tensor._data):
            if view is None and not is_final:
                self._owners[tensor._data] = tensor._storage
                return
            if view is not None and not is_final:
                self._release(view.parent, is_final)
                if not is_in_host_memory(view.parent._data) or not _is_static(tuple(view.params.values())):
                    view.writes = -1  # so that it is recorded again when it is next used
                    return
            tensor._data = self._array_of(tensor)
            if view is not None and view.primitive is detach:
                # As in eager code, it must not keep the tape of its parent alive.
                tensor._view = None
                if not view.is_versioned:
                    _move_to(tensor, DataStorage(tensor._storage))
                elif view.parent._storage is not tensor._storage:
                    _move_to(tensor, view.parent._storage)
            elif view is not None and (counters := view.parent._storage) is not tensor._storage:
                # A view of a `.data` follows it, or a write through the view would outdate what was saved.
                view.writes = counters.writes if view.writes == tensor._storage.writes else -1
                _move_to(tensor, counters)
        self._pending.pop(id(tensor), None)

    def close(self) -> None:
        """Run what is pending, and leave only ordinary tensors and sizes that know their values."""
        self.sync()
        for tensor in list(self._pending.values()):
            self._release(tensor, is_final=True)
        with using_scope(None):
            eager = current_scope()
        if self._settled:
            known: Any = weakref.WeakKeyDictionary(eager.replacements)
            known.update(self._settled)
            eager.replacements = known


@contextlib.contextmanager
def lazy() -> Iterator[None]:
    """Record ops instead of running them. They run, fused, at `sync()`, when a value is read, and at the end."""
    if state.interpreter is not None:
        yield
        return
    recorder = Recorder()
    with recorder.recording():
        try:
            yield
        finally:
            recorder.close()


def sync() -> None:
    """Run the ops that lazy mode has recorded so far. Call it once a step. Outside `lazy()` it does nothing."""
    if isinstance(state.interpreter, Recorder):
        state.interpreter.sync()
