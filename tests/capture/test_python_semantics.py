"""The interpreter does exactly what Python does."""

import contextlib
import functools

import pytest

import pliant
from pliant.capture.uncompiled import Redirection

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
def test_constants_give_what_python_gives(function):
    for n in range(8):
        assert outcome(lambda n: pliant.compile(lambda: function(n), fullgraph=True)(), n) == outcome(function, n)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
def test_symbols_give_what_python_gives(function):
    compiled = pliant.compile(function)
    assert [outcome(compiled, n) for n in range(8)] == [outcome(function, n) for n in range(8)]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_frame_whose_calls_are_redirected_does_the_same(function):
    redirected = Redirection(lambda callee: callee).of(function)
    assert [outcome(redirected, n) for n in range(8)] == [outcome(function, n) for n in range(8)]
