"""Questions about the names and jumps in a syntax tree, and small pieces to build one from."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

# Names that rewriting adds are in angle brackets, so no name of the user's can clash with them.
RUNTIME = "<runtime>"

DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
LOOPS = ast.For | ast.While
N = TypeVar("N", bound=ast.AST)


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node that belongs to the same function as `nodes`, without the targets of comprehensions."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from in_scope((node.iter, *node.ifs))
        elif not isinstance(node, DEFINITIONS):
            yield from in_scope(ast.iter_child_nodes(node))


def contains(nodes: Iterable[ast.AST], kinds: Any) -> bool:
    """Whether a node of one of `kinds` is among `nodes` or inside them, in the same function."""
    return any(isinstance(node, kinds) for node in in_scope(nodes))


def assigned_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that `nodes` may bind or delete."""
    names: set[str | None] = set()
    for node in in_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, DEFINITIONS | ast.ExceptHandler | ast.MatchAs | ast.MatchStar | ast.MatchMapping):
            names.add(getattr(node, "name", None) or getattr(node, "rest", None))
    return {name for name in names if name is not None}


def read_names(node: ast.AST) -> set[str]:
    """The names of the surrounding function that `node` may read. A few others may be among them."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    names = set().union(*map(read_names, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        names.add(node.target.id)
    elif isinstance(node, ast.Nonlocal):
        names.update(node.names)
    elif isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
        names -= assigned_names([node.generators[0].target]) - read_names(node.generators[0].iter)
    elif isinstance(node, ast.FunctionDef | ast.Lambda):
        names -= {argument.arg for argument in parameters_of(node)} - read_names(node.args)
    return names


def parameters_of(function: ast.FunctionDef | ast.Lambda) -> list[ast.arg]:
    """Every parameter, the positional ones first."""
    given = function.args
    return [x for x in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg) if x]


def blocks_of(statement: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements that stand directly in a compound statement."""
    if isinstance(statement, DEFINITIONS):
        return []
    clauses = (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ()))
    return [getattr(c, field) for c in clauses for field in ("body", "orelse", "finalbody") if hasattr(c, field)]


def may_jump(block: Sequence[ast.stmt], kinds: Any = ast.Return | ast.Break | ast.Continue) -> bool:
    """Whether `block` may be left by a jump of one of `kinds`."""
    for statement in block:
        if isinstance(statement, LOOPS):
            returns = issubclass(ast.Return, kinds) and contains(statement.body, ast.Return)
            if returns or may_jump(statement.orelse, kinds):
                return True
        elif isinstance(statement, kinds) or any(may_jump(inner, kinds) for inner in blocks_of(statement)):
            return True
    return False


def always_leaves(block: Sequence[ast.stmt]) -> bool:
    """Whether the end of `block` is certain never to be reached."""
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return always_leaves(last.body) and always_leaves(last.orelse)
    if isinstance(last, ast.While):
        return isinstance(last.test, ast.Constant) and bool(last.test.value) and not may_jump(last.body, ast.Break)
    return isinstance(last, ast.Return | ast.Break | ast.Continue | ast.Raise)


def placed(node: N, like: ast.AST) -> N:
    """`node`, at the line of `like` wherever it has none of its own."""
    anchor = like.test if isinstance(like, ast.If | ast.While) else like.iter if isinstance(like, ast.For) else like
    return ast.fix_missing_locations(ast.copy_location(node, anchor))


def load(name: str) -> ast.Name:
    """The expression `name`."""
    return ast.Name(name, ast.Load())


def assign(names: Iterable[str], value: ast.expr) -> ast.Assign:
    """The statement `a = b = value`."""
    return ast.Assign([ast.Name(name, ast.Store()) for name in names], value)


def runtime(name: str) -> ast.Attribute:
    """The expression `runtime.name`."""
    return ast.Attribute(load(RUNTIME), name, ast.Load())


def call(name: str, *arguments: ast.expr) -> ast.Call:
    """The expression `runtime.name(*arguments)`."""
    return ast.Call(runtime(name), list(arguments), [])


def signature(*names: str) -> ast.arguments:
    """A list of plain parameters."""
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def define(name: str, parameters: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    """The statement `def name(parameters): body`."""
    template: Any = ast.parse("def f(): pass").body[0]  # it has whatever fields this version of Python needs
    fields = {field: getattr(template, field) for field in template._fields}
    return ast.FunctionDef(**{**fields, "name": name, "args": parameters, "body": body or [ast.Pass()]})


def deferred(value: ast.expr, *parameters: str) -> ast.Lambda:
    """The expression `lambda parameters: value`."""
    return ast.Lambda(signature(*parameters), value)
