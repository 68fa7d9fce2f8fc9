"""Find in a function's bytecode which globals, closure variables and attributes it reads and assigns."""

from __future__ import annotations

import dis
import enum
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from pliant.core.location import Location

_MUTATORS = frozenset({"add", "append", "appendleft", "clear", "extend", "insert", "update"})
_REFLECTIONS = frozenset({"__dict__", "asdict", "astuple", "attrgetter", "getattr", "globals", "replace", "vars"})
_STORES = frozenset(f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "DEREF", "GLOBAL"))
_VARIABLE_LOADS = frozenset({"LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_GLOBAL"})
_IGNORED = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL"})
# The names that different versions of Python have for one instruction.
_SYNONYMS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SUPER_ATTR": "LOAD_ATTR",
    "IMPORT_FROM": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_CLASSDEREF": "LOAD_DEREF",
}


class Step(NamedTuple):
    """`.key` or `[key]`."""

    is_attribute: bool
    key: Any


class Use(enum.Enum):
    """What code does with a value that it loads."""

    UPDATE = enum.auto()  # it only changes it, as by `+= 1` or `.append(...)`, so that no result depends on it
    LENGTH = enum.auto()  # it only takes its `len`
    ANY = enum.auto()


class Path(NamedTuple):
    """A variable and the constant steps that follow it, such as `config.sizes["hidden"]`."""

    is_global: bool
    name: str
    steps: tuple[Step, ...]
    use: Use  # of the value at the end
    location: Location


class Reads(NamedTuple):
    """What one code object reads. `attributes` has the names read from any object, with the use of each."""

    paths: list[Path]
    attributes: list[tuple[str, Use]]
    strings: list[str]
    imports: list[str]
    # The functions, such as `vars`, with which it can read attributes that it does not name.
    reflections: list[str]
    # The variables and attributes that it assigns or deletes.
    stores: list[str]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the code of every function and class inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _start_of(instruction: dis.Instruction) -> Any:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


class _Instructions:
    def __init__(self, code: CodeType) -> None:
        self.all = [instruction for instruction in dis.get_instructions(code) if instruction.opname not in _IGNORED]
        self.names = [
            "BINARY_SUBSCR"
            if each.opname == "BINARY_OP" and each.argrepr == "[]"
            else _SYNONYMS.get(each.opname, each.opname)
            for each in self.all
        ]

    def are(self, position: int, *names: str) -> bool:
        return tuple(self.names[position : position + len(names)]) == names

    def only_update(self, position: int) -> bool:
        """Whether the instructions from `position` change the value before them and do nothing else with it."""
        if self.are(position, "LOAD_ATTR"):
            return self.all[position].argval in _MUTATORS
        if self.are(position, "LOAD_CONST", "BINARY_OP"):
            is_stored = self.names[position + 2] in ("STORE_GLOBAL", "STORE_DEREF")
            return is_stored and self.all[position + 2].argval == self.all[position - 1].argval
        return self.are(position, "LOAD_CONST", "STORE_SUBSCR")

    def follow(self, position: int) -> tuple[tuple[Step, ...], bool]:
        """The steps that start at `position`, and whether their end is only updated."""
        steps: list[Step] = []
        while not self.only_update(position):
            argument = self.all[position].argval
            is_get = self.are(position, "LOAD_ATTR", "LOAD_CONST") and argument == "get"
            if is_get and (self.are(position + 2, "CALL") or self.are(position + 2, "LOAD_CONST", "CALL")):
                return (*steps, Step(False, self.all[position + 1].argval)), False
            if self.are(position, "COPY", "LOAD_ATTR") and self.is_augmented(position + 1):
                return (*steps, Step(True, self.all[position + 1].argval)), True
            if self.are(position, "LOAD_CONST", "COPY", "COPY", "BINARY_SUBSCR"):
                return (*steps, Step(False, argument)), True
            if self.are(position, "LOAD_ATTR"):
                steps.append(Step(True, argument))
                position += 1
            elif self.are(position, "LOAD_CONST", "BINARY_SUBSCR"):
                steps.append(Step(False, argument))
                position += 2
            else:
                return tuple(steps), False
        return tuple(steps), True

    def measured(self) -> Iterator[int]:
        """For each `len(variable.attribute...)`, the positions of its variable and of its last attribute."""
        for start, each in enumerate(self.all):
            if self.are(start, "LOAD_GLOBAL") and each.argval == "len" and self.names[start + 1] in _VARIABLE_LOADS:
                end = start + 2
                while self.are(end, "LOAD_ATTR"):
                    end += 1
                # The call begins elsewhere if `len` is only a part of what is called, or an argument.
                if self.are(end, "CALL") and _start_of(self.all[end]) == _start_of(each) and self.all[end].arg == 1:
                    yield from (start + 1, end - 1)

    def name_an_attribute(self, position: int) -> bool:
        """Whether the arguments that start at `position` are a variable's path, a constant, and at most one more."""
        position += 1
        while self.are(position, "LOAD_ATTR"):
            position += 1
        rest = self.names[position + 1 : position + 3]
        return self.are(position, "LOAD_CONST") and (
            rest[0] == "CALL" or (rest[0].startswith("LOAD") and rest[1] == "CALL")
        )

    def is_augmented(self, position: int) -> bool:
        """Whether the attribute loaded at `position` is the target of an assignment such as `+=`."""
        return self.are(position - 1, "COPY") and any(
            name == "STORE_ATTR"
            and each.argval == self.all[position].argval
            and each.positions == self.all[position].positions
            for name, each in zip(self.names[position:], self.all[position:])
        )


@functools.lru_cache(maxsize=1024)
def has_except_clause(code: CodeType) -> bool:
    """Whether `code` can catch an exception."""
    instructions = _Instructions(code)
    return "suppress" in code.co_names or any(
        name == "CHECK_EXC_MATCH" or instructions.are(position, "PUSH_EXC_INFO", "POP_TOP")
        for position, name in enumerate(instructions.names)
    )


@functools.lru_cache(maxsize=1024)
def may_look_into_lists(code: CodeType) -> bool:
    """Whether `code` does more with a value than pass it on."""
    if code.co_names == ("_tuple_new",):
        return False  # the generated constructor of a named tuple, such as those in which capture keeps variables
    looks = ("BINARY_S", "CALL", "COMPARE", "CONTAINS", "FORMAT", "GET_", "JUMP_IF", "MATCH", "POP_JUMP", "UNARY_NOT")
    return any(name.startswith((*looks, "LIST_EXTEND", "UNPACK")) for name in _Instructions(code).names)


def is_raise(code: CodeType, offset: int) -> bool:
    """Whether the instruction at `offset` is that of a `raise` or an `assert`."""
    return dis.opname[code.co_code[offset]] == "RAISE_VARARGS"


def tests_type_of_number(code: CodeType) -> bool:
    """Whether `code` may compare the result of `type` with one of Python's types of numbers."""
    names = {path.name for path in reads_of(code, code.co_filename).paths} if "type" in code.co_names else set()
    return "type" in names and not names.isdisjoint({"bool", "complex", "float", "int"})


@functools.lru_cache(maxsize=1024)
def reads_of(code: CodeType, file: str) -> Reads:
    """What `code` may read when it runs. Equal code from another `file` has other locations."""
    instructions = _Instructions(code)
    reads = Reads([], [], [value for value in code.co_consts if isinstance(value, str)], [], [], [])
    measured = set(instructions.measured())
    for position, (name, instruction) in enumerate(zip(instructions.names, instructions.all)):
        use = Use.LENGTH if position in measured else Use.ANY
        is_reflection = name in ("LOAD_GLOBAL", "LOAD_ATTR") and instruction.argval in _REFLECTIONS
        if is_reflection and not (instruction.argval == "getattr" and instructions.name_an_attribute(position + 1)):
            reads.reflections.append(instruction.argval)
        if name == "LOAD_GLOBAL" or (name == "LOAD_DEREF" and instruction.argval in code.co_freevars):
            line = (instruction.positions and instruction.positions.lineno) or code.co_firstlineno
            steps, is_only_updated = instructions.follow(position + 1)
            use = Use.UPDATE if is_only_updated else use
            reads.paths.append(Path(name == "LOAD_GLOBAL", instruction.argval, steps, use, Location(file, line)))
        elif name == "LOAD_ATTR":
            is_only_updated = instructions.is_augmented(position) or instructions.only_update(position + 1)
            reads.attributes.append((instruction.argval, Use.UPDATE if is_only_updated else use))
        elif name == "IMPORT_NAME":
            reads.imports.append(instruction.argval)
        elif name in _STORES:
            reads.stores.append(instruction.argval)
    return reads
