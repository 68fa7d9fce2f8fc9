"""The rules of moves and conversions."""

from __future__ import annotations

import numpy as np

from pliant.testing.simulator.arithmetic import BITS, FLOATS, INTEGERS, Function, flushed
from pliant.testing.simulator.decoding import (
    F32,
    F64,
    U16,
    U32,
    Mnemonic,
    Operation,
    Scope,
    elements,
    instruction,
    operation,
)
from pliant.testing.simulator.syntax import TYPES, UNSIGNED
from pliant.testing.simulator.threads import Group, Step

_NUMBERS = (*INTEGERS, "s8", "u8", *FLOATS)
_TO_WHOLE: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@instruction("mov")
def _move(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    """A vector on either side holds the parts of the other side, the lowest first."""
    dtype = TYPES[mnemonic.need("pred", *BITS, *INTEGERS, "f32", "f64")]
    targets, sources = map(elements, operands)
    if len(targets) == len(sources) == 1:
        read, write = scope.reader(sources[0], dtype), scope.writer(targets[0], dtype)
        return lambda group: write(group, read(group))
    whole, part = UNSIGNED[dtype.itemsize], UNSIGNED[dtype.itemsize // max(len(targets), len(sources))]
    readers = [scope.reader(source, whole if len(sources) == 1 else part) for source in sources]
    writers = [scope.writer(target, whole if len(targets) == 1 else part) for target in targets]

    def unpack(group: Group) -> None:
        value = readers[0](group)
        for place, write in enumerate(writers):
            write(group, (value >> 8 * part.itemsize * place).astype(part))

    def pack(group: Group) -> None:
        value = readers[0](group).astype(whole)
        for place, read in enumerate(readers[1:], 1):
            value = value | read(group).astype(whole) << 8 * part.itemsize * place
        writers[0](group, value)

    return unpack if len(sources) == 1 else pack


@operation("cvta")
def _convert_address(mnemonic: Mnemonic) -> Operation:
    """No two spaces overlap here, so a generic address is the address itself."""
    mnemonic.take("to")
    mnemonic.need("global", "shared", "local", "const", "param")
    dtype = TYPES[mnemonic.need("u32", "u64")]
    return Operation(lambda address: address, dtype, (dtype,))


def _saturated(whole: np.ndarray, source: np.dtype, target: np.dtype) -> np.ndarray:
    limits = np.iinfo(target)
    result = np.where(whole >= float(limits.max), limits.max, np.maximum(whole, float(limits.min)).astype(target))
    for_nan = 1 << limits.bits - 1 if source is F64 or limits.bits == 64 else 0
    return np.where(whole != whole, np.array(for_nan, UNSIGNED[target.itemsize]).view(target), result)


@operation("cvt")
def _convert(mnemonic: Mnemonic) -> Operation:
    name = mnemonic.need(*_NUMBERS, "f16x2", "bf16x2", "tf32")
    source_name = mnemonic.need(*_NUMBERS)
    source = TYPES[source_name]
    if name == "tf32":
        mnemonic.need("rna")
        return Operation(_to_tensor_float, U32, (F32,))
    target = TYPES[name.removesuffix("x2")]
    function: Function
    if name.endswith("x2"):
        mnemonic.need("rn")

        def pair(high: np.ndarray, low: np.ndarray) -> np.ndarray:
            return high.astype(target).view(U16).astype(U32) << 16 | low.astype(target).view(U16)

        return Operation(pair, U32, (source, source))
    if source_name in FLOATS and name not in FLOATS:
        to_whole = _TO_WHOLE[mnemonic.need(*_TO_WHOLE)]
        mnemonic.take("sat")
        function = lambda value: _saturated(to_whole(value.astype(F64)), source, target)  # noqa: E731
    elif source_name in FLOATS and (rounding := mnemonic.take(*_TO_WHOLE)):
        function = lambda value: _TO_WHOLE[rounding](value).astype(target)  # noqa: E731
    else:
        if name in FLOATS:
            mnemonic.take("rn")
        function = lambda value: value.astype(target)  # noqa: E731
    if F32 in (source, target) and mnemonic.take("ftz"):
        exact = function
        if source is F32:
            return Operation(lambda value: exact(flushed(value)), target, (source,))
        return Operation(lambda value: flushed(exact(value)), target, (source,))
    return Operation(function, target, (source,))


def _to_tensor_float(value: np.ndarray) -> np.ndarray:
    """Round to 10 bits of fraction, ties away from zero."""
    return np.where(value != value, 0x7FFF_FFFF, value.view(U32) + 0x1000) & np.uint32(0xFFFF_E000)
