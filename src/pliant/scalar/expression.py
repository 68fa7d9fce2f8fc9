"""Real, integer and boolean scalar expressions. They are interned, so equal expressions are one object.

| `op` | `operands` | `payload` |
| --- | --- | --- |
| `constant` | | the Python number |
| `size` | | an integer expression over sizes and loop variables |
| `load` | | `(buffer, address)` |
| `reduce` | the term | `(combiner, variable, start, stop)` |
| `search` | the predicate | `(variable, start, stop)` |
| `cast`, `bitcast`, `select` | as named | |
| anything else | all of one dtype | |

The other ops are `add subtract multiply divide negate absolute minimum maximum sqrt floor ceil trunc round
copysign`, the integer ops `floor_divide remainder and or xor shift_left shift_right`, the comparisons
`equal not_equal less less_equal`, and the functions of C's math library plus `sigmoid`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from pliant.sizes.expression import Atom, Binary, Size, Symbol, atoms_of, symbols_of

BOOL = np.dtype(np.bool_)
INT64 = np.dtype(np.int64)
COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal"})

_interned: WeakValueDictionary[Any, Any] = WeakValueDictionary()


def _operator(op: str, reflected: bool = False) -> Callable[[Scalar, Any], Scalar]:
    def method(self: Scalar, other: Any) -> Scalar:
        if not isinstance(other, Scalar | int | float):
            return NotImplemented
        return operation(op, other, self) if reflected else operation(op, self, other)

    return method


class Scalar:
    """One node of an expression. `==` is identity; compare values with `equals`."""

    __slots__ = ("__weakref__", "dtype", "op", "operands", "payload", "symbols")

    op: str
    dtype: np.dtype
    operands: tuple[Scalar, ...]
    payload: Any
    symbols: frozenset[Symbol]  # the sizes and loop variables on which the value depends

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    equals, differs = _operator("equal"), _operator("not_equal")

    def __neg__(self) -> Scalar:
        return operation("negate", self)

    def __abs__(self) -> Scalar:
        return operation("absolute", self)

    def __invert__(self) -> Scalar:
        return self ^ constant(-1, self.dtype)

    def sizes(self) -> tuple[Size, ...]:
        """The integer expressions that this node holds directly."""
        if self.op == "size":
            return (self.payload,)
        if self.op == "load":
            return (self.payload[1],)
        return self.payload[-2:] if self.op in ("reduce", "search") else ()

    @property
    def variable(self) -> Symbol | None:
        """The loop variable that this node binds, if it is a loop."""
        return self.payload[-3] if self.op in ("reduce", "search") else None

    def __repr__(self) -> str:
        if self.op in ("constant", "size"):
            return str(self.payload)
        if self.op == "load":
            return f"{self.payload[0]}[{self.payload[1]}]"
        if self.variable is not None:
            name = self.payload[0] if self.op == "reduce" else "search"
            return f"{name}({self.operands[0]} for {self.variable} in {self.payload[-2]}..{self.payload[-1]})"
        name = self.dtype.name if self.op == "cast" else self.op
        return f"{name}({', '.join(map(repr, self.operands))})"


def make(op: str, dtype: np.dtype, operands: tuple[Scalar, ...] = (), payload: Any = None) -> Scalar:
    """The one node with these parts."""
    # Constants are keyed by their text, which tells -0.0 from 0.0 and makes NaN equal to itself.
    key = (op, dtype, operands, repr(payload) if op == "constant" else payload)
    found = _interned.get(key)
    if found is not None:
        return found
    scalar = Scalar()
    scalar.op, scalar.dtype, scalar.operands, scalar.payload = op, dtype, operands, payload
    symbols = frozenset().union(*(operand.symbols for operand in operands), *map(symbols_of, scalar.sizes()))
    scalar.symbols = symbols if scalar.variable is None else symbols - {scalar.variable}
    return _interned.setdefault(key, scalar)


def constant(value: Any, dtype: np.dtype) -> Scalar:
    """`value` rounded or wrapped to `dtype`."""
    with np.errstate(all="ignore"):
        return make("constant", dtype, (), np.asarray(value).astype(dtype).item())


def from_size(size: Size) -> Scalar:
    """An integer expression as an int64 scalar."""
    if isinstance(size, Computed):
        return size.scalar
    return constant(size, INT64) if isinstance(size, int) else make("size", INT64, (), size)


def operation(op: str, *operands: Scalar | int | float) -> Scalar:
    """Apply `op` to operands of one dtype. Python numbers take the dtype of the others."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Scalar))
    scalars = tuple(operand if isinstance(operand, Scalar) else constant(operand, dtype) for operand in operands)
    if any(scalar.dtype != dtype for scalar in scalars):
        raise TypeError(f"{op}: operands of different dtypes {[scalar.dtype.name for scalar in scalars]}")
    if op in ("multiply", "divide") and _is_one(scalars[1]):
        return scalars[0]
    if op == "multiply" and _is_one(scalars[0]):
        return scalars[1]
    if op == "negate" and scalars[0].op == "negate":
        return scalars[0].operands[0]
    return make(op, BOOL if op in COMPARISONS else dtype, scalars)


def _is_one(scalar: Scalar) -> bool:
    return scalar.op == "constant" and scalar.payload == 1


def bitcast(value: Scalar, dtype: np.dtype) -> Scalar:
    """The same bits as another dtype of the same width."""
    return value if value.dtype == dtype else make("bitcast", dtype, (value,))


def reduce_over(combiner: str, variable: Symbol, term: Scalar) -> Scalar:
    """Combine `term` for each value of `variable` within its bounds, in any order.

    The combiner is `add`, `multiply`, `minimum` or `maximum`. An empty range gives its identity.
    """
    assert variable.lower is not None and variable.upper is not None
    return make("reduce", term.dtype, (term,), (combiner, variable, variable.lower, variable.upper + 1))


def search(start: Size, stop: Size, predicate: Callable[[Symbol], Scalar]) -> Scalar:
    """By bisection, the first `r` in `start <= r < stop` from which `predicate(r)` holds, or else `stop`."""
    variable = Symbol("r", start, stop - 1)
    return make("search", INT64, (predicate(variable),), (variable, start, stop))


class Computed(Atom):
    """An int64 scalar used inside an index, such as a row number that is read from another tensor."""

    __slots__ = ("scalar",)

    def __init__(self, scalar: Scalar) -> None:
        super().__init__(scalar.symbols)
        self.scalar = scalar

    def rebuild(self, substitute: Callable[[Size], Size]) -> Size:
        return as_index(map_sizes(self.scalar, substitute, {}))

    def __repr__(self) -> str:
        return repr(self.scalar)


def as_index(scalar: Scalar) -> Size:
    """An int64 scalar as a coordinate. The caller answers for its being in range."""
    if scalar.op in ("constant", "size"):
        return scalar.payload
    found = _interned.get(scalar)
    return _interned.setdefault(scalar, Computed(scalar)) if found is None else found


def map_sizes(scalar: Scalar, substitute: Callable[[Size], Size], done: dict[Scalar, Scalar]) -> Scalar:
    """`scalar` with `substitute` applied to every integer expression in it. `done` memoises across calls."""
    if scalar not in done:
        operands = tuple(map_sizes(operand, substitute, done) for operand in scalar.operands)
        sizes = tuple(map(substitute, scalar.sizes()))
        if scalar.op == "size":
            done[scalar] = from_size(sizes[0])
        else:
            payload = scalar.payload[: -len(sizes)] + sizes if sizes else scalar.payload
            done[scalar] = make(scalar.op, scalar.dtype, operands, payload)
    return done[scalar]


def computed_in(size: Size) -> Iterator[Scalar]:
    """The scalars that an integer expression uses as coordinates."""
    for atom in atoms_of(size):
        if isinstance(atom, Computed):
            yield atom.scalar
        elif isinstance(atom, Binary):
            yield from computed_in(atom.left)
            yield from computed_in(atom.right)


def children(scalar: Scalar) -> Iterator[Scalar]:
    """The scalars that `scalar` is made from, those inside its indices included."""
    yield from scalar.operands
    for size in scalar.sizes():
        yield from computed_in(size)


def walk(*roots: Scalar) -> list[Scalar]:
    """Every node under `roots`, once each, in a repeatable order."""
    seen = dict.fromkeys(roots)
    pending = list(seen)
    while pending:
        for child in children(pending.pop()):
            if child not in seen:
                seen[child] = None
                pending.append(child)
    return list(seen)
