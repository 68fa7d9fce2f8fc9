"""Turn a function's branches, loops and calls into calls of `runtime`, with closures for what may not run.

    if x.sum() > 0:              def <if>():
        y = f(x)                     nonlocal y
                                     y = runtime.callee(f)(x)
                                 def <else>(): pass
                                 runtime.branch(x.sum() > 0, <if>, <else>, lambda: ())

The last argument is a closure over the variables that are assigned but never read afterwards. Every node keeps the
position that it has in the user's file.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from typing import Any

from pliant.capture.rewriting.jumps import Lowering, can_lower
from pliant.capture.rewriting.syntax import (
    assigned_names,
    call,
    contains,
    deferred,
    define,
    in_scope,
    load,
    parameters_of,
    placed,
    signature,
)

_COMPARISONS = {ast.Eq: "equal", ast.NotEq: "not_equal", ast.In: "is_in", ast.NotIn: "is_not_in"}


def transform(function: ast.FunctionDef, has_class: bool) -> None:
    """Rewrite the body of `function`, and the functions inside it. `has_class` says whether `super()` works there."""
    if not can_lower(function.body):
        return
    docstring = function.body[:1] if ast.get_docstring(function, clean=False) is not None else []
    variables = assigned_names(function.body)
    shared = [node for node in in_scope(function.body) if isinstance(node, ast.Global | ast.Nonlocal)]
    lowering = Lowering(function.body)
    variables = (variables | assigned_names(lowering.body)) - {name for node in shared for name in node.names}
    receiver = parameters_of(function)[0].arg if has_class and parameters_of(function) else None
    global_names = {name for node in shared if isinstance(node, ast.Global) for name in node.names}
    body = _Transformer(lowering, global_names, receiver).block(lowering.body)
    # A bare annotation keeps a variable local when all its assignments have moved into closures.
    declarations = [
        ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, 1) for name in sorted(variables)
    ]
    function.body = [*docstring, *shared, *(placed(node, function) for node in declarations), *body]


def _can_defer(*nodes: ast.AST) -> bool:
    """Whether expressions mean the same inside a lambda."""
    return not contains(nodes, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await)


def _plain(node: ast.expr) -> ast.expr:
    """`node`, for a use that needs the length of a list."""
    return placed(call("plain", node), node)


def _message_part(part: ast.expr) -> ast.expr:
    if not isinstance(part, ast.FormattedValue):
        return part
    return part.value if part.conversion == -1 and part.format_spec is None else ast.JoinedStr([part])


class _Transformer(ast.NodeTransformer):
    def __init__(self, lowering: Lowering, global_names: set[str], receiver: str | None) -> None:
        self.lowering = lowering
        self.global_names = global_names
        self.receiver = receiver

    def visit(self, node: ast.AST) -> Any:
        result = super().visit(node)
        if isinstance(result, list):
            return [placed(statement, node) for statement in result]
        return result if result is node else placed(result, node)

    def block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        results = map(self.visit, block)
        return [statement for result in results for statement in (result if isinstance(result, list) else [result])]

    # Statements

    def _declared(self, nodes: Sequence[ast.AST]) -> list[ast.stmt]:
        """What lets a closure assign to the function's variables."""
        names = assigned_names(nodes)
        scopes = ((ast.Global, names & self.global_names), (ast.Nonlocal, names - self.global_names))
        return [kind(sorted(group)) for kind, group in scopes if group]

    def _closure(self, name: str, block: list[ast.stmt], *parameters: str) -> ast.stmt:
        return define(name, signature(*parameters), self._declared(block) + self.block(block))

    def _dead(self, node: ast.stmt) -> ast.expr:
        names = assigned_names([node]) - self.lowering.needed.get(node, frozenset())
        return deferred(ast.Tuple([load(name) for name in sorted(names)], ast.Load()))

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        dead = self._dead(node)
        arms = [self._closure("<if>", node.body), self._closure("<else>", node.orelse)]
        return [*arms, ast.Expr(call("branch", self._condition(node.test), load("<if>"), load("<else>"), dead))]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        dead = self._dead(node)
        test = define("<while>", signature(), [*self._declared([node.test]), ast.Return(self._condition(node.test))])
        body = self._closure("<loop>", node.body)
        return [test, body, ast.Expr(call("while_loop", load("<while>"), load("<loop>"), dead))]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        dead = self._dead(node)
        body = self._closure("<loop>", [placed(ast.Assign([node.target], load("<item>")), node), *node.body], "<item>")
        flag = self.lowering.stop_flags.get(node)
        is_stopped = deferred(ast.Constant(False) if flag is None else load(flag))
        return [body, ast.Expr(call("for_loop", self.visit(node.iter), load("<loop>"), is_stopped, dead))]

    def visit_Assert(self, node: ast.Assert) -> list[ast.stmt]:
        if not __debug__:
            return [ast.Pass()]
        failure = placed(ast.Assert(ast.Constant(False), node.msg and self._message(node.msg)), node)
        arms = [define("<if>", signature(), []), define("<else>", signature(), [failure])]
        no_variables = deferred(ast.Constant(None))
        return [*arms, ast.Expr(call("branch", self._condition(node.test), load("<if>"), load("<else>"), no_variables))]

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        if isinstance(node.exc, ast.Call) and len(node.exc.args) == 1 and not node.exc.keywords:
            node.exc.args = [self._message(node.exc.args[0])]
            return node
        return self.generic_visit(node)

    def _message(self, node: ast.expr) -> ast.expr:
        """An error's message, in which the sizes that an f-string shows stay symbolic."""
        if not isinstance(node, ast.JoinedStr):
            return self.visit(node)
        parts = map(_message_part, node.values)
        return placed(call("message", *(self.visit(placed(part, node)) for part in parts)), node)

    def visit_Try(self, node: ast.Try) -> ast.AST:
        self.generic_visit(node)
        if node.handlers:
            node.body = [placed(ast.With([ast.withitem(call("catching"))], node.body), node.body[0])]
        for handler in node.handlers:
            handler.body.insert(0, placed(ast.Expr(call("caught")), handler))
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if any(isinstance(target, ast.Tuple | ast.List) for target in node.targets):
            node.value = _plain(node.value)
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        self.generic_visit(node)
        node.subject = _plain(node.subject)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        # A variable cannot be both annotated and `nonlocal`.
        return ast.Pass() if node.value is None else self.visit(placed(ast.Assign([node.target], node.value), node))

    def visit_Global(self, node: ast.AST) -> ast.AST:
        return ast.Pass()  # it has moved to the top of the function

    visit_Nonlocal = visit_Global

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        transform(node, self.receiver is not None)
        return node

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    # Expressions

    def _condition(self, node: ast.expr) -> ast.expr:
        """`node` where only its truth matters, so that the operands of `and` and `or` need not be of one type."""
        if isinstance(node, ast.BoolOp) and _can_defer(*node.values[1:]):
            return placed(self._short_circuit(node, list(map(self._condition, node.values))), node)
        return placed(call("truth", self.visit(node)), node)

    def _short_circuit(self, node: ast.BoolOp, operands: list[ast.expr]) -> ast.expr:
        name = "both" if isinstance(node.op, ast.And) else "either"
        return functools.reduce(lambda rest, operand: call(name, operand, deferred(rest)), reversed(operands))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not _can_defer(*node.values[1:]):
            return self.generic_visit(node)
        return self._short_circuit(node, list(map(self.visit, node.values)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        is_not = isinstance(node.op, ast.Not)
        return call("sym_not", self._condition(node.operand)) if is_not else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _can_defer(node.body, node.orelse):
            return self.generic_visit(node)
        arms = deferred(self.visit(node.body)), deferred(self.visit(node.orelse))
        return call("choose", self._condition(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            self.generic_visit(node)
            name = _COMPARISONS.get(type(node.ops[0]))
            if isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
                node.left, node.comparators = _plain(node.left), [_plain(node.comparators[0])]
            return node if name is None else call(name, node.left, node.comparators[0])
        if not _can_defer(*node.comparators[1:]):
            return self.generic_visit(node)
        first = ast.Compare(load("<left>"), node.ops[:1], [load("<right>")])
        rest = ast.Compare(load("<right>"), node.ops[1:], node.comparators[1:])
        chain = deferred(self.visit(placed(ast.BoolOp(ast.And(), [first, rest]), node)), "<left>", "<right>")
        return ast.Call(chain, [self.visit(node.left), self.visit(node.comparators[0])], [])

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        if name == "super" and not node.args and self.receiver is not None:
            node.args = [placed(load(argument), node) for argument in ("__class__", self.receiver)]
        if name == "sum" and node.args and isinstance(generator := node.args[0], ast.GeneratorExp):
            node.args[0] = placed(ast.ListComp(generator.elt, generator.generators), generator)
        self.generic_visit(node)
        node.func = placed(call("callee", node.func), node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = placed(call("indexable", node.value), node.value)
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        self.generic_visit(node)
        node.value = _plain(node.value)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = _plain(node.value)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = _plain(node.iter)
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        first, *others = node.generators
        # Closures made by a comprehension share its variable, which they would not if each item had its own.
        if others or not _can_defer(node) or contains([node], ast.Lambda):
            return self.generic_visit(node)
        items: ast.expr = ast.List([node.elt], ast.Load())
        for test in reversed(first.ifs):
            items = ast.IfExp(test, items, ast.List([], ast.Load()))
        binding = ast.comprehension(first.target, ast.Tuple([load("<item>")], ast.Load()), [], 0)
        piece = ast.Subscript(ast.ListComp(self.visit(placed(items, node)), [binding]), ast.Constant(0), ast.Load())
        return call("comprehend", self.visit(first.iter), deferred(piece, "<item>"))
