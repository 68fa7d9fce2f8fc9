"""Translate the bytecode of Python 3.11 to 3.14 into one small set of instructions.

The stack keeps the layout that it has in CPython, since the table of exception handlers gives depths. Most opcodes
become `apply`, a call of the built-in function that does the same, so that each operation is modelled once.
"""

from __future__ import annotations

import builtins
import dis
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from pliant.capture.models import prelude
from pliant.capture.structures import MISSING

_VERSION = sys.version_info[:2]

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow"}
_ARITHMETIC |= {"@": "matmul", "<<": "lshift", ">>": "rshift", "&": "and", "|": "or", "^": "xor"}
_OPERATORS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge", "[]": "getitem"} | _ARITHMETIC
_OPERATORS |= {f"{symbol}=": f"i{name}" for symbol, name in _ARITHMETIC.items()}
_CONVERSIONS = (None, str, repr, ascii)


class Handler(NamedTuple):
    """Where an exception goes, and how much of the stack it leaves."""

    target: int
    depth: int
    pushes_offset: bool


class Instruction(NamedTuple):
    """One step. That of a jump has the position of its target as its argument."""

    operation: str
    argument: Any
    line: int
    handler: Handler | None


Step = tuple[str, Any]
JUMPS = frozenset({"jump", "jump_if_true", "jump_if_false", "next_item", "send"})
_POP, _NULL, _NONE = ("pop", None), ("constant", MISSING), ("constant", None)
# Brings the third value from the top to the top.
_ROLL = [("swap", 2), ("swap", 3)]


def _apply(function: Callable[..., object], count: int) -> Step:
    return "apply", (function, count)


def _as_method(steps: list[Step]) -> list[Step]:
    """Load a callable, beside the empty slot that CPython has there for one that needs no `self`."""
    return [*steps, _NULL] if _VERSION >= (3, 13) else [*steps, _NULL, ("swap", 2)]


_SIMPLE: dict[str, list[Step]] = {
    **{name: [] for name in ("NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "COPY_FREE_VARS", "NOT_TAKEN")},
    "POP_TOP": [_POP],
    "POP_ITER": [_POP],
    "END_FOR": [_POP, _POP] if _VERSION == (3, 12) else [_POP],
    "END_SEND": [("swap", 2), _POP],
    "PUSH_NULL": [_NULL],
    "RETURN_GENERATOR": [_NONE],
    "RETURN_VALUE": [("leave", None)],
    "YIELD_VALUE": [("suspend", None)],
    "UNARY_POSITIVE": [_apply(operator.pos, 1)],
    "UNARY_NEGATIVE": [_apply(operator.neg, 1)],
    "UNARY_INVERT": [_apply(operator.invert, 1)],
    "UNARY_NOT": [_apply(operator.not_, 1)],
    "TO_BOOL": [_apply(operator.truth, 1)],
    "BINARY_SUBSCR": [_apply(operator.getitem, 2)],
    "BINARY_SLICE": [_apply(slice, 2), _apply(operator.getitem, 2)],
    "STORE_SUBSCR": [*_ROLL, _apply(operator.setitem, 3), _POP],
    "DELETE_SUBSCR": [_apply(operator.delitem, 2), _POP],
    "GET_ITER": [_apply(iter, 1)],
    "GET_YIELD_FROM_ITER": [_apply(iter, 1)],
    "GET_LEN": [("copy", 1), _apply(len, 1)],
    "LIST_TO_TUPLE": [_apply(tuple, 1)],
    "FORMAT_SIMPLE": [_apply(format, 1)],
    "FORMAT_WITH_SPEC": [_apply(format, 2)],
    "LOAD_ASSERTION_ERROR": [("constant", AssertionError)],
    "LOAD_BUILD_CLASS": [("constant", builtins.__build_class__)],
    "LOAD_LOCALS": [("load_namespace", None)],
    "SETUP_ANNOTATIONS": [("build_dict", 0), ("store_name", "__annotations__")],
    "BEFORE_WITH": [("copy", 1), ("special", "__exit__"), ("swap", 2), ("special", "__enter__"), _NULL, ("call", 0)],
    "WITH_EXCEPT_START": [("exit_with_error", 5 if _VERSION >= (3, 14) else 4)],
    "PUSH_EXC_INFO": [("begin_handling", None)],
    "POP_EXCEPT": [("end_handling", None)],
    "CHECK_EXC_MATCH": [("copy", 2), ("swap", 2), _apply(isinstance, 2)],
    "RERAISE": [("throw", 1)],
    "MATCH_MAPPING": [("copy", 1), _apply(prelude.is_mapping, 1)],
    "MATCH_SEQUENCE": [("copy", 1), _apply(prelude.is_sequence, 1)],
    "MATCH_KEYS": [("copy", 2), ("copy", 2), _apply(prelude.match_keys, 2)],
}
_SIMPLE["STORE_SLICE"] = [_apply(slice, 2), *_SIMPLE["STORE_SUBSCR"]]

# Those that keep their numeric argument, and those that keep the name which it stands for.
_NUMBERED = {
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_CLOSURE"), "load_local"),
    **{"STORE_FAST": "store_local", "DELETE_FAST": "delete_local", "LOAD_FAST_AND_CLEAR": "take_local"},
    **{"MAKE_CELL": "make_cell", "LOAD_DEREF": "load_cell", "STORE_DEREF": "store_cell", "DELETE_DEREF": "delete_cell"},
    **{"COPY": "copy", "SWAP": "swap", "CALL": "call", "RAISE_VARARGS": "throw", "UNPACK_SEQUENCE": "unpack"},
    **{"BUILD_TUPLE": "build_tuple", "BUILD_LIST": "build_list", "BUILD_MAP": "build_dict"},
    **{"LOAD_FROM_DICT_OR_DEREF": "load_class_cell", "SET_FUNCTION_ATTRIBUTE": "set_function_part"},
}
_NAMED = {
    **{"LOAD_CONST": "constant", "LOAD_SMALL_INT": "constant", "STORE_GLOBAL": "store_global"},
    **{"LOAD_NAME": "load_name", "STORE_NAME": "store_name", "IMPORT_NAME": "import_module"},
}
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("load_local", "load_local"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("load_local", "load_local"),
    "STORE_FAST_LOAD_FAST": ("store_local", "load_local"),
    "STORE_FAST_STORE_FAST": ("store_local", "store_local"),
}
# Those that add to the container that a display or a comprehension is building.
_ADDING: dict[str, tuple[Callable[..., object], int]] = {
    **{"LIST_APPEND": (list.append, 1), "LIST_EXTEND": (list.extend, 1), "SET_ADD": (set.add, 1)},
    **{"SET_UPDATE": (set.update, 1), "MAP_ADD": (operator.setitem, 2), "DICT_UPDATE": (prelude.spread, 1)},
    "DICT_MERGE": (prelude.merge_keywords, 1),
}


def _translate(native: dis.Instruction, code: types.CodeType) -> list[Step]:
    name, number, value = native.opname, native.arg or 0, native.argval
    if name in _SIMPLE:
        return _SIMPLE[name]
    if name in _NUMBERED:
        return [(_NUMBERED[name], number)]
    if name in _NAMED:
        return [(_NAMED[name], value)]
    if name in _PAIRS:
        return list(zip(_PAIRS[name], divmod(number, 16)))
    if name in _ADDING:
        return [("add_to", (*_ADDING[name], number))]
    if name.startswith("POP_JUMP"):
        test = [_NONE, _apply(operator.is_, 2)] if name.endswith("NONE") else []
        return [*test, ("jump_if_false" if name.endswith(("FALSE", "NOT_NONE")) else "jump_if_true", value)]
    attribute = [("constant", value), _apply(getattr, 2)]
    match name:
        case "JUMP_FORWARD" | "JUMP_BACKWARD" | "JUMP_BACKWARD_NO_INTERRUPT":
            return [("jump", value)]
        case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
            return [("copy", 1), ("jump_if_true" if "TRUE" in name else "jump_if_false", value), _POP]
        case "FOR_ITER" | "SEND":
            return [("next_item" if name == "FOR_ITER" else "send", value)]
        case "RETURN_CONST":
            return [("constant", value), ("leave", None)]
        case "BINARY_OP" | "COMPARE_OP":
            symbol = native.argrepr if name == "BINARY_OP" else value
            to_bool = _SIMPLE["TO_BOOL"] if native.argrepr.startswith("bool(") else []
            return [_apply(getattr(operator, f"__{_OPERATORS[symbol]}__"), 2), *to_bool]
        case "IS_OP":
            return [_apply(operator.is_not if number else operator.is_, 2)]
        case "CONTAINS_OP":
            return [("swap", 2), _apply(operator.contains, 2), *(_SIMPLE["UNARY_NOT"] if number else ())]
        case "LOAD_GLOBAL":
            return _as_method([("load_global", value)]) if number & 1 else [("load_global", value)]
        case "DELETE_GLOBAL":
            return [("load_global", value), _POP, _NULL, ("store_global", value)]
        case "LOAD_CLASSDEREF":
            return [("load_namespace", None), ("load_class_cell", number)]
        case "LOAD_ATTR" | "LOAD_METHOD":
            return _as_method(attribute) if name == "LOAD_METHOD" or (_VERSION >= (3, 12) and number & 1) else attribute
        case "LOAD_SUPER_ATTR":
            steps = [_apply(operator.call, 3), *attribute]
            return _as_method(steps) if number & 1 else steps
        case "LOAD_SPECIAL" if number < 2:
            return _as_method([("special", ("__enter__", "__exit__")[number])])
        case "STORE_ATTR":
            return [("constant", value), *_ROLL, _apply(setattr, 3), _POP]
        case "DELETE_ATTR":
            return [("constant", value), _apply(delattr, 2), _POP]
        case "IMPORT_FROM":
            return [("copy", 1), ("constant", value), _apply(prelude.import_from, 2)]
        case "LOAD_COMMON_CONSTANT":
            # The others choose between `any(generator)` and a copy of it as a loop, and both mean the same.
            return [("constant", (AssertionError, NotImplementedError)[number] if number < 2 else MISSING)]
        case "KW_NAMES":
            return [("constant", code.co_consts[number]), ("name_keywords", None)]
        case "CALL_KW":
            return [("name_keywords", None), ("call", number)]
        case "CALL_FUNCTION_EX":
            return [*([] if _VERSION >= (3, 14) or number & 1 else [_NULL]), ("call_spread", None)]
        case "MAKE_FUNCTION":
            return [("make_function", None), *(("set_function_part", part) for part in (8, 4, 2, 1) if number & part)]
        case "BUILD_SLICE":
            return [_apply(slice, number)]
        case "BUILD_SET":
            return [("build_tuple", number), _apply(set, 1)]
        case "BUILD_STRING":
            return [("build_tuple", number), ("constant", ""), ("swap", 2), _apply(str.join, 2)]
        case "BUILD_CONST_KEY_MAP":
            return [("build_keyed_dict", number)]
        case "CONVERT_VALUE":
            return [_apply(_CONVERSIONS[number], 1)]  # type: ignore[arg-type]
        case "FORMAT_VALUE":
            convert = [_apply(conversion, 1)] if (conversion := _CONVERSIONS[number & 3]) else []
            return (
                [("swap", 2), *convert, ("swap", 2), _apply(format, 2)] if number & 4 else [*convert, _apply(format, 1)]
            )
        case "UNPACK_EX":
            return [("unpack_starred", (number & 255, number >> 8))]
        case "MATCH_CLASS":
            return [("constant", number), _apply(prelude.match_class, 4)]
        case "CALL_INTRINSIC_1" if native.argrepr.removeprefix("INTRINSIC_") in _SIMPLE:
            return _SIMPLE[native.argrepr.removeprefix("INTRINSIC_")]
        case "CALL_INTRINSIC_1" if native.argrepr == "INTRINSIC_STOPITERATION_ERROR":
            return []
    return [("refuse", name)]


def _exhaustion(operation: str) -> list[Step]:
    """What is left to do to the stack when an iterator has ended. It is still there, under the result for `send`."""
    if _VERSION >= (3, 12):
        return [_NONE] if operation == "next_item" else []
    return [_POP] if operation == "next_item" else _SIMPLE["END_SEND"]


def decode(code: types.CodeType) -> list[Instruction]:
    """The instructions of a function."""
    bytecode = dis.Bytecode(code)
    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    positions: dict[int, int] = {}
    steps: list[tuple[str, Any, int, Any]] = []
    line = code.co_firstlineno
    for native in bytecode:
        positions[native.offset] = len(steps)
        line = (native.positions and native.positions.lineno) or line
        entry = next((each for each in entries if each.start <= native.offset < each.end), None)
        steps += [(*step, line, entry) for step in _translate(native, code)]

    instructions: list[Instruction] = []
    endings: list[Instruction] = []
    for operation, argument, line, entry in steps:
        handler = entry and Handler(positions[entry.target], entry.depth, entry.lasti)
        argument = positions[argument] if operation in JUMPS else argument
        if operation in ("next_item", "send"):
            ending = [*_exhaustion(operation), ("jump", argument)]
            argument = len(steps) + len(endings)
            endings += [Instruction(*step, line, handler) for step in ending]
        instructions.append(Instruction(operation, argument, line, handler))
    # Where a frame goes on after a captured loop that may have returned.
    return [*instructions, *endings, Instruction("load_local", -1, line, None), Instruction("leave", None, line, None)]
