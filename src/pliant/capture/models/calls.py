"""Decide what a call means: a model, code to follow, an op, a pure function, or the end of the trace."""

from __future__ import annotations

import abc
import builtins
import contextlib
import enum
import functools
import inspect
import operator
import pathlib
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pliant.autograd.grad_mode import is_grad_enabled
from pliant.capture.control.choices import distribute
from pliant.capture.dialects import OtherDialect, dialect_of_function
from pliant.capture.interpreter.natives import Followed
from pliant.capture.log.forms import Form, built_in_base, has_shell
from pliant.capture.log.values import ATOMS, Choice, Unsupported

# Importing a module registers its models.
from pliant.capture.models import (
    arrays,
    attributes,
    caches,  # noqa: F401
    containers,
    context_variables,  # noqa: F401
    iteration,
    mappings,  # noqa: F401
    numbers,  # noqa: F401
    prelude,
    pure,
    sequences,  # noqa: F401
    sinks,
    tensors,
)
from pliant.capture.models.registry import INSTANCE_MODELS, MODELS, models, models_instances
from pliant.capture.origins import FOLLOWED, Origin, is_built_in, name_of, origin_of
from pliant.capture.structures import MISSING
from pliant.graph.errors import CaptureError

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_FUNCTIONS = frozenset({types.FunctionType, types.BuiltinFunctionType, type, *_METHODS})
_PURE_BUILTINS = frozenset({abs, ascii, bin, chr, divmod, format, hash, hex, oct, ord, pow, repr, round, sys.intern})
# Their constructors keep their arguments, and do nothing else.
_HOLDERS = (functools.partial, types.MethodType, property, staticmethod, classmethod)


def call(machine: Machine, function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Do what calling `function` does."""
    if type(function) not in _FUNCTIONS:
        if type(function) is Choice:
            return distribute(machine, function, lambda each: call(machine, each, args, kwargs))
        function = machine.use(function)
    kind = type(function)
    if kind is types.MethodType:
        return call(machine, function.__func__, (function.__self__, *args), kwargs)
    if function is is_grad_enabled and machine.frames:
        machine.has_read_grad_mode |= machine.frames[-1].origin is not Origin.FRAMEWORK
    dialect = machine.paths.dialect
    if dialect is not None and (result := dialect.call(machine, function, args, kwargs)) is not MISSING:
        return result
    if kind not in _FUNCTIONS:
        return _call_instance(machine, function, args, kwargs)
    if (model := MODELS.get(function)) is not None:
        return model(machine, *args, **kwargs)
    if (replacement := prelude.REPLACEMENTS.get(function)) is not None:
        return machine.interpret(replacement, Origin.FRAMEWORK, args, kwargs)  # type: ignore[arg-type]
    if kind is type:
        return _instantiate(machine, function, *args, **kwargs)
    if kind in _METHODS:
        return _call_method(machine, function, *args, **kwargs)
    if kind is types.BuiltinFunctionType and not isinstance(owner := function.__self__, types.ModuleType | None):
        if function.__name__ == "__new__":
            return _new(machine, owner, *args, **kwargs)
        if (method := inspect.getattr_static(owner, function.__name__, None)) is not None and type(method) in _METHODS:
            return call(machine, method, (owner, *args), kwargs)
    origin = origin_of(function)
    if origin is Origin.REMEMBERING:
        # If the lookup fails, following it raises the same error.
        with contextlib.suppress(Exception):
            machine.bridge.aside(function, *map(machine.use, args), is_thrown=False)
        origin = Origin.LIBRARY
    if origin in FOLLOWED:
        return machine.interpret(function, origin, args, kwargs)
    if origin is Origin.NATIVE:
        return tensors.call_op(machine, function, args, kwargs)
    if origin is Origin.PURE or function in _PURE_BUILTINS:
        return pure.call(machine, function, args, kwargs)
    if dialect is None and (other := dialect_of_function(function)) is not None:
        raise OtherDialect(other)
    raise _opaque(function)


def _opaque(function: object) -> Unsupported:
    return Unsupported(f"it calls {name_of(function)}, which may give another result each time or have effects")


def _call_instance(machine: Machine, function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    kind = type(function)
    if (model := next(filter(None, map(INSTANCE_MODELS.get, kind.__mro__)), None)) is not None:
        return model(machine, function, *args, **kwargs)
    if function is np.random.default_rng:
        # Cython's functions are instances of a class of its own.
        return MODELS[function](machine, *args, **kwargs)
    if not isinstance(function, type) and origin_of(kind) is Origin.PURE and origin_of(function) is Origin.PURE:
        pure.fix(machine, function)
        return (MODELS.get(function) or functools.partial(pure.model, function))(machine, *args, **kwargs)
    if (method := attributes.lookup(machine, kind, "__call__")) is MISSING:
        machine.throw(TypeError(f"{kind.__name__!r} object is not callable"))
    if type(method) is types.WrapperDescriptorType and method.__objclass__ is not type:
        raise _opaque(function)
    return call(machine, attributes.bind(machine, method, function, kind), args, kwargs)


def _call_method(machine: Machine, method: Any, receiver: object, /, *args: object, **kwargs: object) -> object:
    """A method of a class that is written in C."""
    owner, name = method.__objclass__, method.__name__
    if name in attributes.SLOTS:
        return attributes.SLOTS[name](machine, owner, machine.use(receiver), *args)
    is_pure = owner in ATOMS or owner is slice or (origin_of(method) is Origin.PURE and owner is not np.ndarray)
    if is_pure and id(receiver) not in machine.heap.natives:
        return pure.call(machine, method, (receiver, *args), kwargs)
    receiver = machine.use(receiver)
    if owner in containers.CLASSES:
        return containers.call_method(machine, method, receiver, args, kwargs)
    if owner is np.ndarray:
        return arrays.call_method(machine, method, receiver, args, kwargs)
    if id(receiver) in machine.heap.natives:
        return _call_on_native(machine, method, receiver, args, kwargs)
    if issubclass(owner, BaseException) and machine.heap.is_local(receiver):
        if name in ("__init__", "with_traceback"):
            return machine.native(method, receiver, *args, **kwargs)
        return pure.call(machine, method, (receiver, *args), kwargs)
    if owner is bytearray and name in ("__getitem__", "__len__", "decode", "hex"):
        return pure.call(machine, method, (receiver, *args), kwargs)
    if sinks.is_writing(method):
        return sinks.write(machine, method, receiver, args, kwargs)
    raise _opaque(method)


def _call_on_native(machine: Machine, method: Any, receiver: object, args: Any, kwargs: dict[str, object]) -> object:
    trials = machine.heap.trials
    if len(trials) > 1 and id(receiver) not in trials[-1].made and origin_of(type(receiver)) is not Origin.NATIVE:
        raise CaptureError(f"a {type(receiver).__name__} from before a branch or a loop is used inside it")
    if origin_of(type(receiver)) is Origin.PURE:
        return pure.call(machine, functools.partial(method, receiver), args, kwargs, may_defer=False)
    return machine.bridge.inward(machine.native(method, receiver, *map(machine.use, args)))


# Making objects


@models(vars(type)["__call__"])
def _instantiate(machine: Machine, kind: Any, /, *args: object, **kwargs: object) -> object:
    kind = machine.use(kind)
    origin = origin_of(kind)
    if origin is Origin.NATIVE and not issubclass(kind, tuple):
        return tensors.call_op(machine, kind, args, kwargs)
    if origin is Origin.PURE or kind in ATOMS or issubclass(kind, pathlib.PurePath):
        return pure.call(machine, kind, args, kwargs)
    if kind in _HOLDERS:
        return machine.heap.made(machine.native(kind, *map(machine.use, args[:1]), *args[1:], **kwargs))
    if origin is Origin.OPAQUE and not is_built_in(kind) and not issubclass(kind, BaseException):
        raise _opaque(kind)
    made = machine.use(machine.call(attributes.class_attribute(machine, kind, "__new__"), kind, *args, **kwargs))
    if isinstance(made, kind):
        machine.call(attributes.special_method(machine, made, "__init__"), *args, **kwargs)
    return made


def _new(machine: Machine, base: type, kind: Any, /, *args: object, **kwargs: object) -> object:
    """`base.__new__`, for a class that is written in C."""
    kind = machine.use(kind)
    if attributes.lookup(machine, kind, "__del__") is not MISSING or issubclass(kind, type | enum.Enum):
        raise Unsupported(f"it makes a {kind.__name__}, whose life only Python can manage")
    if base in (tuple, frozenset):
        items = iteration.fixed_items(machine, *args) if args else []
        made = base.__new__(kind, items if base is tuple else map(machine.key, items))
    elif issubclass(base, BaseException):
        made = machine.native(base.__new__, kind, *args, **kwargs)
    elif has_shell(kind):
        made = machine.native(Form(kind).shell)
    else:
        raise _opaque(kind)
    return machine.heap.made(made)


@models(vars(object)["__init__"], vars(object)["__init_subclass__"])
def _initialize(machine: Machine, made: object, /, *args: object, **kwargs: object) -> None:
    if args or kwargs:
        kind = type(machine.use(made))
        is_overridden = [attributes.lookup(machine, kind, x) is not vars(object)[x] for x in ("__init__", "__new__")]
        if is_overridden[0] or not is_overridden[1]:
            machine.throw(TypeError(f"{kind.__name__}() takes no arguments"))


@models(vars(types.SimpleNamespace)["__init__"])
def _initialize_namespace(machine: Machine, made: object, /, **kwargs: object) -> None:
    machine.call(dict.update, machine.call(vars, made), **kwargs)


@models(builtins.__build_class__)
def _build_class(machine: Machine, body: Any, name: str, *bases: object) -> type:
    frame = machine.enter(body, origin_of(body), (), {})
    machine.heap.made(frame.namespace)
    machine.complete(frame)
    parents = tuple(map(machine.use, bases))
    hooks = (attributes.lookup(machine, parent, "__init_subclass__") for parent in parents)
    if any(type(each) not in (type, abc.ABCMeta) for each in parents) or any(type(x) not in _METHODS for x in hooks):
        raise Unsupported(f"it defines the class {name}, whose bases run code of their own for that")
    members = {key: machine.use(value) for key, value in frame.namespace.items()}
    if any(hasattr(type(each), "__set_name__") and not is_built_in(type(each)) for each in members.values()):
        raise Unsupported(f"it defines the class {name}, whose members run code of their own for that")
    return machine.heap.made(machine.native(types.new_class, name, parents, None, lambda made: made.update(members)))


@models(vars(object)["__reduce_ex__"])
def _reduce(machine: Machine, value: object, protocol: object) -> object:
    kind = attributes.type_of(machine, value)
    if (own := attributes.lookup(machine, kind, "__reduce__")) is not vars(object)["__reduce__"]:
        return machine.call(own, value)
    if built_in_base(kind) not in (object, dict, list, tuple) or hasattr(kind, "__getnewargs_ex__"):
        raise _opaque(vars(object)["__reduce_ex__"])
    return machine.call(prelude.reduction, value)


@models(vars(object)["__getstate__"])
def _get_state(machine: Machine, value: object) -> object:
    value = machine.use(value)
    if any(vars(base).get("__slots__") for base in type(value).__mro__):
        raise _opaque(vars(object)["__getstate__"])
    own = machine.heap.attributes(value)
    return own if own is not None and machine.decide(machine.truth(own)) else None


# Callables that call others


@models(operator.call)
def _call(machine: Machine, function: object, /, *args: object, **kwargs: object) -> object:
    return call(machine, function, args, kwargs)


@models(typing.cast)
def _cast(machine: Machine, kind: object, value: object) -> object:
    return value


@models_instances(Followed, staticmethod)
def _call_wrapped(machine: Machine, wrapper: Any, /, *args: object, **kwargs: object) -> object:
    return call(machine, wrapper.__wrapped__, args, kwargs)


@models_instances(functools.partial)
def _call_partial(machine: Machine, partial: object, /, *args: object, **kwargs: object) -> object:
    function, first, keywords = (attributes.get(machine, partial, name) for name in ("func", "args", "keywords"))
    keywords = containers.contents(machine, machine.use(keywords))
    return call(machine, function, (*machine.use(first), *args), {**keywords, **kwargs})


def _getter(kind: Callable[..., object]) -> Callable[..., object]:
    return lambda machine, *keys: machine.heap.made(kind(*map(machine.key, keys)))


MODELS.update({kind: _getter(kind) for kind in (operator.itemgetter, operator.attrgetter)})


@models_instances(operator.itemgetter, operator.attrgetter)
def _call_getter(machine: Machine, getter: Any, owner: object) -> object:
    pure.fix(machine, getter)

    def part(key: Any) -> object:
        if type(getter) is operator.itemgetter:
            return machine.call(operator.getitem, owner, key)
        return functools.reduce(functools.partial(attributes.get, machine), key.split("."), owner)

    parts = tuple(map(part, getter.__reduce__()[1]))
    return parts[0] if len(parts) == 1 else parts


@models(weakref.ref)
def _refer(machine: Machine, target: object, *callback: object) -> object:
    if callback or (reference := pure.derive(machine, weakref.ref, target)) is None:
        raise _opaque(weakref.ref)
    return reference


# Each call of the program asks these itself.
for _question in (abc.get_cache_token, threading.get_ident):
    pure.asked_before_each_call(_question)


@models_instances(weakref.ref)
def _dereference(machine: Machine, reference: object) -> object:
    origin = machine.heap.record(reference).origin  # type: ignore[union-attr]
    return machine.paths.child(origin, "()", reference(), f"{origin.name}()", f"{origin.label}()")  # type: ignore[operator]


@models_instances(types.GenericAlias)
def _call_alias(machine: Machine, alias: types.GenericAlias, /, *args: object, **kwargs: object) -> object:
    return call(machine, alias.__origin__, args, kwargs)
