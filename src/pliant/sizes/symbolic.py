"""Symbolic ints and bools that behave like Python's, and the three questions that code may ask of them.

- `prove(condition)` is for optimisers: it answers `False` when it does not know, and records nothing.
- `require(condition, ...)` is for preconditions: it becomes a run-time check that raises.
- `bool(condition)` is for Python's branches: it follows the example and records a guard.

Every function here also takes plain ints and bools, so an op is written once for both.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from pliant.sizes import arithmetic
from pliant.sizes.expression import Atom, Binary, Expression, Extent, Symbol, terms_of
from pliant.sizes.prover import depends_on_data
from pliant.sizes.scope import Failure, current_scope, describe, equality_margin


class DataDependentError(RuntimeError):
    """Python code needed a value that exists only when the compiled program runs."""


def wrap(size: Extent) -> Any:
    """An expression as an int: a plain one if the current scope knows its value, else a `SymInt`."""
    size = current_scope().simplify(size)
    return size if isinstance(size, int) else SymInt(size)


def unwrap(size: Any) -> Extent:
    """The expression behind a plain or symbolic int."""
    if isinstance(size, SymBool):
        size = size.as_int()
    return current_scope().simplify(size.expression) if isinstance(size, SymInt) else operator.index(size)


def _condition(margin: Extent) -> Any:
    known = current_scope().decide(margin)
    return SymBool(margin) if known is None else known


def _integer_operator(
    combine: Callable[[Extent, Extent], object], on_floats: Callable[[Any, Any], Any], reflected: bool = False
) -> Callable[[Any, Any], Any]:
    def method(self: SymInt, other: object) -> object:
        if isinstance(other, int) or (type(other).__module__ == "numpy" and hasattr(other, "__index__")):
            if getattr(other, "ndim", 0):
                return NotImplemented
            left, right = unwrap(self), unwrap(other)
            return combine(right, left) if reflected else combine(left, right)
        if isinstance(other, float | complex):
            return on_floats(other, self.as_float()) if reflected else on_floats(self.as_float(), other)
        return NotImplemented

    return method


def _arithmetic(combine: Callable[[Extent, Extent], Extent], on_floats: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def wrapped(left: Extent, right: Extent) -> object:
        return wrap(combine(left, right))

    return _integer_operator(wrapped, on_floats), _integer_operator(wrapped, on_floats, reflected=True)


def _comparison(margin: Callable[[Extent, Extent], Extent], on_floats: Callable[[Any, Any], Any]) -> Any:
    return _integer_operator(lambda left, right: _condition(margin(left, right)), on_floats)


def _checked_division(divide: Callable[[Extent, Extent], Extent]) -> Callable[[Extent, Extent], Extent]:
    def checked(size: Extent, divisor: Extent) -> Extent:
        require(wrap(divisor) != 0, "integer division or modulo by zero", error=ZeroDivisionError)
        return divide(size, divisor)

    return checked


# The functions of NumPy that have a symbolic equivalent, and that its scalars call in place of operators.
_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "sqrt": lambda number: number**0.5,
}


def call_ufunc(ufunc: np.ufunc, method: str, operands: tuple[Any, ...], keywords: dict[str, object]) -> object:
    """A NumPy function of symbolic numbers. Arithmetic on scalars stays symbolic, and anything else freezes them."""
    numbers = [x.item() if type(x).__module__ == "numpy" and not x.ndim else x for x in operands]
    are_numbers = all(isinstance(x, int | float | complex) for x in numbers)
    if are_numbers and method == "__call__" and not keywords and ufunc.__name__ in _UFUNCS:
        return _UFUNCS[ufunc.__name__](*numbers)
    # A symbolic number gives the kind that it stands for as its `__class__`.
    frozen = [x if x.__class__ is type(x) else x.__class__(x) for x in operands]
    return getattr(ufunc, method)(*frozen, **keywords)


def shows_value(specification: str) -> bool:
    """Whether formatting a symbolic number with `specification` gives its value rather than its name."""
    return bool(specification) or current_scope().formats_values()


class SymInt:
    """An int whose value is known only when the program runs. `int()`, `float()` and `hash()` freeze it."""

    __slots__ = ("expression", "is_batch")

    def __init__(self, expression: Expression, is_batch: bool = False) -> None:
        self.expression = expression
        self.is_batch = is_batch  # see `BatchSize`

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Code that tests `isinstance(size, int)` must take the same path as it does in eager mode.
        return int

    __add__, __radd__ = _arithmetic(operator.add, operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub, operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_checked_division(arithmetic.floor_divide), operator.floordiv)
    __mod__, __rmod__ = _arithmetic(_checked_division(arithmetic.remainder), operator.mod)
    __le__ = _comparison(lambda left, right: right - left, operator.le)
    __lt__ = _comparison(lambda left, right: right - left - 1, operator.lt)
    __ge__ = _comparison(lambda left, right: left - right, operator.ge)
    __gt__ = _comparison(lambda left, right: left - right - 1, operator.gt)
    __eq__ = _comparison(equality_margin, operator.eq)
    __ne__ = _comparison(lambda left, right: -equality_margin(left, right) - 1, operator.ne)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **keywords: object) -> object:
        return call_ufunc(ufunc, method, operands, keywords)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.__class__(self), dtype)

    def as_float(self) -> Any:
        """This size as a symbolic float."""
        return current_scope().as_float(unwrap(self))

    def require_equal(self, other: object, failure: Failure) -> None:
        """Check that `other` is the same size. A jagged size overrides this to compare row lengths."""
        _require(self == other, failure)

    def __truediv__(self, other: object) -> object:
        return self.as_float() / other if isinstance(other, int | float | complex) else NotImplemented

    def __rtruediv__(self, other: object) -> object:
        return other / self.as_float() if isinstance(other, int | float | complex) else NotImplemented

    def __pow__(self, exponent: object) -> object:
        if not isinstance(exponent, int):
            return self.as_float() ** exponent if isinstance(exponent, float) else NotImplemented
        exponent = int(exponent)
        return self.as_float() ** exponent if exponent < 0 else functools.reduce(operator.mul, [self] * exponent, 1)

    def __rpow__(self, base: float) -> object:
        return base ** self.as_float() if isinstance(base, float) else base ** int(self)

    def __divmod__(self, other: float) -> tuple[float, float]:
        return self // other, self % other

    def __rdivmod__(self, other: float) -> tuple[float, float]:
        return other // self, other % self

    def __lshift__(self, count: int) -> int:
        return self * (1 << int(count))

    def __rshift__(self, count: int) -> int:
        return self // (1 << int(count))

    def __neg__(self) -> int:
        return 0 - self

    def __invert__(self) -> int:
        return -1 - self

    def __abs__(self) -> int:
        return sym_max(self, -self)

    def __pos__(self) -> SymInt:
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __round__(self, digits: int | None = None) -> int | SymInt:
        if digits is None or digits >= 0:
            return self
        unit = 10 ** -int(digits)
        # Adding one less than half, plus the parity of the lower neighbour, sends ties to the even one.
        return (self + (unit // 2 - 1) + self // unit % 2) // unit * unit

    def bit_length(self) -> int:
        """The number of binary digits. It is guarded, so one program serves all sizes that have as many."""
        length = _example_value(unwrap(self), f"the value of {self}").bit_length()
        bool((abs(self) < 1 << length) & (abs(self) >= (1 << length) // 2))
        return length

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        value = _example_value(unwrap(self), f"the value of {self}")
        current_scope().check(equality_margin(unwrap(self), value), None)
        return value

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification) if shows_value(specification) else repr(self)

    def __str__(self) -> str:
        return format(self)

    def __deepcopy__(self, memo: object = None) -> SymInt:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        size = unwrap(self)
        limit = arithmetic.bound(size, upper=True) if depends_on_data(size) else None
        if limit is None:
            return str(size)
        example = current_scope().hint(limit)
        return f"{size if isinstance(size, Symbol) else f'({size})'}<={limit if example is None else example}"


def _frozen_operator(function: Callable[[int, int], int]) -> Callable[[Any, Any], Any]:
    return lambda self, other: function(int(self), int(other)) if isinstance(other, int) else NotImplemented


# Bit patterns are outside the algebra of sizes, so these operators work on the frozen value.
for _name in ("and", "or", "xor"):
    for _prefix in ("", "r"):
        setattr(SymInt, f"__{_prefix}{_name}__", _frozen_operator(getattr(operator, f"__{_name}__")))
SymInt.__rlshift__ = _frozen_operator(lambda count, value: value << count)  # type: ignore[attr-defined]
SymInt.__rrshift__ = _frozen_operator(lambda count, value: value >> count)  # type: ignore[attr-defined]


class BatchSize(int):
    """The number of rows of a jagged tensor. An axis that is given this size is the batch; an equal int's is not."""

    __slots__ = ()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def as_batch(size: int) -> int:
    """A plain or symbolic size, as the number of rows of a jagged tensor."""
    return cast(int, SymInt(size.expression, is_batch=True)) if isinstance(size, SymInt) else BatchSize(size)


def is_batch(size: object) -> bool:
    """Whether `size` was read from the batch dimension of a jagged tensor. Arithmetic on it gives an ordinary size."""
    return type(size) is BatchSize or (type(size) is SymInt and size.is_batch)


def without_origin(value: object) -> object:
    """`value` with a plain int for each `BatchSize`, also inside tuples."""
    if isinstance(value, tuple):
        return tuple(map(without_origin, value))
    return int(value) if type(value) is BatchSize else value


def margin_of(condition: object) -> Extent:
    """The margin of a plain or symbolic bool. That of `True` is 0."""
    return condition.margin if isinstance(condition, SymBool) else int(bool(condition)) - 1


class SymBool:
    """A condition on symbolic sizes. Combine conditions with `&`, `|` and `sym_not`; `bool()` records a guard."""

    __slots__ = ("margin",)
    __array_ufunc__, __array__ = SymInt.__array_ufunc__, SymInt.__array__

    def __init__(self, margin: Extent) -> None:
        self.margin = margin

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return bool

    def as_int(self) -> Any:
        """1 where the condition holds, else 0."""
        return wrap(arithmetic.maximum(arithmetic.minimum(self.margin + 1, 1), 0))

    def __and__(self, other: object) -> object:
        if not isinstance(other, bool):
            return self.as_int() & other
        return other and self if type(other) is bool else _condition(arithmetic.minimum(self.margin, margin_of(other)))

    def __or__(self, other: object) -> object:
        if not isinstance(other, bool):
            return self.as_int() | other
        return other or self if type(other) is bool else _condition(arithmetic.maximum(self.margin, margin_of(other)))

    __rand__ = __and__
    __ror__ = __or__

    def require(self, failure: Failure) -> None:
        """Check the condition. One about a jagged size overrides this to check each row."""
        _require(self, failure)

    def is_certain(self) -> bool:
        """Whether the condition is known to hold."""
        return current_scope().decide(self.margin) is True

    def negated(self) -> bool:
        """The opposite condition."""
        return _condition(-self.margin - 1)

    def for_branch(self) -> bool:
        """The one answer that a branch follows, plain if it is known. Rows of a jagged tensor must agree on it."""
        return _condition(self.margin)

    def __bool__(self) -> bool:
        scope = current_scope()
        known = scope.decide(self.margin)
        if known is not None:
            return known
        holds = _example_value(scope.simplify(self.margin), f"whether {self}") >= 0
        scope.check(self.margin if holds else -self.margin - 1, None)
        return holds

    def __hash__(self) -> int:
        return hash(bool(self))

    def __format__(self, specification: str) -> str:
        return format(bool(self), specification) if shows_value(specification) else repr(self)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        return describe(current_scope().simplify(self.margin))


def _as_number(name: str) -> Callable[..., object]:
    def method(self: SymBool, *operands: object) -> object:
        size = self.as_int()
        return getattr(size if isinstance(size, SymInt) else SymInt(size), name)(*operands)

    return method


# In arithmetic a bool is 0 or 1.
_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "xor")
for _name in (
    *(f"{prefix}{name}" for name in _BINARY_OPERATORS for prefix in ("", "r")),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "invert", "abs", "int", "index", "float"),
):
    setattr(SymBool, f"__{_name}__", _as_number(f"__{_name}__"))


def _example_value(size: Extent, what: str) -> int:
    value = current_scope().hint(size)
    if value is None:
        raise DataDependentError(
            f"Python needs {what}, which is not known here: it is decided only when the compiled program runs. "
            "Keep it symbolic with sym_min, sym_max, where or cond, and return sizes rather than storing them"
        )
    return value


def is_symbolic(value: object) -> bool:
    """Whether `value` is a symbolic int or bool. They pass `isinstance(value, int)`, so ask this instead."""
    return isinstance(value, SymInt | SymBool)


def prove(condition: object) -> bool:
    """Whether `condition` is certain."""
    return condition.is_certain() if isinstance(condition, SymBool) else bool(condition)


def example(size: object) -> int | None:
    """The value that `size` has in the example being traced, if there is one. Nothing is recorded."""
    return None if _is_jagged(size) else current_scope().hint(unwrap(size))


def _is_jagged(size: object) -> bool:
    return isinstance(size, SymInt) and type(size) is not SymInt


class _Name(str):
    """A string that shows without quotes inside a shape."""

    __slots__ = ()
    __repr__ = str.__str__


def recordable(value: object) -> Any:
    """`value` for an error message that a graph holds: jagged sizes, also inside shapes, are just their names."""
    if isinstance(value, tuple | list):
        return tuple(map(recordable, value))
    return _Name(repr(value)) if _is_jagged(value) else without_origin(value)


def require(condition: object, template: str, *values: object, error: type[Exception] = RuntimeError) -> None:
    """Raise `error(template.format(*values))`, now or at run time, unless `condition` holds."""
    if isinstance(condition, SymBool):
        condition.require(Failure(error, template, values))
    elif condition is not True:
        _require(condition, Failure(error, template, values))


def require_equal(
    left: object, right: object, template: str, *values: object, error: type[Exception] = RuntimeError
) -> None:
    """`require(left == right, ...)` for two sizes that may be jagged."""
    if left is right or (type(left) is int and type(right) is int and left == right):
        return
    if type(left) in (int, BatchSize) or (type(left) is SymInt and isinstance(right, SymInt)):
        left, right = right, left
    failure = Failure(error, template, values)
    if isinstance(left, SymInt):
        left.require_equal(right, failure)
    else:
        _require(left == right, failure)


def require_shape(
    shape: Sequence[int], expected: Sequence[int], template: str, error: type[Exception] = RuntimeError
) -> None:
    """Require that two shapes are equal. The two fields of `template` take them."""
    shapes = tuple(shape), tuple(expected)
    if len(shape) != len(expected):
        require(False, template, *shapes, error=error)
    for size, expected_size in zip(shape, expected):
        if size is not expected_size:
            require_equal(size, expected_size, template, *shapes, error=error)


def require_64_bits(size: SymInt) -> None:
    """Check a size that is about to become an element, where it would wrap around, unless it counts elements."""
    value = unwrap(size)
    if isinstance(value, int | Symbol) or all(map(_is_count, terms_of(value))):
        return
    # Halved, so that the margin fits whenever the size does. It is not assumed, which spares the prover.
    half = arithmetic.floor_divide(value, 2)
    for margin in (2**62 - 1 - half, half + 2**62):
        if isinstance(margin, Expression):
            failure = Failure(OverflowError, "the integer {} does not fit 64 bits; compute it with floats", (size,))
            current_scope().record_check(margin, failure)


def _is_count(term: tuple[Sequence[Atom], int]) -> bool:
    """Whether a term is a small multiple of a product of distinct lengths, as a number of elements is."""
    atoms, factor = term
    return abs(factor) < 2**16 and len(set(atoms)) == len(atoms) and all(map(_is_length, atoms))


def _is_length(atom: Atom) -> bool:
    if isinstance(atom, Binary):
        return all(map(_is_count, (*terms_of(atom.left), *terms_of(atom.right))))
    return isinstance(atom, Symbol) and atom.lower is not None


def as_template(text: str) -> str:
    """The template for a requirement whose message is exactly `text`."""
    return text.replace("{", "{{").replace("}", "}}")


def _require(condition: object, failure: Failure) -> None:
    scope = current_scope()
    margin = scope.simplify(margin_of(condition))
    holds = scope.decide(margin)
    if holds:
        return
    # A size that depends on data is not looked up in the example: that would mean running the graph so far.
    in_example = None if depends_on_data(margin) else scope.hint(margin)
    if holds is False or (in_example is not None and in_example < 0):
        error = failure.error(failure.template.format(*shown(failure.values)))
        if holds is None:
            # The caller may catch the error, and what it does then is right only where the requirement fails.
            scope.check(-margin - 1, None)
        raise error
    scope.check(margin, Failure(failure.error, failure.template, recordable(failure.values)))


def shown(value: object) -> Any:
    """`value` for an error message: sizes, also inside shapes, as the example has them."""
    if isinstance(value, tuple | list):
        return tuple(shown(item) for item in value)
    known = example(value) if isinstance(value, SymInt) else None
    return value if known is None else known


def sym_min(left: Any, right: Any) -> Any:
    """`min` of two numbers, without freezing a symbolic one."""
    return _extreme(left, right, min, arithmetic.minimum, "minimum")


def sym_max(left: Any, right: Any) -> Any:
    """`max` of two numbers, without freezing a symbolic one."""
    return _extreme(left, right, max, arithmetic.maximum, "maximum")


def _extreme(left: Any, right: Any, plain: Callable[..., float], symbolic: Callable[..., Extent], method: str) -> Any:
    if type(left) is int and type(right) is int:
        return plain(left, right)
    # Symbolic floats and jagged sizes answer for themselves.
    for first, second in ((left, right), (right, left)):
        if hasattr(first, method):
            return getattr(first, method)(second)
    if isinstance(left, int) and isinstance(right, int):
        return wrap(symbolic(unwrap(left), unwrap(right)))
    if isinstance(left, SymInt) or isinstance(right, SymInt):
        left, right = (value.as_float() if isinstance(value, SymInt) else value for value in (left, right))
        return _extreme(left, right, plain, symbolic, method)
    return float(plain(left, right))


def sym_not(condition: object) -> bool:
    """`not condition`, without a guard."""
    return condition.negated() if isinstance(condition, SymBool) else not condition


def sym_ite(condition: object, if_true: int, if_false: int) -> int:
    """`if_true if condition else if_false` for sizes, without a guard."""
    if isinstance(condition, SymBool):
        return if_false + condition.as_int() * (if_true - if_false)
    return if_true if condition else if_false


def upper_bound(size: int) -> int:
    """The bound that `size` is known to keep whatever the data. It may itself depend on the inputs' sizes."""
    limit = arithmetic.bound(unwrap(size), upper=True)
    if limit is None:
        raise RuntimeError(f"upper_bound: nothing bounds {size}; limit it with sym_min first")
    return wrap(limit)
