"""`j`: the size of a jagged dimension. As a number it is the length of each row."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from pliant.core import dtypes
from pliant.core.number import read_number
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import apply_rule
from pliant.jagged.levels import Level, unify
from pliant.primitives.checks import ensure
from pliant.primitives.creation import number
from pliant.primitives.elementwise import convert, maximum, minimum
from pliant.primitives.sized import is_jagged
from pliant.sizes import SymBool, SymInt, prove
from pliant.sizes.expression import Symbol
from pliant.sizes.scope import Failure
from pliant.sizes.symbolic import recordable


def _rows_of(*operands: Any) -> Level:
    """The innermost of the levels for whose entries these sizes and conditions have a value."""
    levels = [operand.rows for operand in operands if isinstance(operand, JaggedSize | RowCondition)]
    innermost = max(levels, key=lambda level: level.depth)
    for level in levels:
        unify(level, innermost.chain[level.depth])
    return innermost


def per_row(value: Any, rows: Level) -> Tensor:
    """A size or a condition, jagged or not, as a tensor that broadcasts to one element for each entry of `rows`."""
    if isinstance(value, JaggedSize):
        return rows.inherit(value.level.lengths(), value.rows.depth)
    if isinstance(value, RowCondition):
        return rows.inherit(value.holds(), value.rows.depth)
    return number(value, dtypes.bool if isinstance(value, bool) else dtypes.int64)


def _combined(function: Callable[[Any, Any], Any], left: Any, right: Any) -> tuple[Level, Callable[[], Tensor]]:
    rows = _rows_of(left, right)
    return rows, lambda: function(per_row(left, rows), per_row(right, rows))


def _integer_result(function: Callable[[Any, Any], Any], neutral: int | None, left: Any, right: Any) -> JaggedSize:
    rows, lengths = _combined(function, left, right)
    unchanged = [size for size, other in ((left, right), (right, left)) if type(other) is int and other == neutral]
    result = JaggedSize(unchanged[0].level if unchanged else Level(rows, lengths=lengths))
    if function is operator.mul:
        result.factors = (*(getattr(left, "factors", ()) or (left,)), *(getattr(right, "factors", ()) or (right,)))
    return result


def _arithmetic(
    function: Callable[[Any, Any], Any], neutral: int | None = None, is_integral: bool = True
) -> tuple[Any, Any]:
    def combine(left: Any, right: Any) -> Any:
        if isinstance(left, Tensor) or isinstance(right, Tensor):
            return NotImplemented
        if not (is_integral and isinstance(left, int) and isinstance(right, int)):
            return function(*(x.as_float() if isinstance(x, JaggedSize) else x for x in (left, right)))
        return _integer_result(function, neutral, left, right)

    return combine, lambda self, other: combine(other, self)


def _comparison(function: Callable[[Any, Any], Any]) -> Any:
    def compare(self: JaggedSize, other: Any) -> Any:
        if not isinstance(other, int):
            return function(self.as_float(), other) if isinstance(other, float) else NotImplemented
        if isinstance(other, JaggedSize) and other.level is self.level:
            return function(0, 0)
        return RowCondition(lambda: _combined(function, self, other), function, (self, other))

    return compare


class JaggedSize(SymInt):
    """An integer that differs from row to row. It owns its offsets.

    Integer arithmetic gives another such size. Other arithmetic gives a 0-d tensor with a value for each row.
    """

    __slots__ = ("factors", "level")

    def __init__(self, level: Level) -> None:
        self.level = level.origin
        # What was multiplied to give this size, if it is a product. In a new shape, that asks to merge dimensions.
        self.factors: tuple[Any, ...] = ()

    @property
    def rows(self) -> Level:
        """The level that has one entry for each value of this size."""
        return self.level.parent

    def _refuse(self) -> NoReturn:
        raise RuntimeError(
            f"the jagged size {self} differs from row to row, but this op needs one number for it; apply the op to "
            "values(), to each row of unbind(), or to to_padded()"
        )

    expression = property(_refuse)
    __index__ = __int__ = _refuse

    def _apply(self, primitive: Primitive, inputs: Sequence[Tensor], params: Mapping[str, Any]) -> Any:
        return apply_rule(primitive, inputs, params)

    def as_float(self) -> Any:
        """This size as a 0-d float64 tensor with a value for each row."""
        return convert(number(self, dtypes.int64), dtypes.float64)

    def require_equal(self, other: Any, failure: Failure) -> None:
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
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, is_integral=False)
    __pow__, __rpow__ = _arithmetic(operator.pow, is_integral=False)
    minimum, maximum = _arithmetic(minimum)[0], _arithmetic(maximum)[0]
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __abs__(self) -> Any:
        return self.maximum(-self)

    def __hash__(self) -> int:
        return hash(self.level)

    def __repr__(self) -> str:
        return "j" if self.level.depth == 1 else f"j{self.level.depth}"

    def __format__(self, specification: str) -> str:
        return format(repr(self), specification)


def _logic(function: Callable[[Any, Any], Any]) -> Any:
    def combine(self: RowCondition, other: Any) -> Any:
        if type(other) is bool:
            return self if other is (function is operator.and_) else other
        return RowCondition(lambda: _combined(function, self, other))

    return combine


class RowCondition(SymBool):
    """A condition on jagged sizes, which may hold in some rows only. It is never proved; `require` checks each row."""

    __slots__ = ("_define", "_operands", "_relation")

    def __init__(
        self,
        define: Callable[[], tuple[Level, Callable[[], Tensor]]],
        relation: Callable[[Any, Any], Any] | None = None,
        operands: tuple[Any, ...] = (),
    ) -> None:
        super().__init__(Symbol("a condition on each row", None, None))
        self._define, self._relation, self._operands = define, relation, operands

    @property
    def rows(self) -> Level:
        """The level that has one entry for each value of this condition."""
        return self._define()[0]

    def holds(self) -> Tensor:
        """Whether it holds, for each row."""
        return self._define()[1]()

    def require(self, failure: Failure) -> None:
        """Raise `failure` for the first row in which the condition is false, with that row's sizes."""
        rows = self.rows
        details, fields = [rows.entries()], []
        others: list[Any] = []
        count = 1 + sum(isinstance(value, JaggedSize) for value in failure.values)
        for value in failure.values:
            if isinstance(value, JaggedSize):
                fields.append(f"{{{len(details)}}}")
                details.append(per_row(value, rows))
            else:
                fields.append(f"{{{count + len(others)}}}")
                others.append(value)
        template = failure.template.format(*fields) + " (in row {0})"
        ensure(self.holds(), template, *details, values=tuple(others), error=failure.error)

    def as_int(self) -> Any:
        """1 in the rows where the condition holds, else 0."""
        return JaggedSize(Level(self.rows, lengths=lambda: convert(self.holds(), dtypes.int64)))

    __and__ = __rand__ = _logic(operator.and_)
    __or__ = __ror__ = _logic(operator.or_)

    def __bool__(self) -> bool:
        """Sizes are equal if they are so in every row. Any other question needs one answer from all rows."""
        if self._relation in (operator.eq, operator.ne):
            return _are_equal(*self._operands) == (self._relation is operator.eq)
        holds = self.holds()
        if not read_number(holds.any()):
            # A batch without rows answers as a row without entries would.
            is_vacuous = self._relation is not None and not is_jagged(self._operands[1]) and holds.shape[0] == 0
            return bool(is_vacuous and self._relation(0, self._operands[1]))  # type: ignore[misc]
        template = "Python cannot branch on a jagged size here: the condition is false in row {} and true in others; "
        ensure(holds, template + "use where() or lengths()", self.rows.entries())
        return True

    def __repr__(self) -> str:
        return "<a condition on each row>"

    def __format__(self, specification: str) -> str:
        return format(repr(self), specification)


def _are_equal(size: JaggedSize, other: Any) -> bool:
    if not isinstance(other, JaggedSize):
        lengths = size.level.lengths()
        return bool(lengths.shape[0] > 0) and bool(read_number((lengths == other).all()))
    first, second = size.level, other.level
    if first.depth != second.depth:
        return False
    pairs = zip(first.chain[1:], second.chain[1:])
    return all(
        bool(one.parent.total() == two.parent.total()) and bool(read_number((one.lengths() == two.lengths()).all()))
        for one, two in pairs
    )


def size_of_level(level: Level) -> Any:
    """What a level shows in a shape."""
    if level.depth == 0:
        return level.total()
    return JaggedSize(level) if level.width is None else level.width


def level_of_size(size: Any, parent: Level) -> Level:
    """The level under `parent` whose rows have this size, which may be the same in all of them."""
    return size.level.under(parent) if isinstance(size, JaggedSize) else Level(parent, width=size)


def is_one(size: Any) -> bool:
    """Whether `size` is certainly 1, and so broadcasts."""
    return size == 1 if type(size) is int else not isinstance(size, JaggedSize) and prove(size == 1)
