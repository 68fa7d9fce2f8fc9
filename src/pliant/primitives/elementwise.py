"""Arithmetic, comparisons and conversions, element by element.

Operands have one dtype, which for arithmetic is never a 16-bit float. An operand may have fewer dimensions than the
result, or the literal size 1 where the result has another size. Any other sizes that meet are equal.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from pliant import scalar
from pliant.core import dtypes
from pliant.core.contract import (
    BIT_KINDS,
    COMPLEX_KIND,
    DTYPE,
    FLOATING_KIND,
    INEXACT_KINDS,
    INTEGER_KIND,
    NUMERIC_KINDS,
    REAL_KINDS,
    REAL_NUMERIC_KINDS,
    Conditions,
    Signature,
    same_sizes,
    spreads_to,
)
from pliant.core.dtypes import DType
from pliant.core.primitive import RESULT, Index, Operand, Primitive, TensorType
from pliant.core.tape import Leaf
from pliant.core.tensor import Tensor
from pliant.core.types import Params
from pliant.primitives.creation import number
from pliant.scalar import Element, Pair, Scalar

_MANY_BRANCHES = 1024
_POSITIONS = {"x": 0, "y": 1, "z": 2, "result": RESULT}


def broadcast_shape(*shapes: Index) -> Index:
    """The shape of an elementwise result, from size expressions."""
    if len(distinct := {tuple(shape) for shape in shapes if shape}) < 2:
        return next(iter(distinct), ())
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*padded))


def are_broadcast(*inputs: TensorType) -> Conditions:
    """The sizes that meet in an elementwise result are equal, or the literal 1."""
    for x in inputs:
        yield from spreads_to(x.shape, broadcast_shape(*(each.shape for each in inputs)))


def broadcast_element(operand: Operand, index: Index) -> Any:
    """The element of `operand` that meets the result's element at `index`."""
    own = index[len(index) - len(operand.shape) :]
    if 1 in operand.shape:
        own = tuple(0 if size == 1 else coordinate for size, coordinate in zip(operand.shape, own))
    return operand[own]


class Elementwise(Primitive):
    """A function of the elements at one position.

    There is one derivative rule for each input, or none at all. A rule takes `grad`, and then by name whichever of
    the inputs `x`, `y`, `z` and of `result` it needs; only those are saved for it.

    `element` works on scalars. It also serves complex values if `on_pairs` is true, or `on_pairs` is the function
    that does. Without either, compiled code evaluates complex values with NumPy, as it does all values
    unless `fuses`.
    """

    jagged_rule = "elementwise"

    def __init__(
        self,
        name: str,
        signature: Signature,
        evaluate: Callable[..., Any],
        *derivatives: Callable[..., Tensor] | None,
        element: Callable[..., Element] | None = None,
        on_pairs: Callable[..., Element] | bool = False,
        dtype: Callable[[DType], DType] | None = None,
        fuses: bool = True,
    ) -> None:
        super().__init__(name)
        self.signature = signature
        self.evaluate = evaluate  # type: ignore[method-assign]
        self.is_differentiable = bool(derivatives)
        self._derivatives = derivatives
        self._reads = [() if rule is None else _positions_read_by(rule) for rule in derivatives]
        self._on_scalars = element or functools.partial(scalar.operation, name)
        self._on_pairs = self._on_scalars if on_pairs is True else on_pairs
        self._result_dtype = dtype
        self._fuses = fuses

    def requires(self, *inputs: TensorType) -> Conditions:
        yield from are_broadcast(*inputs)

    def infer(self, *inputs: TensorType) -> TensorType:
        dtype = inputs[-1].dtype
        shape = broadcast_shape(*(x.shape for x in inputs))
        return TensorType(shape, self._result_dtype(dtype) if self._result_dtype else dtype)

    def evaluate_in_place(self, *arrays: np.ndarray) -> bool:
        is_ufunc = isinstance(self.evaluate, np.ufunc) and self._result_dtype is None
        if not is_ufunc or np.broadcast(*arrays).shape != arrays[0].shape:
            return False
        self.evaluate(*arrays, out=arrays[0])
        return True

    def reads(self, position: int, count: int) -> Collection[int]:
        return self._reads[position]

    def derivative(self, position: int, grad: Tensor, result: Tensor, *inputs: Tensor) -> Tensor | None:
        rule = self._derivatives[position]
        if rule is None:
            return None
        return rule(grad, *(result if read == RESULT else inputs[read] for read in self._reads[position]))

    def has_element(self, *inputs: TensorType) -> bool:
        return self._fuses and (bool(self._on_pairs) or not inputs[-1].dtype.is_complex)

    def element(self, index: Index, *inputs: Operand) -> Element:
        function: Any = self._on_pairs if inputs[-1].dtype.is_complex else self._on_scalars
        return function(*(broadcast_element(operand, index) for operand in inputs))


def _positions_read_by(rule: Callable[..., Tensor]) -> Sequence[int]:
    return [_POSITIONS[name] for name in rule.__code__.co_varnames[1 : rule.__code__.co_argcount]]


def _boolean(dtype: DType) -> DType:
    return dtypes.bool


def conjugate(x: Tensor) -> Tensor:
    """The complex conjugate. The gradient of a holomorphic `f` is `grad * conjugate(f'(x))`."""
    return conj(x) if x.dtype.is_complex else x


def zero_where(condition: Tensor, x: Tensor) -> Tensor:
    """`x`, with zero wherever `condition` holds, even if `x` is NaN there."""
    return where(condition, number(0, x.dtype), x)


def _passed(grad: Tensor) -> Tensor:
    return grad


add = Elementwise("add", Signature("TT"), np.add, _passed, _passed, element=operator.add, on_pairs=True)
subtract = Elementwise(
    "subtract",
    Signature("TT", NUMERIC_KINDS),
    np.subtract,
    _passed,
    lambda grad: -grad,
    element=operator.sub,
    on_pairs=True,
)
negate = Elementwise(
    "negate", Signature("T", NUMERIC_KINDS), np.negative, lambda grad: -grad, element=operator.neg, on_pairs=True
)
multiply = Elementwise(
    "multiply",
    Signature("TT"),
    np.multiply,
    lambda grad, y: grad * conjugate(y),
    lambda grad, x: grad * conjugate(x),
    element=operator.mul,
    on_pairs=True,
)
divide = Elementwise(
    "divide",
    Signature("TT", INEXACT_KINDS),
    np.divide,
    lambda grad, y: grad / conjugate(y),
    lambda grad, x, y: -grad * conjugate(x / y / y),
    element=operator.truediv,
    on_pairs=True,
)


def _left_over(op: str) -> Callable[[Scalar, Scalar], Scalar]:
    """The element of a remainder. Like NumPy's, that of integers is 0 for a divisor of 0."""
    return lambda x, y: (
        scalar.operation(op, x, y) if x.dtype.kind == "f" else scalar.select(y.equals(0), y, scalar.operation(op, x, y))
    )


# These two take integers, and the divisor has been checked. They round down, as Python's `//` and `%` do.
floor_divide = Elementwise("floor_divide", Signature("TT", INTEGER_KIND), np.floor_divide)
remainder = Elementwise("remainder", Signature("TT", INTEGER_KIND), np.remainder, element=_left_over("remainder"))
fmod = Elementwise(
    "fmod",
    Signature("TT", REAL_NUMERIC_KINDS),
    np.fmod,
    _passed,
    lambda grad, x, y: -grad * trunc(x / y),
    element=_left_over("fmod"),
)


def _flat(grad: Tensor) -> Tensor:
    return zero_where(number(True, dtypes.bool), grad)


def direction(z: Tensor, length: Tensor) -> Tensor:
    """A complex value divided by its magnitude, and zero for zero."""
    is_zero = length == 0
    return zero_where(is_zero, z) / where(is_zero, number(1, length.dtype), length)


sign = Elementwise(
    "sign",
    Signature("T", REAL_NUMERIC_KINDS),
    lambda x: np.subtract(x > 0, x < 0, dtype=x.dtype),
    _flat,
    element=lambda x: scalar.cast(x > 0, x.dtype) - scalar.cast(x < 0, x.dtype),
)
absolute = Elementwise("absolute", Signature("T", REAL_KINDS), np.abs, lambda grad, x: grad * sign(x))
magnitude = Elementwise(
    "magnitude",
    Signature("T", COMPLEX_KIND),
    np.abs,
    lambda grad, x, result: grad * direction(x, result),
    on_pairs=abs,
    dtype=DType.to_real,
)


def _share(grad: Tensor, loses: Tensor, ties: Tensor) -> Tensor:
    return zero_where(loses, where(ties, grad / 2, grad))


# Both give NaN if either operand is NaN.
maximum = Elementwise(
    "maximum",
    Signature("TT", REAL_KINDS),
    np.maximum,
    lambda grad, x, y: _share(grad, x < y, x == y),
    lambda grad, x, y: _share(grad, y < x, x == y),
)
minimum = Elementwise(
    "minimum",
    Signature("TT", REAL_KINDS),
    np.minimum,
    lambda grad, x, y: _share(grad, x > y, x == y),
    lambda grad, x, y: _share(grad, y > x, x == y),
)
# The same values as those two, but a tie gives `x` the whole gradient.
at_least = Elementwise(
    "at_least",
    Signature("TT", REAL_KINDS),
    np.maximum,
    lambda grad, x, y: zero_where(~(x >= y), grad),
    lambda grad, x, y: zero_where(~(x < y), grad),
    element=functools.partial(scalar.operation, "maximum"),
)
at_most = Elementwise(
    "at_most",
    Signature("TT", REAL_KINDS),
    np.minimum,
    lambda grad, x, y: zero_where(~(x <= y), grad),
    lambda grad, x, y: zero_where(~(x > y), grad),
    element=functools.partial(scalar.operation, "minimum"),
)

floor = Elementwise("floor", Signature("T", FLOATING_KIND), np.floor, _flat)
ceil = Elementwise("ceil", Signature("T", FLOATING_KIND), np.ceil, _flat)
trunc: Elementwise = Elementwise("trunc", Signature("T", FLOATING_KIND), np.trunc, _flat)
round_to_even = Elementwise("round", Signature("T", FLOATING_KIND), np.rint, _flat)
copysign = Elementwise(
    "copysign",
    Signature("TT", FLOATING_KIND),
    np.copysign,
    lambda grad, x, result: grad * zero_where(x == 0, result / x),
    _flat,
)

equal = Elementwise("equal", Signature("TT"), np.equal, element=lambda x, y: x.equals(y), on_pairs=True, dtype=_boolean)
not_equal = Elementwise(
    "not_equal", Signature("TT"), np.not_equal, element=lambda x, y: x.differs(y), on_pairs=True, dtype=_boolean
)
less = Elementwise("less", Signature("TT", REAL_KINDS), np.less, dtype=_boolean)
less_equal = Elementwise("less_equal", Signature("TT", REAL_KINDS), np.less_equal, dtype=_boolean)

bitwise_and = Elementwise("and", Signature("TT", BIT_KINDS), np.bitwise_and)
bitwise_or = Elementwise("or", Signature("TT", BIT_KINDS), np.bitwise_or)
bitwise_xor = Elementwise("xor", Signature("TT", BIT_KINDS), np.bitwise_xor)
bitwise_not = Elementwise("not", Signature("T", BIT_KINDS), np.invert, element=operator.invert)
# A count that is negative or beyond the width shifts everything out.
shift_left = Elementwise("shift_left", Signature("TT", INTEGER_KIND), np.left_shift)
shift_right = Elementwise("shift_right", Signature("TT", INTEGER_KIND), np.right_shift)


def _select(condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`np.where`, which branches on each element. Where one side is zero, masking the other's bits is much faster."""
    if condition.size >= _MANY_BRANCHES and x.itemsize <= 8:
        bits = np.dtype(f"i{x.itemsize}")
        if not y.ndim and not y.view(bits):
            return np.multiply(x.view(bits), condition).view(x.dtype)
        if not x.ndim and not x.view(bits):
            return np.multiply(y.view(bits), ~condition).view(x.dtype)
    return np.where(condition, x, y)


where: Elementwise = Elementwise(
    "where",
    Signature("bTT"),
    _select,
    None,
    lambda grad, x: where(x, grad, number(0, grad.dtype)),
    lambda grad, x: zero_where(x, grad),
    element=scalar.select,
    on_pairs=True,
)


def _join_parts(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    result = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), np.promote_types(real.dtype, np.complex64))
    result.real = real
    result.imag = imaginary
    return result


make_complex = Elementwise(
    "complex",
    Signature("TT", FLOATING_KIND),
    _join_parts,
    lambda grad: grad.real,
    lambda grad: grad.imag,
    element=Pair,
    dtype=DType.to_complex,
)
conj = Elementwise(
    "conj", Signature("T", COMPLEX_KIND), np.conjugate, conjugate, on_pairs=lambda z: Pair(z.real, -z.imag)
)
# A copy, as a cast to a real dtype is for the real part. The derivatives of the views `.real` and `.imag` scatter.
imaginary_part = Elementwise(
    "imaginary_part",
    Signature("T", COMPLEX_KIND),
    lambda z: z.imag.copy(),
    lambda grad: make_complex(number(0, grad.dtype), grad),
    on_pairs=lambda z: z.imag,
    dtype=DType.to_real,
)


class Cast(Primitive):
    """Conversion to `dtype`, always into new memory. It is also the copy."""

    signature = Signature("T", dtype=DTYPE)
    jagged_rule = "on_values"

    def infer(self, x: TensorType, *, dtype: DType) -> TensorType:
        return TensorType(x.shape, dtype)

    def evaluate(self, x: np.ndarray, *, dtype: DType) -> np.ndarray:
        drops_imaginary = x.dtype.kind == "c" and dtype.kind in (dtypes.INTEGER, dtypes.FLOATING)
        return scalar.converted(x.real if drops_imaginary else x, dtype.numpy)

    def derivative(self, position: int, grad: Tensor, result: TensorType, x: TensorType, *, dtype: DType) -> Tensor:
        return grad

    def element(self, index: Index, x: Operand, *, dtype: DType) -> Element:
        return scalar.cast(x[index], dtype.numpy)


class Bitcast(Primitive):
    """The same bits as another real dtype of the same width."""

    signature = Signature("T", REAL_KINDS, dtype=DTYPE)
    jagged_rule = "on_values"
    is_differentiable = False

    def requires(self, x: TensorType, *, dtype: DType) -> Conditions:
        yield dtype.itemsize == x.dtype.itemsize and not dtype.is_complex and dtypes.bool not in (dtype, x.dtype)

    def infer(self, x: TensorType, *, dtype: DType) -> TensorType:
        return TensorType(x.shape, dtype)

    def evaluate(self, x: np.ndarray, *, dtype: DType) -> np.ndarray:
        return x.copy().view(dtype.numpy)

    def element(self, index: Index, x: Operand, *, dtype: DType) -> Element:
        return scalar.bitcast(x[index], dtype.numpy)


cast = Cast("cast")
bitcast = Bitcast("bitcast")


class Overwrite(Elementwise):
    """The elements of `y` with the history of `x`: what a write leaves behind when autograd does not see it."""

    def requires(self, x: TensorType, y: TensorType) -> Conditions:
        yield from same_sizes(x.shape, y.shape)

    def replay(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        old, result = inputs[0], self(*inputs)
        # The code that was traced had one tensor, and so one place where its gradient collects. A leaf stays apart.
        if result._node is not None and not isinstance(old._node, Leaf):
            result._node, result._output_index = old._node, old._output_index
        return (result,)


overwrite = Overwrite(
    "overwrite",
    Signature("TT"),
    lambda x, y: y.copy(),
    _passed,
    None,
    element=lambda x, y: y,
    on_pairs=True,
)


def copy(x: Tensor) -> Tensor:
    """`x` in new, contiguous memory."""
    return cast(x, dtype=x.dtype)


def convert(x: Tensor, dtype: DType) -> Tensor:
    """`x` itself if it has `dtype` already, else a converted copy."""
    return x if x.dtype is dtype else cast(x, dtype=dtype)


def split_complex(z: Tensor) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of `z`, each in memory of its own."""
    return cast(z, dtype=z.dtype.to_real()), imaginary_part(z)
