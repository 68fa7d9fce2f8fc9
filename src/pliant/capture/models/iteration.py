"""Iteration. Whatever has a length and items by position is a `Cursor`, so that a loop over it can be captured."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pliant.capture.control import runs
from pliant.capture.control.steps import Cursor, Steps
from pliant.capture.interpreter.flow import END
from pliant.capture.interpreter.frames import RESULT, Generator
from pliant.capture.log.places import base_of
from pliant.capture.log.values import Deferred, Outcome, Unsupported, View, is_atom
from pliant.capture.models import arrays, attributes, containers, numbers, prelude, pure, sinks
from pliant.capture.models.registry import models
from pliant.capture.origins import Origin, origin_of
from pliant.capture.structures import MISSING
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.graph.errors import CaptureError
from pliant.sizes import SymInt, is_symbolic, require, sym_ite, sym_max, sym_min

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine


# Steps


def steps_of_container(machine: Machine, container: Any, method: str = "keys") -> Steps:
    """The items of a built-in container. `method` says which, for a mapping."""
    base = base_of(container)
    if base is list:
        return _steps_of_list(machine, container)
    if base is None:
        items = list((tuple if isinstance(container, tuple) else frozenset).__iter__(container))
        return Steps(items.__len__, items.__getitem__, is_indexable=False)
    keys = list(containers.contents(machine, container))

    def count() -> int:
        if machine.decide(machine.truth(containers.length(machine, container) != len(keys))):
            raise Unsupported(f"a {base.__name__} changes its size while it is looped over")
        return len(keys)

    def item(position: int) -> object:
        key = keys[position]
        if method == "keys":
            return key
        value = machine.load(machine.use(container), machine.heap.item(key))
        return value if method == "values" else (key, value)

    record = machine.heap.records.get(id(container))
    return Steps(lambda: count() if record is None or record.overlay else len(keys), item, is_indexable=False)


def _steps_of_list(machine: Machine, items: list[object]) -> Steps:
    if runs.has_run(first := containers.contents(machine, items)):
        run = runs.as_one_run(first, may_be_ragged=True)
        if run is not None:
            return Steps(lambda: containers.length(machine, items), run.item, is_list=True)
        machine.call(operator.setitem, items, slice(None), runs.expanded(first))
    record = machine.heap.records.get(id(items))

    def current() -> Any:
        present = (
            first if record is not None and not record.written else containers.contents(machine, machine.use(items))
        )
        if runs.has_run(present):
            raise CaptureError("a captured branch or loop appends to a list that is being looped over")
        return present

    return Steps(lambda: len(current()), lambda position: current()[position], is_indexable=False)


def _range(start: Any, stop: Any, step: Any, settle: Callable[[], object]) -> Steps:
    count = sym_max((stop - start + step - sym_ite(step > 0, 1, -1)) // step, 0)
    return Steps(lambda: count, lambda position: start + position * step, kind=range, settle=settle)


def steps_of(machine: Machine, value: Any) -> Steps | None:
    """The items of a sequence whose class does not say otherwise. `value` has been used."""
    kind = type(value)
    if kind is Steps:
        return value
    if kind is View:
        return steps_of_container(machine, machine.use(value.mapping), value.method)
    if kind is range:
        return Steps(value.__len__, lambda position: value.start + position * value.step)
    if kind in (str, bytes):
        return Steps(value.__len__, value.__getitem__, is_indexable=False)
    if kind is np.ndarray:
        count = machine.freeze(length(machine, value))
        return Steps(lambda: count, functools.partial(machine.call, operator.getitem, value), is_indexable=False)
    method = MISSING if kind in (Cursor, Generator) else attributes.lookup(machine, kind, "__iter__")
    if getattr(method, "__objclass__", None) in containers.CLASSES:
        return steps_of_container(machine, value)
    if isinstance(value, Tensor) and origin_of(method) is Origin.NATIVE and value.ndim:
        rows = machine.use(machine.call(Tensor.unbind, value))
        return rows if type(rows) is Steps else steps_of_container(machine, rows)
    return None


def cursor_over(machine: Machine, steps: Steps, is_reversed: bool = False) -> Cursor:
    """An iterator over steps."""
    if is_reversed:
        count, item = steps.count(), steps.item
        steps = Steps(lambda: count, lambda position: item(count - 1 - position), steps.is_indexable)
    return Cursor(machine.heap, steps)


def settled(machine: Machine, value: Steps | View) -> Any:
    """The object that Python itself would have made."""
    if type(value) is View:
        entries = containers.contents(machine, machine.use(value.mapping))
        return machine.heap.made(set(entries) if value.method == "keys" else list(getattr(entries, value.method)()))
    if value.settle is not None:  # type: ignore[union-attr]
        return value.settle()  # type: ignore[union-attr]
    return tuple(map(value.item, range(machine.freeze(value.count()))))  # type: ignore[union-attr]


def step_at(machine: Machine, steps: Steps, key: object) -> object:
    """`steps[key]`."""
    key, count = machine.use(key), steps.count()
    if type(key) is not slice:
        index = numbers.index(machine, key)
        machine.native(
            require, (index >= -count) & (index < count), "index {} is out of range", index, error=IndexError
        )
        machine.needs_python_on_failure = machine.needs_python_on_failure or machine.is_handled
        return steps.item(sym_ite(index < 0, index + count, index))

    def settle() -> object:
        return machine.call(operator.getitem, settled(machine, steps), key)

    def clamped(bound: object, default: Any) -> Any:
        if machine.use(bound) is None:
            return default
        index = numbers.index(machine, bound)
        return sym_ite(index < 0, sym_max(index + count, 0), sym_min(index, count))

    if (step := machine.use(key.step)) is not None:
        is_reversed = type(step) is int and step == -1 and key.start is None and key.stop is None
        return (
            Steps(lambda: count, lambda k: steps.item(count - 1 - k), kind=steps.kind, settle=settle)
            if is_reversed
            else settle()
        )
    start = clamped(key.start, 0)
    remaining = sym_max(clamped(key.stop, count) - start, 0)
    return Steps(lambda: remaining, lambda position: steps.item(start + position), kind=steps.kind, settle=settle)


@models(range)
def _make_range(machine: Machine, *limits: object) -> object:
    numbers_given = [numbers.index(machine, limit) for limit in limits]

    def settle() -> object:
        return machine.native(range, *map(machine.freeze, numbers_given))

    if not machine.capturing or not 0 < len(limits) <= 3 or not any(type(each) is SymInt for each in numbers_given):
        return settle()
    start, stop, step = (*((0,) if len(limits) == 1 else ()), *numbers_given, 1)[:3]
    machine.native(require, step != 0, "range() arg 3 must not be zero", error=ValueError)
    return machine.heap.made(_range(start, stop, step, settle))


@models(itertools.count)
def _count(machine: Machine, start: object = 0, step: object = 1) -> Cursor:
    def item(position: object) -> object:
        return machine.call(operator.add, start, machine.call(operator.mul, position, step))

    return Cursor(machine.heap, Steps(lambda: None, item))


@models(len)
def length(machine: Machine, value: Any) -> Any:
    """`len(value)`, which may be symbolic."""
    if type(value) is Deferred and value.kind is str:
        return pure.call(machine, len, (value,), {})
    value = machine.use(value)
    if is_atom(value):
        return machine.native(len, value)
    if type(value) in (Steps, View):
        return value.count() if type(value) is Steps else containers.length(machine, machine.use(value.mapping))
    if isinstance(value, Tensor) and origin_of(attributes.lookup(machine, type(value), "__len__")) is Origin.NATIVE:
        return value.shape[0] + 0 if value.ndim else machine.native(len, value)
    return machine.use(machine.call(attributes.special_method(machine, value, "__len__")))


# Iterators


@models(iter)
def iterate(machine: Machine, value: object) -> Any:
    """`iter(value)`."""
    value = machine.use(value)
    if type(value) in (Cursor, Generator):
        return value
    if (steps := steps_of(machine, value)) is not None:
        return Cursor(machine.heap, steps)
    if id(value) in machine.heap.natives:
        iterator = machine.native(iter, value)
        machine.heap.natives[id(iterator)] = iterator if iterator is value else machine.heap.made(iterator)
        return iterator
    has_method = attributes.lookup(machine, type(value), "__iter__") is not MISSING
    if not has_method and attributes.lookup(machine, type(value), "__getitem__") is not MISSING:
        return machine.call(prelude.indexed, value)
    return machine.use(machine.call(attributes.special_method(machine, value, "__iter__")))


def advance(machine: Machine, iterator: Any) -> Any:
    """The next item, or `MISSING`."""
    iterator = machine.use(iterator)
    if type(iterator) is Generator:
        return machine.resume(iterator)
    if type(iterator) is Cursor:
        if iterator.has_ended:
            return MISSING
        machine.heap.touch(vars(iterator))
        position, count = iterator.position, iterator.steps.count()
        iterator.has_ended = count is not None and not machine.decide(machine.truth(position < count))
        iterator.position += 1
        return MISSING if iterator.has_ended else iterator.steps.item(position)
    try:
        return machine.call(attributes.special_method(machine, iterator, "__next__"))
    except StopIteration as error:
        if not machine.is_thrown(error):
            raise
    return MISSING


@models(next)
def _next(machine: Machine, iterator: object, default: object = MISSING) -> object:
    if (item := advance(machine, iterator)) is not MISSING:
        return item
    return _stop(machine, machine.use(iterator)) if default is MISSING else default


def _stop(machine: Machine, iterator: object) -> object:
    result = iterator.frame.variables[RESULT] if type(iterator) is Generator else None
    return machine.throw(StopIteration() if result is None else StopIteration(result))


@models(attributes.on_lazy)
def _call_on_lazy(machine: Machine, target: tuple[Any, str], /, *args: Any, **kwargs: object) -> object:
    owner, name = target
    if type(owner) is Outcome:
        return sinks.call_on_file(machine, owner, name, args)
    if id(owner) in machine.heap.natives:
        return arrays.draw(machine, owner, name, args, kwargs)
    if name in ("__iter__", "__next__", "__len__"):
        return machine.call({"__iter__": iter, "__next__": next, "__len__": len}[name], owner)
    if type(owner) in (Steps, View):
        return machine.call(attributes.get(machine, settled(machine, owner), name), *args, **kwargs)
    if type(owner) is not Generator or name not in ("send", "throw", "close"):
        raise Unsupported(f"it calls {name} of an iterator")
    if name == "send":
        item = machine.resume(owner, *args)
    else:
        error = GeneratorExit() if name == "close" else machine.use(args[min(len(args), 2) - 1])
        error = machine.call(error) if isinstance(error, type) else error
        try:
            item = machine.resume(owner, error=machine.thrown(error))
        except GeneratorExit:
            if name != "close":
                raise
            return None
    return _stop(machine, owner) if item is MISSING and name != "close" else None if item is MISSING else item


def abandon(machine: Machine, generator: Generator) -> None:
    """Python closes an unfinished generator when it is dropped. A trace cannot tell when, so that must do nothing."""
    frame, heap, nodes = generator.frame, machine.heap, machine.tracer.graph.nodes
    if frame.position == END or not frame.is_guarded:
        return
    location, count, modes = frame.location, len(nodes), dict(vars(state))
    with heap.trial() as trial, contextlib.suppress(GeneratorExit):
        machine.resume(generator, error=machine.thrown(GeneratorExit()))
    has_changes = trial.effects or not trial.before.keys() <= heap.iterators.keys()
    if has_changes or len(nodes) > count or any(modes.get(name) is not mode for name, mode in vars(state).items()):
        raise Unsupported("it leaves a generator unfinished inside a `with` or a `try`", location)


@models(prelude.feed)
def _feed(machine: Machine, iterable: object, consume: object) -> None:
    feed(machine, iterable, consume)


def feed(machine: Machine, iterable: object, consume: object) -> None:
    """Call `consume` on each item."""
    iterator = iterate(machine, iterable)
    if type(iterator) is Generator and iterator.frame.position != END:
        machine.heap.touch(iterator.frame)
        iterator.frame.consumer = functools.partial(machine.call, consume)
        machine.resume(iterator)
    else:
        machine.interpret(prelude.feed, Origin.FRAMEWORK, (iterator, consume), {})  # type: ignore[arg-type]


def items(machine: Machine, iterable: object) -> list[Any]:
    """A new list of the items, of which some may be runs."""
    value = machine.use(iterable)
    if type(value) in (tuple, list):
        return machine.heap.made(list(containers.contents(machine, value)))
    found = machine.heap.made([])
    iterator = iterate(machine, value)
    if type(iterator) is Cursor and type(iterator.steps.count()) is int:
        found += _rest(machine, iterator)
    else:
        feed(machine, iterator, types.MethodType(list.append, found))
    return machine.use(found)


def _rest(machine: Machine, iterator: object, most: int | None = None) -> list[object]:
    found: list[object] = []
    while len(found) != most and (item := advance(machine, iterator)) is not MISSING:
        found.append(item)
    return found


def fixed_items(machine: Machine, iterable: object) -> list[Any]:
    """A new list of the items. Their number is guarded if it is symbolic."""
    value = machine.use(iterable)
    if type(value) in (tuple, list):
        return runs.expanded(containers.contents(machine, value))
    return _rest(machine, iterate(machine, settled(machine, value) if type(value) is Steps else value))


def unpacked(machine: Machine, iterable: object, count: int) -> Sequence[object]:
    """The items for an assignment to `count` targets."""
    value = machine.use(iterable)
    found = (
        fixed_items(machine, value)
        if type(value) in (tuple, list, Steps)
        else _rest(machine, iterate(machine, value), count + 1)
    )
    if len(found) != count:
        problem = "too many values to unpack" if len(found) > count else "not enough values to unpack"
        machine.throw(ValueError(f"{problem} (expected {count}{'' if len(found) > count else f', got {len(found)}'})"))
    return found


@models(list)
def _list(machine: Machine, iterable: object = ()) -> list[object]:
    return items(machine, iterable)


@models(tuple)
def _tuple(machine: Machine, iterable: object = ()) -> object:
    value = machine.use(iterable)
    if type(value) is tuple or (type(value) is Steps and value.kind is tuple):
        return value
    found = items(machine, value)
    if not runs.has_run(found):
        return tuple(found)
    if (run := runs.as_one_run(found, may_be_ragged=True)) is None:
        return tuple(runs.expanded(found))
    return machine.heap.made(Steps(lambda: run.count, run.item, run=run))


def _columns(machine: Machine, iterables: Sequence[object]) -> list[Steps] | None:
    columns = [steps_of(machine, machine.use(each)) for each in iterables]
    return None if any(each is None for each in columns) else columns  # type: ignore[return-value]


@models(enumerate)
def _enumerate(machine: Machine, iterable: object, start: object = 0) -> object:
    first = numbers.index(machine, start)
    if (columns := _columns(machine, [iterable])) is None:
        return machine.call(prelude.enumerated, iterate(machine, iterable), first)
    steps = columns[0]
    return Cursor(
        machine.heap, Steps(steps.count, lambda k: (first + k, steps.item(k)), steps.is_indexable, steps.is_list)
    )


@models(zip)
def _zip(machine: Machine, *iterables: object, strict: object = False) -> object:
    is_strict = machine.decide(machine.truth(strict))
    if not iterables or (columns := _columns(machine, iterables)) is None:
        return machine.call(prelude.zipped, tuple(iterate(machine, each) for each in iterables), is_strict)
    counts = [steps.count() for steps in columns]
    if is_strict and not any(map(is_symbolic, counts)) and len(set(counts)) > 1:
        return machine.call(prelude.zipped, tuple(Cursor(machine.heap, steps) for steps in columns), True)
    for count in counts if is_strict else ():
        require(count == counts[0], "zip() arguments differ in length", error=ValueError)
        machine.needs_python_on_failure |= is_symbolic(count)
    return Cursor(
        machine.heap,
        Steps(
            lambda: functools.reduce(sym_min, (steps.count() for steps in columns)),
            lambda position: tuple(steps.item(position) for steps in columns),
            all(steps.is_indexable for steps in columns),
            any(steps.is_list for steps in columns),
        ),
    )


@models(reversed)
def _reversed(machine: Machine, sequence: object) -> object:
    value = machine.use(sequence)
    if type(value) not in (Steps, View, range, tuple):
        if attributes.lookup(machine, type(value), "__reversed__") is not MISSING:
            return machine.call(attributes.special_method(machine, value, "__reversed__"))
        return machine.call(prelude.backwards, value)
    return cursor_over(machine, steps_of(machine, value), is_reversed=True)  # type: ignore[arg-type]


def _combinatoric(function: Callable[..., Any], machine: Machine, /, *args: object, **kwargs: object) -> Cursor:
    """These only rearrange the items, so they work on lazy ones as they are."""
    pools = len(args) if function is itertools.product else 1
    given = [*(fixed_items(machine, each) for each in args[:pools]), *map(machine.key, args[pools:])]
    rows = list(itertools.islice(function(*given, **{name: machine.key(x) for name, x in kwargs.items()}), _MOST_ROWS))
    if len(rows) == _MOST_ROWS:
        raise Unsupported(f"it loops over more than {_MOST_ROWS} combinations")
    return Cursor(machine.heap, Steps(rows.__len__, rows.__getitem__, is_indexable=False))


_MOST_ROWS = 100_000
for _function in (itertools.product, itertools.combinations, itertools.permutations):
    models(_function)(functools.partial(_combinatoric, _function))
