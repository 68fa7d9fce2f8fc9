"""Run the large eager calls of an op as machine code, made from the op's one definition.

Whether a call is large depends on its arguments alone, never on time or on earlier calls. Compiled code rounds a
little differently from NumPy, so any other rule would let the same call give different bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar, overload

import numpy as np

from pliant.core import arrays
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.eager.device_calls import CROSSING, call_on_device, needs_device

Function = TypeVar("Function", bound=Callable[..., object])

# The work, in elements, from which a call is compiled. Small models and most tests stay below it, and need no compiler.
LARGE = 2**13
# What Python spends on one step of a loop, in the same unit.
_STEP_WORK = 2**8


def elements(values: Iterable[object]) -> int:
    """How many elements the eager tensors among `values` have, through tuples, lists and dicts.

    A tensor on the GPU counts as large, since each primitive would be a compiled kernel there anyway.
    """
    count = 0
    for value in values:
        if isinstance(value, Tensor):
            data = value._unwrap()._data if value._is_wrapper else value._data
            count += data.size if type(data) is np.ndarray else LARGE if type(data) is arrays.DeviceArray else 0
        elif type(value) is tuple or type(value) is list:
            count += elements(value)
        elif type(value) is dict:
            count += elements(value.values())
    return count


def weighted(weight: int) -> Callable[..., int]:
    """The work of an op that is many primitives. Python's time for each is the same at any size, so it pays sooner."""
    return lambda *args, **kwargs: weight * elements((*args, *kwargs.values()) if kwargs else args)


def loop_work(sequence: Tensor) -> int:
    """The work of a loop over the first axis of `sequence`. On a jagged one, it has a step for each entry at most."""
    data = sequence._unwrap()._data
    return data.size + _STEP_WORK * len(data) if type(data) is np.ndarray else elements([sequence])


@overload
def compiled_when_large(function: Function, /) -> Function: ...
@overload
def compiled_when_large(*, work: Callable[..., int]) -> Callable[[Function], Function]: ...
def compiled_when_large(
    function: Callable[..., object] | None = None, /, *, work: Callable[..., int] | None = None
) -> Callable[..., object]:
    """Mark an op whose large eager calls are worth compiling.

    The op may depend only on its arguments, and warn only through `core.location.warn`. `work`, called with those
    arguments, says how large a call is; by default that is the number of elements in them. Whatever a program cannot
    do just as the op would, the op does itself. A program is one node of the tape, so no result that a user sees may
    be computed from another.
    """
    if function is None:
        return functools.partial(compiled_when_large, work=work)

    @functools.cache
    def programs() -> Callable[[tuple[object, ...], dict[str, object]], object]:
        # The compiler is loaded by the first large call.
        from pliant.eager.op_programs import OpPrograms

        return OpPrograms(function)

    @functools.wraps(function)
    def op(*args: object, **kwargs: object) -> object:
        if arrays.gpu_in_use and op.__name__ not in CROSSING and needs_device(args, kwargs):
            return call_on_device(op, args, kwargs)
        if state.interpreter is not None or state.node_observer is not None:
            return function(*args, **kwargs)
        size = work(*args, **kwargs) if work else elements((*args, *kwargs.values()) if kwargs else args)
        return function(*args, **kwargs) if size < LARGE else programs()(args, kwargs)

    return op
