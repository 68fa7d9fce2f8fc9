"""Run a function as Python: with each of its callees compiled, or to find out how a call fails."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import bytecode
from bytecode import BinaryOp, Instr

from pliant.capture.origins import FOLLOWED, origin_of
from pliant.core.location import is_internal
from pliant.core.tensor import Tensor

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_IS_CALLABLE_FIRST = sys.version_info >= (3, 13)


class Redirection:
    """Copies of functions that ask `choose` what to call in place of each thing that they call.

    They are ordinary bytecode, so a traceback, a warning or a debugger sees the user's own frames.
    """

    def __init__(self, choose: Callable[[Any], object]) -> None:
        self._choose = choose
        self._codes: weakref.WeakKeyDictionary[types.CodeType, dict[str, types.CodeType]] = weakref.WeakKeyDictionary()

    def __matmul__(self, callee: object) -> object:
        # An operator is the one way to reach this that is the same in each version's bytecode.
        return self._choose(callee)

    def of(self, function: Any) -> Callable[..., Any]:
        """The copy of a function, a method or a callable object."""
        if type(function) is types.MethodType:
            return types.MethodType(self.of(function.__func__), function.__self__)
        if type(function) is functools.partial:
            return functools.partial(self.of(function.func), *function.args, **function.keywords)
        if type(function) is not types.FunctionType:
            method = next((vars(kind)["__call__"] for kind in type(function).__mro__ if "__call__" in vars(kind)), None)
            return types.MethodType(self.of(method), function) if type(method) is types.FunctionType else function
        if not getattr(function, "is_recursive", True):
            return self.of(function.__wrapped__)  # type: ignore[attr-defined]
        if origin_of(function) not in FOLLOWED or _holds(function.__code__, self):
            return function
        code = self._code(function.__code__)
        copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def _code(self, code: types.CodeType) -> types.CodeType:
        # Equal code objects may come from different files.
        by_file = self._codes.setdefault(code, {})
        if code.co_filename not in by_file:
            instructions = bytecode.Bytecode.from_code(code)
            instructions[:] = list(self._redirected(list(instructions)))
            by_file[code.co_filename] = instructions.to_code()
        return by_file[code.co_filename]

    def _redirected(self, entries: Sequence[object]) -> Iterator[object]:
        waiting: list[Instr] = []
        previous = ""
        for entry in entries:
            if not isinstance(entry, Instr):
                yield entry
                continue
            name = entry.name
            argument: Any = entry.arg
            new: Callable[..., Instr] = functools.partial(Instr, location=entry.location)
            if name in ("KW_NAMES", "PRECALL"):
                waiting.append(entry)
                continue
            if name == "LOAD_METHOD" or (name == "LOAD_ATTR" and isinstance(argument, tuple) and argument[0]):
                # A method has to be one object, to be replaced.
                yield new("LOAD_ATTR", argument if name == "LOAD_METHOD" else (False, argument[1]))
                yield from _with_empty_slot(new)
            elif name == "LOAD_SUPER_ATTR" and argument[0]:
                yield new(name, (False, *argument[1:]))
                yield from _with_empty_slot(new)
            elif name == "LOAD_CONST" and type(argument) is types.CodeType and argument.co_name.endswith("comp>"):
                yield new(name, self._code(argument))
            else:
                # Before 3.13, the function that a decorator gets is where a callable would be.
                is_decorator = not _IS_CALLABLE_FIRST and argument == 0 and previous in ("MAKE_FUNCTION", "CALL")
                if name in _CALLS and not (name == "CALL" and is_decorator):
                    swap = [new("SWAP", depth)] if (depth := _depth_of_callable(entry)) > 1 else []
                    asked = [new("LOAD_CONST", self), new("SWAP", 2), new("BINARY_OP", BinaryOp.MATRIX_MULTIPLY)]
                    yield from (*swap, *asked, *(each.copy() for each in swap))
                yield from (*waiting, entry)
                waiting.clear()
            previous = name


def _holds(code: types.CodeType, redirection: Redirection) -> bool:
    return any(each is redirection for each in code.co_consts)


def _with_empty_slot(new: Callable[..., Instr]) -> list[Instr]:
    return [new("PUSH_NULL")] if _IS_CALLABLE_FIRST else [new("PUSH_NULL"), new("SWAP", 2)]


def _depth_of_callable(call: Any) -> int:
    if call.name == "CALL_FUNCTION_EX":
        count = 2 if sys.version_info >= (3, 14) else 1 + (call.arg & 1)
    else:
        count = call.arg + (call.name == "CALL_KW")
    return count + 1 + _IS_CALLABLE_FIRST


def run_to_failure(call: Callable[[], object], written: Sequence[Tensor], tracked: Sequence[Tensor]) -> object:
    """Make a call that is expected to raise. If it does, the tensors that its program would change are as before."""
    saved = [(x, x._data, x._data.copy(), x._storage.version, x._node, x._output_index) for x in written]
    gradients = [(tensor, tensor._grad) for tensor in tracked]
    try:
        return call()
    except BaseException as error:
        for tensor, array, elements, version, node, position in saved:
            if array.flags.writeable:
                array[...] = elements
            tensor._data, tensor._node, tensor._output_index, tensor._storage.version = array, node, position, version
            tensor._storage.writes += 1
        last = error.__traceback__
        while last is not None and last.tb_next is not None:
            last = last.tb_next
        # `zero_grad()` before the user's own `raise` is one of the statements that happen.
        is_users = last is not None and not is_internal(last.tb_frame.f_code.co_filename)
        for tensor, gradient in gradients:
            tensor._grad = None if is_users and tensor._grad is None else gradient
        raise
