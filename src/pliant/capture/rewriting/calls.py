"""Calls from rewritten code: into the user's functions, which are rewritten in turn, and out to everything else."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from pliant.autograd.region_aliases import settle
from pliant.capture.region_state import RegionState
from pliant.capture.region_values import can_capture, opened, rebuilt
from pliant.capture.rewriting import lists
from pliant.capture.rewriting.functions import rewritten
from pliant.capture.rewriting.iterables import Steps
from pliant.capture.rewriting.replacements import REPLACEMENTS, plain
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.core.watching import Watched
from pliant.graph.region_tracer import CaptureError, Region
from pliant.graph.tracer import Tracer

# These look at their caller's frame, or never at the items of a list.
_CALLED_DIRECTLY = (super, locals, globals, vars, dir, eval, exec, id, print)
# What these give would be fixed by the one time that a region is traced.
_IMPURE_MODULES = ("random", "numpy.random", "time", "secrets", "uuid")


def rewrite(function: Callable[..., Any]) -> Callable[..., Any]:
    """A callable that does what `function` does, and under a tracer captures its control flow instead of guarding it.

    `function` may be a module or any other callable. The user's functions, methods and submodules that it calls are
    rewritten as it reaches them. A function without source is returned as it is.
    """
    inner = rewritten(function)
    if inner is None and isinstance(function, types.FunctionType | types.BuiltinFunctionType):
        return function

    def run(*args: Any, **kwargs: Any) -> Any:
        with setting(rewriter=callee):
            result = _settled((inner or function)(*args, **kwargs))
        if isinstance(tracer := state.interpreter, Tracer) and any(node.regions() for node in tracer.graph.nodes):
            # Whatever outlives the call goes to code that was not rewritten.
            outliving = RegionState(result, args, kwargs, function)
            for holder in outliving.lists():
                plain(holder.target, depth=0)
            for tensor in outliving.tensors:
                settle(tensor)
        return result

    return functools.update_wrapper(run, function, updated=())


def _settled(value: Any) -> Any:
    """`value` without the sequences that only rewritten code understands."""
    if isinstance(value, Steps):
        return value.frozen()
    if (apart := opened(value)) is None:
        return value
    return rebuilt(value, list(map(_settled, apart[1])))


def callee(function: Any) -> Any:
    """What rewritten code calls in place of `function`."""
    if any(function is direct for direct in _CALLED_DIRECTLY):
        return function
    inner = rewritten(function)
    if inner is not None or not can_capture():
        return inner or function
    receiver = getattr(function, "__self__", None)
    if type(receiver) is list:
        return _list_method(receiver, function)
    if isinstance(state.interpreter, Region):
        _refuse_impure(function, receiver)
    if isinstance(function, Watched):
        return function  # a layer, whose `forward` comes back here
    is_tensor_method = isinstance(function, types.MethodType) and isinstance(receiver, Tensor)
    key = function.__func__ if is_tensor_method else function
    replacement = (
        REPLACEMENTS.get(inspect.unwrap(key))
        if isinstance(key, type | types.FunctionType | types.BuiltinFunctionType | np.ufunc)
        else None
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        if replacement is not None:
            result = replacement(*((receiver, *args) if is_tensor_method else args), **kwargs)
            if result is not NotImplemented:
                return result
        if function is isinstance and args and lists.has_run(args[0]):
            return function(*args)
        return function(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})

    return call


def _list_method(items: list[Any], method: Any) -> Any:
    if method.__name__ == "reverse" and lists.has_run(items):
        return lambda: items.__setitem__(slice(None), lists.reverse(items))
    if method.__name__ not in ("append", "extend", "copy"):
        plain(items, depth=0)
    return method


def _refuse_impure(function: Any, receiver: Any) -> None:
    modules = (getattr(function, "__module__", None), type(receiver).__module__)
    if any(f"{module}.".startswith(f"{impure}.") for module in modules for impure in _IMPURE_MODULES):
        raise CaptureError(
            f"{getattr(function, '__name__', function)}() would run once, not each time that the captured branch "
            "or loop does; draw random numbers with Pliant's functions, and call anything else outside"
        )
