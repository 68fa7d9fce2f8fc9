"""`j`: the size of a jagged dimension. As a number it is the length of each row.

Arithmetic on it gives an int, a float or a bool that has a value for each row, and promotes as Python's would.
"""

from __future__ import annotations

import operator
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from pliant.core import dtypes
from pliant.core.number import SymFloat, read_number
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import apply_rule
from pliant.jagged.levels import Level, unify
from pliant.primitives.checks import ensure
from pliant.primitives.creation import number
from pliant.primitives.elementwise import cast, convert, maximum, minimum
from pliant.sizes import SymBool, SymInt, as_batch, example, prove
from pliant.sizes.scope import Failure
from pliant.sizes.symbolic import recordable

if typing.TYPE_CHECKING:
    from pliant.jagged.tensor import JaggedTensor

# A function of `operator`, which takes numbers and tensors alike.
Operator = Callable[[Any, Any], Any]
Method = Callable[[Any, Any], Any]

_DISAGREEMENT = (
    "Python cannot branch on a jagged size here: the condition is false in row {} and true in others; use where() "
    "or lengths()"
)


def _refuse(value: object) -> NoReturn:
    raise RuntimeError(
        f"the jagged size {value} differs from row to row, but this op needs one number for it; apply the op to "
        "values(), to each row of unbind(), or to to_padded()"
    )


def _rows_of(*operands: object) -> Level:
    """The innermost of the levels for whose entries these sizes and conditions have a value."""
    levels = [operand.rows for operand in operands if isinstance(operand, JaggedSize | RowCondition)]
    innermost = max(levels, key=lambda level: level.depth)
    for level in levels:
        unify(level, innermost.chain[level.depth])
    return innermost


def per_row(value: object, rows: Level) -> Tensor:
    """A size or a condition, jagged or not, as a tensor that broadcasts to one element for each entry of `rows`."""
    if isinstance(value, JaggedSize):
        return rows.inherit(value.level.lengths(), value.rows.depth)
    if isinstance(value, RowCondition):
        return rows.inherit(value.holds(), value.rows.depth)
    assert isinstance(value, int)
    return number(value, dtypes.bool if isinstance(value, bool) else dtypes.int64)


def _combined(function: Operator, left: object, right: object) -> tuple[Level, Callable[[], Tensor]]:
    rows = _rows_of(left, right)
    return rows, lambda: function(per_row(left, rows), per_row(right, rows))


def _integer_result(function: Operator, neutral: int | None, left: Any, right: Any) -> JaggedSize:
    rows, lengths = _combined(function, left, right)
    pairs = ((left, right), (right, left))
    unchanged = [
        size for size, other in pairs if isinstance(size, JaggedSize) and type(other) is int and other == neutral
    ]
    result = JaggedSize(unchanged[0].level if unchanged else Level(rows, lengths=lengths))
    if function is operator.mul:
        result.factors = (*(getattr(left, "factors", ()) or (left,)), *(getattr(right, "factors", ()) or (right,)))
    return result


def _arithmetic(
    function: Operator, neutral: int | None = None, on_floats: Operator | None = None
) -> tuple[Method, Method]:
    def combine(left: object, right: object) -> object:
        if isinstance(left, int) and isinstance(right, int):
            return _integer_result(function, neutral, left, right)
        return _float_result(on_floats or function, left, right)

    return combine, lambda self, other: combine(other, self)


def _float_result(function: Operator, left: object, right: object) -> object:
    """Arithmetic on, or a comparison of, two numbers of which one at least differs from row to row."""
    operands = [_as_float_tensor(operand) for operand in (left, right)]
    if operands[0] is None or operands[1] is None:
        return NotImplemented
    result = function(*operands)
    if result.dtype is not dtypes.bool:
        return RowFloat(result)
    return RowCondition(lambda: (_rows_holding(result), result._unwrap))


def _rows_holding(numbers: Tensor) -> Level:
    """The level that has an entry for each value of a jagged tensor."""
    return typing.cast("JaggedTensor", numbers)._packing.level


def _as_float_tensor(value: object) -> Tensor | None:
    if isinstance(value, SymFloat):
        return value.tensor
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float | complex):
        return None
    return number(value, dtypes.complex128 if isinstance(value, complex) else dtypes.float64)


def _on_floats(function: Operator) -> tuple[Method, Method]:
    return lambda self, other: _float_result(function, self, other), lambda self, other: _float_result(
        function, other, self
    )


def _comparison(function: Operator) -> Method:
    def compare(self: JaggedSize, other: object) -> object:
        if not isinstance(other, int):
            return _float_result(function, self, other)
        if isinstance(other, JaggedSize):
            # After `(B, H, j)` has become `(B * H, j)`, each row still has the length of the one that it came from.
            if other.level.stands_for(self.level) or self.level.stands_for(other.level):
                return function(0, 0)
            return SizeComparison(function, self, other)
        # A batch without rows has no length, and otherwise answers as an empty row would.
        is_equality = function in (operator.eq, operator.ne)
        without_rows = function is operator.ne if is_equality else prove(function(0, other))
        return RowCondition(lambda: _combined(function, self, other), without_rows)

    return compare


class JaggedSize(SymInt):
    """An integer that differs from row to row. It owns its offsets."""

    __slots__ = ("factors", "level")

    def __init__(self, level: Level) -> None:
        self.level = level.origin
        # What was multiplied to give this size, if it is a product. In a new shape, that asks to merge dimensions.
        self.factors: tuple[int, ...] = ()

    @property
    def rows(self) -> Level:
        """The level that has one entry for each value of this size."""
        return self.level.parent

    expression = property(_refuse)
    __index__ = __int__ = _refuse

    def _apply(self, primitive: Primitive, inputs: Sequence[Tensor], params: Mapping[str, object]) -> object:
        return apply_rule(primitive, inputs, params)

    def as_float(self) -> RowFloat:
        """This size as a float for each row."""
        return RowFloat(number(self, dtypes.float64))

    def require_equal(self, other: object, failure: Failure) -> None:
        """Require that every row has the same length under both sizes."""
        if not isinstance(other, JaggedSize):
            (self == other).require(failure)
        elif other.level is not self.level:
            unify(self.level, other.level, failure.template, *recordable(failure.values))

    __add__, __radd__ = _arithmetic(operator.add, 0)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul, 1)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __and__, __rand__ = _arithmetic(operator.and_)
    __or__, __ror__ = _arithmetic(operator.or_)
    __xor__, __rxor__ = _arithmetic(operator.xor)
    __truediv__, __rtruediv__ = _on_floats(operator.truediv)
    __rpow__ = _on_floats(operator.pow)[1]
    minimum, maximum = _arithmetic(minimum)[0], _arithmetic(maximum)[0]
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __pow__(self, exponent: object) -> object:
        if type(exponent) is int and exponent >= 0:
            return _integer_result(operator.pow, 1, self, exponent)
        return _float_result(operator.pow, self, exponent)

    def __abs__(self) -> JaggedSize:
        return _integer_result(maximum, None, self, -self)

    def __hash__(self) -> int:
        return hash(self.level)

    def __repr__(self) -> str:
        return "j" if self.level.depth == 1 else f"j{self.level.depth}"

    def __format__(self, specification: str) -> str:
        return format(repr(self), specification)


class RowFloat(SymFloat):
    """A float that differs from row to row, such as `j ** 0.5`. Its tensor is 0-d in each row."""

    __slots__ = ()

    __add__, __radd__ = _on_floats(operator.add)
    __sub__, __rsub__ = _on_floats(operator.sub)
    __mul__, __rmul__ = _on_floats(operator.mul)
    __truediv__, __rtruediv__ = _on_floats(operator.truediv)
    __floordiv__, __rfloordiv__ = _on_floats(operator.floordiv)
    __mod__, __rmod__ = _on_floats(operator.mod)
    __pow__, __rpow__ = _on_floats(operator.pow)
    __lt__, __gt__ = _on_floats(operator.lt)
    __le__, __ge__ = _on_floats(operator.le)
    __eq__, __ne__ = _on_floats(operator.eq)[0], _on_floats(operator.ne)[0]
    __int__ = __float__ = __complex__ = __hash__ = _refuse

    def is_integer(self) -> bool:
        """Whether the number is whole, in each row."""
        return self % 1 == 0

    def minimum(self, other: float) -> RowFloat:
        """The smaller of two numbers, in each row."""
        return RowFloat(self.tensor.clamp(max=other))

    def maximum(self, other: float) -> RowFloat:
        """The larger of two numbers, in each row."""
        return RowFloat(self.tensor.clamp(min=other))

    def __neg__(self) -> RowFloat:
        return RowFloat(-self.tensor)

    def __abs__(self) -> RowFloat:
        return RowFloat(abs(self.tensor))

    def _to_int(self, rounded: Tensor) -> JaggedSize:
        ensure(abs(rounded) < 2.0**63, "cannot convert the float {} to an integer", rounded, error=ValueError)
        lengths = cast(rounded._unwrap(), dtype=dtypes.int64)
        return JaggedSize(Level(_rows_holding(rounded), lengths=lambda: lengths))

    def __repr__(self) -> str:
        return "<a float for each row>"

    def __format__(self, specification: str) -> str:
        return repr(self)


def _logic(function: Operator) -> Method:
    def combine(self: RowCondition, other: object) -> object:
        if type(other) is bool:
            return self if other is (function is operator.and_) else other
        if not isinstance(other, bool):
            return function(self.as_int(), other)
        without_rows = other.without_rows if isinstance(other, RowCondition) else function is operator.and_
        return RowCondition(lambda: _combined(function, self, other), function(self.without_rows, without_rows))

    return combine


class RowCondition(SymBool):
    """A condition on jagged sizes, which may hold in some rows only. It is never proved; `require` checks each row.

    `without_rows` is the answer that a branch gets from a batch that has none.
    """

    __slots__ = ("_define", "without_rows")

    def __init__(self, define: Callable[[], tuple[Level, Callable[[], Tensor]]], without_rows: bool = False) -> None:
        self._define, self.without_rows = define, without_rows

    margin = property(_refuse)

    @property
    def rows(self) -> Level:
        """The level that has one entry for each value of this condition."""
        return self._define()[0]

    def holds(self) -> Tensor:
        """Whether it holds, for each row."""
        return self._define()[1]()

    def _apply(self, primitive: Primitive, inputs: Sequence[Tensor], params: Mapping[str, object]) -> object:
        return apply_rule(primitive, inputs, params)

    def require(self, failure: Failure) -> None:
        """Raise `failure` for the first row in which the condition is false, with that row's sizes."""
        rows = self.rows
        details, fields = [rows.entries()], []
        others: list[object] = []
        count = 1 + sum(isinstance(value, JaggedSize) for value in failure.values)
        for value in failure.values:
            if isinstance(value, JaggedSize):
                fields.append(f"{{{len(details)}}}")
                details.append(per_row(value, rows))
            else:
                fields.append(f"{{{count + len(others)}}}")
                others.append(repr(value) if isinstance(value, RowFloat) else value)
        template = failure.template.format(*fields) + " (in row {0})"
        ensure(self.holds(), template, *details, values=tuple(others), error=failure.error)

    def is_certain(self) -> bool:
        """Nothing is known of the lengths ahead of time."""
        return False

    def negated(self) -> RowCondition:
        """The opposite condition, in each row."""
        return RowCondition(lambda: (self.rows, lambda: ~self.holds()), not self.without_rows)

    def for_branch(self) -> bool:
        """The answer of all rows. It raises if they disagree."""
        holds = self.holds()
        ensure(holds == holds.any(), _DISAGREEMENT, self.rows.entries())
        return read_number(holds.all() if self.without_rows else holds.any())

    def as_int(self) -> JaggedSize:
        """1 in the rows where the condition holds, else 0."""
        return JaggedSize(Level(self.rows, lengths=lambda: convert(self.holds(), dtypes.int64)))

    __and__ = __rand__ = _logic(operator.and_)
    __or__ = __ror__ = _logic(operator.or_)

    def __bool__(self) -> bool:
        return bool(self.for_branch())

    def __repr__(self) -> str:
        return "<a condition on each row>"

    def __format__(self, specification: str) -> str:
        return format(repr(self), specification)


class SizeComparison(RowCondition):
    """A comparison of two jagged sizes. Those of batches that have unlike numbers of rows are simply unequal."""

    __slots__ = ("_levels", "_relation")

    def __init__(self, relation: Operator, left: JaggedSize, right: JaggedSize) -> None:
        super().__init__(lambda: _combined(relation, left, right), relation(0, 0))
        self._relation, self._levels = relation, (left.level, right.level)

    def for_branch(self) -> bool:
        """The answer of all rows. It raises if they disagree."""
        first, second = (level.chain[0].total() for level in self._levels)
        if self._relation in (operator.eq, operator.ne) and first != second:
            return self._relation is operator.ne
        return super().for_branch()


def size_of_level(level: Level) -> int:
    """What a level shows in a shape."""
    if level.depth == 0:
        return as_batch(level.total()) if level.is_batch else level.total()
    return typing.cast(int, JaggedSize(level)) if level.width is None else level.width


def level_of_size(size: int | JaggedSize, parent: Level) -> Level:
    """The level under `parent` whose rows have this size, which may be the same in all of them."""
    return size.level.under(parent) if isinstance(size, JaggedSize) else Level(parent, width=size)


def is_one(size: int | JaggedSize | None) -> bool:
    """Whether `size` is certainly 1, and so broadcasts."""
    return size == 1 if type(size) is int else not isinstance(size, JaggedSize) and prove(size == 1)


def seem_equal(left: int, right: int) -> bool:
    """Whether two dense sizes are equal. One that is only so in the example is guarded."""
    return prove(left == right) or (
        example(left) is not None and example(left) == example(right) and bool(left == right)
    )
