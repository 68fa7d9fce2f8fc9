"""PyTorch's dialect: what enters a trace from PyTorch, what leaves it, and the modes in which its programs run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import pliant
from pliant.autograd.mutation import root_of
from pliant.autograd.row_gradient import look_up_rows
from pliant.capture.boundary.inputs import UNREAD
from pliant.capture.boundary.source import Miss, as_tuple
from pliant.capture.dialects import Dialect, Run
from pliant.capture.log.values import Pending, Unsupported
from pliant.core import dtypes
from pliant.core.dispatch import current
from pliant.core.state import setting, state
from pliant.core.storage import Storage
from pliant.core.tape import Leaf
from pliant.core.tensor import Size, Tensor
from pliant.interop.pytorch import calls, constants, modules
from pliant.interop.pytorch.gradients import Pair, exported
from pliant.interop.pytorch.padding import Padding, padded
from pliant.interop.pytorch.sharing import DTYPES, as_result, obstacle, twin_of
from pliant.ops.making.generators import Generator
from pliant.sizes.scope import using_scope

if TYPE_CHECKING:
    from pliant.capture.compiled import CompiledFunction
    from pliant.capture.interpreter.machine import Machine
    from pliant.capture.log.paths import Paths

_INTERCEPTED = Miss("PyTorch is tracing, transforming or intercepting its ops", needs_eager=True)
_DEFAULT_DTYPE = Miss("PyTorch's default dtype is not Pliant's; call pliant.set_default_dtype too", needs_eager=True)


class PyTorch(Dialect):
    """One trace of code that was written for PyTorch."""

    package = "torch"

    def __init__(self, paths: Paths) -> None:
        super().__init__(paths)
        # The masks whose padding has been taken out of the arguments, and is put back in the results.
        self.paddings: list[Padding] = []
        self._tensors: dict[int, Pending] = {}
        self._has_history = False
        self._leaving: dict[Tensor, None] = {}
        self._generator = _generator_for(paths)

    @staticmethod
    def members_for(compiled: CompiledFunction) -> dict[str, object]:
        return modules.members_for(compiled)

    def modes(self) -> dict[str, object]:
        return {"grad_enabled": torch.is_grad_enabled(), "autocast": _autocast()}

    def trace_modes(self) -> dict[str, object]:
        return {"generator": self._generator}

    # What enters

    def translated(self, pending: Pending) -> Pending:
        paths, example, kind = self.paths, pending.example, type(pending.example)
        if issubclass(kind, torch.Tensor):
            return self._tensor(pending)
        if issubclass(kind, Tensor):
            paths.guard_type(pending)
            raise Unsupported(f"it uses PyTorch's tensors, and also {pending.label} of Pliant's; see interop.as_torch")
        if kind is torch.Size:
            paths.guard_type(pending)
            return _converted(pending, Size(example), paths.source.assign(paths.source.call(Size, pending.name)))  # type: ignore[arg-type]
        if (own := constants.counterpart(example)) is example:
            return pending
        known = paths.source.constant(example)
        same = f"{pending.name} is {known} or (type({pending.name}) is type({known}) and {pending.name} == {known})"
        paths.guard(pending, same, f"is no longer {example}")
        return _converted(pending, own, paths.source.constant(own))

    def _tensor(self, pending: Pending) -> Pending:
        paths, source = self.paths, self.paths.source
        paths.guard_type(pending)
        name = source.assign(source.call(twin_of, pending.name))
        with setting(interpreter=None), using_scope(None):
            twin = twin_of(pending.example)
        paths.guard(pending, f"{name} is {'' if twin is None else 'not '}None", "has another device or layout")
        if twin is None:
            raise Unsupported(f"{pending.label} {obstacle(pending.example)}")
        converted = _converted(pending, twin, name)
        self._tensors.setdefault(id(twin), converted)
        return converted

    def original(self, constant: object) -> object:
        return constants.original(constant)

    def call(self, machine: Machine, function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        return calls.call(machine, function, args, kwargs)

    def attribute(self, machine: Machine, tensor: Tensor, name: str) -> object:
        return calls.attribute(machine, tensor, name)

    # What leaves

    def leaving(self, tensor: Tensor) -> Tensor:
        if tensor.is_nested and self.paddings:
            with pliant.enable_grad():
                tensor = padded(tensor, self.paddings)
        if tensor._is_wrapper:
            raise Unsupported("a sparse or jagged tensor that it makes outlives the call")
        if isinstance(current(tensor)._node, Leaf) or type(tensor) is not Tensor:
            raise Unsupported("a parameter or another leaf that it makes outlives the call")
        self._has_history |= tensor._node is not None
        self._leaving[current(tensor)] = None
        return tensor

    def exports(self, names: Sequence[str]) -> str:
        source = self.paths.source
        inputs = [(self._tensors.get(id(known.original)), known) for known in self.paths.tracer.tensors.values()]
        pairs = [(f"({each.foreign.name}, {each.name})", known) for each, known in inputs if each and each.foreign]
        written = [pair for pair, known in pairs if known.is_target and known.memory._storage.version]
        if self._has_history:
            results = source.call(exported, as_tuple(pair for pair, _ in pairs), as_tuple(names))
        else:
            results = as_tuple(source.call(as_result, name) for name in names)
        return f"{source.call(_count_writes, as_tuple(written))} or {results}" if written else results

    def check(self, changed_modes: dict[str, object]) -> None:
        if changed_modes:
            raise Unsupported(f"it leaves {' and '.join(changed_modes)} changed")
        if self._has_history and any(node.primitive is look_up_rows for node in self.paths.tracer.graph.nodes):
            raise Unsupported("an embedding asks for a sparse gradient")
        memories = [tensor._storage for tensor in {*self._leaving, *self.paths.tracer.tensors}]
        for tensor in self._leaving:
            # A view of PyTorch's takes its history from its base.
            if tensor._node is not None and root_of(tensor)._view is not None and memories.count(tensor._storage) > 1:
                raise Unsupported("a result shares memory with a tensor of another history, as after detach()")
        for known in self.paths.tracer.tensors.values():
            stand_in = current(known.stand_in)
            if stand_in._node is not known.entrance or stand_in._grad is not UNREAD:
                raise Unsupported(f"it changes the history or the gradient of {known.label}")
            if known.former is not None:
                raise Unsupported(f"it assigns .data of {known.label}")

    def around(self, run: Run) -> Run:
        in_modes = functools.partial(_in_pytorchs_modes, run)
        return functools.partial(_drawing_once, in_modes) if self._generator._state._storage.writes else in_modes


def _converted(pending: Pending, example: object, name: str) -> Pending:
    return dataclasses.replace(pending, example=example, name=name, foreign=pending)


def _count_writes(pairs: Sequence[Pair]) -> None:
    torch.autograd.graph.increment_version([tensor for tensor, _ in pairs])


def _autocast() -> dtypes.DType | None:
    return DTYPES[torch.get_autocast_dtype("cpu")] if torch.is_autocast_enabled("cpu") else None


def _in_pytorchs_modes(run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    internals = torch._C
    if (
        internals._len_torch_function_stack()
        or internals._len_torch_dispatch_stack()
        or internals._are_functorch_transforms_active()
        or internals._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return _INTERCEPTED
    if DTYPES[torch.get_default_dtype()] is not dtypes.get_default_dtype():
        return _DEFAULT_DTYPE
    before = state.grad_enabled, state.autocast
    state.grad_enabled, state.autocast = torch.is_grad_enabled(), _autocast()
    try:
        return run(args, kwargs)
    finally:
        state.grad_enabled, state.autocast = before


# Random numbers. Each call that draws any takes one seed from PyTorch, so its `manual_seed` and checkpoints hold.


def _next_seed(memory: Storage) -> np.ndarray:
    """`memory` is that of the generator's state in the trace, which any draw has written."""
    seed = torch.zeros((), dtype=torch.int64, device="cpu")
    return (seed.random_() if memory.writes else seed).numpy()


def _generator_for(paths: Paths) -> Generator:
    """A generator whose state is an input of the program."""
    with setting(interpreter=None), using_scope(None):
        generator = Generator()
    with paths.tracer.recording():
        generator._state = paths.tracer.add_input((), dtypes.int64, _peeked_seed())
    paths.tracer.arrays[generator._state._data] = paths.source.call(
        functools.partial(_next_seed, generator._state._storage)
    )
    return generator


def _peeked_seed() -> np.ndarray:
    copy = torch.default_generator.clone_state()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        return np.array(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=copy).item())


def _drawing_once(run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """A program that does not fit gives its seed back. Otherwise a guard on a random number would bias it."""
    before, outcome = torch.get_rng_state(), _INTERCEPTED
    try:
        return (outcome := run(args, kwargs))
    finally:
        if type(outcome) is Miss:
            torch.set_rng_state(before)
