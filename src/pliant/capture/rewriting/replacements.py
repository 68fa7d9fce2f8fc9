"""What rewritten code calls in place of built-in functions that would freeze a symbolic value.

A replacement returns `NotImplemented` for arguments that the original handles as well, and then the original is called.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pliant.capture.region_values import kind_of, to_tensor
from pliant.capture.rewriting import lists
from pliant.capture.rewriting.branches import choose, truth
from pliant.capture.rewriting.iterables import (
    CollectionIterator,
    Range,
    StepIterator,
    Steps,
    as_steps,
    is_open_ended,
    lose_place,
    may_read_ahead,
)
from pliant.capture.rewriting.lists import Run, are_any_runs, as_one_run, expand, has_run
from pliant.core import dtypes
from pliant.core.number import SymFloat, read_number
from pliant.core.tensor import Tensor
from pliant.ops.methods import op_modules
from pliant.primitives.checks import ensure
from pliant.sizes import SymBool, SymInt, is_symbolic, prove, require, sym_max, sym_min

_OPS = {
    name: inspect.unwrap(getattr(module, name))
    for module in op_modules()
    for name in getattr(module, "__all__", ())
    if callable(getattr(module, name))
}

_NESTS: tuple[type, ...] = (list, tuple, dict, type({}.values()), type({}.items()))

REPLACEMENTS: dict[Any, Callable[..., Any]] = {}


def _replaces(*originals: Any) -> Callable[[Any], Any]:
    def register(replacement: Any) -> Any:
        REPLACEMENTS.update(dict.fromkeys(originals, replacement))
        return replacement

    return register


def plain(value: Any, depth: int = 3) -> Any:
    """`value` as code that was not rewritten expects it: the lengths of the lists and sequences in it are frozen."""
    if isinstance(value, Steps):
        return value.frozen()
    if has_run(value):
        expand(value)
    if depth and are_any_runs() and type(value) in _NESTS:
        for part in value.values() if type(value) is dict else value:
            if type(part) in _NESTS:
                plain(part, depth - 1)
    return value


def _is_traced(value: Any) -> bool:
    return isinstance(value, SymInt | SymBool | SymFloat | Tensor)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


# Numbers


@_replaces(int)
def _int(value: Any = 0, *arguments: Any, **keywords: Any) -> Any:
    if arguments or keywords or not _is_traced(value):
        return NotImplemented
    value = _number(value)
    return math.trunc(value.as_int() if isinstance(value, SymBool) else value)


@_replaces(float)
def _float(value: Any = 0.0) -> Any:
    return _number(value) * 1.0 if _is_traced(value) else NotImplemented


@_replaces(bool)
def _bool(value: Any = False) -> Any:
    return truth(value)


@_replaces(type)
def _type(*arguments: Any) -> Any:
    is_number = len(arguments) == 1 and isinstance(arguments[0], SymInt | SymBool | SymFloat)
    return arguments[0].__class__ if is_number else NotImplemented


def _extreme(on_numbers: Any, is_better: Any, *values: Any, **keywords: Any) -> Any:
    if len(values) == 1 and isinstance(values[0], tuple | list):
        values = plain(values[0])
    if keywords or len(values) < 2 or not any(map(_is_traced, values)) or not all(map(kind_of, values)):
        return NotImplemented

    def better(best: Any, value: Any) -> Any:
        if isinstance(best, Tensor) or isinstance(value, Tensor):
            return choose(truth(is_better(value, best)), lambda: value, lambda: best)
        if isinstance(best, int) and isinstance(value, int):
            return on_numbers(best, value)
        # Python keeps the earlier of two floats unless the later is better, which decides what becomes of a NaN.
        later, earlier = to_tensor(value, 0.0), to_tensor(best, 0.0)
        return read_number(later.where(is_better(later, earlier), earlier))

    return functools.reduce(better, values)


REPLACEMENTS[min] = functools.partial(_extreme, sym_min, operator.lt)
REPLACEMENTS[max] = functools.partial(_extreme, sym_max, operator.gt)


def _truths(combine: Any, values: Any) -> Any:
    if not isinstance(values, tuple | list) or not any(map(_is_traced, plain(values))):
        return NotImplemented
    return functools.reduce(combine, map(truth, values))


REPLACEMENTS[any] = functools.partial(_truths, operator.or_)
REPLACEMENTS[all] = functools.partial(_truths, operator.and_)


def _math(name: str, *values: Any) -> Any:
    """A function of `math`, computed by the op of the same meaning, with Python's errors."""
    if not any(map(_is_traced, values)) or (name == "hypot" and len(values) != 2):
        return NotImplemented
    if name == "log" and len(values) == 2:
        return operator.truediv(*(_math("log", x) if _is_traced(x) else math.log(x) for x in values))
    operands = [to_tensor(_number(value), 0.0) for value in values]
    result = _OPS[name](*operands)
    if result.dtype is not dtypes.bool:
        has_finite_operands = functools.reduce(operator.and_, (operand.isfinite() for operand in operands))
        has_nan_operand = functools.reduce(operator.or_, (operand.isnan() for operand in operands))
        ensure(has_nan_operand | ~result.isnan(), "math domain error", error=ValueError)
        overflows = name in ("exp", "exp2", "expm1", "sinh", "cosh", "pow")
        text, error = ("math range error", OverflowError) if overflows else ("math domain error", ValueError)
        ensure(~has_finite_operands | ~result.isinf(), text, error=error)
    return read_number(result)


_MATH_NAMES = (
    "acos acosh asin asinh atan atan2 atanh copysign cos cosh erf erfc exp exp2 expm1 fmod hypot isfinite isinf isnan "
    "lgamma log log10 log1p log2 pow sin sinh sqrt tan tanh"
)
for _name, _op in {
    **{x: x for x in _MATH_NAMES.split()},
    "fabs": "abs",
    "degrees": "rad2deg",
    "radians": "deg2rad",
}.items():
    REPLACEMENTS[getattr(math, _name)] = functools.partial(_math, _op)


def _numpy(name: str, *values: Any, **keywords: Any) -> Any:
    """A NumPy function of one symbolic float or size. Unlike those of `math`, it gives NaN outside its domain."""
    if keywords or len(values) != 1 or not isinstance(values[0], SymInt | SymFloat) or isinstance(values[0], complex):
        return NotImplemented
    if isinstance(values[0], int) and name in ("ceil", "floor"):
        return NotImplemented  # whether the result is an int depends on NumPy's version
    return read_number(_OPS[name](to_tensor(values[0], 0.0)))


for _name in ("ceil", "cos", "exp", "floor", "log", "log10", "log1p", "log2", "sin", "tanh"):
    REPLACEMENTS[getattr(np, _name)] = functools.partial(_numpy, _name)
for _function in (math.floor, math.ceil, math.trunc):
    REPLACEMENTS[_function] = lambda x, function=_function: (
        function(x.item()) if isinstance(x, Tensor) else NotImplemented
    )


# Sequences


@_replaces(len)
def _len(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim:
        return value.shape[0]
    return value.length if isinstance(value, Steps) else lists.length(value) if has_run(value) else NotImplemented


@_replaces(range)
def _range(*limits: Any) -> Any:
    limits = tuple(_number(x) if _is_traced(x) else x for x in limits)
    if not any(map(is_symbolic, limits)) or not all(isinstance(limit, int) for limit in limits) or len(limits) > 3:
        return NotImplemented
    return Range(*((0, *limits) if len(limits) == 1 else limits), *((1,) if len(limits) < 3 else ()))


@_replaces(itertools.count)
def _count(start: Any = 0, step: Any = 1) -> Any:
    are_ints = isinstance(start, int) and isinstance(step, int)
    return StepIterator(None, lambda position: start + position * step) if are_ints else NotImplemented


def _over_collections(function: Any, iterables: Sequence[Any], **options: Any) -> Any:
    """`enumerate`, `zip` or `reversed` of sequences of known lengths."""
    iterables = list(map(plain, iterables))
    if not iterables or not all(map(may_read_ahead, iterables)):
        return NotImplemented
    return CollectionIterator(function(*iterables, **options), iterables)


@_replaces(enumerate)
def _enumerate(iterable: Any, start: Any = 0) -> Any:
    steps = as_steps(iterable)
    if steps is None or not is_open_ended(steps):
        return _over_collections(enumerate, [iterable], start=start)
    lose_place(steps)
    return StepIterator(steps.count, lambda position: (start + position, steps.item(position)))


@_replaces(zip)
def _zip(*iterables: Any, strict: bool = False) -> Any:
    columns: list[Any] = list(map(as_steps, iterables))
    counts = [steps.count for steps in columns if steps is not None and steps.count is not None]
    is_repeated = len({id(x) for x in columns}) < len(columns)
    if None in columns or is_repeated or not any(map(is_symbolic, counts)):
        return _over_collections(zip, iterables, strict=strict)
    for count in counts if strict else ():
        require(sym_max(count, 0) == sym_max(counts[0], 0), "zip() arguments differ in length", error=ValueError)
    for steps in columns:
        lose_place(steps)
    return StepIterator(functools.reduce(sym_min, counts), lambda position: tuple(x.item(position) for x in columns))


@_replaces(reversed)
def _reversed(sequence: Any) -> Any:
    steps = as_steps(sequence)
    if steps is None or not is_symbolic(steps.count):
        return _over_collections(reversed, [sequence])
    return reversed(steps)


@_replaces(list)
def _list(iterable: Any = ()) -> Any:
    return list(iterable) if has_run(iterable) else NotImplemented


@_replaces(sum)
def _sum(items: Any, start: Any = 0) -> Any:
    if not has_run(items) or any(isinstance(item, Run) and item.axis is not None for item in items):
        return NotImplemented
    for item in items:
        if isinstance(item, Run):
            total = item.tensors[0].sum(0)
            item = total if item.kind is Tensor else read_number(total)
        start = start + item
    return start


def _join(is_stack: bool, tensors: Any, dim: Any = 0, **others: Any) -> Any:
    dim = others.pop("axis", dim)
    pieces = lists.joined(tensors, dim, is_stack) if has_run(tensors) and not others else None
    return NotImplemented if pieces is None else _OPS["cat"](*pieces)


REPLACEMENTS[_OPS["stack"]] = functools.partial(_join, True)
REPLACEMENTS[_OPS["cat"]] = functools.partial(_join, False)


@_replaces(_OPS["tensor"])
def _tensor(data: Any, dtype: Any = None, **others: Any) -> Any:
    run = as_one_run(data) if has_run(data) and not others else None
    # A tensor of one element counts as a number.
    if run is None or not all(prove(size == 1) for size in run.tensors[0].shape[1:]):
        return NotImplemented
    values = run.tensors[0].detach().reshape(run.count)
    return values.to(dtype or (dtypes.get_default_dtype() if run.kind is float else values.dtype)).clone()


@_replaces(_OPS["unbind"])
def _unbind(input: Tensor, dim: int = 0, **others: Any) -> Any:
    if others or not -input.ndim <= dim < input.ndim or input._is_wrapper or not is_symbolic(input.shape[dim]):
        return NotImplemented
    return Steps(input.shape[dim], functools.partial(input.select, dim))
