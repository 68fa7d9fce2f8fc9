"""Symbolic floats: 0-d values of the graph being traced that behave, and promote, like Python's floats."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pliant.core import dtypes
from pliant.core.arrays import is_array, on_host
from pliant.core.dispatch import current
from pliant.core.state import state
from pliant.core.tensor import Tensor, escaped
from pliant.sizes import require
from pliant.sizes.symbolic import call_ufunc, shows_value


def read_number(tensor: Tensor, lower: int | None = None, upper: int | None = None) -> Any:
    """The value of a 0-d tensor as a Python number, or as a symbolic one while tracing.

    An integer may come with bounds that it is certain to keep.
    """
    tensor = current(tensor)
    if state.interpreter is not None:
        return state.interpreter.read(tensor, lower, upper)
    return tensor._data.item() if is_array(tensor._data) else escaped(tensor)


def read_array(tensor: Tensor) -> np.ndarray:
    """The elements of a dense tensor, which are copied if they are on the GPU."""
    tensor = current(tensor)
    if state.interpreter is not None:
        return state.interpreter.freeze(tensor)
    return on_host(tensor._data) if is_array(tensor._data) else escaped(tensor)


def peek_array(tensor: Tensor) -> np.ndarray | None:
    """The elements of a dense tensor, for printing. `None` while a function is being compiled."""
    tensor = current(tensor)
    if state.interpreter is not None:
        return state.interpreter.peek(tensor)
    return on_host(tensor._data) if is_array(tensor._data) else None


def _operator(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[SymFloat, Any], Any]:
    def method(self: SymFloat, other: object) -> object:
        # A number that differs from row to row answers for itself.
        if not isinstance(other, int | float | complex | np.number) or hasattr(other, "_apply"):
            return NotImplemented
        left, right = (other, self.tensor) if reflected else (self.tensor, other)
        if function in (operator.truediv, operator.floordiv, operator.mod):
            _refuse(_zero(self if reflected else other))
        elif function is operator.pow and not isinstance(self if reflected else other, complex):
            operands: tuple[Any, Any] = (other, self) if reflected else (self, other)
            base, exponent = operands
            if isinstance(exponent, SymFloat) or bool(exponent < 0):
                _refuse(_zero(base) & (exponent.tensor < 0 if isinstance(exponent, SymFloat) else True))
        result = function(left, right)
        return read_number(result) if result.dtype is dtypes.bool else SymFloat(result)

    return method


def _zero(number: object) -> Any:
    return number.tensor == 0 if isinstance(number, SymFloat) else number == 0


def _refuse(divides_by_zero: object) -> None:
    if divides_by_zero is not False:
        flag = read_number(divides_by_zero) if isinstance(divides_by_zero, Tensor) else divides_by_zero
        require(flag == 0, "float division by zero", error=ZeroDivisionError)


class SymFloat:
    """A float, or complex number, whose value is known only when the program runs. `float()` freezes it."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor  # 0-d, float64 or complex128, and without history

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Code that tests `isinstance(number, float)` must take the same path as it does in eager mode.
        return complex if self.tensor.dtype.is_complex else float

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, reflected=True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, reflected=True)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **keywords: object) -> object:
        return call_ufunc(ufunc, method, operands, keywords)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(read_array(self.tensor), dtype)

    def __divmod__(self, other: float) -> tuple[SymFloat, SymFloat]:
        return self // other, self % other

    def __rdivmod__(self, other: float) -> tuple[SymFloat, SymFloat]:
        return other // self, other % self

    def is_integer(self) -> bool:
        """Whether the number is whole."""
        return read_number(self.tensor - self.tensor.trunc() == 0)

    def minimum(self, other: object) -> SymFloat:
        """The smaller of two numbers, for `sym_min`."""
        return SymFloat(self.tensor.clamp(max=other))

    def maximum(self, other: object) -> SymFloat:
        """The larger of two numbers, for `sym_max`."""
        return SymFloat(self.tensor.clamp(min=other))

    @property
    def real(self) -> SymFloat:
        """The real part."""
        return SymFloat(self.tensor.real)

    @property
    def imag(self) -> SymFloat | float:
        """The imaginary part."""
        return SymFloat(self.tensor.imag) if self.tensor.dtype.is_complex else 0.0

    def __neg__(self) -> SymFloat:
        return SymFloat(-self.tensor)

    def __pos__(self) -> SymFloat:
        return self

    def __abs__(self) -> SymFloat:
        return SymFloat(abs(self.tensor))

    def _to_int(self, rounded: Tensor) -> int:
        fits = read_number(abs(rounded) < 2.0**63)
        require(fits, "cannot convert a float that is NaN, infinite or beyond 64 bits to an integer", error=ValueError)
        return read_number(rounded.to(dtypes.int64))

    def __trunc__(self) -> int:
        return self._to_int(self.tensor.trunc())

    def __floor__(self) -> int:
        return self._to_int(self.tensor.floor())

    def __ceil__(self) -> int:
        return self._to_int(self.tensor.ceil())

    def __round__(self, digits: int | None = None) -> float:
        # Python rounds to digits in decimal, which floating-point arithmetic cannot match.
        return self._to_int(self.tensor.round()) if digits is None else round(float(self), digits)

    def __int__(self) -> int:
        return operator.index(math.trunc(self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> float:
        return float(read_array(self.tensor).item())

    def __complex__(self) -> complex:
        return complex(read_array(self.tensor).item())

    def __hash__(self) -> int:
        return hash(complex(self))

    def __format__(self, specification: str) -> str:
        return format(read_array(self.tensor).item(), specification) if shows_value(specification) else repr(self)

    def __str__(self) -> str:
        return format(self)

    def __deepcopy__(self, memo: object = None) -> SymFloat:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        array = peek_array(self.tensor)
        return f"<symbolic {self.__class__.__name__}>" if array is None else repr(array.item())
