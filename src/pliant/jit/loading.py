"""`load`: verify a saved program, and make a module whose `forward` replays its graph.

That module is compiled like any other. So derivatives, layouts and inlining into a larger program need nothing new.
"""

from __future__ import annotations

import functools
import importlib
import io
import json
import pkgutil
from collections.abc import Mapping
from typing import Any

import numpy as np

from pliant import primitives
from pliant.autograd.grad_mode import is_grad_enabled
from pliant.autograd.mutation import rebind, record_write, write
from pliant.autograd.passing import SAME_HISTORY
from pliant.autograd.regions import snapshot
from pliant.autograd.replaying import EagerTapeReplay
from pliant.autograd.unrolling import Unrolling
from pliant.autograd.watching import is_watched_view, withhold
from pliant.capture.compiled import public_form
from pliant.core import dtypes
from pliant.core.dispatch import current
from pliant.core.layout import is_contiguous, strides_of
from pliant.core.number import SymFloat, read_number
from pliant.core.state import builds_program, setting, state
from pliant.core.tape import PrimitiveNode, history_of
from pliant.core.tensor import Tensor
from pliant.graph.ir import Graph, Node, Value
from pliant.graph.saved.encoding import decode_graph, pick, unknown
from pliant.graph.saved.securing import secured
from pliant.graph.size_nodes import check
from pliant.graph.verify import MalformedGraph, kinds_of
from pliant.jit import aliasing, nesting
from pliant.jit.examples import ExampleKeeper
from pliant.nn.modules.module import Module
from pliant.nn.parameter import Parameter
from pliant.ops.making.creation import from_numpy
from pliant.ops.making.generators import default_generator
from pliant.primitives.creation import number
from pliant.primitives.elementwise import convert, copy
from pliant.sizes import require_equal, require_shape
from pliant.sizes.expression import Symbol
from pliant.sizes.symbolic import DataDependentError
from pliant.utils import serialization
from pliant.utils.files import File, read_all
from pliant.utils.serialization.pytorch_files import is_checkpoint

__all__ = ["load"]

FORMAT_VERSION = 1
# The entry of the file that holds the JSON, as bytes.
PROGRAM_KEY = "pliant.program"

# About 300,000 nodes, far more than could be compiled.
_LONGEST_PROGRAM = 1 << 26
# Whatever Python raises on meeting JSON of the wrong form.
_MISREADINGS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)
_WITHHELD = (
    "the gradient of this result of a loaded program cannot be taken, hooked or retained, since it is an item of a "
    "list that a loop filled, or a view that a branch or a loop wrote; return a clone() from the saved function"
)


def load(f: File, map_location: Any = None) -> Any:
    """Read what `jit.save` wrote, as a compiled module. The graph is verified, and no Python in a file is ever run."""
    contents = read_all(f)
    if is_checkpoint(contents):
        raise RuntimeError(
            "jit.load: the file is PyTorch's, and TorchScript cannot be loaded; script the model's source with Pliant, "
            "and read its weights with pliant.load"
        )
    arrays = serialization.load(io.BytesIO(contents), map_location)
    text = arrays.pop(PROGRAM_KEY, None) if isinstance(arrays, dict) else None
    if not isinstance(text, np.ndarray):
        raise RuntimeError("jit.load: the file holds data but no program; read it with pliant.load")
    if text.nbytes > _LONGEST_PROGRAM:
        raise RuntimeError(f"jit.load: the program is too large: {text.nbytes} bytes, of at most {_LONGEST_PROGRAM}")
    try:
        document = json.loads(text.tobytes())
        version = document["version"]
        if version == FORMAT_VERSION:
            return public_form(ExampleKeeper(LoadedModule(SavedProgram(document, arrays), arrays)))
    except _MISREADINGS as error:
        reason = str(error) if isinstance(error, MalformedGraph) else f"{type(error).__name__}: {error}"
        raise RuntimeError(f"jit.load: the file is damaged, and its program is not valid: {reason:.500}") from None
    raise RuntimeError(
        f"jit.load: the program has format version {version!r:.20}, but this release reads version {FORMAT_VERSION}; "
        "upgrade Pliant"
    )


@functools.cache
def register_primitives() -> None:
    """Import every module that defines a primitive of the format."""
    names = [f"primitives.{module.name}" for module in pkgutil.iter_modules(primitives.__path__)]
    for name in (*names, "autograd.regions", "autograd.custom_gradient"):
        importlib.import_module(f"pliant.{name}")


def _array(arrays: Mapping[str, Any], name: Any) -> np.ndarray:
    if not isinstance(name, str) or not isinstance(arrays.get(name), np.ndarray):
        raise unknown("name of a stored tensor", name)
    return arrays[name]


class SavedProgram:
    """The verified contents of a file, but for its weights. It never changes.

    The graph's inputs are the arguments' leaves and then the `captured` tensors, and its size inputs the ints among
    the arguments and then `strides`. Its outputs are the results and then the new values of the inputs in `updates`.
    """

    def __init__(self, document: dict[str, Any], arrays: Mapping[str, Any]) -> None:
        register_primitives()
        self._document = document
        self._literals: dict[str, np.ndarray] = {}
        graph = decode_graph(document["graph"], lambda name: self._literals.setdefault(name, _array(arrays, name)))
        self.graph = secured(graph)
        self.arguments: dict[str, Any] = {str(name): description for name, description in document["arguments"]}
        self.positional = list(self.arguments)[: document["positional"]]
        self.modules: list[dict[str, Any]] = document["modules"]
        self.captured: list[tuple[str, str]] = [(source, name) for source, name in document["captured"]]
        self.result = document["result"]
        self.updates: list[tuple[int, bool]] = [(position, bool(flag)) for position, flag in document["updates"]]
        # Files from before these were kept do not say what depends on the layout of an argument.
        self.knows_strides = "strides" in document
        self.strides: list[tuple[int, int]] = [(position, axis) for position, axis in document.get("strides", ())]
        self.assigned: list[tuple[int, int]] = [(target, data) for target, data in document.get("assigned", ())]
        self.chosen = [
            aliasing.Chosen(position, place, flag) for position, place, flag in document.get("identities", ())
        ]
        for position, place, flag, sizes, steps, is_versioned in document.get("chosen_views", ()):
            steps = secured(decode_graph(steps, functools.partial(_array, {})))
            self.chosen.append(aliasing.Chosen(position, place, flag, list(sizes), steps, bool(is_versioned)))
        self.hidden = [aliasing.Hidden(position, place, flag) for position, place, flag in document.get("copies", ())]
        self.withheld: list[int] = list(document.get("withheld", ()))
        self.without_gradient: list[int] = list(document.get("without_gradient", ()))
        self.with_gradient: list[int] = list(document.get("with_gradient", ()))
        self.needs_grad_mode = bool(document.get("needs_grad_mode"))
        self._verify_inputs()
        self._verify_outputs()
        self.views = {position: (place, self._steps(position, place)) for position, place in document.get("views", ())}

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedProgram, (self._document, self._literals)

    def _verify_inputs(self) -> None:
        graph = self.graph
        leaves = [leaf for description in self.arguments.values() for leaf in nesting.leaves_of(description)]
        count = len(graph.inputs) - len(self.captured)
        if [position for kind, position in leaves if kind == "int"] != list(
            range(len(graph.size_inputs) - len(self.strides))
        ):
            raise MalformedGraph("its arguments are not the graph's size inputs")
        if count < 0 or [position for kind, position in leaves if kind != "int"] != list(range(count)):
            raise MalformedGraph("its arguments are not the graph's inputs")
        # The prover has relied on the bounds, and a call may bring any size.
        sizes = [size for value in graph.inputs[:count] for size in value.shape]
        bounded = [(size, 0) for size in sizes] + [(symbol, None) for symbol in graph.size_inputs]
        if not all(isinstance(size, Symbol) and (size.lower, size.upper) == (lower, None) for size, lower in bounded):
            raise MalformedGraph("the sizes of its arguments are not free")
        for position in (*self.without_gradient, *self.with_gradient):
            pick(graph.inputs, position)
        for position, axis in self.strides:
            pick(pick(graph.inputs, position).shape, axis)
        for source, name in self.captured:
            if source != "tensor" and (source, name) not in (("generator", "state"), ("generator", "seed")):
                raise unknown("source of a tensor", [source, name])

    def _verify_outputs(self) -> None:
        graph = self.graph
        count = len(graph.outputs) - len(self.updates)
        for kind, position in nesting.leaves_of(self.result):
            value = pick(graph.inputs if kind == "input" else graph.outputs[: max(count, 0)], position)
            if kind in ("int", "float") and value.shape:
                raise MalformedGraph("a number that it returns has dimensions")
        for offset, (position, _) in enumerate(self.updates):
            old, new = pick(graph.inputs, position), pick(graph.outputs, count + offset)
            if old.dtype is not new.dtype or len(old.shape) != len(new.shape):
                raise MalformedGraph("it writes a tensor of another type to an input")
        for target, data in self.assigned:
            pick(graph.inputs, target)
            pick(graph.outputs[:count], data)
        outputs = graph.outputs[:count]
        for position in self.withheld:
            pick(outputs, position)
        entries: list[aliasing.Chosen | aliasing.Hidden] = [*self.chosen, *self.hidden]
        for each in entries:
            result, other = pick(outputs, each.position), pick([*graph.inputs, *outputs], each.place)
            fits = kinds_of([pick(outputs, each.flag)]) == [(dtypes.bool, 0)]
            if isinstance(each, aliasing.Chosen):
                steps = each.steps or Graph([other], [], [], [other])
                sizes = [pick(outputs, position) for position in each.sizes]
                fits &= kinds_of([*steps.inputs, *steps.outputs]) == kinds_of([other, result])
                fits &= kinds_of(sizes) == [(dtypes.int64, 0)] * len(steps.size_inputs)
                views = [node for node in steps.nodes if node.primitive is not check]
                fits &= aliasing.view_steps(steps, 0, steps.inputs[0]) == views
            if not fits:
                raise MalformedGraph("a result cannot be the tensor that it is said to be")

    def _steps(self, position: int, place: int) -> list[Node]:
        """How an output is a view of the tensor at `place`, as that is at the end of the call."""
        graph = self.graph
        count = len(graph.outputs) - len(self.updates)
        pick(graph.outputs[:count], position)
        updated = {target: graph.outputs[count + offset] for offset, (target, _) in enumerate(self.updates)}
        base = updated.get(place) or pick([*graph.inputs, *graph.outputs[:count]], place)
        return aliasing.view_steps(graph, position, base)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], captured: list[tuple[Tensor, str]]) -> Any:
        """Run the graph on these arguments and these labelled tensors, under whatever interpreter is current."""
        labelled, sizes = self._bind(args, kwargs)
        labelled += captured
        for (tensor, label), value in zip(labelled, self.graph.inputs, strict=True):
            _expect_type(tensor, value, label)
        inputs = [current(tensor) for tensor, _ in labelled]
        self._expect_gradient_modes(inputs, [label for _, label in labelled])
        # The graph's values never change, so they may share memory neither with what is written nor with a result.
        written = dict(self.updates)
        for position in () if self.knows_strides else written:
            if not is_contiguous(inputs[position]):
                raise RuntimeError(
                    f"the loaded program writes to {labelled[position][1]}, which is not contiguous, and its file does "
                    "not say whether that matters; pass a contiguous tensor, or save the program again"
                )
        for position, has_history in self.updates if state.grad_enabled else ():
            if has_history and is_watched_view(inputs[position]):
                raise RuntimeError(
                    f"the loaded program writes to {labelled[position][1]}, which is a view whose gradient is hooked "
                    "or retained; pass a clone() of it"
                )
        sizes += [strides_of(inputs[position])[axis] for position, axis in self.strides]
        if builds_program():
            self._expect_regions_to_fit(inputs)
        # A tape that is kept must show what a region passes through. A program finds that out from its graph.
        run = EagerTapeReplay() if builds_program() else Unrolling()
        changed = {*written, *dict(self.assigned)}
        operands = [(snapshot if builds_program() else copy)(x) if k in changed else x for k, x in enumerate(inputs)]
        outputs = run.run(self.graph, operands, sizes)
        count = len(outputs) - len(self.updates)
        for (position, has_history), update in zip(self.updates, outputs[count:]):
            if update is not operands[position]:
                is_recorded = has_history and not _has_history_of(update, operands[position])
                _write_back(inputs, position, update, is_recorded, labelled[position][1])
                if self.hidden and not state.grad_enabled:
                    # If a region passes it on, that is the input, which keeps its history.
                    update._node, update._output_index = inputs[position]._node, inputs[position]._output_index
        results = aliasing.results_of(run, outputs[:count], inputs, operands, self.views, self.chosen, self.hidden)
        for position in self.withheld:
            withhold(results[position], _WITHHELD)
        for target, data in self.assigned:
            rebind(inputs[target], results[data])

        def leaf(kind: str, position: int) -> Any:
            if kind == "input":
                return labelled[position][0]
            return results[position] if kind == "tensor" else read_number(results[position])

        return nesting.build(self.result, leaf)

    def _expect_gradient_modes(self, inputs: list[Tensor], labels: list[str]) -> None:
        """Refuse a call for which the saved function might have gone another way."""
        if (self.with_gradient or self.needs_grad_mode) and state.interpreter is not None:
            state.interpreter.noticing_history()
        for position in self.without_gradient:
            if inputs[position].requires_grad:
                raise RuntimeError(
                    f"the loaded program has no derivative for {labels[position]}, which requires grad; detach() "
                    "it, or save the program with an example in which it requires grad"
                )
        for position in self.with_gradient:
            if not inputs[position].requires_grad:
                raise RuntimeError(
                    f"the loaded program depends on what requires grad, and {labels[position]} did when it was saved; "
                    "call requires_grad_() on it, or save the program with an example like this call"
                )
        if self.needs_grad_mode and not is_grad_enabled():
            raise RuntimeError(
                "the loaded program depends on whether gradients are on, and they were when it was saved; call it "
                "under enable_grad(), or save a function that reads neither is_grad_enabled() nor requires_grad"
            )

    def _expect_regions_to_fit(self, inputs: list[Tensor]) -> None:
        """Leave to Python the modes in which a replayed branch or loop would not give what its code does."""
        if state.forward is not None and any(node.regions() for node in self.graph.nodes):
            raise DataDependentError("it takes tangents through the branches or loops of a loaded program")
        places = {each.place for each in self.chosen} | {each.place for each in self.hidden}
        if not state.grad_enabled and any(x.requires_grad for place, x in enumerate(inputs) if place in places):
            raise DataDependentError("under no_grad, a loaded program may pass on an input that requires grad")

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[tuple[Tensor, str]], list[Any]]:
        given = dict(zip(self.positional, args)) | kwargs
        if len(given) != len(args) + len(kwargs) or given.keys() != self.arguments.keys():
            names = [name if name in self.positional else f"{name}=" for name in self.arguments]
            raise TypeError(
                f"the loaded program takes exactly the arguments ({', '.join(names)}), but got {len(args)} by "
                f"position and {list(kwargs)} by name"
            )
        tensors, sizes = [], []
        for name, description in self.arguments.items():
            for kind, position, value, label in nesting.take(description, given[name], f"argument {name}"):
                if kind == "int":
                    if not isinstance(value, int | np.integer) or isinstance(value, bool):
                        raise nesting.misfit(label, "an int", value)
                    sizes.append(int(value) if isinstance(value, np.integer) else value)
                elif kind == "float":
                    dtype = self.graph.inputs[position].dtype
                    tensors.append((_as_tensor(value, dtype, label), label))
                else:
                    tensors.append((value, label))
        return tensors, sizes


def _as_tensor(value: Any, dtype: dtypes.DType, label: str) -> Tensor:
    is_complex = value.tensor.dtype.is_complex if isinstance(value, SymFloat) else isinstance(value, complex)
    if not isinstance(value, int | float | complex | SymFloat) or (is_complex and not dtype.is_complex):
        raise nesting.misfit(label, "a complex number" if dtype.is_complex else "a float", value)
    return convert(value.tensor, dtype) if isinstance(value, SymFloat) else number(value, dtype)


def _expect_type(tensor: Any, value: Value, label: str) -> None:
    rank = len(value.shape)
    if not isinstance(tensor, Tensor) or tensor._is_wrapper or tensor.dtype is not value.dtype or tensor.ndim != rank:
        raise nesting.misfit(label, f"a dense {value.dtype.name} tensor of {rank} dimensions", tensor)
    for size, declared in zip(tensor.shape, value.shape):
        if isinstance(declared, int):
            template = "the loaded program expects {} to have shape {}, but it has shape {}"
            require_equal(size, declared, template, label, str(value.shape), tuple(tensor.shape))


def _has_history_of(update: Tensor, operand: Tensor) -> bool:
    """Whether a run has skipped all the writes to an operand that gradients would have seen."""
    edge = history_of(update)
    while edge is not None and isinstance(node := edge[0], PrimitiveNode) and node.primitive in SAME_HISTORY:
        edge = node.edges[SAME_HISTORY[node.primitive]]
    return edge is not None and edge == history_of(operand)


def _write_back(inputs: list[Tensor], position: int, value: Tensor, has_history: bool, label: str) -> None:
    """Write one input. The graph takes its inputs to be apart, so no other may see the write."""
    template = "the loaded program is inconsistent: it writes a tensor of shape {} to one of shape {}"
    require_shape(value.shape, inputs[position].shape, template)
    others = [tensor._storage for k, tensor in enumerate(inputs) if k != position]
    before = [storage.writes for storage in others]
    with setting(grad_enabled=state.grad_enabled and has_history):
        write(inputs[position], value)
        is_computed = value._node is not None and not any(value._storage is tensor._storage for tensor in inputs)
        if state.grad_enabled and is_computed and inputs[position]._view is None:
            # The other results were computed from this very value, so its gradient includes what they send.
            record_write(inputs[position], value)
    if before != [storage.writes for storage in others] or getattr(state.interpreter, "has_mixed_aliases", False):
        raise RuntimeError(f"the loaded program writes to {label}, which shares memory with another input; clone() it")


class LoadedModule(Module):
    """A saved program. It has the saved module's submodules, parameters and buffers, under their names."""

    def __init__(self, program: SavedProgram, arrays: Mapping[str, Any]) -> None:
        super().__init__()
        self._saved_program = program
        # By a tensor's name in the file: the path at which it is registered, or else the tensor itself.
        self._saved_paths: dict[str, str] = {}
        self._saved_constants: dict[str, Tensor] = {}
        self._saved_modes: dict[str, bool] = {}
        tensors: dict[str, Any] = {}
        for entry in program.modules:
            self._add_entry(entry, arrays, tensors)
        declared = program.graph.inputs[len(program.graph.inputs) - len(program.captured) :]
        for (source, name), value in zip(program.captured, declared):
            array = _array(arrays, name) if source == "tensor" else np.zeros((), np.int64)
            if array.shape != value.shape or array.dtype != value.dtype.numpy:
                raise MalformedGraph(f"the tensor {name!r:.80} does not have the type that the graph declares")
            if source == "tensor" and name not in tensors:
                self._saved_constants[name] = from_numpy(array)

    def _add_entry(self, entry: dict[str, Any], arrays: Mapping[str, Any], tensors: dict[str, Any]) -> None:
        path = entry["path"]
        module = Module() if path else self
        if path:
            parent, _, name = path.rpartition(".")
            self._submodule(parent).add_module(name, module)
        module.training = bool(entry["training"])
        if entry["reads_mode"]:
            self._saved_modes[path] = module.training
        for name, stored, requires_grad in entry["parameters"]:
            parameter = Parameter(from_numpy(_array(arrays, stored)), bool(requires_grad))
            module.register_parameter(name, tensors.setdefault(stored, parameter))
        for name, stored, is_persistent in entry["buffers"]:
            buffer = tensors.setdefault(stored, from_numpy(_array(arrays, stored)))
            module.register_buffer(name, buffer, bool(is_persistent))
        for name, stored, _ in (*entry["parameters"], *entry["buffers"]):
            self._saved_paths.setdefault(stored, f"{path}.{name}" if path else name)

    def _submodule(self, path: str) -> Module:
        """Only what is registered, so that a name from a file reaches no other attribute."""
        return functools.reduce(lambda module, name: module._modules[name], path.split(".") if path else (), self)

    def _captured(self, source: str, name: str) -> tuple[Tensor, str]:
        if source == "generator":
            return default_generator._state if name == "state" else default_generator._seed, "the random state"
        if name in self._saved_constants:
            return self._saved_constants[name], "a constant"
        path, _, attribute = self._saved_paths[name].rpartition(".")
        return getattr(self._submodule(path), attribute), self._saved_paths[name]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the saved function computes."""
        for path, training in self._saved_modes.items():
            if self._submodule(path).training is not training:
                mode = "train" if training else "eval"
                raise RuntimeError(
                    f"the loaded program was saved with {path or 'the module'!r} in {mode}() mode, and cannot change "
                    f"it; call {mode}() on that module, or save it again in the other mode"
                )
        program = self._saved_program
        return program.call(args, kwargs, [self._captured(source, name) for source, name in program.captured])
