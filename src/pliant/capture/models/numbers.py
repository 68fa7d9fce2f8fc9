"""Arithmetic and the numeric built-in functions, on numbers that may be symbolic."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

import pliant
from pliant.capture.control import runs
from pliant.capture.control.choices import distribute
from pliant.capture.control.joining import form_of
from pliant.capture.control.leaves import kind_of, to_tensor
from pliant.capture.log.paths import LARGEST_INTEGER
from pliant.capture.log.values import SYMBOLS, Choice, Deferred, Outcome, Pending, is_atom
from pliant.capture.models import attributes, containers, iteration, prelude, pure
from pliant.capture.models.registry import MODELS, models
from pliant.capture.structures import MISSING
from pliant.core import dtypes
from pliant.core.number import SymFloat, read_number
from pliant.core.tensor import Tensor
from pliant.primitives.checks import ensure
from pliant.sizes import SymBool, SymInt, sym_max, sym_min
from pliant.sizes.expression import Binary, Extent, Quotient, Remainder, Symbol, terms_of
from pliant.sizes.scope import current_scope
from pliant.sizes.symbolic import unwrap

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

# No tensor has more elements, so neither has a product of distinct sizes that is used as one.
_MOST_ELEMENTS = 2**40
_SUMS = (operator.add, operator.iadd, operator.sub, operator.isub)
_PRODUCTS = (operator.mul, operator.imul)
_POWERS = (operator.pow, operator.ipow)
_SHIFTS = (operator.lshift, operator.ilshift)
_BITWISE = (operator.and_, operator.iand, operator.or_, operator.ior, operator.xor, operator.ixor)


# Python's ints have any size, and those of a program have 64 bits.


def _magnitude(size: Extent) -> int:
    """A bound on the absolute value of an expression."""
    total = 0
    for atoms, factor in terms_of(size):
        sizes = {atom for atom in atoms if type(atom) is Symbol and not atom.from_data and atom.lower == 0}
        others = list(atoms)
        for atom in sizes:
            others.remove(atom)
        total += abs(factor) * (_MOST_ELEMENTS if sizes else 1) * math.prod(map(_atom_magnitude, others))
    return total


def _atom_magnitude(atom: Any) -> int:
    if isinstance(atom, Binary):
        sides = _magnitude(atom.left), _magnitude(atom.right)
        return sides[0] if type(atom) is Quotient else sides[1] if type(atom) is Remainder else max(sides)
    if atom.lower is not None and atom.upper is not None:
        return max(_magnitude(atom.lower), _magnitude(atom.upper))
    return _MOST_ELEMENTS if atom.lower == 0 else LARGEST_INTEGER + atom.from_data


def _limits(function: object, left: Any, right: Any, result: Any) -> list[tuple[Any, int]]:
    """The numbers, and the bounds on them, that keep a result within 64 bits."""
    if function in _SUMS:
        is_counting = any(type(each) is int and abs(each) < 2**31 for each in (left, right))
        return [] if is_counting else [(result, LARGEST_INTEGER)]
    if function in _POWERS:
        return [(left, 2 ** (61 // right))]
    right = 2**right if function in _SHIFTS else right
    if type(left) is int or type(right) is int:
        constant, symbol = (left, right) if type(left) is int else (right, left)
        return [(symbol, LARGEST_INTEGER // abs(constant))]
    return [(left, 2**31 - 1), (right, 2**31 - 1)]


def operate(machine: Machine, function: Callable[[Any, Any], Any], left: Any, right: Any) -> object:
    """An operator on constants and symbolic numbers. What 64 bits cannot hold is left to Python."""
    are_ints = all(isinstance(each, int) and type(each) in (int, bool, SymInt, SymBool) for each in (left, right))
    if not isinstance(left, SYMBOLS) and not isinstance(right, SYMBOLS):
        return machine.native(function, left, right)
    is_numeric = all(isinstance(each, int | float | complex | np.number) for each in (left, right))
    is_too_large = any(type(each) is int and abs(each) > LARGEST_INTEGER for each in (left, right))
    is_bitwise = function in _BITWISE and not (isinstance(left, bool) and isinstance(right, bool))
    is_growing = function in (*_POWERS, *_SHIFTS) and (type(right) is not int or right > 61)
    if (
        (not is_numeric and function not in (operator.eq, operator.ne))
        or is_too_large
        or (are_ints and (is_bitwise or is_growing))
    ):
        return pure.call(machine, function, (left, right), {})
    result = machine.native(function, left, right)
    if are_ints and type(result) is SymInt and function in (*_SUMS, *_PRODUCTS, *_POWERS, *_SHIFTS):
        limits = _limits(function, left, right, result) if _magnitude(result.expression) > LARGEST_INTEGER else []
        limits = [(number, limit) for number, limit in limits if _magnitude(unwrap(number)) > limit]
        examples = [(pure.early(machine, number), limit) for number, limit in limits]
        if any(found and abs(found.example) > limit for found, limit in examples):
            return Deferred(function, (left, right), (), int)
        for number, limit in limits:
            for margin in (limit - unwrap(number), limit + unwrap(number)):
                if not current_scope().decide(margin):
                    current_scope().record_check(margin, None)  # type: ignore[arg-type]
    return result


# Conversions


def _number(machine: Machine, value: object) -> Any:
    """A value that may be a tensor of one element, as a number."""
    return machine.bridge.call(Tensor.item, (value,), {}) if isinstance(value, Tensor) else value


def _conversion(
    function: Any, name: str, convert: Callable[[Any], object], machine: Machine, /, *args: Any, **kwargs: object
) -> object:
    """`int`, `float` and the like. `convert` does it for a symbolic number."""
    if len(args) != 1 or kwargs or type(args[0]) in (Deferred, Outcome):
        return pure.call(machine, function, args, kwargs)
    if type(args[0]) is Choice and form_of(args[0]) is None:
        return distribute(machine, args[0], lambda each: _conversion(function, name, convert, machine, each))
    value = args[0] if type(args[0]) is Pending and type(args[0].example) is str else machine.use(args[0])
    if isinstance(value, Tensor) and not value._is_wrapper:
        if function is round or (function is operator.index and value.dtype.is_inexact):
            return machine.call(attributes.special_method(machine, value, name))
        value = _number(machine, value)
    if isinstance(value, SYMBOLS):
        is_plain = type(value) in SYMBOLS and not isinstance(value, complex)
        return machine.native(convert if is_plain else function, value)
    if is_atom(value) or type(value) in (Pending, np.ndarray):
        return pure.call(machine, function, (value,), {})
    if function is int and attributes.lookup(machine, type(value), name) is MISSING:
        name = "__index__"
    return machine.call(attributes.special_method(machine, value, name))


def _as_int(number: Any) -> Any:
    return number.as_int() if type(number) is SymBool else number


def _index(number: Any) -> object:
    return _as_int(number) if isinstance(number, int) else operator.index(number)


for _function, _name, _convert in (
    (int, "__int__", lambda number: math.trunc(_as_int(number))),
    (float, "__float__", lambda number: number if type(number) is SymFloat else _as_int(number) * 1.0),
    (operator.index, "__index__", _index),
    (round, "__round__", lambda number: round(_as_int(number))),
    (math.floor, "__floor__", lambda number: math.floor(_as_int(number))),
    (math.ceil, "__ceil__", lambda number: math.ceil(_as_int(number))),
    (math.trunc, "__trunc__", lambda number: math.trunc(_as_int(number))),
):
    MODELS[_function] = functools.partial(_conversion, _function, _name, _convert)


def index(machine: Machine, value: object) -> Any:
    """`operator.index`, which may give a symbolic int."""
    return value if type(value) is int else machine.use(machine.call(operator.index, value))


# Reductions


def _extreme(
    function: Any, on_ints: Any, is_better: Any, machine: Machine, /, *args: object, **options: object
) -> object:
    if len(args) == 1 and not options and (derived := _of_data(machine, function, args[0])) is not None:
        return derived
    values = list(args) if len(args) > 1 else iteration.items(machine, *args)
    if not options and values and not runs.has_run(values) and all(form_of(each) in (int, float) for each in values):
        values = list(map(machine.use, values))
        kinds = set(map(kind_of, values))
        if not any(isinstance(each, SYMBOLS) for each in values):
            return function(values)
        if kinds == {int}:
            return functools.reduce(on_ints, values)
        if kinds == {float}:
            # Python keeps the earlier of two floats unless the later is better, which decides what becomes of a NaN.
            tensors = (to_tensor(each, 0.0) for each in values)
            return read_number(functools.reduce(lambda best, x: x.where(is_better(x, best), best), tensors))
    elif (
        not options
        and len(values) > 1
        and any(isinstance(each, SYMBOLS) and type(each) not in SYMBOLS for each in values)
    ):
        return machine.bridge.call(functools.reduce, (on_ints, values), {})
    return machine.call(
        prelude.best, is_better, values, options.pop("key", None), options.pop("default", ...), **options
    )


MODELS[min] = functools.partial(_extreme, min, sym_min, operator.lt)
MODELS[max] = functools.partial(_extreme, max, sym_max, operator.gt)


def _of_data(machine: Machine, function: Any, values: object, *rest: object) -> object:
    """A reduction of a container of numbers from outside, whatever its length."""
    if type(values) in (Choice, Deferred) or id(values := machine.use(values)) not in machine.heap.records:
        return None
    before, appended = containers.before_and_appended(machine, values)
    is_filled = pure.early(machine, before) and (function is sum or len(machine.use(before)))
    derived = pure.derive(machine, function, before, *rest) if is_filled else None
    if derived is None or not appended:
        return derived
    return machine.call(sum, appended, derived) if function is sum else machine.call(function, derived, *appended)


@models(sum)
def _sum(machine: Machine, values: object, /, start: object = 0) -> object:
    if (derived := _of_data(machine, sum, values, start)) is not None:
        return derived
    values = machine.use(values)
    if type(values) in (list, tuple) and machine.heap.is_local(values):
        # Newer versions of Python add floats more exactly than one by one.
        if all(map(is_atom, (start, *values))):
            return machine.native(sum, values, start)
        if runs.has_run(values) and all(each.axis is None for each in values if isinstance(each, runs.Run)):
            values = tuple(_total(machine, each) if isinstance(each, runs.Run) else each for each in values)
    return machine.call(prelude.fold, operator.add, values, start)


def _total(machine: Machine, run: runs.Run) -> object:
    total = run.tensors[0].sum(0)
    has_items = machine.truth(run.count > 0)
    if run.kind in (Tensor, float) and has_items is not True:
        return Choice(has_items, total if run.kind is Tensor else read_number(total), 0)
    return total if run.kind is Tensor else read_number(total)


@models(math.prod)
def _product(machine: Machine, values: object, *, start: object = 1) -> object:
    return machine.call(prelude.fold, operator.mul, values, start)


# Floating-point functions


def _math(function: Any, op: str, machine: Machine, /, *args: object) -> object:
    """A function of `math`, computed by the op of the same meaning, with Python's errors."""
    if any(type(each) in (Deferred, Outcome) for each in args):
        return pure.call(machine, function, args, {})
    if any(type(each) is Choice and form_of(each) is None for each in args):
        args = tuple(machine.call(float, each) for each in args)
    values = [_number(machine, machine.use(each)) for each in args]
    if not any(isinstance(each, SYMBOLS) for each in values) or (op == "hypot" and len(values) != 2):
        return pure.call(machine, function, values, {})
    if op == "log" and len(values) == 2:
        return machine.call(operator.truediv, *(machine.call(math.log, each) for each in values))
    machine.needs_python_on_failure = machine.needs_python_on_failure or machine.is_handled
    operands = [to_tensor(value, 0.0) for value in values]
    result = getattr(pliant, op)(*operands)
    if result.dtype is not dtypes.bool:
        has_finite_operands = functools.reduce(operator.and_, (operand.isfinite() for operand in operands))
        has_nan_operand = functools.reduce(operator.or_, (operand.isnan() for operand in operands))
        ensure(has_nan_operand | ~result.isnan(), "math domain error", error=ValueError)
        overflows = op in ("exp", "exp2", "expm1", "sinh", "cosh", "pow")
        text, error = ("math range error", OverflowError) if overflows else ("math domain error", ValueError)
        ensure(~has_finite_operands | ~result.isinf(), text, error=error)
    return read_number(result)


_MATH_NAMES = """
    acos acosh asin asinh atan atan2 atanh copysign cos cosh erf erfc exp exp2 expm1 fmod hypot isfinite isinf isnan
    lgamma log log10 log1p log2 pow sin sinh sqrt tan tanh
"""
for _name, _op in (
    {x: x for x in _MATH_NAMES.split()} | {"fabs": "abs", "degrees": "rad2deg", "radians": "deg2rad"}
).items():
    MODELS[getattr(math, _name)] = functools.partial(_math, getattr(math, _name), _op)


def _numpy(function: np.ufunc, machine: Machine, /, *args: object, **kwargs: object) -> object:
    """A NumPy function of one symbolic float. Unlike those of `math`, it gives NaN outside its domain."""
    if len(args) == 1 and not kwargs and type(args[0]) is SymFloat and isinstance(args[0], float):
        return read_number(getattr(pliant, function.__name__)(args[0].tensor))
    return pure.call(machine, function, args, kwargs)


_NUMPY_NAMES = "ceil cos exp floor isfinite isnan log log10 log1p log2 sin sqrt tanh"
for _name in _NUMPY_NAMES.split():
    MODELS[getattr(np, _name)] = functools.partial(_numpy, getattr(np, _name))
