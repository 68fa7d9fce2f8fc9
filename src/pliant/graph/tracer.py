"""Record primitive calls as a graph, without running them.

A tracer is both the interpreter of primitives and the scope of sizes. Tensors from outside the trace are never
changed: each gets a stand-in that is an input of the graph, and what happened to the stand-in says what to do to the
original afterwards.
"""

from __future__ import annotations

import contextlib
import itertools
import string
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from pliant.core import arrays, dtypes, journal
from pliant.core.arrays import Array, DeviceArray, is_array, on_host
from pliant.core.devices import is_on_gpu
from pliant.core.dispatch import current, refresh
from pliant.core.dtypes import DType
from pliant.core.location import Location, user_location
from pliant.core.number import SymFloat
from pliant.core.primitive import Primitive, TensorType
from pliant.core.state import setting, state
from pliant.core.storage import InputPlace, Storage
from pliant.core.tape import Leaf
from pliant.core.tensor import Tensor, escaped, from_data
from pliant.core.types import Params
from pliant.graph.interpreter import Evaluation
from pliant.graph.ir import Graph, Node, Value, live_nodes, map_sizes, parameter_key, shapes_of
from pliant.graph.size_nodes import check, check_parameters, item
from pliant.primitives import elementwise
from pliant.primitives.checks import ensure
from pliant.primitives.creation import full, literal, number
from pliant.primitives.transfer import placed, transfer
from pliant.primitives.views import detach, refine, reshape
from pliant.sizes import SymBool, SymInt, as_template
from pliant.sizes.expression import Expression, Extent, Symbol, symbols_of
from pliant.sizes.scope import Failure, Scope, describe, using_scope
from pliant.sizes.symbolic import DataDependentError, unwrap, wrap

# How many earlier calls, alike but for their sizes, a new one is compared with. It keeps a long unrolled loop linear.
_MOST_CANDIDATES = 32
# The longest chain of arithmetic on numbers that is run for a hint by itself, rather than with the whole graph.
_DEEPEST_SCALARS = 32
_SIZES, _SYMBOLIC = int | Expression, SymInt | SymBool


class NeedsRealCall(DataDependentError):
    """A trace that is part of no call would have to exchange data with other processes."""


@dataclass(eq=False)
class Capture:
    """A tensor from outside the trace that the traced code used."""

    original: Tensor
    stand_in: Tensor
    value: Value  # the graph's input; the stand-in has another value if it has been written


class Tracer(Scope):
    """The graph being recorded. With a `parent` it is a region, which has no example and may use outer values."""

    keeps_tape = False
    merges_histories = True
    notices_histories = False

    def __init__(self, parent: Tracer | None = None) -> None:
        super().__init__(parent)
        self.parent = parent
        self.children: list[Tracer] = []
        if parent is not None:
            parent.children.append(self)
        # Whether a derivative that the user wrote may stay Python. If not, it is traced into the graph.
        self.keeps_python: bool = parent is not None and parent.keeps_python
        self.graph = Graph()
        self.captures: dict[int, Capture] = {}
        self.producers: dict[Value, Node | None] = {}
        self._names: dict[str, Iterator[int]] = parent._names if parent else {}
        self._recorded: dict[Any, list[Node]] = {}
        self._items: dict[Symbol, Node] = {}
        self._input_tensors: set[Tensor] = set()
        self._example = Evaluation()
        self._evaluated_count = 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Make this the interpreter and the scope of the running thread."""
        with setting(interpreter=self), using_scope(self):
            yield

    def continued(self, known: Set[Symbol] | None = None) -> Tracer:
        """A tracer that goes on from here, without the example or any tensor, and leaves this one as it is.

        If only some symbols will be `known`, it reuses no node that mentions another.
        """
        other = Tracer()
        Scope.__init__(other, self)
        other.graph = Graph(list(self.graph.inputs), list(self.graph.size_inputs), list(self.graph.nodes))
        other.producers, other._items, other._names = dict(self.producers), dict(self._items), self._names
        other._recorded = {
            key: [node for node in nodes if known is None or node.symbols() <= known]
            for key, nodes in self._recorded.items()
        }
        return other

    def new_symbol(self, prefix: str, lower: Extent | None = 0, upper: Extent | None = None) -> Symbol:
        """A symbol with a fresh name. The prefix `s` is for sizes of inputs; any other marks one that data decides."""
        position = next(self._names.setdefault(prefix, itertools.count()))
        return Symbol(f"{prefix}{position}", lower, upper, from_data=prefix != "s")

    def add_input(
        self, shape: Sequence[Extent], dtype: DType, example: Array | None = None, on_gpu: bool = False
    ) -> Tensor:
        """A new input of the graph."""
        value = Value(tuple(shape), dtype, self.location(), on_gpu or type(example) is DeviceArray)
        self.graph.inputs.append(value)
        self.producers[value] = None
        if example is not None:
            self._example.bind([value], [example])
        tensor = from_data(value)
        tensor._storage.place = InputPlace()
        self._input_tensors.add(tensor)
        return tensor

    def add_size_input(self, example: int | None = None, lower: Extent | None = None) -> SymInt:
        """A new integer input of the graph."""
        symbol = self.new_symbol("s", lower)
        self.graph.size_inputs.append(symbol)
        if example is not None:
            self._example.sizes[symbol] = example
        return SymInt(symbol)

    def capture(self, tensor: Tensor, shape: Sequence[Extent] | None = None) -> Capture:
        """Make an input that stands for `tensor`. Unless a shape of symbols is given, it has the tensor's own."""
        data = tensor._data
        if tensor._view is not None and is_array(data):
            refresh(tensor)
        example = data if is_array(data) else None
        stand_in = self.add_input(
            map_sizes(tuple(data.shape), self.simplify) if shape is None else shape,
            tensor.dtype,
            example,
            is_on_gpu(tensor),
        )
        if tensor._node is not None:
            stand_in._node = Leaf(stand_in)
        self.captures[id(tensor)] = Capture(tensor, stand_in, stand_in._data)
        return self.captures[id(tensor)]

    def finish(self, outputs: Sequence[Tensor]) -> Graph:
        """The graph that computes `outputs` and makes every check recorded so far."""
        with self.recording():
            values = [self.value_of(current(output)) for output in outputs]
        graph = self.graph
        return Graph(list(graph.inputs), list(graph.size_inputs), live_nodes(graph.nodes, values), values)

    def location(self) -> Location:
        """The user's line for what is being recorded."""
        return state.location or user_location()

    def value_of(self, tensor: Tensor) -> Value:
        """The value of an adopted tensor, with the simplest shape known for it, so that each node's types agree."""
        value = tensor._data
        shape = tuple(map(self.simplify, value.shape))
        return value if shape == value.shape else self.record(refine, (value,), {"shape": shape}, True).outputs[0]

    def record(self, primitive: Primitive, inputs: tuple[Value, ...], params: Params, grad_enabled: bool) -> Node:
        """Append a node, or find the one that computes the same already."""
        # Sizes may have been found equal since an earlier call, so they are compared as they are known now.
        listed = tuple(params.items())
        sources = inputs if primitive is refine else tuple(map(self._unrefined, inputs))
        pattern = listed and parameter_key(listed if primitive is refine else map_sizes(listed, _blank, _SIZES))
        key = (primitive, sources, pattern, grad_enabled or not primitive.is_differentiable)
        candidates = self._recorded.setdefault(key, [])
        if candidates and not primitive.is_collective:
            wanted = parameter_key(listed)
            for node in candidates[-_MOST_CANDIDATES:]:
                if not listed or parameter_key(map_sizes(tuple(node.params.items()), self.simplify)) == wanted:
                    return node
        types = primitive.result_types([value.type for value in inputs], params)
        candidates.append(self.append(primitive, inputs, params, types, grad_enabled))
        return candidates[-1]

    def _unrefined(self, value: Value) -> Value:
        while (node := self.producers.get(value)) is not None and node.primitive is refine and node.grad_enabled:
            value = node.inputs[0]
        return value

    def append(
        self,
        primitive: Primitive,
        inputs: tuple[Value, ...],
        params: Params,
        types: Sequence[TensorType],
        grad_enabled: bool,
    ) -> Node:
        """Append a node. A size of `None` in `types` is one that only running the node reveals."""
        location = self.location()
        defines: list[Symbol] = []
        outputs = []
        for shape, dtype in types:
            sizes = []
            for size in shape:
                if size is None:
                    defines.append(self.new_symbol("u"))
                sizes.append(defines[-1] if size is None else self.simplify(size))
            outputs.append(Value(tuple(sizes), dtype, location))
        node = Node(primitive, inputs, params, tuple(outputs), tuple(defines), grad_enabled, location)
        if arrays.gpu_in_use:
            _place_results(node)
        self.graph.nodes.append(node)
        self.producers.update(dict.fromkeys(outputs, node))
        return node

    # The interpreter of primitives.

    def adopt(self, tensor: Tensor) -> Tensor:
        """`tensor` if it belongs to this trace, else its stand-in."""
        data = tensor._data
        if not is_array(data) and data in self.producers:
            return tensor
        if self.parent is not None:
            with self.parent.recording():
                tensor = current(tensor)
        elif not is_array(data):
            escaped(tensor)
        return (self.captures.get(id(tensor)) or self.capture(tensor)).stand_in

    def run(self, primitive: Primitive, inputs: Sequence[Tensor], params: Params) -> tuple[Value, ...]:
        """Record a call."""
        params = {name: map_sizes(param, unwrap, _SYMBOLIC) for name, param in params.items()}
        grad_enabled = state.grad_enabled and not state.tangents_only
        values = tuple(map(self.value_of, inputs))
        keeps_apart = not self.merges_histories and grad_enabled and primitive.is_differentiable
        if keeps_apart and any(x._node is not None for x in inputs):
            types = primitive.result_types([value.type for value in values], params)
            return self.append(primitive, values, params, types, grad_enabled).outputs
        return self.record(primitive, values, params, grad_enabled).outputs

    def peek(self, tensor: Tensor) -> np.ndarray | None:
        """A traced tensor has no elements to show."""
        return None

    def created(self, tensor: Tensor) -> None:
        """A trace needs to know only the tensors that it returns."""

    def defers_write(self, target: Tensor, value: Tensor) -> bool:
        """A trace records every write."""
        return True

    def writing(self, tensor: Tensor) -> None:
        """A trace writes only to tensors of its own."""

    def written(self, storage: Storage) -> None:
        """Views catch up with a write when they are next used."""

    def noticing_history(self) -> None:
        """Note that the graph serves only inputs that require grad as those of this trace do."""
        self.notices_histories = True
        if self.parent is not None:
            self.parent.noticing_history()

    def reshaping(self, tensor: Tensor, op: str) -> None:
        """A program can write the elements of its inputs, but not give them another shape."""
        if self.adopt(tensor) is not tensor or any(capture.stand_in is tensor for capture in self.captures.values()):
            raise NotImplementedError(
                f"{op}: compiled code cannot change the shape of a tensor that it did not make; use {op[:-1]}() instead"
            )

    def rebinding(self, tensor: Tensor) -> Tensor:
        """A graph can write the elements of its inputs, but not give them other memory."""
        if tensor in self._input_tensors:
            raise DataDependentError(
                "a captured branch or loop assigns `.data` of a tensor from outside; write to it with `.data.copy_()`"
            )
        return tensor._step_aside()

    def overwrite(self, old: Tensor, new: Tensor) -> Value:
        """Record a write that gradients do not see."""
        inputs = (self.value_of(old), self.value_of(new))
        return self.record(elementwise.overwrite, inputs, {}, True).outputs[0] if old.dtype.is_inexact else inputs[1]

    def read(self, tensor: Tensor, lower: int | None = None, upper: int | None = None) -> Any:
        """A 0-d tensor as a symbolic number. Reading one value twice gives one symbol."""
        dtype = tensor.dtype
        if dtype.is_inexact:
            wide = dtypes.complex128 if dtype.is_complex else dtypes.float64
            return SymFloat(placed(elementwise.cast(detach(tensor), dtype=wide), on_gpu=False))
        known = self._known_integer(tensor._data) if dtype is dtypes.int64 else None
        if known is not None:
            return wrap(known)
        if dtype is dtypes.bool:
            lower, upper = 0, 1
        node = self.record(item, (elementwise.convert(tensor, dtypes.int64)._data,), {}, True)
        if not node.defines:
            bounds = (None if bound is None else unwrap(bound) for bound in (lower, upper))
            node.defines = (self.new_symbol("u", *bounds),)
            self._items[node.defines[0]] = node
        size = wrap(node.defines[0])
        return size >= 1 if dtype is dtypes.bool else size

    def _known_integer(self, value: Value) -> Extent | None:
        """The size or constant from which a one-element tensor was made, if it was."""
        node = self.producers[value]
        if node is None:
            return None
        if node.primitive is reshape or node.primitive is transfer:
            return self._known_integer(node.inputs[0])
        if node.primitive is literal:
            return node.params["array"].item()
        if node.primitive is full and isinstance(node.params["value"], int | Expression):
            # Adding zero turns a bool into an int.
            return node.params["value"] + 0
        return None

    def freeze(self, tensor: Tensor) -> np.ndarray:
        """The example's value of a 0-d tensor, guarded. The elements of larger tensors cannot be frozen."""
        if tensor.ndim or not self._run_example():
            raise DataDependentError(
                f"Python needs the elements of a tensor of shape {tuple(tensor.shape)}, which exist only when the "
                "compiled program runs; compute with Pliant's ops, or return the tensor and convert it outside"
            )
        example = on_host(self._example.values[tensor._data])
        frozen = literal(array=example.copy())
        if tensor.dtype.is_floating_point:
            # Bits, because NaN does not equal itself and the two zeros do.
            bits = dtypes.BY_NAME[f"int{8 * tensor.dtype.itemsize}"]
            tensor, frozen = (elementwise.bitcast(x, dtype=bits) for x in (tensor, frozen))
        is_same = self.read(elementwise.equal(tensor, frozen))
        if isinstance(is_same, SymBool):
            self.check(is_same.margin, None)
        return example

    def gradient_of(self, tensor: Tensor) -> Tensor | None:
        """The `.grad` of a tensor of this trace."""
        return tensor._grad

    # The scope of sizes.

    def hint(self, size: Extent) -> int | None:
        """The value of `size` in the example. If data decides it, the graph recorded so far is run to find out."""
        if self.parent is not None and symbols_of(size):
            return self.parent.hint(size)
        for symbol in symbols_of(size) - self._example.sizes.keys():
            if symbol not in self._items or not self._run_scalars(self._items[symbol]):
                if arrays.gpu_in_use:
                    self._run_host_part()
                if symbol not in self._example.sizes:
                    self._run_example()
        value = self._example.size(size)
        return value if isinstance(value, int) else None

    def _run_scalars(self, node: Node, depth: int = 0) -> bool:
        """Run `node` on the example if that takes only a little arithmetic on numbers, as a test of a setting does."""
        is_scalar = not (node.regions() or node.symbols() or any(shapes_of(node.outputs)))
        if not is_scalar or node.primitive.is_collective or depth > _DEEPEST_SCALARS:
            return False
        for value in node.inputs:
            producer = self.producers.get(value)
            if value not in self._example.values and not (producer and self._run_scalars(producer, depth + 1)):
                return False
        self._example.step(node)
        return True

    def _run_host_part(self) -> None:
        """Run on the example what needs nothing from the GPU. The whole would have to copy every weight from there."""
        example = self._example
        with setting(interpreter=None), using_scope(None):
            for node in self.graph.nodes[self._evaluated_count :]:
                is_known = node.symbols() <= example.sizes.keys()
                if node.primitive is check and not is_known:
                    return
                is_local = not (node.primitive.is_collective or any(x.on_gpu for x in (*node.inputs, *node.outputs)))
                is_done = bool(node.outputs) and all(value in example.values for value in node.outputs)
                if is_known and is_local and not is_done and all(value in example.values for value in node.inputs):
                    example.step(node)

    def _run_example(self) -> bool:
        """Bring the example up to the last node. False if some input has no example."""
        if self.parent is not None or any(value not in self._example.values for value in self.graph.inputs):
            return False
        with setting(interpreter=None), using_scope(None):
            for node in self.graph.nodes[self._evaluated_count :]:
                if node.primitive.is_collective and journal.is_needed and not journal.is_open():
                    raise NeedsRealCall(
                        f"Python needs a value that follows {node.primitive.name} ({node.location}), and only a real "
                        "call may run a collective; call the function, and then explain() without arguments"
                    )
                self._example.step(node)
                self._evaluated_count += 1
        return True

    def record_check(self, margin: Expression, failure: Failure | None) -> None:
        """Record a guard or a requirement."""
        if failure is not None and SymFloat in map(type, failure.values):
            _ensure_showing_floats(SymBool(margin), failure)
            # The check can no longer fail. It stays for the fact, without floats that a replay could not read.
            failure = Failure(failure.error, f"expected {describe(margin)}")
        self.run(check, (), check_parameters(margin, failure))

    def formats_values(self) -> bool:
        """A region shows numbers as the trace around it does."""
        return self.parent is not None and self.parent.formats_values()

    def as_float(self, size: Extent) -> SymFloat:
        """`size` as a symbolic float."""
        return SymFloat(number(wrap(size), dtypes.float64))


def _blank(size: Extent) -> None:
    """What stands for any size in the key of a node."""


def _place_results(node: Node) -> None:
    """A result is on the GPU if what it is made of is."""
    for position, result in enumerate(node.outputs):
        if node.primitive is transfer:
            result.on_gpu = node.params["device"] == "cuda"
        elif node.primitive.only_for_gradients:
            result.on_gpu = node.inputs[position].on_gpu
        else:
            sources = [region.outputs[position] for region in node.regions()] or node.inputs
            result.on_gpu = any(source.on_gpu for source in sources)


def _ensure_showing_floats(condition: SymBool, failure: Failure) -> None:
    """Test a requirement ahead of its `check`, which has no inputs and so could not show a float in its message."""
    floats = [place for place, value in enumerate(failure.values) if type(value) is SymFloat]
    others = [place for place in range(len(failure.values)) if place not in floats]
    # `ensure` fills a template with its tensors first, so each field is given its new position.
    template, unnamed = "", itertools.count()
    for text, name, style, conversion in string.Formatter().parse(failure.template):
        template += as_template(text)
        if name is not None:
            position = (floats + others).index(int(name) if name else next(unnamed))
            template += f"{{{position}{'!' + conversion if conversion else ''}:{style}}}"
    details = (failure.values[place].tensor for place in floats)
    values = tuple(failure.values[place] for place in others)
    ensure(number(condition.as_int(), dtypes.bool), template, *details, values=values, error=failure.error)
