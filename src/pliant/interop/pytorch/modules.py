"""What the user gets for a module of PyTorch's: an object with the same attributes, whose calls are compiled."""

from __future__ import annotations

import copy
import functools
import inspect
import linecache
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from pliant.capture.boundary.source import Miss
from pliant.capture.compiled import CompiledFunction, compile, handle_on
from pliant.capture.control.branches import message_of
from pliant.capture.interpreter.machine import Machine
from pliant.capture.log.values import Unsupported
from pliant.capture.models import pure
from pliant.capture.models.registry import models_instances
from pliant.capture.program import Arguments, ExampleFails, Keywords, Trace
from pliant.core.location import Location
from pliant.interop.pytorch.followed import OnRows

_Wrap = Callable[[torch.nn.Module], torch.nn.Module]


class _Parts(MutableMapping[str, torch.nn.Module]):
    """The `_modules` of a model, with a handle from `wrap` in place of each part that `is_chosen`."""

    def __init__(self, owner: torch.nn.Module, is_chosen: Callable[[torch.nn.Module], bool], wrap: _Wrap) -> None:
        self._owner, self._is_chosen, self._wrap = owner, is_chosen, wrap
        self._handles: dict[str, tuple[torch.nn.Module, torch.nn.Module]] = {}

    def __getitem__(self, name: str) -> torch.nn.Module:
        part = self._owner._modules[name]
        if name not in self._handles or self._handles[name][0] is not part:
            is_wrapped = part is not None and not _is_handle(part) and self._is_chosen(part)
            self._handles[name] = part, self._wrap(part) if is_wrapped else part
        return self._handles[name][1]

    def __setitem__(self, name: str, part: torch.nn.Module) -> None:
        known = self._handles.get(name)
        self._owner._modules[name] = known[0] if known and known[1] is part else part

    def __delitem__(self, name: str) -> None:
        del self._owner._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._owner._modules)

    def __len__(self) -> int:
        return len(self._owner._modules)

    @property
    def compile_count(self) -> int:
        """How many programs the handles have captured."""
        return sum(handle.compile_count for part, handle in self._handles.values() if handle is not part)

    def as_getattr(self) -> Callable[[torch.nn.Module, str], object]:
        """A `__getattr__` that finds these parts."""
        owner = self._owner

        def attribute(handle: torch.nn.Module, name: str) -> object:
            # Traced code is compiled as it is, so it gets the parts themselves.
            is_part = name in owner._modules and not torch.compiler.is_compiling()
            return self[name] if is_part else type(owner).__getattr__(handle, name)

        return attribute


def _is_handle(module: torch.nn.Module) -> bool:
    return isinstance(getattr(type(module), "compile_count", None), property)


def _has_whole_model(module: torch.nn.Module) -> bool:
    return any(hasattr(type(part), "save_pretrained") for part in module.modules())


def _members(
    module: torch.nn.Module, whole: CompiledFunction, forward: CompiledFunction, wrap: _Wrap
) -> dict[str, object]:
    """The members of a handle.

    Wrappers such as PEFT's call `forward`, and trainers read its signature. Other methods, such as `generate`, may call
    a model inside this one, such as its encoder.
    """
    parts = _Parts(module, _has_whole_model, wrap)

    @functools.wraps(type(module).forward)
    def method(self: object, /, *args: object, **kwargs: object) -> object:
        return forward(*args, **kwargs)

    def explain(*args: object, **kwargs: object) -> object:
        return (forward if forward.compile_count > whole.compile_count else whole).explain(*args, **kwargs)

    return {
        "__call__": staticmethod(whole),
        "__getattr__": parts.as_getattr(),
        "forward": method,
        "compile_count": property(lambda self: whole.compile_count + forward.compile_count + parts.compile_count),
        "explain": staticmethod(explain),
    }


def _forward_of(module: torch.nn.Module) -> Callable[..., object]:
    """That of the class. What is later assigned to the attribute usually wraps the handle's own."""
    return types.MethodType(type(module).forward, module)


def members_for(compiled: CompiledFunction) -> dict[str, object]:
    """What `compile` adds to a module of PyTorch's."""
    module, fullgraph = compiled.__wrapped__, compiled._fullgraph
    forward = CompiledFunction(_forward_of(module), fullgraph)
    return _members(module, compiled, forward, functools.partial(compile, fullgraph=fullgraph))


class _Unpadded(CompiledFunction):
    """A model on jagged rows. PyTorch could only run it on the padding, so what cannot be compiled is an error."""

    __wrapped__: OnRows

    def __init__(self, model: torch.nn.Module, function: Callable[..., object]) -> None:
        parameters = list(inspect.signature(_forward_of(model)).parameters.values())
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        super().__init__(OnRows(model, function, names), fullgraph=True)
        self._name = type(model).__name__
        takes_switch = any(each.name == "use_cache" or each.kind is each.VAR_KEYWORD for each in parameters)
        self._has_cache = takes_switch and bool(getattr(getattr(model, "config", None), "use_cache", False))

    def _after_error(self, trace: Trace, misses: list[Miss], args: Arguments, kwargs: Keywords) -> Any:
        error = trace.error.__cause__ if isinstance(trace.error, ExampleFails) else trace.error
        assert error is not None
        if self._has_cache and not self.__wrapped__.defaults and not _is_about_arguments(error):
            # A cache that keeps a window or a running state has no padded form. It is made only if it is asked for.
            self.__wrapped__.defaults = {"use_cache": False}
            try:
                return self._call(args, kwargs)
            except BaseException:
                self.__wrapped__.defaults = {}
                raise
        if trace.has_failed and _is_about_arguments(error):
            raise trace.exception()
        failure, op = trace.machine.bridge.last_failure
        culprit = getattr(op, "__name__", "an op") if failure is error else "it"
        raised = f"{culprit} raises {type(error).__name__}: {message_of(error)}"
        reason = error.reason if isinstance(error, Unsupported) else raised
        raise self._refusal(reason, getattr(error, "location", None) or trace.location) from None

    def _run_as_python(self, miss: Miss, args: Arguments, kwargs: Keywords) -> Any:
        if miss.error is None:
            raise self._refusal(miss.reason, miss.location)
        if _is_about_arguments(miss.error):
            raise miss.error
        reason = f"it raises {type(miss.error).__name__}: {miss.error}"
        raise self._refusal(reason, getattr(miss.error, "location", None)) from None

    def _refusal(self, reason: str, location: Location | None) -> NotImplementedError:
        place = "" if location is None else f", at {location}"
        if location is not None and (line := linecache.getline(*location).strip()):
            place += f" (`{line}`)"
        return NotImplementedError(
            f"without_padding: {self._name} cannot run on rows of their own lengths, because {reason}{place}. "
            "Use pliant.compile, which keeps the padding"
        )


@models_instances(_Unpadded)
def _call_inside_a_trace(machine: Machine, unpadded: _Unpadded, /, *args: object, **kwargs: object) -> object:
    """The padding is put back only where a program ends, so other compiled code must not go on with the rows."""
    pure.fix(machine, unpadded)
    rows, outermost = unpadded.__wrapped__, machine.frames[min(1, len(machine.frames) - 1)]
    if outermost.code is not OnRows.__call__.__code__:
        raise Unsupported(f"it calls {unpadded._name} without padding, which is a program of its own")
    # As when `Trainer` has wrapped `forward` for mixed precision.
    return machine.call(machine.paths.fixed(rows.function, "self"), *args, **kwargs)


def _is_about_arguments(error: BaseException) -> bool:
    """Whether an error says that the call is wrong, rather than that the model needs its padding."""
    return isinstance(error, IndexError) or str(error).startswith("without_padding:")


def _takes_mask(module: torch.nn.Module) -> bool:
    return "attention_mask" in inspect.signature(type(module).forward).parameters


def _has_masked_part(module: torch.nn.Module) -> bool:
    return any(map(_takes_mask, module.modules()))


def _with_unpadded_parts(model: torch.nn.Module) -> dict[str, object]:
    parts = _Parts(model, _has_masked_part, unpadded)
    return {
        "_modules": property(lambda self: parts),
        "__getattr__": parts.as_getattr(),
        "compile_count": property(lambda self: parts.compile_count),
    }


def unpadded(model: Any) -> Any:
    """See `interop.without_padding`."""
    if _is_handle(model):
        model = model._orig_mod
    if _takes_mask(model):
        members = _members(model, _Unpadded(model, model), _Unpadded(model, _forward_of(model)), compile)
    elif _has_masked_part(model):
        members = _with_unpadded_parts(model)
    else:
        raise TypeError(
            f"without_padding: neither {type(model).__name__}.forward nor that of any of its parts takes an "
            "attention_mask; use pliant.compile"
        )
    copying = {
        "__copy__": lambda self: unpadded(copy.copy(model)),
        "__reduce_ex__": lambda self, protocol: (unpadded, (model,)),
    }
    return handle_on(model, members | copying)
