"""`save`: trace a function once more, and write its graph, its calling convention and its tensors to one file."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pliant.autograd.passing import SAME_HISTORY, origin_of
from pliant.capture.boundary.inputs import UNREAD, TensorInput
from pliant.capture.compiled import compiled_function_of
from pliant.capture.control.branches import Capturing
from pliant.capture.log.records import Layer
from pliant.capture.log.values import Lessons, Pending, Unsupported
from pliant.capture.program import Trace, argument_labels, traced
from pliant.capture.structures import is_container, take_apart
from pliant.core import dtypes
from pliant.core.dispatch import current
from pliant.core.layout import confirm_uncopied
from pliant.core.location import warn
from pliant.core.number import SymFloat, read_array
from pliant.core.state import setting, state
from pliant.core.tape import Leaf, reachable
from pliant.core.tensor import Tensor
from pliant.graph.ir import Graph, Node
from pliant.graph.saved.encoding import encode_graph
from pliant.graph.size_nodes import check
from pliant.jit import aliasing, nesting
from pliant.jit.examples import Example, ExampleKeeper, map_tensors
from pliant.jit.loading import FORMAT_VERSION, PROGRAM_KEY, SavedProgram
from pliant.jit.tracing import TracedFunction, refuse_decisions_on_data
from pliant.nn.modules.module import Module
from pliant.nn.parameter import Parameter
from pliant.ops.making.generators import default_generator
from pliant.primitives.creation import number
from pliant.sizes import SymBool, SymInt, as_template
from pliant.sizes.expression import Symbol, oldest_first, symbols_of
from pliant.utils import serialization
from pliant.utils.files import File

__all__ = ["save"]


def save(m: Any, f: File, *, example_inputs: Any = None, example_kwarg_inputs: Mapping[str, Any] | None = None) -> None:
    """Write a function or a module, as it is now, to a path or a binary file. A path is replaced atomically.

    The file holds one program, for arguments like the example. A result of `trace`, or one of `script` that has been
    called, knows an example already. Anything else needs one, and is scripted.
    """
    if state.interpreter is not None:
        raise RuntimeError("jit.save: cannot save from inside a compiled function or lazy(); save it outside")
    compiled = compiled_function_of(m)
    function = m if compiled is None else compiled.__wrapped__
    if not callable(function):
        raise TypeError(
            f"jit.save: expected a function or a module, not a {type(m).__name__}; use pliant.save for data"
        )
    example = compiled.latest_example() if isinstance(compiled, ExampleKeeper) else None
    if example_inputs is not None or example_kwarg_inputs is not None:
        example = Example.of(example_inputs, example_kwarg_inputs)
    if example is None:
        raise RuntimeError(
            "jit.save: the dtypes and ranks of the arguments are not known; pass example_inputs, or call the "
            "scripted function once first"
        )
    # Gradients are on so that the loaded program has them, in whatever mode the example ran.
    with setting(grad_enabled=True):
        capturing = Capturing.NONE if isinstance(compiled, TracedFunction) else Capturing.STRICT
        document, arrays = _contents(function, example, capturing)
    text = json.dumps(document, separators=(",", ":"))
    # A file that cannot be loaded must not replace one that can.
    SavedProgram(json.loads(text), arrays)
    serialization.save({PROGRAM_KEY: np.frombuffer(text.encode(), np.uint8), **arrays}, f)


def _contents(
    function: Callable[..., object], example: Example, capturing: Capturing
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The JSON and the arrays of a file.

    A graph keeps what gradients need of writes and of a `Function` only where there is a history. So every input that
    a caller could differentiate is given one. If the function then fails, or may notice, the file refuses to.
    """

    def written(assumes_histories: bool) -> tuple[_Writer, dict[str, Any]]:
        writer = _Writer(function, example, capturing, assumes_histories)
        return writer, writer.document()

    writer = None
    with contextlib.suppress(Exception):
        writer, document = written(assumes_histories=True)
    if writer is None or writer.tracer.notices_histories:
        writer, document = written(assumes_histories=False)
    if writer.tracer.notices_histories or writer.trace.machine.has_read_grad_mode:
        # Most code that asks only saves work by the answer, and its file should still serve calls under `no_grad`.
        document["needs_grad_mode"] = True
        with contextlib.suppress(Exception), setting(grad_enabled=False):
            document["needs_grad_mode"] = _computation(*written(False)) != _computation(writer, document)
    return document, writer.arrays


def _computation(writer: _Writer, document: dict[str, Any]) -> object:
    """What decides the elements that a file gives and writes."""
    text = json.dumps([document["graph"], document["result"], [position for position, _ in document["updates"]]])
    parts = json.loads(text, object_hook=lambda entries: entries | {"grad": None, "at": None})
    return parts, {name: (array.dtype, array.shape, array.tobytes()) for name, array in writer.arrays.items()}


def _is_differentiable(tensor: Tensor, is_captured: bool) -> bool:
    """Whether an input may require grad in a later call."""
    return tensor.dtype.is_inexact and (not is_captured or isinstance(tensor, Parameter))


def _unsaveable(reason: str, remedy: str) -> RuntimeError:
    return RuntimeError(f"jit.save: cannot save a program that {reason}; {remedy}")


def _admit(trace: Trace, arguments: Sequence[Pending]) -> None:
    """Make inputs of all tensors and numbers among the arguments, in order, whether or not the function uses them."""
    machine = trace.machine
    for argument in arguments:
        if is_container(argument.example):
            layout = take_apart(argument.example)[0]
            get = operator.getitem if issubclass(layout.kind, tuple | list | dict) else getattr
            _admit(trace, [machine.call(get, argument, key) for key in layout.keys])
        else:
            machine.use(argument)


class _Writer:
    """One trace, on its way into a file."""

    def __init__(
        self, function: Callable[..., Any], example: Example, capturing: Capturing, assumes_histories: bool
    ) -> None:
        def prepare(trace: Trace, arguments: Sequence[Pending]) -> None:
            trace.tracer.keeps_python = trace.tracer.merges_histories = False
            if assumes_histories:
                trace.tracer.assumes_history = _is_differentiable
            _admit(trace, arguments)

        self.function = function
        owner = getattr(function, "__self__", function)
        self._root = owner if isinstance(owner, Module) else None
        with setting(grad_enabled=True):
            self.example: Example = map_tensors(aliasing.example_for, example)
        self.arrays: dict[str, np.ndarray] = {}
        self.stored: dict[int, str] = {}  # the names of tensors, by identity
        self.input_labels: list[str] = []
        self.size_labels: list[str] = []
        self.outputs: dict[Tensor, int] = {}

        args, kwargs = self.example
        self.trace = traced(function, args, kwargs, Lessons(), capturing, prepare)
        if self.trace.dialect is not None:
            raise TypeError("jit.save: a program on PyTorch's tensors cannot be saved; build the model with pliant.nn")
        self.tracer = self.trace.tracer
        if isinstance(self.trace.error, Unsupported):
            raise _unsaveable(
                f"runs as Python, because {self.trace.error.reason}", "do that outside, and pass the result"
            )
        if self.trace.error is not None:
            raise self.trace.exception()
        if capturing is Capturing.NONE:
            refuse_decisions_on_data(self.trace, "the function")

    def document(self) -> dict[str, Any]:
        """The JSON of the file. The tensors that it names are then in `arrays`."""
        try:
            return self._document()
        except TypeError as error:
            raise TypeError(f"jit.save: cannot save this program, because {error}") from None

    def _document(self) -> dict[str, Any]:
        args, kwargs = self.example
        names = [label.removeprefix("argument ") for label in argument_labels(self.function, len(args))]
        named = [*zip(names, args), *kwargs.items()]
        arguments = [[name, nesting.describe(value, name, self._argument)] for name, value in named]
        modules = self._modules()
        with self.trace.recording():
            result = nesting.describe(
                self.trace.machine.bridge.outward(self.trace.result, relays=True), "the result", self._result
            )
            inputs = {known.value: known for known in self.tracer.tensors.values()}
            written = [known for known in inputs.values() if known.is_written]
            moved = {known: data for known in inputs.values() if (data := known.new_data) is not None}
            for data in moved.values():
                self.outputs.setdefault(current(data), len(self.outputs))
            sharing = aliasing.Sharing(self.tracer, self.outputs)
            outputs = [*self.outputs, *(known.memory for known in written)]
            graph = self.tracer.finish(outputs)
        strides = aliasing.take_strides(self.tracer, graph)
        self.size_labels += [f"{self.input_labels[position]}.stride({axis})" for position, axis in strides.values()]
        self._refuse_effects(outputs)
        captured = graph.inputs[len(self.input_labels) :]
        if len(graph.size_inputs) > len(self.size_labels) or not all(value in inputs for value in captured):
            raise _unsaveable(
                "needs a number that only Python has, such as an optimizer's rate or the hash of a size",
                "pass that number as an argument, and save an optimizer as its state_dict()",
            )
        return {
            "version": FORMAT_VERSION,
            "arguments": arguments,
            "positional": len(args),
            "modules": modules,
            "captured": [self._source(inputs[value].original) for value in captured],
            "result": result,
            "updates": [[graph.inputs.index(known.value), self._has_history(known)] for known in written],
            "without_gradient": [
                graph.inputs.index(known.value)
                for known in inputs.values()
                if known.edge is None and _is_differentiable(known.original, known.is_captured)
            ],
            "with_gradient": [graph.inputs.index(known.value) for known in self._needing_history()],
            "strides": list(strides.values()),
            "views": sharing.views,
            "identities": [each[:3] for each in sharing.chosen if each.steps is None],
            "chosen_views": [
                [*each[:4], encode_graph(each.steps, self._store), each.is_versioned]
                for each in sharing.chosen
                if each.steps
            ],
            "copies": sharing.hidden,
            "withheld": sharing.withheld,
            "assigned": [[graph.inputs.index(known.value), self.outputs[data]] for known, data in moved.items()],
            "graph": encode_graph(_with_raising_guards(graph, self._symbol_labels(graph)), self._store),
        }

    def _argument(self, value: Any, label: str) -> list[Any] | None:
        """The tracer made an input of each such value, in this order."""
        if isinstance(value, Tensor) or type(value) in (float, complex) or isinstance(value, np.inexact):
            self.input_labels.append(label)
            return ["tensor" if isinstance(value, Tensor) else "float", len(self.input_labels) - 1]
        if (type(value) is int or isinstance(value, np.signedinteger)) and -(2**62) < value < 2**62:
            self.size_labels.append(label)
            return ["int", len(self.size_labels) - 1]
        return None

    def _result(self, value: Any, label: str) -> list[Any] | None:
        if isinstance(value, SymInt | SymBool):
            kind, tensor = "int", number(value, dtypes.bool if isinstance(value, SymBool) else dtypes.int64)
        elif isinstance(value, SymFloat):
            kind, tensor = "float", current(value.tensor)
        elif isinstance(value, Tensor):
            if value._is_wrapper:
                raise TypeError(f"{label} is a {type(value).__name__}")
            kind, tensor = "tensor", current(value)
            if tensor in self.tracer.tensors:
                confirm_uncopied(tensor)
                return ["input", self.tracer.graph.inputs.index(self.tracer.tensors[tensor].value)]
        elif callable(value):
            raise TypeError(f"{label} is a function")
        else:
            return None
        return [kind, self.outputs.setdefault(tensor, len(self.outputs))]

    def _refuse_effects(self, outputs: list[Tensor]) -> None:
        """A file holds what a call does to the elements of tensors, and no other effect."""
        tracer = self.tracer
        for known in tracer.tensors.values():
            if known.stand_in._grad is not UNREAD or _has_received_gradient(known):
                raise _unsaveable("uses or sets .grad", "call backward() and the optimizer on the loaded program")
            if known.stand_in._storage.place is not None and known.stand_in._storage.place.is_used:
                raise _unsaveable(f"depends on how {known.label} lies in memory", "apply as_strided() to a clone()")
        for record in self.trace.heap.records.values():
            for place in record.written:
                label = record.origin.label if isinstance(place, Layer) else place.label(record.origin.label)
                raise _unsaveable(f"changes {label}", "return the new value, or update a buffer with copy_()")
        if self.trace.heap.trials[0].effects:
            warn("jit.save: the function prints or has another effect, which the saved program will not have")
        if tracer.aliases or tracer.has_mixed_aliases:
            raise _unsaveable("writes to memory that two of its tensors share", "take the view inside the function")
        if self.trace.changed_modes:
            raise _unsaveable("leaves grad mode or autocast changed", "use a `with` block")
        for node in reachable(output._node for output in outputs if output._node is not None):
            if not isinstance(node, Leaf) and node.hooks and any(node.hooks.values()):
                raise _unsaveable("registers a backward hook", "use an autograd.Function")

    def _has_history(self, known: TensorInput) -> bool:
        """Whether gradients see any of the writes to an input."""
        return origin_of(known.memory._data, self.tracer.producers, SAME_HISTORY) is not known.value

    def _needing_history(self) -> list[TensorInput]:
        """The inputs that must require grad in a call. A captured one can only if it stays a parameter."""
        if not self.tracer.notices_histories:
            return []
        parameters = set(self._root.parameters() if self._root is not None else ())
        tracked = (known for known in self.tracer.tensors.values() if known.edge is not None)
        return [known for known in tracked if not known.is_captured or known.original in parameters]

    def _modules(self) -> list[dict[str, Any]]:
        entries = []
        for path, module in self._root.named_modules(remove_duplicate=False) if self._root is not None else ():
            parameters = module.named_parameters(path, recurse=False, remove_duplicate=False)
            buffers = module.named_buffers(path, recurse=False, remove_duplicate=False)
            hidden = module._non_persistent_buffers_set
            entry = {"path": path, "training": module.training, "reads_mode": self._reads_mode(module)}
            entry["parameters"] = [[_last(name), self._tensor(x, name), x.requires_grad] for name, x in parameters]
            entry["buffers"] = [[_last(name), self._tensor(x, name), _last(name) not in hidden] for name, x in buffers]
            entries.append(entry)
        return entries

    def _reads_mode(self, module: Module) -> bool:
        record = self.trace.heap.records.get(id(vars(module)))
        return record is not None and self.trace.heap.item("training") in record.loaded

    def _source(self, tensor: Tensor) -> list[str]:
        if tensor is default_generator._state or tensor is default_generator._seed:
            return ["generator", "state" if tensor is default_generator._state else "seed"]
        return ["tensor", self._tensor(tensor, None)]

    def _tensor(self, tensor: Tensor, name: str | None) -> str:
        if tensor._is_wrapper:
            raise TypeError(f"{name} is jagged or sparse")
        if id(tensor) not in self.stored:
            self.stored[id(tensor)] = self._store(read_array(tensor), name)
        return self.stored[id(tensor)]

    def _store(self, array: np.ndarray, name: str | None = None) -> str:
        name = name or f"pliant.constant.{len(self.arrays)}"
        while name in self.arrays or name == PROGRAM_KEY:
            name += "'"
        self.arrays[name] = array
        return name

    def _symbol_labels(self, graph: Graph) -> dict[str, str]:
        labels = {symbol.name: label for symbol, label in zip(graph.size_inputs, self.size_labels)}
        for value, label in zip(graph.inputs, self.input_labels):
            sizes = [(axis, size) for axis, size in enumerate(value.shape) if isinstance(size, Symbol)]
            labels.update({size.name: f"{label}.shape[{axis}]" for axis, size in sizes})
        return labels


def _has_received_gradient(known: TensorInput) -> bool:
    """Whether a `backward()` inside the trace sent a gradient to a computed input."""
    beyond = getattr(known.entrance, "beyond", None)
    return beyond is not None and beyond._grad is not None


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _with_raising_guards(graph: Graph, labels: Mapping[str, str]) -> Graph:
    """`graph` with each guard made a requirement, since a file has no source from which to trace another variant."""
    nodes = []
    for node in graph.nodes:
        params = {name: _with_raising_guards(x, labels) if type(x) is Graph else x for name, x in node.params.items()}
        if node.primitive is check and params["error"] is None:
            params.update(_as_requirement(node, labels))
        nodes.append(dataclasses.replace(node, params=params))
    return dataclasses.replace(graph, nodes=nodes)


def _as_requirement(guard: Node, labels: Mapping[str, str]) -> dict[str, Any]:
    symbols = oldest_first(symbols_of(guard.params["margin"]))
    place = f"{os.path.basename(guard.location.file)}:{guard.location.line}"

    def readable(text: str) -> str:
        return as_template(re.sub(r"\b[su][0-9]+\b", lambda name: labels.get(name[0], name[0]), text))

    values = ", ".join(f"{readable(symbol.name)} is {{}}" for symbol in symbols)
    template = (
        f"this call does not fit the loaded program: its trace {readable(guard.params['template'])} at "
        f"{as_template(place)}, but {values}; save it from jit.script, or with an example like this call"
    )
    return {"error": RuntimeError, "template": template, "values": tuple(symbols)}
