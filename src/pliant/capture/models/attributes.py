"""Attributes and classes: the descriptor protocol, with each step a load from the access log."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
import typing
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pliant.capture.boundary.source import Miss
from pliant.capture.control.choices import distribute
from pliant.capture.control.steps import Cursor, Steps
from pliant.capture.interpreter.frames import Generator
from pliant.capture.log.places import CONTENTS, Field, Member
from pliant.capture.log.values import NOTHING, SYMBOLS, Choice, Deferred, Outcome, Pending, Unsupported, View, is_atom
from pliant.capture.models.registry import MODELS, models
from pliant.capture.origins import Origin, is_built_in, origin_of
from pliant.capture.structures import MISSING
from pliant.core.state import state
from pliant.core.tensor import Tensor

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_BINDING = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_STANDARD_MEMBERS: dict[tuple[type, str], object] = {}


def lookup(machine: Machine, kind: type, name: str, bases: Sequence[type] | None = None) -> Any:
    """What a class or one of its bases defines under a name, or `MISSING`."""
    is_cached = bases is None and not machine.heap.has_class_writes
    known = _STANDARD_MEMBERS if is_built_in(kind) else machine.class_members
    if is_cached and (kind, name) in known:
        return known[kind, name]
    for base in kind.__mro__ if bases is None else bases:
        is_fixed = is_built_in(base) or base.__module__.startswith("pliant.capture.")
        found = vars(base).get(name, MISSING) if is_fixed else machine.load(base, Member(name))
        if found is not MISSING:
            break
    if type(found) is not Pending or not (is_atom(found.example) or isinstance(found.example, Tensor | tuple)):
        found = machine.use(found) if type(found) is Pending else found
    if is_cached and not machine.heap.unsettled:
        known[kind, name] = found
    return found


def type_of(machine: Machine, value: Any) -> type:
    """`type(value)`, which looks no closer at a lazy value than it must."""
    kind = type(value)
    if kind is Pending:
        return machine.paths.guard_type(value)
    if kind in (Deferred, Steps) and value.kind is not None:
        return value.kind
    if kind is View:
        return type(getattr({}, value.method)())
    value = machine.use(value)
    if type(value) in (Steps, View):
        return type_of(machine, value)
    if type(value) in (Cursor, Generator):
        return types.GeneratorType
    return value.__class__ if isinstance(value, SYMBOLS) else type(value)


def bind(machine: Machine, member: Any, instance: object, kind: type) -> Any:
    """What a member of `kind` gives as an attribute of `instance`, which is `MISSING` for the class itself."""
    member_kind = type(member)
    if member_kind in _BINDING or member_kind is functools._lru_cache_wrapper:
        return member if instance is MISSING else types.MethodType(member, instance)
    if member_kind is staticmethod:
        return _part(machine, member.__func__)
    if member_kind in (classmethod, types.ClassMethodDescriptorType):
        return types.MethodType(_part(machine, member.__func__) if member_kind is classmethod else member, kind)
    if member_kind in (Pending, Choice, Deferred) or (getter := lookup(machine, member_kind, "__get__")) is MISSING:
        return member
    if type(getter) is not types.WrapperDescriptorType:
        if (model := MODELS.get(getter)) is not None:
            return model(machine, member, instance)
        return machine.call(getter, member, None if instance is MISSING else instance, kind)
    if instance is MISSING:
        return member
    if isinstance(member, property):
        if member.fget is None:
            machine.throw(AttributeError("the property has no getter"))
        return machine.call(member.fget, instance)
    if member_kind in _FIELDS:
        return _field(machine, member, machine.use(instance))
    if member_kind is functools.partial:
        return types.MethodType(member, instance) if sys.version_info >= (3, 14) else member
    if isinstance(instance, tuple) or member_kind.__name__ == "cython_function_or_method":
        return member.__get__(instance, kind)
    raise Unsupported(f"it reads an attribute through a {member_kind.__name__}")


def _part(machine: Machine, value: Callable[..., object]) -> Callable[..., object]:
    """Part of a descriptor, which never changes."""
    is_plain = type(value) is types.FunctionType or (machine.heap.is_local(value) and not hasattr(value, "__wrapped__"))
    return value if is_plain else machine.use(machine.paths.fixed(value, "a static method"))


def _field(machine: Machine, descriptor: Any, owner: Any) -> object:
    name = descriptor.__name__
    if name == "__class__":
        return type(owner)
    if name == "__dict__" and not isinstance(owner, type):
        return machine.heap.attributes(owner)
    if name == "__annotations__" and id(getattr(owner, "__code__", None)) in machine.annotated:
        raise Unsupported("it reads the annotations of a function that it defines")
    if isinstance(owner, type) and name in ("__name__", "__qualname__", "__module__", "__mro__", "__bases__"):
        return descriptor.__get__(owner)
    if isinstance(owner, type) and name == "__dict__" and machine.heap.has_class_writes:
        raise Unsupported("it reads the __dict__ of a class after assigning to one")
    is_own = is_atom(owner) or isinstance(owner, Tensor)
    value = Field(descriptor).read(owner) if is_own else machine.load(owner, Field(descriptor))
    if value is MISSING:
        machine.throw(AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}"))
    return value


def _is_data_descriptor(machine: Machine, member: object) -> bool:
    kind = type(member)
    if member is MISSING or kind in _BINDING or kind in (Pending, Choice, Deferred):
        return False
    return any(lookup(machine, kind, name) is not MISSING for name in ("__set__", "__delete__"))


def special_method(machine: Machine, value: object, name: str) -> Any:
    """A method that Python looks up on the class."""
    if type(value) is Outcome and value.is_file:
        return get(machine, value, name)
    value = machine.use(value)
    if (member := lookup(machine, type(value), name)) is MISSING:
        machine.throw(TypeError(f"{type(value).__name__!r} object has no method {name}"))
    return bind(machine, member, value, type(value))


def is_own_manager(machine: Machine, stack: Sequence[object]) -> bool:
    """Whether the `with` statement whose `__exit__` is on top of a stack only sets a mode of Pliant's."""
    method: Any = next(each for each in reversed(stack) if each is not MISSING)
    if type(method) is not types.MethodType or type(method.__func__) is not types.FunctionType:
        return False
    if isinstance(manager := method.__self__, contextlib._GeneratorContextManager):
        return id(vars(manager).get("gen")) in machine.heap.natives
    return origin_of(method.__func__) is Origin.FRAMEWORK


# Loads


def on_lazy(target: tuple[object, str], /, *args: object, **kwargs: object) -> object:
    """Stands for a method of something that the interpreter has in place of a real object. `iteration` models it."""
    raise NotImplementedError


@models(getattr)
def get(machine: Machine, owner: Any, name: Any, default: object = MISSING) -> Any:
    """`getattr`."""
    if type(name) is Choice:
        return distribute(machine, name, lambda each: get(machine, owner, each, default))
    name = name if type(name) is str else machine.use(name)
    if type(owner) is Choice:
        return distribute(machine, owner, lambda each: get(machine, each, name, default))
    try:
        return _get(machine, owner, name)
    except AttributeError as error:
        if default is MISSING or not machine.is_thrown(error):
            raise
    return default


@models(hasattr)
def _has(machine: Machine, owner: object, name: object) -> bool:
    return get(machine, machine.use(owner) if type(owner) is Choice else owner, name, _has) is not _has


def _get(machine: Machine, owner: Any, name: str) -> object:
    kind = type(owner)
    is_text = (kind is Pending and type(owner.example) is str) or (kind is Deferred and owner.kind is str)
    if is_text and type(vars(str).get(name)) in _BINDING and type_of(machine, owner):
        return types.MethodType(vars(str)[name], owner)
    if kind is Outcome and owner.is_file and name in ("write", "writelines", "flush", "close", "__enter__", "__exit__"):
        return types.MethodType(on_lazy, (owner, name))
    owner = machine.use(owner)
    kind = type(owner)
    if kind in (Steps, View, Cursor, Generator):
        if name == "__class__":
            return type_of(machine, owner)
        if callable(machine.native(getattr, type_of(machine, owner), name)):
            return types.MethodType(on_lazy, (owner, name))
        if kind is not Steps:
            raise Unsupported(f"it reads {name} of an iterator")
        return _get(machine, owner.settle(), name)
    asks_for_history = name in ("requires_grad", "grad_fn", "is_leaf") and isinstance(owner, Tensor)
    if asks_for_history and machine.frames[-1].origin is not Origin.FRAMEWORK:
        machine.tracer.noticing_history()
    dialect = machine.paths.dialect
    if dialect and isinstance(owner, Tensor) and (found := dialect.attribute(machine, owner, name)) is not MISSING:
        return found
    if isinstance(owner, SYMBOLS):
        is_symbolic = hasattr(kind, name) or not hasattr(owner.__class__, name)
        return machine.native(getattr, owner if is_symbolic else machine.freeze(owner), name)
    if kind in (np.random.Generator, np.random.RandomState):
        if id(owner) not in machine.heap.natives or not callable(getattr(owner, name, None)):
            raise Unsupported(f"it uses {name} of a NumPy generator, which may give another result each time")
        return types.MethodType(on_lazy, (owner, name))
    if machine.heap.is_native(owner) or (is_atom(owner) and not is_built_in(kind)):
        value = machine.bridge.inward(machine.native(getattr, owner, name))
        if id(owner) in machine.heap.natives and origin_of(kind) is Origin.PURE and not callable(value):
            machine.heap.natives.update({} if is_atom(value) else {id(value): value})
        return value
    try:
        method = lookup(machine, kind, "__getattribute__")
        if type(method) is types.WrapperDescriptorType:
            return _get_plainly(machine, method.__objclass__, owner, name)
        return machine.call(method, owner, name)
    except AttributeError as error:
        if not machine.is_thrown(error) or (fallback := lookup(machine, kind, "__getattr__")) is MISSING:
            raise
    return machine.call(bind(machine, fallback, owner, kind), name)


def _get_plainly(machine: Machine, base: type, owner: Any, name: Any) -> object:
    """`base.__getattribute__`, for a class that is written in C."""
    name, kind = machine.use(name), type(owner)
    if base is type:
        return class_attribute(machine, owner, name)
    if base is super:
        return _inherited(machine, owner, name)
    if kind in weakref.ProxyTypes:
        raise Unsupported("it uses a weak proxy")
    member = lookup(machine, kind, name)
    if _is_data_descriptor(machine, member):
        return bind(machine, member, owner, kind)
    if (value := _own(machine, owner, name, member)) is not MISSING:
        return value
    if member is not MISSING:
        return bind(machine, member, owner, kind)
    if kind is types.MethodType:
        return _get(machine, owner.__func__, name)
    if (
        isinstance(owner, types.ModuleType)
        and (fallback := _own(machine, owner, "__getattr__", MISSING)) is not MISSING
    ):
        if origin_of(machine.use(fallback)) in (Origin.USER, Origin.LIBRARY):
            return machine.call(fallback, name)
        # The modules that capture does not follow load names on first use, and keep them.
        machine.heap.forget_absence(vars(owner), name)
        return machine.use(machine.paths.fixed(machine.bridge.aside(getattr, owner, name), name))
    machine.throw(AttributeError(f"{kind.__name__!r} object has no attribute {name!r}"))


def _own(machine: Machine, owner: object, name: str, member: object) -> object:
    """What an object's `__dict__` has under a name."""
    heap = machine.heap
    if isinstance(owner, Tensor):
        origin = heap.origin(owner)
        # Guarding that no attribute hides a method would cost every call more than all its other guards on a tensor.
        is_method = (
            origin
            and member is not MISSING
            and name not in vars((origin.foreign or origin).example)
            and not heap.is_assigned(origin)
        )
        if name in vars(owner) or is_method:
            return vars(owner).get(name, MISSING)
    attributes = None if is_atom(owner) else heap.attributes(owner)
    return MISSING if attributes is None else machine.load(machine.use(attributes), heap.item(name))


def class_attribute(machine: Machine, kind: type, name: str) -> object:
    """`type.__getattribute__`."""
    of_metaclass = lookup(machine, type(kind), name)
    if not _is_data_descriptor(machine, of_metaclass) and (member := lookup(machine, kind, name)) is not MISSING:
        return bind(machine, member, MISSING, kind)
    if of_metaclass is MISSING:
        machine.throw(AttributeError(f"type object {kind.__name__!r} has no attribute {name!r}"))
    return bind(machine, of_metaclass, kind, type(kind))


def _inherited(machine: Machine, proxy: Any, name: str) -> object:
    instance, kind = proxy.__self__, proxy.__self_class__
    bases = kind.__mro__[kind.__mro__.index(proxy.__thisclass__) + 1 :]
    if (member := lookup(machine, kind, name, bases)) is MISSING:
        machine.throw(AttributeError(f"'super' object has no attribute {name!r}"))
    return bind(machine, member, MISSING if instance is kind else instance, kind)


@models(super)
def _super(machine: Machine, *args: object) -> object:
    if not args:
        frame = machine.frames[-1]
        first = frame.variables[0]
        is_cell = frame.flow.names[0] in frame.code.co_cellvars
        cell = frame.variables[frame.flow.names.index("__class__")]
        args = machine.load(cell, CONTENTS), machine.load(first, CONTENTS) if is_cell else first
    return machine.heap.made(machine.native(super, *map(machine.use, args)))


@models(vars)
def _vars(machine: Machine, owner: object) -> object:
    owner = machine.use(owner)
    return machine.heap.attributes(owner) if not isinstance(owner, type) else get(machine, owner, "__dict__")


@models(globals)
def _globals(machine: Machine) -> object:
    return machine.heap.outside(machine.frames[-1].function.__globals__, "").origin.example


@models(locals)
def _locals(machine: Machine) -> dict[str, object]:
    frame = machine.frames[-1]
    if any(value is NOTHING for value in frame.variables[: len(frame.flow.names)]) or frame.namespace or frame.extent:
        raise Unsupported("it calls locals() in a class, or after a branch on a symbolic value")
    cells = (*frame.code.co_cellvars, *frame.code.co_freevars)
    values = (machine.load(x, CONTENTS) if name in cells else x for name, x in zip(frame.flow.names, frame.variables))
    return machine.heap.made({name: x for name, x in zip(frame.flow.names, values) if x is not MISSING})


# Stores


@models(setattr)
def assign(machine: Machine, owner: Any, name: object, value: object) -> None:
    """`setattr`, or with `MISSING` `delattr`."""
    owner, name = machine.use(owner), machine.use(name)
    arguments = (name,) if value is MISSING else (name, value)
    if machine.heap.is_native(owner):
        machine.native(delattr if value is MISSING else setattr, owner, *machine.bridge.outward(arguments, True))
    else:
        machine.call(special_method(machine, owner, "__delattr__" if value is MISSING else "__setattr__"), *arguments)


@models(delattr)
def _delete(machine: Machine, owner: object, name: object) -> None:
    assign(machine, owner, name, MISSING)


def _assign_plainly(machine: Machine, base: type, owner: Any, name: Any, value: object = MISSING) -> None:
    """`base.__setattr__` or `base.__delattr__`, for a class that is written in C."""
    heap, name = machine.heap, machine.use(name)
    member = lookup(machine, type(owner), name)
    place: Any = Member(name)
    if is_atom(owner) or name == "__class__" or (name == "__dict__" and not heap.is_local(owner)):
        raise Unsupported(f"it assigns {name} of a {type(owner).__name__}")
    if type(member) in _FIELDS:
        place = Field(member)
        if isinstance(owner, Tensor):
            return machine.native(setattr, owner, name, machine.bridge.outward(value))
        value = value if type(member) is types.MemberDescriptorType else machine.use(value)
        if isinstance(owner, BaseException | types.FunctionType) and heap.is_local(owner):
            return machine.native(place.write, owner, value)
    elif _is_data_descriptor(machine, member):
        accessor = "__delete__" if value is MISSING else "__set__"
        return machine.call(special_method(machine, member, accessor), owner, *(() if value is MISSING else (value,)))
    elif base is not type:
        is_internal = isinstance(owner, Tensor) and name[0] == "_" and machine.frames[-1].origin is Origin.FRAMEWORK
        attributes, place = vars(owner) if is_internal else heap.attributes(owner), heap.item(name)
        if attributes is None:
            machine.throw(AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}"))
        owner = machine.use(attributes)
    else:
        heap.has_class_writes = True
    if value is MISSING and machine.load(owner, place) is MISSING:
        machine.throw(AttributeError(name))
    return heap.store(owner, place, value)


@models(vars(property)["__set__"], vars(property)["__delete__"])
def _assign_property(machine: Machine, member: Any, owner: object, *value: object) -> None:
    member = machine.use(member)
    if (accessor := member.fset if value else member.fdel) is None:
        machine.throw(AttributeError("the property cannot be set or deleted"))
    machine.call(accessor, owner, *value)


@models(functools.cached_property.__get__)
def _cache_property(machine: Machine, member: object, instance: object, kind: object = None) -> object:
    # Python 3.11 takes a lock here, only so that two threads do not both compute the value.
    if instance is MISSING or instance is None:
        return member
    value = machine.call(get(machine, member, "func"), instance)
    return machine.call(dict.setdefault, _vars(machine, instance), get(machine, member, "attrname"), value)


def _bind_plainly(machine: Machine, base: type, member: object, instance: object, kind: object = None) -> object:
    instance = machine.use(instance)
    owner = machine.use(kind) or type(instance)
    if base is property and instance is not None:
        return machine.call(member.fget, instance)  # type: ignore[attr-defined]
    return bind(machine, member, MISSING if instance is None else instance, owner)


# The methods that many classes written in C have, all alike.
SLOTS: dict[str, Callable[..., object]] = {
    "__getattribute__": _get_plainly,
    "__setattr__": _assign_plainly,
    "__delattr__": _assign_plainly,
    "__get__": _bind_plainly,
}


# Classes


@models(type)
def _type(machine: Machine, value: object) -> type:
    return type_of(machine, value)


@models(callable)
def _callable(machine: Machine, value: object) -> bool:
    return lookup(machine, type_of(machine, value), "__call__") is not MISSING


def _classes(machine: Machine, classes: object) -> list[Any]:
    classes = machine.use(classes)
    if isinstance(classes, tuple) or typing.get_origin(classes) in (types.UnionType, typing.Union):
        parts = classes if isinstance(classes, tuple) else typing.get_args(classes)
        return [each for part in parts for each in _classes(machine, part)]
    return [classes]


def _check(machine: Machine, kind: object, name: str) -> Any:
    """The test that a metaclass has for its classes, unless it depends on types alone."""
    method = lookup(machine, type(kind), name)
    return method if type(method) is types.FunctionType and method.__module__ not in ("abc", "typing") else None


@models(isinstance)
def _isinstance(machine: Machine, value: object, classes: object) -> object:
    if type(value) is Choice:
        return distribute(machine, value, lambda each: _isinstance(machine, each, classes))
    for kind in _classes(machine, classes):
        if (method := _check(machine, kind, "__instancecheck__")) is not None:
            holds = machine.decide(machine.truth(machine.call(method, kind, value)))
        elif kind in SYMBOLS:
            holds = isinstance(machine.use(value), kind)
        elif getattr(kind, "_is_protocol", False) and kind.__module__ != "collections.abc":
            raise Unsupported(f"it tests a value against the protocol {kind.__name__}")
        else:
            own = type_of(machine, value)
            holds = issubclass(own, kind) or (_has_own_class(own) and issubclass(_claimed(machine, value), kind))
        if holds:
            return True
    return False


@models(vars(type)["__instancecheck__"])
def _is_plain_instance(machine: Machine, kind: object, value: object) -> bool:
    return _is_plain_subclass(machine, kind, type_of(machine, value))


@models(vars(type)["__subclasscheck__"])
def _is_plain_subclass(machine: Machine, kind: object, other: object) -> bool:
    return machine.native(type.__subclasscheck__, machine.use(kind), machine.use(other))


def _has_own_class(kind: type) -> bool:
    return any("__class__" in vars(base) for base in kind.__mro__[:-1])


def _claimed(machine: Machine, value: object) -> type:
    return machine.use(get(machine, value, "__class__"))


@models(issubclass)
def _issubclass(machine: Machine, kind: object, classes: object) -> bool:
    for other in _classes(machine, classes):
        method = _check(machine, other, "__subclasscheck__")
        holds = machine.call(method, other, kind) if method else machine.native(issubclass, machine.use(kind), other)
        if machine.decide(machine.truth(holds)):
            return True
    return False


@models(sys.exception)
def _exception(machine: Machine) -> object:
    return _exception_info(machine)[1]


@models(sys.exc_info)
def _exception_info(machine: Machine) -> tuple[object, ...]:
    if machine.exception is None:
        miss = Miss("it asks for the exception that its caller is handling", state.location, needs_eager=True)
        machine.heap.source.guard(f"{machine.heap.source.call(sys.exception)} is None", miss)
        return None, None, None
    return type(machine.exception), machine.exception, None
