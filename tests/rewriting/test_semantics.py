"""On static values, rewritten code does exactly what the original does."""

import contextlib
import functools
import linecache
import traceback

import pytest

from pliant.capture.rewriting import rewrite
from pliant.capture.rewriting.functions import rewritten
from pliant.graph.tracer import Tracer

calls = 0


def loops(n):
    log = []
    for i in range(n):
        j = 0
        while (j := j + 1) < 4:
            if j == i:
                break
            if (i + j) % 2:
                continue
            if i * j == 9 - 1:
                return log, "early"
            log.append((i, j))
        else:
            log.append("no break")
            if i == 5:
                break
            continue
        log.append(j)
    else:
        return log
    log.append("broken")


def exceptions(n):
    log = []
    for i in range(4):
        try:
            try:
                if i == n:
                    return log
                if i == 1:
                    continue
                log.append(6 // (i - 2))
            finally:
                log.append("finally")
                if i == 3:
                    raise KeyError(i)
        except (ZeroDivisionError, KeyError) as error:
            log.append(type(error))
        else:
            log.append("else")
        with contextlib.suppress(ValueError):
            if n > 4:
                break
            raise ValueError(f"{n} {n!r:>3}")
    assert n != 6, f"n is {n}"
    return log, i


def scopes(n):
    global calls
    calls, total = 0, 0
    late = [lambda: i for i in range(n)]  # noqa: B023

    def add(amount: int = 1, *, twice=False):
        """Adds."""
        nonlocal total
        if twice:
            return add(amount) + add(amount)
        total += amount
        return total

    if n:
        import math as module

        calls += 1
        x: int = module.gcd(n, 4)
        del module
    else:
        x = None
    match n:
        case 1 | 2:
            return x
        case other if other > 5:
            add(twice=True)
    return [f() for f in late], add(), add.__doc__, calls, x, {k: -v for k, v in zip("ab", range(n))}


def expressions(n):
    log = []

    def seen(value):
        log.append(value)
        return value

    first, *rest = [i * j for i in range(n + 1) if i != 2 for j in (1, 2)]
    chain = 1 < seen(n) <= seen(3) != seen(n)
    pairs = [(a, b) for a, b in enumerate(rest) if a % 2 if b]
    values = (seen(n) and seen("")) or seen([]), not n, n in (1, 2), n not in rest, max(rest, default=-1), min(n, 2.5)
    return first, chain, pairs, values, sum(i for i in rest[::2]), (y := n) and y, int("7", base=8), log


def generator(n):
    def pairs():
        for i in range(n):
            if i % 2:
                yield i

    items = iter(range(9))
    for item in items:
        if item == n:
            break
    return list(pairs()), next(items)


class Base:
    def __call__(self, n):
        return n + 1


class Derived(Base):
    __hidden = 5

    def __call__(self, n):
        __local = 2
        if n > 2:
            __local = super().__call__(n) * self.__hidden
        return __local, Derived.__name__


FUNCTIONS = [loops, exceptions, scopes, expressions, generator, Derived(), functools.partial(loops)]
FUNCTIONS += [lambda n: 1 if n else 2, lambda n: (lambda m: m or 4)(n)]


def outcome(function, n):
    try:
        return function(n)
    except AssertionError as error:
        return str(error).splitlines()[0]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: Tracer().recording()], ids=["eager", "traced"])
def test_static_code_is_unchanged(function, mode):
    assert rewritten(function) is not None
    for n in range(8):
        with mode():
            assert outcome(rewrite(function), n) == outcome(function, n)


def cell(source, name="<cell>"):
    """Run `source` as a notebook does, and return its `f`."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace = {"__name__": "__main__"}
    exec(compile(source, name, "exec"), namespace)
    return namespace["f"]


def test_a_traceback_shows_the_lines_of_a_notebook_cell():
    function = cell("def f(n):\n    for i in range(n):\n        if i:\n            1 / 0\n")
    assert rewritten(function) is not None
    with pytest.raises(ZeroDivisionError) as caught:
        rewrite(function)(2)
    assert [frame.lineno for frame in traceback.extract_tb(caught.tb) if frame.filename == "<cell>"] == [2, 3, 4]


def test_a_function_without_its_source_is_left_alone():
    edited = cell("def f(n):\n    return n + 1\n", "<edited>")
    cell("def f(n):\n    return n - 1\n", "<edited>")
    for function in (edited, eval("lambda n: n"), len):
        assert rewrite(function) is function
