"""Size arithmetic against plain integers."""

import math
import operator
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pliant.sizes import SymInt, arithmetic, prove, prover, require, sym_ite, sym_max, sym_min, upper_bound
from pliant.sizes.arithmetic import bound, flatten_index, substitute, unflatten_index
from pliant.sizes.expression import Symbol, product
from pliant.sizes.prover import is_nonnegative
from pliant.sizes.scope import Scope, equality_margin, using_scope
from pliant.sizes.symbolic import unwrap

N, M = Symbol("n"), Symbol("m")
COUNT = Symbol("count", 0, N, from_data=True)
SIGNED = Symbol("signed", -5, 7, from_data=True)

OPERATORS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (arithmetic.floor_divide, operator.floordiv),
    (arithmetic.remainder, operator.mod),
    (arithmetic.minimum, min),
    (arithmetic.maximum, max),
]
trees = st.recursive(
    st.sampled_from([N, M, COUNT, SIGNED]) | st.integers(-4, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATORS), inner, inner),
    max_leaves=7,
)


@st.composite
def points(draw):
    n = draw(st.integers(0, 12))
    return {N: n, M: draw(st.integers(0, 12)), COUNT: draw(st.integers(0, n)), SIGNED: draw(st.integers(-5, 7))}


def build(tree):
    return tree[0][0](build(tree[1]), build(tree[2])) if isinstance(tree, tuple) else tree


def plain(tree, point):
    if not isinstance(tree, tuple):
        return point.get(tree, tree)
    left, right = plain(tree[1], point), plain(tree[2], point)
    assume(right != 0 or tree[0][1] not in (operator.floordiv, operator.mod))
    return tree[0][1](left, right)


@settings(max_examples=1000)
@given(trees, points())
def test_simplification_proofs_and_bounds_hold_for_plain_integers(tree, point):
    size, value = build(tree), plain(tree, point)
    assert substitute(size, point) == value
    assert value >= 0 or not is_nonnegative(size)
    assert value <= 0 or not is_nonnegative(-size)
    upper, lower = bound(size, upper=True), bound(size, upper=False)
    assert upper is None or substitute(upper, point) >= value
    assert lower is None or substitute(lower, point) <= value


@settings(max_examples=500)
@given(st.lists(st.tuples(trees, st.booleans()), min_size=1, max_size=3), trees, points())
def test_what_follows_from_true_facts_is_true(facts, tree, point):
    scope = Scope()
    for fact, is_equality in facts:
        value = plain(fact, point)
        difference = build(fact) - value
        scope.assume(arithmetic.minimum(difference, -difference) if is_equality else difference + 1)
    size, value = build(tree), plain(tree, point)
    assert substitute(scope.simplify(size), point) == value
    assert scope.decide(size) in (None, value >= 0)


@pytest.mark.parametrize("part", [lambda size: arithmetic.ceiling_divide(size, 3), lambda size: size * size])
def test_two_sizes_may_each_be_known_from_the_other(part):
    pairs = (arithmetic.ceiling_divide(N, 2), M), (part(M), N)
    scope = Scope()
    for pair in pairs:
        scope.assume(equality_margin(*pair))
    assert [scope.decide(equality_margin(*pair)) for pair in pairs] == [True, True]


@given(st.lists(st.sampled_from([N, M, 1, 3, 8]), min_size=1, max_size=4))
def test_an_index_survives_flattening_without_any_division(shape):
    index = tuple(0 if size == 1 else Symbol("i", 0, size - 1) for size in shape)
    assert unflatten_index(flatten_index(index, shape), shape) == index
    position = Symbol("position", 0, product(shape) - 1)
    assert flatten_index(unflatten_index(position, shape), shape) is position


def test_equal_expressions_are_one_object():
    assert (N + 1) * (M + 2) - 2 is N * M + M + 2 * N
    assert N - N == 0


class ExampleScope(Scope):
    def __init__(self, point):
        super().__init__()
        self.point = point
        self.checks = []

    def hint(self, size):
        return substitute(size, self.point)

    def record_check(self, margin, failure):
        self.checks.append((margin, failure))


PROGRAMS = [
    lambda n, k: (n + 3) // 2 * k - n % 4,
    lambda n, k: abs(k) + -n,
    lambda n, k: sym_max(n, k) - sym_min(n, 2),
    lambda n, k: sym_ite((n > 3) & (k != 0) | (n == k), n, k),
    lambda n, k: round(n * 5 + k * 10, -1),
    lambda n, k: (n >= k) + n**2 + (n << 2) + (k >> 1),
    lambda n, k: sum(divmod(k, 3)) + math.ceil(n),
]


@given(st.sampled_from(PROGRAMS), points())
def test_symbolic_ints_compute_like_ints_without_guards(program, point):
    scope = ExampleScope(point)
    with using_scope(scope):
        size = unwrap(program(SymInt(N), SymInt(SIGNED)))
    assert substitute(size, point) == program(point[N], point[SIGNED])
    assert scope.checks == []


def test_the_three_questions():
    scope = ExampleScope({N: 6, M: 6})
    with using_scope(scope):
        n, m = SymInt(N), SymInt(M)
        assert not prove(n == m)
        assert scope.checks == []
        require(n == m, "sizes {} and {} differ", n, m)
        assert prove(n == m)
        assert n > 2
        assert prove(m > 1)
        with pytest.raises(ValueError, match="6 is not 4"):
            require(n == 4, "{} is not 4", n, error=ValueError)
    # A requirement, the guard of a branch, and a guard for whoever catches the error.
    assert [failure is None for _, failure in scope.checks] == [False, True, True]


def test_a_bound_is_not_the_operator_applied_to_bounds():
    with using_scope(ExampleScope({N: 10, COUNT: 1})):
        count, n = SymInt(COUNT), SymInt(N)
        assert upper_bound(count % 2) == 1
        assert unwrap(upper_bound(n - count)) is N
        assert repr((count, 2)) == "(count<=10, 2)"


@settings(max_examples=200)
@given(st.lists(trees, max_size=3), trees)
def test_shortcuts_change_no_answer_of_the_prover(assumed, tree):
    facts, size = prover.Facts(), build(tree)
    assume(not isinstance(size, int))
    for fact in filter(lambda fact: not isinstance(fact, int), map(build, assumed)):
        facts.prove(size)
        facts.add(fact)
    with mock.patch.object(prover, "_EASY_STEPS", 0):
        has_proof = prover._Search(size, facts).proves(size)
    assert facts.prove(size) == has_proof
    assert not (has_proof and facts.allow_negative(size))
