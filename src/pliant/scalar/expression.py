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

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from pliant.scalar.rounding import converted
from pliant.sizes.arithmetic import recombine, substitute
from pliant.sizes.expression import Atom, Binary, Extent, Symbol, atoms_of, symbols_of

BOOL = np.dtype(np.bool_)
INT64 = np.dtype(np.int64)
COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal"})
_LOOPS = ("reduce", "search")

# Ops whose results are exactly rounded, so that working them out early changes nothing.
_FOLDED: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less": np.less,
    "less_equal": np.less_equal,
}

_interned: WeakValueDictionary[Any, Any] = WeakValueDictionary()


def _operator(op: str, reflected: bool = False) -> Callable[[Scalar, Scalar | float], Scalar]:
    def method(self: Scalar, other: object) -> Scalar:
        if not isinstance(other, Scalar | int | float):
            return NotImplemented
        return operation(op, other, self) if reflected else operation(op, self, other)

    return method


_NO_SYMBOLS: frozenset[Symbol] = frozenset()


class Scalar:
    """One node of an expression. `==` is identity; compare values with `equals`."""

    __slots__ = ("__weakref__", "children", "dtype", "op", "operands", "payload", "symbols")

    op: str
    dtype: np.dtype
    operands: tuple[Scalar, ...]
    payload: Any
    children: tuple[Scalar, ...]  # the operands, and the scalars inside its indices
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

    @property
    def buffer(self) -> Any:
        """What a `load` reads."""
        return self.payload[0]

    @property
    def address(self) -> Extent:
        """Where a `load` reads, counted in scalars."""
        return self.payload[1]

    @property
    def combiner(self) -> str:
        """How a `reduce` joins its terms."""
        return self.payload[0]

    @property
    def variable(self) -> Symbol | None:
        """The loop variable that this node binds, if it is a loop."""
        return self.payload[-3] if self.op in _LOOPS else None

    @property
    def bounds(self) -> tuple[Extent, Extent]:
        """Where a loop starts, and before what it stops."""
        return self.payload[-2:]

    def sizes(self) -> tuple[Extent, ...]:
        """The integer expressions that this node holds directly. In a payload of several parts they come last."""
        if self.op == "size":
            return (self.payload,)
        if self.op == "load":
            return (self.address,)
        return self.bounds if self.op in _LOOPS else ()

    def __repr__(self) -> str:
        if self.op in ("constant", "size"):
            return str(self.payload)
        if self.op == "load":
            return f"{self.buffer}[{self.address}]"
        if self.op in _LOOPS:
            name, (start, stop) = self.combiner if self.op == "reduce" else "search", self.bounds
            return f"{name}({self.operands[0]} for {self.variable} in {start}..{stop})"
        name = self.dtype.name if self.op == "cast" else self.op
        return f"{name}({', '.join(map(repr, self.operands))})"


def make(op: str, dtype: np.dtype, operands: tuple[Scalar, ...] = (), payload: Hashable = None) -> Scalar:
    """The one node with these parts."""
    if operands and (simpler := _simpler(op, dtype, operands)) is not None:
        return simpler
    # Constants are keyed by their text, which tells -0.0 from 0.0 and makes NaN equal to itself.
    key = (op, dtype, operands, repr(payload) if op == "constant" else payload)
    found = _interned.get(key)
    if found is not None:
        return found
    scalar = Scalar()
    scalar.op, scalar.dtype, scalar.operands, scalar.payload = op, dtype, operands, payload
    scalar.children, symbols = operands, _NO_SYMBOLS
    for operand in operands:
        symbols = symbols | operand.symbols if symbols else operand.symbols
    for size in scalar.sizes():
        scalar.children += tuple(computed_in(size))
        symbols |= symbols_of(size)
    scalar.symbols = symbols - {scalar.variable} if op in _LOOPS else symbols
    return _interned.setdefault(key, scalar)


def constant(value: complex, dtype: np.dtype) -> Scalar:
    """`value` rounded or wrapped to `dtype`."""
    with np.errstate(all="ignore"):
        return make("constant", dtype, (), converted(np.asarray(value), dtype).item())


def from_size(size: Extent) -> Scalar:
    """An integer expression as an int64 scalar."""
    if isinstance(size, Computed):
        return size.scalar
    return constant(size, INT64) if isinstance(size, int) else make("size", INT64, (), size)


def operation(op: str, *operands: Scalar | int | float) -> Scalar:
    """Apply `op` to operands of one dtype. Python numbers take the dtype of the others."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Scalar))
    scalars = tuple([operand if isinstance(operand, Scalar) else constant(operand, dtype) for operand in operands])
    if any(scalar.dtype != dtype for scalar in scalars):
        raise TypeError(f"{op}: operands of different dtypes {[scalar.dtype.name for scalar in scalars]}")
    return make(op, BOOL if op in COMPARISONS else dtype, scalars)


def _simpler(op: str, dtype: np.dtype, operands: tuple[Scalar, ...]) -> Scalar | None:
    """A smaller expression with exactly the same value, if there is an obvious one."""
    first, last = operands[0], operands[-1]
    if op == "select" and (first.op == "constant" or operands[1] is last):
        return operands[1] if first.payload else last
    if op in ("multiply", "divide") and _is_one(last):
        return first
    if op == "multiply" and _is_one(first):
        return last
    if op == "negate" and first.op == "negate":
        return first.operands[0]
    if op == "cast" and first.op == "constant":
        return constant(first.payload, dtype)
    if op in _FOLDED and all(operand.op == "constant" for operand in operands):
        with np.errstate(all="ignore"):
            return constant(_FOLDED[op](*(np.asarray(operand.payload, first.dtype) for operand in operands)), dtype)
    return None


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


def search(start: Extent, stop: Extent, predicate: Callable[[Symbol], Scalar]) -> Scalar:
    """By bisection, the first `r` in `start <= r < stop` from which `predicate(r)` holds, or else `stop`."""
    variable = Symbol("r", start, stop - 1)
    return make("search", INT64, (predicate(variable),), (variable, start, stop))


class Computed(Atom):
    """An int64 scalar used inside an index, such as a row number that is read from another tensor."""

    __slots__ = ("scalar",)

    def __init__(self, scalar: Scalar) -> None:
        super().__init__(scalar.symbols)
        self.scalar = scalar

    def rebuild(self, substitute: Callable[[Extent], Extent]) -> Extent:
        return as_index(map_sizes(self.scalar, substitute, {}))

    def __repr__(self) -> str:
        return repr(self.scalar)


def as_index(scalar: Scalar) -> Extent:
    """An int64 scalar as a coordinate. The caller answers for its being in range."""
    if scalar.op in ("constant", "size"):
        return scalar.payload
    found = _interned.get(scalar)
    return _interned.setdefault(scalar, Computed(scalar)) if found is None else found


def map_sizes(scalar: Scalar, substitute: Callable[[Extent], Extent], done: dict[Scalar, Scalar]) -> Scalar:
    """`scalar` with `substitute` applied to every integer expression in it. `done` memoises across calls."""
    if scalar not in done:
        operands = tuple([map_sizes(operand, substitute, done) for operand in scalar.operands])
        sizes = tuple(map(substitute, scalar.sizes()))
        if scalar.op == "size":
            done[scalar] = from_size(sizes[0])
        else:
            payload = scalar.payload[: -len(sizes)] + sizes if sizes else scalar.payload
            done[scalar] = make(scalar.op, scalar.dtype, operands, payload)
    return done[scalar]


def load(buffer: Hashable, address: Extent, dtype: np.dtype) -> Scalar:
    """The scalar at `address` in `buffer`, counted in scalars."""
    return make("load", dtype, (), (buffer, recombine(address)))


def substitute_in(scalars: Sequence[Scalar], values: Mapping[Symbol, Extent]) -> tuple[Scalar, ...]:
    """`scalars` with other coordinates in place of some loop variables."""
    done: dict[Scalar, Scalar] = {}
    return tuple(map_sizes(scalar, lambda size: recombine(substitute(size, values)), done) for scalar in scalars)


def replace_operands(scalar: Scalar, done: dict[Scalar, Scalar]) -> Scalar:
    """`scalar` with each node that is a key of `done` replaced, except inside indices. `done` also memoises."""
    if scalar not in done:
        operands = tuple(replace_operands(operand, done) for operand in scalar.operands)
        done[scalar] = (
            scalar if operands == scalar.operands else make(scalar.op, scalar.dtype, operands, scalar.payload)
        )
    return done[scalar]


def computed_in(size: Extent) -> Iterator[Scalar]:
    """The scalars that an integer expression uses as coordinates."""
    for atom in atoms_of(size):
        if isinstance(atom, Computed):
            yield atom.scalar
        elif isinstance(atom, Binary):
            yield from computed_in(atom.left)
            yield from computed_in(atom.right)


def walk(*roots: Scalar) -> list[Scalar]:
    """Every node under `roots`, once each, in a repeatable order."""
    seen = dict.fromkeys(roots)
    pending = list(seen)
    while pending:
        for child in pending.pop().children:
            if child not in seen:
                seen[child] = None
                pending.append(child)
    return list(seen)
