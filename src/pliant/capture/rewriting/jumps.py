"""Replace `break`, `continue` and early `return` by flags, so that every block runs to its end.

    for x in xs:                 broken = False
        if a:                    for x in xs:  # while not broken
            if b:                    skipping = False
                break                if a:
        f(x)                             if b:
                                             broken = skipping = True
                                     if not skipping:
                                         f(x)

A flag may then be symbolic like any other variable. A jump also sets the variables that are dead at its target to
`NOTHING`, so that they need not agree with those on the path that goes on.
"""

from __future__ import annotations

import ast
import itertools
from typing import NamedTuple

from pliant.capture.rewriting.liveness import Liveness, Names
from pliant.capture.rewriting.syntax import (
    LOOPS,
    always_leaves,
    assign,
    assigned_names,
    blocks_of,
    contains,
    in_scope,
    load,
    may_jump,
    placed,
    runtime,
)

_RETURNED = "<returned>"
_RESULT = "<result>"


class _Loop(NamedTuple):
    broken: str
    skipping: str
    variables: set[str]


def can_lower(body: list[ast.stmt]) -> bool:
    """Whether flags can stand for the jumps in a function. They cannot suspend it, or cancel an exception."""
    cancels = any(may_jump(getattr(node, "finalbody", [])) for node in in_scope(body))
    return not cancels and not contains(body, ast.Yield | ast.YieldFrom | ast.Await)


class Lowering:
    """The body of a function without jumps, and what the capture of its branches and loops has to know."""

    def __init__(self, body: list[ast.stmt]) -> None:
        # The variables that each `if` and loop of the new body must preserve.
        self.needed: dict[ast.stmt, Names] = {}
        # The flag that ends each `for` loop that has a `break` or a `return`.
        self.stop_flags: dict[ast.stmt, str] = {}
        self._loops: list[_Loop] = []
        self._numbers = itertools.count()
        last = body[-1]
        self._returns_early = contains(body[:-1] if isinstance(last, ast.Return) else body, ast.Return)
        if self._returns_early and not always_leaves(body):
            body = [*body, placed(ast.Return(None), last)]
        body = _nest_the_rest(body)
        self._liveness = Liveness(body)
        # What is assigned before the first early return is the same on every path that has to be joined.
        from_first_return = itertools.dropwhile(lambda statement: not may_jump([statement]), body)
        self._variables = assigned_names(from_first_return)
        self.body = self._block(body)
        if self._returns_early:
            start: list[ast.stmt] = [assign([_RETURNED], ast.Constant(False)), assign([_RESULT], runtime("NOTHING"))]
            self.body = [*(placed(x, body[0]) for x in start), *self.body, placed(ast.Return(load(_RESULT)), last)]

    def _flags(self) -> list[str]:
        """The flags that a `return` here would set. The last is the one that skips the rest of a block."""
        flags = [flag for loop in self._loops for flag in (loop.broken, loop.skipping)]
        return [_RETURNED, *flags] if self._returns_early else flags

    def _needs(self, statement: ast.stmt, variables: Names, *flags: str) -> ast.stmt:
        self.needed[statement] = variables.union(self._flags(), flags, [_RESULT])
        return statement

    def _unless(self, flag: str, block: list[ast.stmt]) -> ast.stmt:
        needed = self._liveness.needed_after_block[block[0]]
        return self._needs(placed(ast.If(ast.UnaryOp(ast.Not(), load(flag)), self._block(block), []), block[0]), needed)

    def _block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        lowered = []
        for position, statement in enumerate(block):
            is_guarded = may_jump([statement]) and position + 1 < len(block)
            lowered += self._statement(statement)
            if is_guarded:
                return [*lowered, self._unless(self._flags()[-1], block[position + 1 :])]
        return lowered

    def _statement(self, statement: ast.stmt) -> list[ast.stmt]:
        if isinstance(statement, ast.Break | ast.Continue) or (
            isinstance(statement, ast.Return) and self._returns_early
        ):
            return [placed(new, statement) for new in self._jump(statement)]
        if isinstance(statement, LOOPS):
            return self._loop(statement)
        if isinstance(statement, ast.If):
            self._needs(statement, self._liveness.needed[statement])
        guarded = (
            statement.orelse if isinstance(statement, ast.Try | ast.TryStar) and may_jump(statement.body) else None
        )
        for block in blocks_of(statement):
            block[:] = [self._unless(self._flags()[-1], block)] if block and block is guarded else self._block(block)
        for handler in getattr(statement, "handlers", ()) if self._flags() else ():
            # An exception on the way out, from `finally` or `with`, cancels the jump.
            handler.body.insert(0, placed(assign(self._flags(), ast.Constant(False)), handler))
        return [statement]

    def _jump(self, jump: ast.Return | ast.Break | ast.Continue) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        if isinstance(jump, ast.Return):
            statements.append(assign([_RESULT], jump.value or ast.Constant(None)))
            flags, variables = self._flags(), self._variables
        else:
            flags, variables = self._flags()[-2 if isinstance(jump, ast.Break) else -1 :], self._loops[-1].variables
        statements.append(assign(flags, ast.Constant(True)))
        if dead := sorted(variables - self._liveness.needed[jump]):
            statements.append(assign(dead, runtime("NOTHING")))
        return statements

    def _loop(self, loop: ast.For | ast.While) -> list[ast.stmt]:
        number = next(self._numbers)
        flags = _Loop(f"<broken {number}>", f"<skipping {number}>", assigned_names([loop]))
        has_jumps, stops = may_jump(loop.body), may_jump(loop.body, ast.Break | ast.Return)
        self._needs(loop, self._liveness.needed[loop], flags.broken)
        self._loops.append(flags)
        loop.body = self._block(loop.body)
        self._loops.pop()
        if has_jumps:
            loop.body.insert(0, placed(assign([flags.skipping], ast.Constant(False)), loop))
        otherwise, loop.orelse = loop.orelse, []
        if not stops:
            return [loop, *self._block(otherwise)]
        if isinstance(loop, ast.For):
            self.stop_flags[loop] = flags.broken
        else:
            loop.test = placed(ast.BoolOp(ast.And(), [ast.UnaryOp(ast.Not(), load(flags.broken)), loop.test]), loop)
        start = placed(assign([flags.broken], ast.Constant(False)), loop)
        return [start, loop, self._unless(flags.broken, otherwise)] if otherwise else [start, loop]


def _nest_the_rest(block: list[ast.stmt]) -> list[ast.stmt]:
    """Move what follows an `if` with one arm that always jumps into the other arm, where it needs no flag."""
    for position, statement in enumerate(block):
        arms = [statement.body, statement.orelse] if isinstance(statement, ast.If) else []
        leaving = [always_leaves(arm) and may_jump(arm) for arm in arms]
        if any(leaving):
            arms[leaving[0]].extend(block[position + 1 :])
        for inner in blocks_of(statement):
            inner[:] = _nest_the_rest(inner)
        if any(leaving):
            return block[: position + 1]
    return block
