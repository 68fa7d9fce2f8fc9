"""Make the rewritten version of a function. It shares the original's globals, closure cells and defaults."""

from __future__ import annotations

import ast
import functools
import importlib
import types
import weakref
from typing import Any

from pliant.capture.bytecode import nested_code
from pliant.capture.rewriting.jumps import can_lower
from pliant.capture.rewriting.source import Definition, compile_like, find_definition
from pliant.capture.rewriting.syntax import RUNTIME, assign, define, parameters_of, placed, signature
from pliant.capture.rewriting.transform import transform
from pliant.capture.user_code import is_users_function

_NAME = "<function>"

# Equal code objects may come from different files, so the file is part of the key.
_cache: weakref.WeakKeyDictionary[types.CodeType, dict[str, types.CodeType | None]] = weakref.WeakKeyDictionary()


def rewritten(function: Any) -> Any:
    """The version of a callable that captures control flow, or `None` if it is not the user's or has no source."""
    if isinstance(function, types.FunctionType):
        return _rewritten_function(function) if is_users_function(function) else _rewrapped(function)
    if isinstance(function, functools.partial):
        inner = rewritten(function.func)
        return inner and functools.partial(inner, *function.args, **function.keywords)
    if isinstance(function, types.MethodType):
        inner, receiver = rewritten(function.__func__), function.__self__
    else:
        method = next((vars(kind)["__call__"] for kind in type(function).__mro__ if "__call__" in vars(kind)), None)
        inner, receiver = rewritten(method) if isinstance(method, types.FunctionType) else None, function
    return inner and types.MethodType(inner, receiver)


def _like(function: types.FunctionType, code: types.CodeType, cells: dict[str, types.CellType]) -> types.FunctionType:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ())) | cells
    closure = tuple(cells[name] for name in code.co_freevars)
    result = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _rewrapped(wrapper: types.FunctionType) -> types.FunctionType | None:
    """A library's decorator, such as `no_grad`, around the rewritten version of what it decorates."""
    wrapped = getattr(wrapper, "__wrapped__", None)
    if wrapped is None or (inner := rewritten(wrapped)) is None:
        return None
    cells = zip(wrapper.__code__.co_freevars, wrapper.__closure__ or ())
    replaced = {name: types.CellType(inner) for name, cell in cells if cell.cell_contents is wrapped}
    return _like(wrapper, wrapper.__code__, replaced) if replaced else None


def _rewritten_function(function: types.FunctionType) -> types.FunctionType | None:
    code = function.__code__
    if RUNTIME in code.co_freevars:
        return function
    by_file = _cache.setdefault(code, {})
    if code.co_filename not in by_file:
        definition = find_definition(code, function.__globals__)
        by_file[code.co_filename] = definition and _compile(definition, code)
    new_code = by_file[code.co_filename]
    # The runtime calls back into this module, so it cannot be imported at the top.
    return new_code and _like(
        function, new_code, {RUNTIME: types.CellType(importlib.import_module(f"{__package__}.runtime"))}
    )


def _compile(definition: Definition, code: types.CodeType) -> types.CodeType | None:
    node = definition.node
    body = node.body if isinstance(node, ast.FunctionDef) else [placed(ast.Return(node.body), node.body)]
    if not can_lower(body):  # type: ignore[arg-type]
        return None
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    for parameter in parameters_of(node):
        parameter.annotation = None
    function = placed(define(_NAME, node.args, body), node)  # type: ignore[arg-type]
    transform(function, has_class="__class__" in code.co_freevars)

    # The function is compiled inside another that has the same variables, so that it expects the same cells.
    outer: ast.stmt = function
    if definition.class_name is not None:
        # Mangling ignores leading underscores, and with them this class hides no name that the function uses.
        outer = ast.parse(f"class ________{definition.class_name}: pass").body[0]
        outer.body = [function]  # type: ignore[attr-defined]
    variables = assign([RUNTIME, *code.co_freevars], ast.Constant(None))
    module = ast.Module([placed(define("<outer>", signature(), [variables, outer]), node)], [])
    result = next(inner for inner in nested_code(compile_like(module, code)) if inner.co_name == _NAME)
    return result.replace(co_name=code.co_name, co_qualname=code.co_qualname)
