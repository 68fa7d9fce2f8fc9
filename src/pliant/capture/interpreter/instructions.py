"""What each instruction does. `decoding` names them."""

from __future__ import annotations

import builtins
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from pliant.capture.control import jumps
from pliant.capture.control.steps import Cursor
from pliant.capture.interpreter.flow import END
from pliant.capture.interpreter.frames import RESULT, SUSPENDED, Frame, Generator
from pliant.capture.log.places import CONTENTS
from pliant.capture.log.values import Choice, Unsupported
from pliant.capture.models import attributes, iteration, modules, prelude, sinks
from pliant.capture.origins import Origin
from pliant.capture.structures import MISSING
from pliant.graph.errors import CaptureError

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

OPERATIONS: dict[str, Callable[[Machine, Frame, Any], None]] = {}

# By the flag that CPython has for each.
_FUNCTION_PARTS = {1: "__defaults__", 2: "__kwdefaults__"}
_CLOSURE = 8


def _operation(function: Callable[[Machine, Frame, Any], None]) -> Callable[[Machine, Frame, Any], None]:
    OPERATIONS[function.__name__] = function
    return function


def _taken(frame: Frame, count: int) -> list[Any]:
    start = len(frame.stack) - count
    values = frame.stack[start:]
    del frame.stack[start:]
    return values


@_operation
def refuse(machine: Machine, frame: Frame, opcode: str) -> None:
    raise Unsupported(f"it has a statement that only Python itself can run ({opcode})")


# The stack


@_operation
def constant(machine: Machine, frame: Frame, value: object) -> None:
    frame.stack.append(value)


@_operation
def pop(machine: Machine, frame: Frame, _: None) -> None:
    frame.stack.pop()


@_operation
def copy(machine: Machine, frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


@_operation
def swap(machine: Machine, frame: Frame, depth: int) -> None:
    stack = frame.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


# Variables


@_operation
def load_local(machine: Machine, frame: Frame, index: int) -> None:
    value = frame.variables[index]
    if value is MISSING or type(value) is Choice:
        value = _bound(machine, value, frame.flow.names[index] if index >= 0 else "", UnboundLocalError)
    frame.stack.append(value)


def _bound(machine: Machine, value: object, name: str, error: type[NameError] = NameError) -> object:
    if (value := machine.present(value)) is MISSING:
        machine.throw(error(f"name {name!r} is not defined"))
    return value


@_operation
def store_local(machine: Machine, frame: Frame, index: int) -> None:
    frame.variables[index] = frame.stack.pop()


@_operation
def take_local(machine: Machine, frame: Frame, index: int) -> None:
    frame.stack.append(frame.variables[index])
    frame.variables[index] = MISSING


@_operation
def delete_local(machine: Machine, frame: Frame, index: int) -> None:
    _bound(machine, frame.variables[index], frame.flow.names[index], UnboundLocalError)
    frame.variables[index] = MISSING


@_operation
def make_cell(machine: Machine, frame: Frame, index: int) -> None:
    value = frame.variables[index]
    frame.variables[index] = machine.heap.made(types.CellType() if value is MISSING else types.CellType(value))


@_operation
def load_cell(machine: Machine, frame: Frame, index: int) -> None:
    value = machine.heap.load(machine.use(frame.variables[index]), CONTENTS)
    frame.stack.append(_bound(machine, value, frame.flow.names[index]))


@_operation
def store_cell(machine: Machine, frame: Frame, index: int) -> None:
    machine.heap.store(machine.use(frame.variables[index]), CONTENTS, frame.stack.pop())


@_operation
def delete_cell(machine: Machine, frame: Frame, index: int) -> None:
    load_cell(machine, frame, index)
    frame.stack[-1] = MISSING
    store_cell(machine, frame, index)


@_operation
def load_global(machine: Machine, frame: Frame, name: str) -> None:
    heap, function = machine.heap, frame.function
    if frame.origin is Origin.FRAMEWORK:
        value = function.__globals__.get(name, vars(builtins).get(name, MISSING))
        if callable(value) or isinstance(value, types.ModuleType) or name.isupper():
            frame.stack.append(value)
            return
    for namespace in (function.__globals__, cast(Any, function).__builtins__):
        heap.outside(namespace, "")
        if (value := machine.load(namespace, heap.item(name))) is not MISSING:
            break
    frame.stack.append(_bound(machine, value, name))


@_operation
def store_global(machine: Machine, frame: Frame, name: str) -> None:
    machine.heap.outside(frame.function.__globals__, "")
    machine.heap.store(frame.function.__globals__, machine.heap.item(name), frame.stack.pop())


@_operation
def load_namespace(machine: Machine, frame: Frame, _: None) -> None:
    frame.stack.append(frame.namespace)


@_operation
def load_name(machine: Machine, frame: Frame, name: str) -> None:
    if name in frame.namespace:
        frame.stack.append(frame.namespace[name])
    else:
        load_global(machine, frame, name)


@_operation
def store_name(machine: Machine, frame: Frame, name: str) -> None:
    machine.heap.touch(frame.namespace)
    frame.namespace[name] = frame.stack.pop()


@_operation
def load_class_cell(machine: Machine, frame: Frame, index: int) -> None:
    namespace, name = frame.stack.pop(), frame.flow.names[index]
    if name in namespace:
        frame.stack.append(namespace[name])
    else:
        load_cell(machine, frame, index)


@_operation
def import_module(machine: Machine, frame: Frame, name: str) -> None:
    level, wanted = _taken(frame, 2)
    frame.stack.append(modules.imported(machine, name, frame.function.__globals__, wanted, level))


# Containers


@_operation
def build_tuple(machine: Machine, frame: Frame, count: int) -> None:
    frame.stack.append(tuple(_taken(frame, count)))


@_operation
def build_list(machine: Machine, frame: Frame, count: int) -> None:
    frame.stack.append(machine.heap.made(_taken(frame, count)))


@_operation
def build_dict(machine: Machine, frame: Frame, count: int) -> None:
    values = _taken(frame, 2 * count)
    frame.stack.append(machine.heap.made(dict(zip(map(machine.key, values[::2]), values[1::2]))))


@_operation
def build_keyed_dict(machine: Machine, frame: Frame, count: int) -> None:
    keys = frame.stack.pop()
    frame.stack.append(machine.heap.made(dict(zip(keys, _taken(frame, count)))))


@_operation
def add_to(machine: Machine, frame: Frame, how: tuple[Callable[..., object], int, int]) -> None:
    method, count, depth = how
    values = _taken(frame, count)
    machine.call(method, frame.stack[-depth], *values)


@_operation
def unpack(machine: Machine, frame: Frame, count: int) -> None:
    frame.stack += reversed(iteration.unpacked(machine, frame.stack.pop(), count))


@_operation
def unpack_starred(machine: Machine, frame: Frame, counts: tuple[int, int]) -> None:
    items = iteration.fixed_items(machine, frame.stack.pop())
    start, stop = counts[0], len(items) - counts[1]
    if stop < start:
        machine.throw(ValueError(f"not enough values to unpack (expected at least {sum(counts)}, got {len(items)})"))
    frame.stack += reversed([*items[:start], machine.heap.made(items[start:stop]), *items[stop:]])


# Calls


@_operation
def apply(machine: Machine, frame: Frame, how: tuple[Callable[..., object], int]) -> None:
    frame.stack.append(machine.call(how[0], *_taken(frame, how[1])))


@_operation
def special(machine: Machine, frame: Frame, name: str) -> None:
    frame.stack.append(attributes.special_method(machine, frame.stack.pop(), name))


@_operation
def name_keywords(machine: Machine, frame: Frame, _: None) -> None:
    frame.keywords = frame.stack.pop()


@_operation
def call(machine: Machine, frame: Frame, count: int) -> None:
    keywords, frame.keywords = frame.keywords, ()
    kwargs = dict(zip(keywords, _taken(frame, len(keywords))))
    args = _taken(frame, count - len(keywords))
    function, *first = (value for value in _taken(frame, 2) if value is not MISSING)
    frame.stack.append(sinks.call_or_defer(machine, frame, function, (*first, *args), kwargs))


@_operation
def call_spread(machine: Machine, frame: Frame, _: None) -> None:
    *slots, args, mapping = _taken(frame, 4)
    function = next(value for value in slots if value is not MISSING)
    kwargs: dict[str, object] = machine.heap.made({})
    if mapping is not MISSING:
        machine.call(prelude.merge_keywords, kwargs, mapping)
    frame.stack.append(sinks.call_or_defer(machine, frame, function, iteration.fixed_items(machine, args), kwargs))


@_operation
def make_function(machine: Machine, frame: Frame, _: None) -> None:
    code = frame.stack.pop()
    cells = tuple(types.CellType() for _ in code.co_freevars)
    frame.stack.append(machine.heap.made(types.FunctionType(code, frame.function.__globals__, closure=cells)))


@_operation
def set_function_part(machine: Machine, frame: Frame, part: int) -> None:
    value, function = _taken(frame, 2)
    if part == _CLOSURE:
        parts = function.__defaults__, function.__kwdefaults__
        function = machine.heap.made(types.FunctionType(function.__code__, function.__globals__, closure=value))
        function.__defaults__, function.__kwdefaults__ = parts
    elif part in _FUNCTION_PARTS:
        setattr(function, _FUNCTION_PARTS[part], value)
    else:
        machine.annotated.add(id(function.__code__))
    frame.stack.append(function)


@_operation
def leave(machine: Machine, frame: Frame, _: None) -> None:
    frame.variables[RESULT], frame.position = frame.stack.pop(), END
    if frame.extent is not None:
        frame.stack[:] = frame.extent.stack
        frame.forget_dead(END)
        if frame.extent.cycle is not None:
            frame.position = len(frame.flow.instructions) - 2


# Generators


@_operation
def suspend(machine: Machine, frame: Frame, _: None) -> None:
    if frame.consumer is not None:
        frame.consumer(frame.stack.pop())
        frame.stack.append(None)
    elif frame.extent is not None:
        raise CaptureError("a generator yields inside a branch or a loop on data; build a list instead")
    else:
        frame.variables[RESULT], frame.position = frame.stack.pop(), SUSPENDED


@_operation
def send(machine: Machine, frame: Frame, target: int) -> None:
    sent, receiver = frame.stack.pop(), frame.stack[-1]
    item = machine.resume(receiver, sent) if type(receiver) is Generator else iteration.advance(machine, receiver)
    if item is MISSING:
        item, frame.position = receiver.frame.variables[RESULT] if type(receiver) is Generator else None, target
    frame.stack.append(item)


# Jumps


@_operation
def jump(machine: Machine, frame: Frame, target: int) -> None:
    frame.position = target


@_operation
def jump_if_true(machine: Machine, frame: Frame, target: int) -> None:
    jumps.branch(machine, frame, machine.truth(frame.stack.pop()), (target,), (frame.position,))


@_operation
def jump_if_false(machine: Machine, frame: Frame, target: int) -> None:
    jumps.branch(machine, frame, machine.truth(frame.stack.pop()), (frame.position,), (target,))


@_operation
def next_item(machine: Machine, frame: Frame, target: int) -> None:
    iterator, frame.depths[frame.at] = machine.use(frame.stack[-1]), len(frame.stack)
    if type(iterator) is Cursor and jumps.for_loop(machine, frame, iterator):
        return
    if (item := iteration.advance(machine, iterator)) is MISSING:
        frame.position = target
    else:
        frame.stack.append(item)


# Exceptions


@_operation
def throw(machine: Machine, frame: Frame, count: int) -> None:
    error = machine.use(_taken(frame, count)[0]) if count else machine.exception
    if isinstance(error, type):
        error = machine.call(error)
    if not isinstance(error, BaseException) or machine.heap.record(error) is not None:
        raise Unsupported("it raises an exception that it has not made")
    machine.throw(error, is_deliberate=True)


@_operation
def begin_handling(machine: Machine, frame: Frame, _: None) -> None:
    frame.stack.insert(-1, machine.exception)
    machine.exception = frame.stack[-1]


@_operation
def end_handling(machine: Machine, frame: Frame, _: None) -> None:
    machine.exception = frame.stack.pop()


@_operation
def exit_with_error(machine: Machine, frame: Frame, depth: int) -> None:
    error = frame.stack[-1]
    frame.stack.append(machine.call(operator.call, frame.stack[-depth], type(error), error, None))
