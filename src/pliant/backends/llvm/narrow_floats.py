"""Convert between float32 and the floats of 8 and 16 bits, which registers hold as their bits."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pliant.backends.llvm.builder import F16, F32, I8, I16, I32, Module, Value

_MAGNITUDE, _MANTISSA_BITS, _BIAS = 0x7FFFFFFF, 23, 127


class _Format(NamedTuple):
    """A float with a sign bit. The last three fields are codes, which leave the sign out."""

    bits: int
    mantissa_bits: int
    bias: int
    largest: int
    overflow: int  # what a number beyond the largest becomes
    nan: int

    @property
    def sign(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def has_one_zero(self) -> bool:
        """Whether the code of the negative zero stands for NaN instead."""
        return self.nan == self.sign


_FORMATS = {
    "float16": _Format(16, 10, 15, 0x7BFF, 0x7C00, 0x7E00),
    "float8_e4m3fn": _Format(8, 3, 7, 0x7E, 0x7E, 0x7F),
    "float8_e5m2": _Format(8, 2, 15, 0x7B, 0x7C, 0x7E),
    "float8_e4m3fnuz": _Format(8, 3, 8, 0x7F, 0x80, 0x80),
    "float8_e5m2fnuz": _Format(8, 2, 16, 0x7F, 0x80, 0x80),
}


def widen(narrow: Value, dtype: np.dtype) -> Value:
    """The float32 that the bits of a `dtype` stand for."""
    function = narrow.function
    if dtype.name == "float16":
        return function.cast(function.bitcast(narrow, F16), F32)
    code = function.cast(narrow, I32, signed=False)
    if dtype.name == "bfloat16":
        return function.bitcast(code << 16, F32)
    if dtype.name == "float8_e8m0fnu":
        power = function.select(code == 0, 2.0**-_BIAS, function.bitcast(code << _MANTISSA_BITS, F32))
        return function.select(code == 0xFF, math.nan, power)
    return _decode(code, _FORMATS[dtype.name])


def narrow(wide: Value, dtype: np.dtype) -> Value:
    """The bits of the `dtype` nearest to a float32, as `scalar.rounding.converted` gives them."""
    function = wide.function
    if dtype.name == "float16":
        return function.bitcast(function.cast(wide, F16), I16)
    bits = function.bitcast(wide, I32)
    if dtype.name == "bfloat16":
        return function.cast(function.select(wide != wide, function.constant(I32, 0x7FC0), _shortened(bits, 16)), I16)
    if dtype.name == "float8_e8m0fnu":
        magnitude = bits & _MAGNITUDE
        rounded = magnitude + 0x400000 - function.cast(magnitude < 0x800000, I32)
        return function.cast(function.minimum(function.binary("lshr", rounded, _MANTISSA_BITS), 0xFF), I8)
    return function.cast(_encode(wide, _FORMATS[dtype.name]), I8)


def float16_helpers() -> str:
    """The functions that LLVM calls for float16 where the processor has no instructions for it, as IR.

    They belong to a C compiler's run-time library, which this process need not have loaded.
    """
    module, float16 = Module(), _FORMATS["float16"]
    extend = module.function("__extendhfsf2", F32, [F16], exported=True)
    extend.return_(_decode(extend.cast(extend.bitcast(extend.arguments[0], I16), I32, signed=False), float16))
    truncate = module.function("__truncsfhf2", F16, [F32], exported=True)
    truncate.return_(truncate.bitcast(truncate.cast(_encode(truncate.arguments[0], float16), I16), F16))
    return "\n".join(function.text() for function in module.functions.values())


def _shortened(bits: Value, dropped: int) -> Value:
    """`bits` without the last `dropped`, rounded to the nearest, and to even on a tie."""
    return bits.function.binary("lshr", bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1), dropped)


def _decode(code: Value, format: _Format) -> Value:
    function, magnitude = code.function, code & (format.sign - 1)
    rebiased = (magnitude << (_MANTISSA_BITS - format.mantissa_bits)) + ((_BIAS - format.bias) << _MANTISSA_BITS)
    subnormal = function.cast(magnitude, F32) * 2.0 ** (1 - format.bias - format.mantissa_bits)
    value = function.select(magnitude < (1 << format.mantissa_bits), subnormal, function.bitcast(rebiased, F32))
    value = function.select(code == format.nan if format.has_one_zero else magnitude > format.largest, math.nan, value)
    if format.largest < format.overflow < format.nan:
        value = function.select(magnitude == format.overflow, math.inf, value)
    return function.bitcast(function.bitcast(value, I32) | (code & format.sign) << (32 - format.bits), F32)


def _encode(wide: Value, format: _Format) -> Value:
    function, magnitude = wide.function, abs(wide)
    rebiased = function.bitcast(magnitude, I32) - ((_BIAS - format.bias) << _MANTISSA_BITS)
    normal = _shortened(rebiased, _MANTISSA_BITS - format.mantissa_bits)
    # The last bit of this number is worth the smallest subnormal, so adding it does the rounding.
    anchor = function.constant(F32, 2.0 ** (_MANTISSA_BITS + 1 - format.bias - format.mantissa_bits))
    subnormal = function.bitcast(magnitude + anchor, I32) - function.bitcast(anchor, I32)
    code = function.select(magnitude < 2.0 ** (1 - format.bias), subnormal, normal)
    code = function.select(wide != wide, format.nan, function.select(code > format.largest, format.overflow, code))
    signed = code | (function.bitcast(wide, I32) >> (32 - format.bits)) & format.sign
    return function.select(code == 0, 0, signed) if format.has_one_zero else signed
