"""A warp's product of two tiles.

| Operands | Instruction |
| --- | --- |
| Both were widened from float16, or both from bfloat16 | `mma.sync` on the 16-bit values, with float32 sums |
| float64 | `mma.sync` |
| float32, if PyTorch's switch allows TF32 | `mma.sync` on values that are rounded to 11 bits |
| A chain's float32 weights, and values that were widened from 16 bits | Two of those, on the halves of each weight |
| Any other float32 | `fma` |

All keep their sums as `mma.sync` does: of each 8 by 8 square, lane `4 * g + t` has two neighbours in row `g`.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pliant.backends.cuda.contractions.tiles import Tile, vector_of
from pliant.backends.cuda.device_function import WARP, DeviceFunction
from pliant.backends.llvm.builder import F16, F32, F64, I32, Type, Value
from pliant.compiler.contraction import unwidened
from pliant.scalar.expression import Scalar
from pliant.sizes.expression import Symbol

_SQUARE = 8
_TENSOR_FLOAT_MASK = -(1 << 13)


class Sums:
    """A warp's `rows` by `columns` sums, which start as zeros. Both are multiples of 16."""

    def __init__(self, function: DeviceFunction, element: Type, rows: int, columns: int) -> None:
        self.function, self.rows, self.columns = function, rows // _SQUARE, columns // _SQUARE
        zero = function.constant(element, 0)
        squares = itertools.product(range(self.rows), range(self.columns))
        self.squares = {square: [function.variable(zero), function.variable(zero)] for square in squares}
        self.lane = function.special("tid.x", I32) & (WARP - 1)
        self.g, self.t = self.lane >> 2, self.lane & 3

    def store(self, tile: Tile) -> None:
        """Write them to a tile whose lines are their rows."""
        own = tile.from_element(self.g, self.t * 2)
        for (down, across), pair in self.squares.items():
            if tile.layout.is_along_depth:
                own.store(vector_of([each.get() for each in pair]), _SQUARE * down, _SQUARE * across)
            else:
                for step, each in enumerate(pair):
                    own.store(each.get(), _SQUARE * down, _SQUARE * across + step)


class Multiplier:
    """One way to multiply. It takes `step` of the depth at a time."""

    step: int

    def accumulate(self, sums: Sums, left: Tile, right: Tile, depth: Value | int) -> None:
        """Add the products over `depth`, rounded up to whole steps, of the first lines of two tiles."""
        function = sums.function
        with function.loop(function.constant(I32, 0), depth, self.step) as start:
            self._add_step(sums, left.from_element(0, start), right.from_element(0, start))

    def _add_step(self, sums: Sums, left: Tile, right: Tile) -> None:
        raise NotImplementedError


class _FusedAdds(Multiplier):
    step = 4

    def _add_step(self, sums: Sums, left: Tile, right: Tile) -> None:
        function = sums.function
        left, right = left.from_element(sums.g), right.from_element(sums.t * 2)
        lefts = [self._lines(left, _SQUARE * down, 1)[0] for down in range(sums.rows)]
        rights = [self._lines(right, _SQUARE * across, 2) for across in range(sums.columns)]
        for (down, across), pair in sums.squares.items():
            for total, line in zip(pair, rights[across]):
                value = total.get()
                for factors in zip(lefts[down], line):
                    value = function.intrinsic("fma", *factors, value)
                total.set(value)

    def _lines(self, tile: Tile, first: int, count: int) -> list[list[Value]]:
        """A step's elements of `count` lines."""
        extract, lines, depths = tile.data.function.extract, range(count), range(self.step)
        if tile.layout.is_along_depth:
            vectors = [tile.load(first + line, 0, self.step) for line in lines]
            return [[extract(vector, depth) for depth in depths] for vector in vectors]
        vectors = [tile.load(first, depth, count) for depth in depths]
        return [[extract(vector, line) for vector in vectors] for line in lines]


def _fields(function: DeviceFunction, intrinsic: str, type: Type, count: int, *arguments: Value) -> list[Value]:
    """Call an intrinsic that returns `count` values."""
    result = function.call(f"llvm.nvvm.{intrinsic}", Type(f"{{{', '.join([str(type)] * count)}}}"), *arguments)
    return [function.emit(type, f"extractvalue {result}, {field}") for field in range(count)]


# For each 8 lines of a tile, the registers that hold a step's depth of them.
Fragments = Sequence[Sequence[Value]]


class _TensorCores(Multiplier):
    def __init__(self, instruction: str, step: int, height: int = 2) -> None:
        # The instruction works on `height` squares of sums, one above the other.
        self._instruction, self.step, self._height = instruction, step, height

    def _add_step(self, sums: Sums, left: Tile, right: Tile) -> None:
        self._multiply(sums, self._fragments(sums, left, sums.rows), self._fragments(sums, right, sums.columns))

    def _fragments(self, sums: Sums, tile: Tile, count: int) -> Fragments:
        own = tile.from_element(sums.g, sums.t)
        return [[own.load(_SQUARE * lines, depth) for depth in range(0, self.step, 4)] for lines in range(count)]

    def _multiply(self, sums: Sums, lefts: Fragments, rights: Fragments) -> None:
        for top, across in itertools.product(range(0, sums.rows, self._height), range(sums.columns)):
            left = [register for depth in zip(*lefts[top : top + self._height]) for register in depth]
            totals = [total for down in range(top, top + self._height) for total in sums.squares[down, across]]
            arguments = *left, *rights[across], *(total.get() for total in totals)
            results = _fields(sums.function, self._instruction, totals[0].type, len(totals), *arguments)
            for total, result in zip(totals, results):
                total.set(result)


class _Halves(_TensorCores):
    def __init__(self, suffix: str, register: Type) -> None:
        super().__init__(f"mma.m16n8k16.row.col.{suffix}", 16)
        self._register = register

    def _fragments(self, sums: Sums, tile: Tile, count: int) -> Fragments:
        """`ldmatrix` takes four squares, and from lane `8 * square + run` the address of a run of 8 elements."""
        function, lane, shared = sums.function, sums.lane, Type("ptr addrspace(3)")
        line, depth, run = lane & 8, lane >> 4 << 3, lane & 7
        own = (
            tile.from_element(line + run, depth) if tile.layout.is_along_depth else tile.from_element(line, depth + run)
        )
        name = f"ldmatrix.sync.aligned.m8n8.x4{'' if tile.layout.is_along_depth else '.trans'}.b16.p3"
        fragments = []
        for lines in range(0, count, 2):
            pointer = function.emit(shared, f"addrspacecast {own.at(_SQUARE * lines, 0)} to {shared}")
            squares = [function.bitcast(x, self._register) for x in _fields(function, name, I32, 4, pointer)]
            fragments += [squares[0::2], squares[1::2]]
        return fragments


class _TensorFloats(_TensorCores):
    def __init__(self, splits_left: bool) -> None:
        super().__init__("mma.m16n8k8.row.col.tf32", 8)
        self._splits_left = splits_left

    def _add_step(self, sums: Sums, left: Tile, right: Tile) -> None:
        function = sums.function
        lefts, rights = self._fragments(sums, left, sums.rows), self._fragments(sums, right, sums.columns)

        def rounded(value: Value) -> Value:
            return function.call("llvm.nvvm.f2tf32.rna", I32, value)

        if not self._splits_left:
            self._multiply(sums, *([[rounded(x) for x in each] for each in side] for side in (lefts, rights)))
            return

        def high(value: Value) -> Value:
            # Strictly nearer to zero, so that the rest has the same sign and is not 0. Both then treat infinity alike.
            return function.select(value != 0, (function.bitcast(value, I32) - 1) & _TENSOR_FLOAT_MASK, 0)

        highs = [[high(x) for x in each] for each in lefts]
        lows = [[rounded(x - function.bitcast(part, F32)) for x, part in zip(*both)] for both in zip(lefts, highs)]
        rights = [[function.bitcast(x, I32) for x in each] for each in rights]
        self._multiply(sums, lows, rights)
        self._multiply(sums, highs, rights)


MULTIPLIERS: dict[str, Multiplier] = {
    "float16": _Halves("f32.f32", F16.vector(2)),
    "bfloat16": _Halves("bf16", I32),
    "float32": _FusedAdds(),
    "float64": _TensorCores("mma.m8n8k4.row.col.f64", 4, height=1),
    "tf32": _TensorFloats(splits_left=False),
    "split": _TensorFloats(splits_left=True),
}


class Method(NamedTuple):
    """A product as a multiplier takes it: the formulas of the tiles, and what each sum is then multiplied by."""

    name: str
    left: Scalar
    right: Scalar
    scales: tuple[Scalar, ...] = ()

    @property
    def multiplier(self) -> Multiplier:
        """What multiplies the tiles."""
        return MULTIPLIERS[self.name]

    @property
    def total(self) -> Type:
        """The type of the sums."""
        return F64 if self.name == "float64" else F32


def _widened(value: Scalar, varying: Collection[Symbol]) -> tuple[Scalar, tuple[Scalar, ...]] | None:
    """`value` as a widened 16-bit float, and perhaps a factor that is the same for all elements, if it is those."""
    if unwidened(value) is not None:
        return value, ()
    if value.op == "multiply":
        for own, scale in (value.operands, value.operands[::-1]):
            if scale.symbols.isdisjoint(varying) and (found := _widened(own, varying)):
                return found[0], (*found[1], scale)
    return None


def method_for(left: Scalar, right: Scalar, varying: Collection[Symbol], allows_tf32: bool, splits: bool) -> Method:
    """The fastest method that is as precise as was asked for. `varying` are the contraction's variables."""
    if left.dtype.itemsize == 8:
        return Method("float64", left, right)
    lefts, rights = _widened(left, varying), _widened(right, varying)
    if lefts and rights:
        first, second = lefts[0].operands[0], rights[0].operands[0]
        if first.dtype == second.dtype:
            return Method(first.dtype.name, first, second, lefts[1] + rights[1])
    if allows_tf32:
        return Method("tf32", left, right)
    return Method("split", left, *rights) if rights and splits else Method("float32", left, right)
