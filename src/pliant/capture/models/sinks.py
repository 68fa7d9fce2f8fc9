"""Calls that are made for their effect alone. Each call of the program makes them after its native code, in order.

That is right only if nothing later in the call depends on them, and they on nothing later:

- A *display*, such as `print`, shows its arguments and keeps none, so it gets copies of them as they were.
- A *report*, such as `queue.put`, may keep its arguments, which must therefore stay as they are.
- Both may change what they can reach, so a later load from there ends the trace.
- Any other call may change or wait for anything, so it has to be the last thing that the call does.
"""

from __future__ import annotations

import collections
import gc
import json
import logging
import operator
import os
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pliant.capture.dialects import MissingOp
from pliant.capture.log.effects import Effect
from pliant.capture.log.places import CONTENTS
from pliant.capture.log.records import Loss
from pliant.capture.log.values import Choice, Outcome, Pending, Retrace, Unsupported, is_atom
from pliant.capture.models import pure, warning_filters
from pliant.capture.models.registry import MODELS, models
from pliant.capture.origins import Origin, name_of, origin_of
from pliant.core.state import state
from pliant.core.tensor import Tensor

if TYPE_CHECKING:
    from pliant.capture.interpreter.frames import Frame
    from pliant.capture.interpreter.machine import Machine

_LEVELS = ("critical", "debug", "error", "exception", "info", "log", "warning")
# By the name of a library's function or method.
_DISPLAYS = frozenset(
    {
        *_LEVELS,
        "add_histogram",
        "add_image",
        "add_scalar",
        "add_scalars",
        "add_text",
        "dump",
        "flush",
        "pprint",
        "print",
    }
    | {"putenv", "save", "save_file", "savetxt", "set_description", "set_postfix", "unsetenv", "write", "write_bytes"}
    | {"write_text", "writelines", "writerow", "writerows", "log_metric", "log_metrics", "makedirs", "mkdir", "remove"}
    | {"rename", "replace", "touch", "unlink", "execute", "commit"}
)
_REPORTS = frozenset({"clear", "inc", "observe", "put", "put_nowait", "send", "set", "update"})
# Past this many objects, a call is taken to reach everything.
_FARTHEST_REACH = 200_000


def call_or_defer(
    machine: Machine, frame: Frame, function: object, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """A call in the code. One of a library's that cannot be followed is deferred, if its result is dropped."""
    is_dropped = frame.flow.instructions[frame.position].operation == "pop"
    if is_dropped and frame.site in machine.lessons.deferred and (target := _deferrable(machine, frame, function)):
        _defer(machine, *target, args, kwargs)
        return None
    try:
        return machine.call(function, *args, **kwargs)
    except MissingOp:
        raise
    except Unsupported:
        if not is_dropped or frame.site in machine.lessons.deferred or not _deferrable(machine, frame, function):
            raise
    machine.lessons.deferred.add(frame.site)
    raise Retrace


def _deferrable(machine: Machine, frame: Frame, function: Any) -> tuple[Any, tuple[object, ...]] | None:
    """The function and the receiver of a call from the user's code into a library, or of a display written in C."""
    receiver: tuple[object, ...] = ()
    if type(function) is Choice or type(function := machine.use(function)) is Outcome:
        return None
    if type(function) is types.MethodType:
        function, receiver = function.__func__, (function.__self__,)
    if (
        not isinstance(function, types.FunctionType | types.BuiltinFunctionType | types.MethodDescriptorType)
        and origin_of(function) is not Origin.OPAQUE
    ):
        return None
    if getattr(function, "__name__", "") in ("__enter__", "__exit__"):
        return None
    is_display = type(function) is not types.FunctionType and getattr(function, "__name__", "") in _DISPLAYS
    is_foreign = origin_of(function) in (Origin.LIBRARY, Origin.OPAQUE) and function not in MODELS
    is_foreign = (
        is_foreign and not type(function).__module__.startswith("pliant.capture") and function not in (exec, eval)
    )
    return (function, receiver) if is_foreign and (frame.origin is Origin.USER or is_display) else None


def _defer(
    machine: Machine, function: Any, receiver: Sequence[object], args: Sequence[object], kwargs: dict[str, object]
) -> None:
    name = getattr(function, "__name__", "")
    if name in _DISPLAYS or name in _REPORTS:
        if "except" in machine.handlers() and name not in ("putenv", "unsetenv"):
            raise Unsupported(f"it calls {name_of(function)} inside a `try`")
        _log(machine, function, (*receiver, *args), kwargs, keeps=name in _REPORTS, roots=[function, *receiver])
        return
    heap, nodes = machine.heap, machine.tracer.graph.nodes
    reason = f"it calls {name_of(function)}, which may change anything"
    if len(heap.trials) > 1 or machine.is_handled or state.interpreter is not machine.tracer:
        raise Unsupported(reason)
    for local in _Reach(machine, (*receiver, *args, *kwargs.values())).locals:
        heap.lost[id(local)] = Loss(local, f"{reason}, and then uses its argument", None, state.location)
    heap.log(
        Effect(
            warning_filters.applied_to(machine, _caller(machine)), (function, *receiver, *args), tuple(kwargs.items())
        )
    )
    heap.unsettled[None] = Loss(None, reason, None, state.location)
    count, versions = len(nodes), _versions(machine.tracer.tensors)
    heap.promises.append(
        (
            lambda: len(nodes) == count and versions == _versions(machine.tracer.tensors),
            Loss(None, f"{reason}, and then works on tensors", None, state.location),
        )
    )


def _versions(tensors: Iterable[Tensor]) -> dict[int, tuple[int, int]]:
    """What differs once a tensor has been written or has another gradient."""
    dense = [tensor._unwrap() for tensor in tensors]
    return {id(each): (each._storage.writes, id(each._grad)) for each in dense}


def _log(
    machine: Machine,
    function: object,
    args: Sequence[object],
    kwargs: dict[str, object],
    keeps: bool = False,
    roots: Sequence[object] = (),
    outcome: Outcome | None = None,
    frame: Frame | None = None,
) -> None:
    """Defer a display or a report. It may change what `roots` lead to."""
    heap, tracer, location = machine.heap, machine.tracer, state.location
    passed: list[object] = []
    snapshot = pure.Snapshot(machine, is_text=True, on_object=lambda value: passed.append(value) or value)  # type: ignore[func-returns-value]
    arguments = (tuple(args), tuple(kwargs.items()))
    if keeps:
        passed += arguments
    heap.log(
        Effect(
            warning_filters.applied_to(machine, _caller(machine, frame)),
            (function, *(args if keeps else snapshot.of(arguments[0]))),
            arguments[1] if keeps else snapshot.of(arguments[1]),
            outcome,
        )
    )
    reason = f"it calls {name_of(function)}"
    changed, seen = _Reach(machine, roots), _Reach(machine, passed)
    # Such a call also changes the streams and files among its arguments.
    streams = _Reach(machine, [each for each in passed if hasattr(type(each), "write")])
    for reach in (changed, streams):
        heap.unsettled.update(
            dict.fromkeys(reach.objects if reach.is_complete else [None], Loss(None, reason, None, location))
        )
        heap.lost.update(
            {id(each): Loss(each, f"{reason} on an object that it has made", None, location) for each in reach.locals}
        )
    loss = Loss(None, f"{reason}, and then changes something that was passed to that", None, location)
    heap.sealed.update({id(each): loss._replace(target=each) for each in seen.locals})
    inputs, traced = _versions(tracer.tensors), _versions(seen.tensors)

    def is_kept() -> bool:
        for stand_in, known in tracer.tensors.items():
            if id(known.original) in seen.objects or not seen.is_complete:
                writes, gradient = _versions([stand_in])[id(stand_in)]
                if writes != inputs.get(id(stand_in), (0,))[0] or (
                    id(stand_in) in inputs and gradient != inputs[id(stand_in)][1]
                ):
                    return False
        return [each[0] for each in traced.values()] == [each[0] for each in _versions(seen.tensors).values()]

    heap.promises.append((is_kept, loss))


class _Reach:
    """The objects that code could get to from some values."""

    def __init__(self, machine: Machine, roots: Iterable[object]) -> None:
        heap = machine.heap
        self.objects: dict[int, object] = {}
        self.locals: list[object] = []
        self.tensors: list[Tensor] = []
        pending = [(each, True) for each in roots]
        while pending and len(self.objects) < _FARTHEST_REACH:
            value, is_traced = pending.pop()
            if type(value) is Pending:
                value, is_traced = value.example, False
            if is_atom(value) or id(value) in self.objects or isinstance(value, types.ModuleType):
                continue
            self.objects[id(value)] = value
            if (record := heap.records.get(id(value))) is not None:
                pending += ((each, True) for each in record.overlay.values())
            if isinstance(value, Tensor):
                self.tensors += [value] if is_traced else []
            elif is_traced and (apart := heap.parts(value)) is not None:
                self.locals += [value] if apart[0].is_mutable else []
                pending += ((part, True) for part in apart[1])
            elif not type(value).__module__.startswith("pliant.capture"):
                self.locals += [value] if is_traced and record is None and type(value) is np.ndarray else []
                is_local = is_traced and heap.is_local(value)
                pending += ((each, is_local) for each in self._leads(value))
        self.is_complete = not pending

    def _leads(self, value: Any) -> Iterable[object]:
        if isinstance(value, type):
            return [each for base in value.__mro__ if origin_of(base) is Origin.USER for each in (vars(base).values())]
        if type(value) is types.FunctionType:
            # The user's functions are what a library calls back.
            names = _global_names(value.__code__) if origin_of(value) is Origin.USER else {}
            self.objects.update({id(value.__globals__): value} if any(names.values()) else {})
            return [*(value.__closure__ or ()), *map(value.__globals__.get, names)]
        if isinstance(value, logging.Logger):
            return [*value.handlers, *value.filters, value.parent if value.propagate else None]
        if type(value) is types.CellType:
            return [CONTENTS.read(value)]
        if isinstance(value, types.FrameType | logging.LogRecord):
            return []
        return [*gc.get_referents(value), getattr(value, "__dict__", None) if type(value).__dictoffset__ else None]


def _global_names(code: types.CodeType) -> dict[str, bool]:
    """The globals that some code names, and whether it assigns them."""
    from pliant.capture.interpreter.flow import flow_of

    names: dict[str, bool] = collections.defaultdict(bool)
    for operation, name, _, _ in flow_of(code).instructions:
        if operation in ("load_global", "store_global"):
            names[name] |= operation == "store_global"
        elif type(name) is types.CodeType:
            for inner, is_assigned in _global_names(name).items():
                names[inner] |= is_assigned
    return names


# All on one line, which is the one that a copy of its code is given.
_INVOKE = (lambda function, /, *args, **kwargs: function(*args, **kwargs)).__code__


def _caller(machine: Machine, frame: Frame | None = None) -> Callable[..., object]:
    """Calls its first argument from a frame that is like the user's, for those who look at their caller."""
    frame = frame or next((each for each in reversed(machine.frames) if each.is_users), None)
    if frame is None:
        return operator.call
    file, line = frame.location
    code = _INVOKE.replace(co_filename=file, co_firstlineno=line, co_name=frame.code.co_name)
    return types.FunctionType(code, frame.function.__globals__)


# Displays that are known


@models(print)
def _print(machine: Machine, *args: object, **kwargs: object) -> None:
    _log(machine, print, args, kwargs, roots=[kwargs.get("file") or sys.stdout])


def _logging(function: Callable[..., object]) -> Callable[..., None]:
    def model(machine: Machine, *args: object, **kwargs: object) -> None:
        if machine.exception is not None and (function.__name__ == "exception" or "exc_info" in kwargs):
            raise Unsupported("it logs the exception that it is handling")
        logger = args[0] if "." in function.__qualname__ else logging.root
        _log(machine, function, args, kwargs, roots=[logger])

    return model


for _owner in (logging, logging.Logger, logging.LoggerAdapter):
    MODELS.update({getattr(_owner, name): _logging(getattr(_owner, name)) for name in _LEVELS})


@models(logging.getLogger)
def _get_logger(machine: Machine, name: object = None) -> object:
    return pure.derive(machine, logging.getLogger, machine.key(name))


def _ask_logger(function: Callable[..., object]) -> Callable[..., object]:
    def model(machine: Machine, logger: object, *args: object) -> object:
        logger = machine.use(logger)
        pure.fix(machine, logger)
        return pure.derive(machine, types.MethodType(function, logger), *args)

    return model


MODELS.update({each: _ask_logger(each) for each in (logging.Logger.isEnabledFor, logging.Logger.getEffectiveLevel)})


@models(warnings.warn)
def warn(machine: Machine, message: object, category: object = None, stacklevel: object = 1) -> None:
    """`warnings.warn`."""
    frames = [frame for frame in machine.frames if frame.is_users]
    frame = frames[max(len(frames) - max(machine.key(stacklevel), 1), 0)] if frames else None
    _log(machine, warnings.warn, (message, category), {}, frame=frame)


@models(sys.exit)
def _exit(machine: Machine, *status: object) -> None:
    machine.throw(SystemExit(*status), is_deliberate=True)


@models(json.dump)
def _dump(machine: Machine, value: object, file: object, **options: object) -> None:
    _log(machine, json.dump, (value, file), options)


# Files


def is_writing(method: Any) -> bool:
    """Whether a method that is written in C sends something to a file."""
    return method.__objclass__.__module__ == "_io" and method.__name__ in ("write", "writelines", "flush")


def write(machine: Machine, method: Any, file: object, args: Sequence[object], kwargs: dict[str, object]) -> Outcome:
    """Such a call."""
    outcome = Outcome(name_of(method))
    _log(machine, method, (file, *args), kwargs, outcome=outcome)
    return outcome


@models(open)
def _open(machine: Machine, file: object, mode: object = "r", *args: object, **kwargs: object) -> Outcome:
    if not set("wax").intersection(machine.key(mode)) or "+" in machine.key(mode) or "except" in machine.handlers():
        raise Unsupported("it opens a file to read it, or inside a `try`")
    outcome = Outcome("open", is_file=True)
    _log(machine, open, (file, mode, *args), kwargs, outcome=outcome)
    return outcome


def call_on_file(machine: Machine, file: Outcome, name: str, args: Sequence[object]) -> object:
    """A method of a file that a deferred call opens."""
    if name == "__enter__":
        return file
    outcome = Outcome(name)
    method = operator.methodcaller("close") if name == "__exit__" else _Method(name)
    _log(machine, method, (file, *(() if name == "__exit__" else args)), {}, outcome=outcome)
    return None if name == "__exit__" else outcome


class _Method:
    """Calls a method of its first argument."""

    def __init__(self, name: str) -> None:
        self.__qualname__ = name

    def __call__(self, owner: object, *args: object) -> object:
        return getattr(owner, self.__qualname__)(*args)


@models(os.fspath)
def _file_path(machine: Machine, path: object) -> object:
    return pure.call(machine, os.fspath, (path,), {})
