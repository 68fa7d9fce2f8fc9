"""Which variables may still be read at each point of a function.

Only those have to come out of a captured branch or be carried by a captured loop. The others may well differ in type
between two arms, or be unset before a loop.
"""

from __future__ import annotations

import ast
from typing import NamedTuple

from pliant.capture.rewriting.syntax import DEFINITIONS, LOOPS, assigned_names, in_scope, may_jump, read_names

Names = frozenset[str]


class _Targets(NamedTuple):
    """What is live wherever control may go, other than to the next statement."""

    anywhere: Names  # what closures and exception handlers read
    on_break: Names = frozenset()
    on_continue: Names = frozenset()

    def reached_from(self, block: list[ast.stmt]) -> Names:
        """What is live at the targets that `block` may jump to."""
        jumps = ((ast.Break, self.on_break), (ast.Continue, self.on_continue))
        return self.anywhere.union(*(live for kind, live in jumps if may_jump(block, kind)))


class Liveness:
    """The live variables of one function. Every set errs on the large side."""

    def __init__(self, body: list[ast.stmt]) -> None:
        # For a jump, what is live at its target. For a loop, at its head. For an `if`, wherever it may lead.
        self.needed: dict[ast.stmt, Names] = {}
        # For any statement, what is live wherever the rest of its block may lead.
        self.needed_after_block: dict[ast.stmt, Names] = {}
        nodes = list(in_scope(body))
        consumed = {argument for node in nodes if isinstance(node, ast.Call) for argument in node.args}
        closures = [n for n in nodes if isinstance(n, DEFINITIONS | ast.GeneratorExp) and _may_outlive(n, consumed)]
        shared = [name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names]
        anywhere = frozenset(shared).union(*map(read_names, closures))
        self._block(body, anywhere, _Targets(anywhere))

    def _block(self, block: list[ast.stmt], live: Names, targets: _Targets) -> Names:
        self.needed_after_block.update(dict.fromkeys(block, live | targets.reached_from(block)))
        for statement in reversed(block):
            live = self._statement(statement, live, targets) | targets.anywhere
        return live

    def _statement(self, statement: ast.stmt, live: Names, targets: _Targets) -> Names:
        if isinstance(statement, ast.Return | ast.Break | ast.Continue):
            at_target = {ast.Break: targets.on_break, ast.Continue: targets.on_continue}.get(type(statement))
            self.needed[statement] = targets.anywhere | (at_target or frozenset())
            return self.needed[statement] | read_names(statement)
        if isinstance(statement, ast.Raise):
            return frozenset(read_names(statement))
        if isinstance(statement, ast.If):
            self.needed[statement] = live | targets.reached_from([statement])
            arms = self._block(statement.body, live, targets) | self._block(statement.orelse, live, targets)
            return arms | read_names(statement.test)
        if isinstance(statement, LOOPS):
            return self._loop(statement, live, targets)
        if isinstance(statement, ast.With):
            return self._block(statement.body, live, targets).union(*map(read_names, statement.items))
        if isinstance(statement, ast.Try | ast.TryStar):
            return self._try(statement, live, targets)
        if isinstance(statement, ast.Match):
            return live.union(read_names(statement), *(self._block(c.body, live, targets) for c in statement.cases))
        return (live - _certainly_assigned(statement)) | read_names(statement)

    def _try(self, statement: ast.Try | ast.TryStar, live: Names, targets: _Targets) -> Names:
        live |= self._block(statement.finalbody, live | targets.reached_from([statement]), targets)
        targets = targets._replace(anywhere=targets.anywhere.union(*map(read_names, statement.finalbody)))
        on_error = targets.anywhere
        for handler in statement.handlers:
            on_error |= self._block(handler.body, live, targets).union(*map(read_names, filter(None, [handler.type])))
        live |= self._block(statement.orelse, live, targets)
        return self._block(statement.body, live, targets._replace(anywhere=on_error))

    def _loop(self, loop: ast.For | ast.While, live: Names, targets: _Targets) -> Names:
        # The first pass finds all that the body reads, and the second hands it to the statements inside.
        head = self._block(loop.orelse, live, targets) | live
        for _ in range(2):
            inside = self._block(loop.body, head, _Targets(targets.anywhere, live, head))
            if isinstance(loop, ast.For):
                head |= (inside - assigned_names([loop.target])) | read_names(loop.target)
            else:
                head |= (inside - _certainly_assigned(loop.test)) | read_names(loop.test)
        self.needed[loop] = head if isinstance(loop, ast.For) else head | (inside & assigned_names([loop.test]))
        return head | read_names(loop.iter) if isinstance(loop, ast.For) else head


def _may_outlive(closure: ast.AST, consumed: set[ast.expr]) -> bool:
    """Whether a closure may run after its statement. A generator that is passed straight to a call is taken not to."""
    return not (isinstance(closure, ast.GeneratorExp) and closure in consumed)


def _certainly_assigned(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Assign):
        return assigned_names(node.targets)
    if isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value is not None:
        return assigned_names([node.target])
    return assigned_names([node]) if isinstance(node, DEFINITIONS | ast.Import | ast.ImportFrom) else set()
