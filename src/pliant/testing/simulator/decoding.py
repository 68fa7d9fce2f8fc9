"""What the rules of instructions are written with: tables of rules, modifiers that must all be understood, operands."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from pliant.testing.simulator.faults import Fault
from pliant.testing.simulator.syntax import TYPES, UNSIGNED, Statement, literal
from pliant.testing.simulator.threads import CARRY, SPECIAL_REGISTERS, STAMP, Group, Step

Reader = Callable[[Group], np.ndarray]
Writer = Callable[[Group, np.ndarray], None]
_Rule = TypeVar("_Rule")

PRED, U16, U32, U64, S32, F32, F64 = (TYPES[name] for name in ("pred", "u16", "u32", "u64", "s32", "f32", "f64"))
_ADDRESS = re.compile(r"\[([^+]+?)(?:\+(-?\w+))?\]")
_literal = functools.lru_cache(4096)(literal)


class Mnemonic:
    """An opcode and its modifiers. A rule takes those that it implements, and any that is left is refused."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.opcode, *self._modifiers = text.split(".")

    def take(self, *choices: str) -> str:
        """Remove and return the first modifier that is one of `choices`, or return ""."""
        for modifier in self._modifiers:
            if modifier in choices:
                self._modifiers.remove(modifier)
                return modifier
        return ""

    def need(self, *choices: str) -> str:
        """As `take`, but there must be one."""
        return self.take(*choices) or self.refuse()

    def finish(self) -> None:
        """Refuse the instruction if its rule has not taken every modifier."""
        if self._modifiers:
            self.refuse()

    def refuse(self) -> str:
        """Raise."""
        raise Fault("unsupported", f"the instruction `{self.text}` has no rule")


class Operation(NamedTuple):
    """An instruction whose one result, of type `result`, is a function of operands of the types `sources`."""

    function: Callable[..., np.ndarray]
    result: np.dtype
    sources: tuple[np.dtype, ...]


class Scope:
    """The names of a kernel. It notes which registers the current basic block reads before it sets, and sets."""

    def __init__(self, addresses: dict[str, int]) -> None:
        self.addresses = addresses
        self.inputs: set[str] = set()
        self.outputs: set[str] = set()
        self._widths: dict[str, np.dtype] = dict.fromkeys(SPECIAL_REGISTERS, U32) | {CARRY: PRED, STAMP: U64}

    def declare(self, text: str) -> None:
        """Read what follows `.reg`."""
        kind, names = text.split(None, 1)
        if kind[1:] not in TYPES:
            raise Fault("unsupported", f"registers of type {kind}")
        dtype = PRED if kind == ".pred" else UNSIGNED[TYPES[kind[1:]].itemsize]
        for name in "".join(names.split()).split(","):
            prefix, _, count = name.removesuffix(">").partition("<")
            self._widths |= dict.fromkeys([f"{prefix}{i}" for i in range(int(count))] if count else [name], dtype)

    def width(self, name: str) -> np.dtype:
        """The unsigned type as wide as a register."""
        if name not in self._widths:
            raise Fault("unsupported", f"`{name}` is no register")
        return self._widths[name]

    def reader(self, operand: str, dtype: np.dtype) -> Reader:
        """What gives an operand's value. A register that is too wide gives its low bits."""
        width = self._widths.get(operand)
        if width is None:
            if operand.startswith("!"):
                positive = self.reader(operand[1:], dtype)
                return lambda group: ~positive(group)
            constant = _literal(str(self.addresses.get(operand, operand)), dtype)
            return lambda group: constant
        if operand not in self.outputs:
            self.inputs.add(operand)
        if width.itemsize < dtype.itemsize or (width is PRED) != (dtype is PRED):
            raise Fault("unsupported", f"the register {operand} cannot hold a {dtype}")
        if width.itemsize > dtype.itemsize:
            return lambda group: group[operand].view(width).astype(UNSIGNED[dtype.itemsize]).view(dtype)

        def read(group: Group) -> np.ndarray:
            value = group[operand]
            if value.dtype is not dtype:
                # The next reader most likely wants this type too.
                value = group[operand] = value.view(dtype)
            return value

        return read

    def writer(self, operand: str, dtype: np.dtype) -> Writer:
        """What sets a register. One that is too wide gets the value extended, by its sign if it has one."""
        if operand == "_":
            return lambda group, value: None
        width = self.width(operand)
        self.outputs.add(operand)
        if width.itemsize < dtype.itemsize or (width is PRED) != (dtype is PRED):
            raise Fault("unsupported", f"the register {operand} cannot hold a {dtype}")
        if width.itemsize > dtype.itemsize:
            bits = dtype if dtype.kind == "i" else UNSIGNED[dtype.itemsize]
            return lambda group, value: group.__setitem__(operand, value.view(bits).astype(width))
        return lambda group, value: group.__setitem__(operand, value)

    def address(self, operand: str) -> Reader:
        """What gives the value of `[base+offset]`, in 64 bits."""
        base, offset = split_address(operand)
        width = self._widths.get(base, U64)
        read, added = self.reader(base, width), _literal(str(offset), width)
        if width is not U64:
            return lambda group: (read(group) + added).astype(U64)
        return (lambda group: read(group) + added) if offset else read


def split_address(operand: str) -> tuple[str, int]:
    """The base and the offset of `[base+offset]`."""
    match = _ADDRESS.fullmatch(operand)
    if match is None:
        raise Fault("unsupported", f"`{operand}` is no address")
    return match[1], int(match[2] or "0", 0)


def elements(operand: str) -> list[str]:
    """The parts of `{a,b}`. Any other operand is its own one part."""
    return operand.strip("{}").split(",")


OperationRule = Callable[[Mnemonic], Operation]
StepRule = Callable[[Mnemonic, list[str], Scope], Step]
_OPERATIONS: dict[str, OperationRule] = {}
_STEPS: dict[str, StepRule] = {}


def _registrar(table: dict[str, _Rule], opcodes: tuple[str, ...]) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        table.update(dict.fromkeys(opcodes, rule))
        return rule

    return register


def operation(*opcodes: str) -> Callable[[OperationRule], OperationRule]:
    """Make a function the rule of instructions that only compute one register from others."""
    return _registrar(_OPERATIONS, opcodes)


def instruction(*opcodes: str) -> Callable[[StepRule], StepRule]:
    """Make a function the rule of any other instructions. An opcode may include its first modifier, as `add.cc`."""
    return _registrar(_STEPS, opcodes)


@functools.cache
def _meaning(text: str) -> Operation | StepRule:
    mnemonic = Mnemonic(text)
    for key in (".".join(text.split(".")[:2]), mnemonic.opcode):
        if key in _STEPS:
            return _STEPS[key]
    if mnemonic.opcode not in _OPERATIONS:
        mnemonic.refuse()
    found = _OPERATIONS[mnemonic.opcode](mnemonic)
    mnemonic.finish()
    return found


def decode(statement: Statement, scope: Scope) -> Step:
    """The step that carries out an instruction."""
    meaning = _meaning(statement.mnemonic)
    if not isinstance(meaning, Operation):
        mnemonic = Mnemonic(statement.mnemonic)
        step = meaning(mnemonic, statement.operands, scope)
        mnemonic.finish()
        return step
    function, (target, *operands) = meaning.function, statement.operands
    if len(operands) != len(meaning.sources):
        raise Fault("unsupported", f"`{statement}` should have {len(meaning.sources) + 1} operands")
    readers = [scope.reader(operand, dtype) for operand, dtype in zip(operands, meaning.sources)]
    write = scope.writer(target, meaning.result)
    # Nearly all time goes to these, so they are spelled out.
    if len(readers) == 2:
        first, second = readers
        return lambda group: write(group, function(first(group), second(group)))
    if len(readers) == 3:
        first, second, third = readers
        return lambda group: write(group, function(first(group), second(group), third(group)))
    return lambda group: write(group, function(*[read(group) for read in readers]))
