"""Find the syntax tree that a function was compiled from."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from pliant.capture.bytecode import nested_code


class Definition(NamedTuple):
    """The source of a function."""

    node: ast.FunctionDef | ast.Lambda
    class_name: str | None  # the class around it, by which its private names are mangled


def compile_like(tree: ast.Module, code: CodeType) -> CodeType:
    """Compile `tree` for the file and under the future imports of `code`."""
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user has seen them already
        return compile(tree, code.co_filename, "exec", flags, dont_inherit=True)


def find_definition(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    """A private copy of the source of `code`, or `None` if it is missing or has been edited since."""
    # Notebooks register their cells with `linecache`, as they must for tracebacks.
    module = _parse("".join(linecache.getlines(code.co_filename, namespace)))
    for statement in module.body if module else ():
        if _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            found = [definition for definition in _definitions(statement, None) if _is_at(definition.node, code)]
            if found and module and _is_current(code, module, statement):
                return copy.deepcopy(found[-1])
    return None


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module | None:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)
    return None


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _definitions(node: ast.AST, class_name: str | None) -> Iterator[Definition]:
    """Every function in `node`, outer ones first."""
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        yield Definition(node, class_name)
    for child in ast.iter_child_nodes(node):
        yield from _definitions(child, node.name if isinstance(node, ast.ClassDef) else class_name)


def _is_at(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    if _first_line(node) != code.co_firstlineno or getattr(node, "name", "<lambda>") != code.co_name:
        return False
    if isinstance(node, ast.FunctionDef):
        return True
    # Lambdas may share a line, so the instructions must lie within this one's body.
    body = node.body
    spans: list[Any] = [((line, start), (last, end)) for line, last, start, end in code.co_positions() if end]
    return bool(spans) and all(
        (body.lineno, body.col_offset) <= start and end <= (body.end_lineno, body.end_col_offset)
        for start, end in spans
    )


def _is_current(code: CodeType, module: ast.Module, statement: ast.stmt) -> bool:
    """Whether the source compiles to `code`: on its own as in a notebook, or together with the rest of its file."""
    if any("@pytest_ar" in inner.co_names for inner in nested_code(code)):
        return True  # pytest compiles its own version of `assert`
    for tree in (ast.Module([statement], []), module):
        with contextlib.suppress(SyntaxError):
            if code in nested_code(compile_like(tree, code)):
                return True
    return False
