"""Operators, truth, identity and text: Python's dispatch to special methods, and shortcuts for numbers and tensors."""

from __future__ import annotations

import copy
import functools
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pliant.capture.control import leaves, runs
from pliant.capture.control.choices import distribute
from pliant.capture.control.joining import form_of
from pliant.capture.control.steps import Cursor, Steps
from pliant.capture.interpreter.frames import Generator
from pliant.capture.log.values import (
    ATOMS,
    SYMBOLS,
    Choice,
    Condition,
    Deferred,
    Outcome,
    Pending,
    Unsupported,
    View,
    as_resolved,
    is_atom,
)
from pliant.capture.models import arrays, attributes, iteration, numbers, prelude, pure
from pliant.capture.models.registry import MODELS, models
from pliant.capture.origins import Origin, is_built_in, origin_of
from pliant.capture.structures import MISSING
from pliant.core.tensor import Tensor
from pliant.sizes import SymBool, SymInt, sym_not

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

_ARITHMETIC: tuple[str, ...] = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_ARITHMETIC += ("lshift", "rshift", "and", "or", "xor")
_REFLECTED = {name: f"r{name}" for name in _ARITHMETIC} | {"divmod": "rdivmod"}
_COMPARISONS = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
_STAND_INS = (Steps, View)


def _is_late(machine: Machine, value: object) -> bool:
    """Whether an operator on `value` is better left for each call to compute."""
    if type(value) is Pending:
        return type(value.example) is str and value.value is MISSING and machine.paths.varies(value)
    return type(value) is Outcome or (
        type(value) is Deferred and value not in machine.forced and value.kind is not list
    )


def _is_data(value: object) -> bool:
    value = value.example if type(value) is Pending else value
    return is_atom(value) or type(value) in (Deferred, Outcome, Choice, *SYMBOLS)


def _binary(function: Callable[[Any, Any], Any], name: str, machine: Machine, left: Any, right: Any) -> object:
    """An operator. `name` is that of its special method, without underscores."""
    if type(left) in ATOMS and type(right) in ATOMS:
        return machine.native(function, left, right)
    if (_is_late(machine, left) or _is_late(machine, right)) and _is_data(left) and _is_data(right):
        result = pure.call(machine, function, (left, right), {})
        if type(result) is Deferred and name in ("add", "iadd") and _is_text(left) and _is_text(right):
            return Deferred(str.join, ("", result.args), (), str)
        return result
    left, right = _as_float_beside(machine, left, right), _as_float_beside(machine, right, left)
    if type(left) is Choice and form_of(left) is None:
        return distribute(machine, left, lambda each: _binary(function, name, machine, each, right))
    if type(right) is Choice and form_of(right) is None:
        return distribute(machine, right, lambda each: _binary(function, name, machine, left, each))
    if name in ("mod", "imod") and _is_text(left):
        return pure.call(machine, str.__mod__, (left, right), {})
    left, right = machine.use(left), machine.use(right)
    if (is_atom(left) or isinstance(left, SYMBOLS)) and (is_atom(right) or isinstance(right, SYMBOLS)):
        return numbers.operate(machine, function, left, right)
    left, right = (iteration.settled(machine, x) if type(x) in _STAND_INS else x for x in (left, right))
    has_tensor = isinstance(left, Tensor) or isinstance(right, Tensor)
    if not has_tensor and np.ndarray in (type(left), type(right)):
        return arrays.operate(machine, function, name, left, right)
    if name[0] == "i":
        if (result := _try(machine, left, name, right)) is not NotImplemented:
            return result
        name = name[1:]
    attempts = [(left, name, right), (right, (_REFLECTED | _COMPARISONS)[name], left)]
    if type(left) is type(right) and name not in _COMPARISONS:
        attempts.pop()
    elif isinstance(right, type(left)) and type(left) is not type(right) and not has_tensor:
        attempts.reverse()
    for receiver, method, other in attempts:
        if (result := _try(machine, receiver, method, other)) is not NotImplemented:
            return result
    if name in ("eq", "ne"):
        return _is(machine, left, right) is (name == "eq")
    kinds = " and ".join(repr(attributes.type_of(machine, each).__name__) for each in (left, right))
    machine.throw(TypeError(f"unsupported operand types for {name}: {kinds}"))


def _as_float_beside(machine: Machine, value: object, other: object) -> object:
    """An int or a float, such as `min(1, 0.5)` gives, is as good as a float to a floating-point tensor."""
    if type(value) is Choice and {form_of(value.if_true), form_of(value.if_false)} == {int, float}:
        other = machine.use(other) if type(other) is Pending else other
        if isinstance(other, Tensor) and other.dtype.is_inexact:
            return machine.call(float, value)
    return value


def _is_text(value: object) -> bool:
    return type(value.example if type(value) is Pending else value) is str or getattr(value, "kind", None) is str


def _try(machine: Machine, receiver: Any, name: str, other: object) -> object:
    """One special method, or `NotImplemented`."""
    if is_atom(receiver) or isinstance(receiver, SYMBOLS) or type(receiver) in (np.ndarray, Cursor, Generator):
        if (name in ("or", "ror") and isinstance(other, type | types.UnionType)) or (
            type(other) is tuple and origin_of(type(receiver)) is Origin.PURE
        ):
            return pure.call(
                machine, getattr(type(receiver), f"__{name}__", lambda *_: NotImplemented), (receiver, other), {}, False
            )
        return NotImplemented
    if (method := attributes.lookup(machine, type(receiver), f"__{name}__")) is MISSING:
        return NotImplemented
    if isinstance(receiver, Tensor) and origin_of(method) is Origin.NATIVE:
        is_foreign = not isinstance(other, (Tensor, *SYMBOLS)) and origin_of(type(other)) in (
            Origin.USER,
            Origin.LIBRARY,
        )
        return (
            NotImplemented if is_foreign and not is_atom(other) else machine.bridge.call(method, (receiver, other), {})
        )
    if (
        isinstance(receiver, type | types.UnionType | types.GenericAlias)
        and type(method) is types.WrapperDescriptorType
    ):
        return method(receiver, other)
    result = machine.call(attributes.bind(machine, method, receiver, type(receiver)), other)
    return as_resolved(result) if getattr(result, "example", None) is not NotImplemented else machine.use(result)


def _unary(function: Callable[[Any], Any], name: str, machine: Machine, value: Any) -> object:
    if type(value) is Choice and form_of(value) is None:
        return distribute(machine, value, lambda each: _unary(function, name, machine, each))
    if not _is_late(machine, value) and isinstance(value := machine.use(value), SYMBOLS):
        return machine.native(function, value)
    if _is_data(value):
        return pure.call(machine, function, (value,), {})
    return machine.call(attributes.special_method(machine, value, f"__{name}__"))


for _name in (*_ARITHMETIC, *(f"i{name}" for name in _ARITHMETIC), *_COMPARISONS):
    _function = getattr(operator, f"__{_name}__")
    MODELS[_function] = functools.partial(_binary, _function, _name)
MODELS[divmod] = functools.partial(_binary, divmod, "divmod")
for _function, _name in ((operator.neg, "neg"), (operator.pos, "pos"), (operator.invert, "invert"), (abs, "abs")):
    MODELS[_function] = functools.partial(_unary, _function, _name)
MODELS[operator.abs] = MODELS[abs]


@models(pow)
def _power(machine: Machine, *args: object) -> object:
    return machine.call(operator.pow, *args) if len(args) == 2 else pure.call(machine, pow, args, {})


@models(vars(object)["__eq__"])
def _equal_objects(machine: Machine, left: object, right: object) -> object:
    return _is(machine, left, right) is True or NotImplemented


@models(vars(object)["__ne__"])
def _unequal_objects(machine: Machine, left: object, right: object) -> object:
    equal = _try(machine, machine.use(left), "eq", right)
    return equal if equal is NotImplemented else _not(machine, equal)


@models(*(vars(object)[f"__{name}__"] for name in ("lt", "le", "gt", "ge")))
def _unordered(machine: Machine, left: object, right: object) -> object:
    return NotImplemented


# Truth and identity


@models(operator.truth, bool)
def truth(machine: Machine, value: Any = False) -> Condition:
    """`bool(value)`, as a plain or a symbolic bool."""
    if type(value) is Choice and form_of(value) is None:
        return truth(machine, distribute(machine, value, functools.partial(truth, machine)))
    if type(value) is Pending and machine.heap.rely_on_empty(value):
        return False
    if _is_late(machine, value):
        value = pure.call(machine, bool, (value,), {})
    value = machine.use(value)
    kind = type(value)
    if is_atom(value):
        return bool(value)
    if isinstance(value, SYMBOLS):
        return machine.native(leaves.truth, value)
    if kind in _STAND_INS or runs.has_run(value):
        return machine.truth(iteration.length(machine, value) > 0)
    if kind in (Cursor, Generator) or machine.heap.is_native(value):
        return bool(value)
    if (method := attributes.lookup(machine, kind, "__bool__")) is not MISSING:
        if isinstance(value, Tensor) and origin_of(method) is Origin.NATIVE:
            return machine.native(leaves.truth, value)
        return machine.truth(machine.call(attributes.bind(machine, method, value, kind)))
    return attributes.lookup(machine, kind, "__len__") is MISSING or machine.truth(iteration.length(machine, value) > 0)


@models(operator.not_)
def _not(machine: Machine, value: object) -> Condition:
    return sym_not(machine.truth(value))


@models(operator.is_)
def _is(machine: Machine, left: Any, right: Any) -> Condition:
    if left is right:
        return True
    if type(right) in (Pending, Choice, Deferred, SymBool) and type(left) not in (Pending, Choice, Deferred):
        left, right = right, left
    is_singleton = right is None or type(right) is bool or right is ... or right is NotImplemented
    if type(left) is Choice:
        return machine.truth(distribute(machine, left, lambda each: _is(machine, each, right)))
    if type(left) is Pending and is_singleton and left.value is MISSING:
        holds = left.example is right
        change = f"is {'no longer' if holds else 'now'} {right}"
        machine.paths.guard(
            left, f"{left.name} is {'' if holds else 'not '}{machine.heap.source.constant(right)}", change
        )
        return holds
    if type(left) is Deferred and left.kind is not None and is_singleton:
        return False
    left, right = machine.use(left), machine.use(right)
    # Pliant's own code knows symbols, and asks in this way whether a condition is certain.
    if isinstance(left, SymBool) and isinstance(right, bool) and machine.frames[-1].origin is not Origin.FRAMEWORK:
        return machine.truth(left == right)
    if isinstance(left, SYMBOLS) or isinstance(right, SYMBOLS):
        return left is right or (type(left) is type(right) is SymInt and left.expression is right.expression)
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return machine.heap.stand_in(left) is machine.heap.stand_in(right)
    origins = [_origin(machine, each) for each in (left, right)]
    if origins[0] and origins[1] and origins[0] is not origins[1] and type(left) is type(right):
        holds = origins[0].example is origins[1].example
        if not all(machine.heap.source.is_constant(origin.name) for origin in origins):  # type: ignore[union-attr]
            condition = f"{origins[0].name} is {'' if holds else 'not '}{origins[1].name}"
            machine.paths.guard(origins[0], condition, f"is {'no longer' if holds else 'now'} {origins[1].label}")
        return holds
    return left is right


def _origin(machine: Machine, value: object) -> Pending | None:
    heap = machine.heap
    if id(value) in heap.copies:
        return heap.copies[id(value)][1]
    return None if is_atom(value) or isinstance(value, Tensor) or heap.is_local(value) else heap.record(value).origin  # type: ignore[union-attr]


@models(operator.is_not)
def _is_not(machine: Machine, left: object, right: object) -> Condition:
    return sym_not(_is(machine, left, right))


@models(id)
def _identity(machine: Machine, value: object) -> int:
    value = machine.use(value)
    value = machine.heap.stand_in(value) if isinstance(value, Tensor) else value
    if (origin := machine.heap.origin(value)) is None:
        return id(value)
    if not machine.private_memos or machine.frames[-1].function.__globals__ is not vars(copy):
        machine.paths.pin(origin)
    elif (record := machine.heap.records.get(id(value))) is not None:
        record.is_key = True
    return id(origin.example)


@models(copy.deepcopy)
def _deep_copy(machine: Machine, *args: object, **kwargs: object) -> object:
    """The identities in a memo of its own making serve only to tell objects apart, so any others would do."""
    is_private = len(args) + len(kwargs) == 1
    machine.private_memos += is_private
    try:
        return machine.interpret(copy.deepcopy, Origin.LIBRARY, args, kwargs)  # type: ignore[arg-type]
    finally:
        machine.private_memos -= is_private


@models(hash, vars(object)["__hash__"])
def _hash(machine: Machine, value: object) -> object:
    if (found := pure.early(machine, value)) is None and not _is_data(value):
        raise Unsupported("it takes the hash of an object")
    return pure.call(machine, hash, (value,), {}) if found is None or found.varies else hash(machine.key(value))


# Subscripts


@models(operator.getitem)
def _get_item(machine: Machine, owner: Any, key: object) -> object:
    if type(owner) is Choice and form_of(owner) is None:
        return distribute(machine, owner, lambda each: _get_item(machine, each, key))
    if _is_late(machine, owner) or is_atom(owner := machine.use(owner)):
        return pure.call(machine, operator.getitem, (owner, key), {})
    if type(owner) is Steps:
        return iteration.step_at(machine, owner, key)
    if isinstance(owner, type) and attributes.lookup(machine, type(owner), "__getitem__") is MISSING:
        return machine.bridge.aside(operator.getitem, owner, machine.bridge.outward(key, True))
    return machine.call(attributes.special_method(machine, owner, "__getitem__"), key)


@models(operator.setitem)
def _set_item(machine: Machine, owner: object, key: object, value: object) -> None:
    machine.call(attributes.special_method(machine, owner, "__setitem__"), key, value)


@models(operator.delitem)
def _delete_item(machine: Machine, owner: object, key: object) -> None:
    machine.call(attributes.special_method(machine, owner, "__delitem__"), key)


@models(slice)
def _slice(machine: Machine, *limits: object) -> slice:
    return slice(*limits)


@models(operator.contains)
def _contains(machine: Machine, container: Any, item: object) -> object:
    if _is_late(machine, container) or is_atom(container := machine.use(container)):
        return pure.call(machine, operator.contains, (container, item), {})
    if type(container) is View and container.method == "keys":
        container = container.mapping
    if type(container) in (*_STAND_INS, Cursor, Generator):
        return machine.call(prelude.has, container, item)
    if (method := attributes.lookup(machine, type(container), "__contains__")) is MISSING:
        return machine.call(prelude.has, container, item)
    return machine.truth(machine.call(attributes.bind(machine, method, container, type(container)), item))


# Text


def _text(function: Callable[..., str], name: str, machine: Machine, value: Any = "", *rest: object) -> object:
    """`str`, `repr` or `format`. An object whose class says how it shows is asked, and all else is data."""
    if type(value) is str and function is not repr and not rest:
        return value
    if type(value) is Deferred and value.kind is str and function is not repr and not rest:
        return value
    constant = value.example if type(value) is Pending else value
    if (original := machine.paths.original(constant)) is not constant:
        return machine.native(function, original, *map(machine.key, rest))
    if not _is_data(value) and type(value := machine.use(value)) not in (*_STAND_INS, Cursor, Generator):
        kind = type(value)
        order = ("__format__", "__str__", "__repr__")
        for each in () if isinstance(value, type) or is_built_in(kind) else order[order.index(name) :]:
            if (method := attributes.lookup(machine, kind, each)) is not vars(object)[each]:
                if (
                    type(method) is types.FunctionType
                    and origin_of(method) is not Origin.NATIVE
                    and not isinstance(value, tuple)
                ):
                    return machine.call(method, value, *((rest or ("",)) if each == "__format__" else ()))
                break
    return pure.call(machine, function, (value, *rest), {})


MODELS[str] = functools.partial(_text, str, "__str__")
MODELS[repr] = functools.partial(_text, repr, "__repr__")
MODELS[format] = functools.partial(_text, format, "__format__")
