"""An op that raises in eager code raises in every mode, even if nothing uses its result."""

import io

import pytest

import pliant
from pliant import linalg

GOOD = [[2.0, 1.0], [1.0, 2.0]]
SINGULAR, NOT_FINITE = [[1.0, 1.0], [1.0, 1.0]], [[float("nan"), 1.0], [1.0, 1.0]]
OPS = {
    "cholesky": (linalg.cholesky, [[1.0, 3.0], [3.0, 1.0]]),
    "inv": (linalg.inv, SINGULAR),
    "solve": (lambda a: linalg.solve(a, a), SINGULAR),
    "svd": (linalg.svd, NOT_FINITE),
    "index": (lambda a: a[a.long()[0] - 1], [[7.0, 1.0], [1.0, 1.0]]),
    "integer division": (lambda a: a.long() // a.long(), [[0.0, 1.0], [1.0, 1.0]]),
}


def in_a_branch(op):
    def function(a):
        return pliant.cond(a[1, 1] > 0, lambda: (op(a), a + 1)[1], lambda: a + 1)

    return pliant.compile(function)


def with_gradients(op):
    compiled = pliant.compile(lambda a: (op(a), a + 1)[1])
    return lambda a: compiled(a.requires_grad_())


def loaded(op):
    file = io.BytesIO()
    pliant.jit.save(lambda a: (op(a), a + 1)[1], file, example_inputs=(pliant.tensor(GOOD),))
    file.seek(0)
    return pliant.jit.load(file)


def lazily(op):
    def function(a):
        with pliant.lazy():
            op(a * 1)
            return a + 1

    return function


@pytest.mark.parametrize("mode", [in_a_branch, with_gradients, loaded, lazily])
@pytest.mark.parametrize("name", OPS)
def test_an_unused_result_keeps_its_error(name, mode):
    op, bad = OPS[name]
    with pytest.raises(Exception) as eager:
        op(pliant.tensor(bad))
    function = mode(op)
    assert function(pliant.tensor(GOOD)).tolist() == [[3, 2], [2, 3]]
    with pytest.raises((eager.type, RuntimeError) if mode is loaded else eager.type) as raised:
        function(pliant.tensor(bad))
    assert str(raised.value) == str(eager.value)
