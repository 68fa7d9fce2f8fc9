"""The harness must pass what is right and, above all, catch what is wrong."""

import numpy as np
import pytest

import pliant
from pliant.sizes import is_symbolic
from pliant.testing import assert_close, check_op

REAL = [np.random.default_rng(n).uniform(0.5, 2, (n, 3)) for n in (4, 0, 1, 7)]
COMPLEX = [x + 1j * x[::-1, ::-1] for x in REAL]


def square_with(derivative):
    class Square(pliant.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * derivative(*ctx.saved_tensors)

    return Square.apply


def test_a_right_op_passes_in_every_mode():
    samples = [(x, z, len(x), "sum") for x, z in zip(REAL, COMPLEX)]
    check_op(
        lambda x, z, n, method: {"scaled": x.log() * z.conj() * n, "total": getattr(x, method)(0), "large": x > 1},
        *samples,
        reference=lambda x, z, n, method: (np.log(x) * z.conj() * n, x.sum(0), x > 1),
    )


def test_a_wrong_output():
    with pytest.raises(AssertionError, match=r"mode eager, sample 0 .* output 0, against the reference: element"):
        check_op(pliant.sin, *REAL, reference=np.cos)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_gradient_that_is_slightly_wrong_in_one_element(dtype):
    error = pliant.zeros(4, 3)
    error[2, 1] = 1e-3
    message = r"gradient for input 1, against finite differences: element \(2, 1\) is 2.001\d*, but (2.0|1.9999)"
    with pytest.raises(AssertionError, match=message):
        ones = np.ones((4, 3), dtype)
        check_op(lambda a, x: a + square_with(lambda x: 2 * x + error)(x), (ones, ones), grad_outputs=1)


def test_a_missing_conjugate():
    check_op(square_with(lambda z: 2 * z), *REAL, modes=())
    check_op(square_with(lambda z: 2 * z.conj()), *COMPLEX, modes=())
    with pytest.raises(AssertionError, match="gradient for input 0, against finite differences"):
        check_op(square_with(lambda z: 2 * z), *COMPLEX)


def test_a_wrong_second_derivative():
    square = square_with(lambda x: 2 * x.detach())
    check_op(square, *REAL, order=1, modes=())
    with pytest.raises(AssertionError, match="derivative 2 for input 0"):
        check_op(square, *REAL)


@pytest.mark.parametrize(("mode", "message"), [("compile", "took 2 compiles"), ("trace", "the call raised")])
def test_a_frozen_size(mode, message):
    with pytest.raises(AssertionError, match=f"mode {mode}, sample 1 .*{message}"):
        check_op(lambda x: x * dict.fromkeys(range(50), 1)[x.shape[0]], *REAL, modes=[mode])


def test_a_mode_that_disagrees_with_eager():
    def two_faced(x):
        return x * (3 if is_symbolic(x.shape[0]) else 2)

    with pytest.raises(
        AssertionError, match=r"mode compile, sample 0 .* against eager mode: element \(0,\) is 3.0, but 2"
    ):
        check_op(two_faced, np.ones(2), modes=["compile"])


def test_a_mode_that_gives_another_dtype():
    with pytest.raises(AssertionError, match="against eager mode: the dtype is float32, but float64"):
        check_op(lambda x: x.float() if is_symbolic(x.shape[0]) else x, np.ones(2), modes=["compile"])


def test_expected_gradients_and_inputs_left_out():
    options = {"grad_outputs": lambda x, y: y, "no_grad": [0], "modes": ()}
    samples = [(x, x + 1) for x in REAL]
    check_op(lambda x, y: x.detach() * y, *samples, expected_grads=lambda x, y: x * y, **options)
    with pytest.raises(AssertionError, match="gradient for input 1, against expected_grads"):
        check_op(pliant.mul, *samples, expected_grads=lambda x, y: x, **options)


def test_a_call_that_would_check_nothing_is_refused():
    for samples, options in [((), {}), (REAL, {"modes": ["fast"]}), (REAL, {"expected_grads": 1}), ([REAL], {})]:
        with pytest.raises(ValueError, match="check_op"):
            check_op(pliant.sin, *samples, **options)


def test_assert_close_accepts():
    assert_close({"a": [pliant.ones(2) + 1e-6, None, 3]}, {"a": (np.ones(2, np.float32), None, 3)})
    assert_close(pliant.tensor([np.nan, np.inf]), np.array([np.nan, np.inf]), equal_nan=True, check_dtype=False)
    assert_close(pliant.tensor(5), 6, rtol=0, atol=1)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (
            {"a": [pliant.tensor([1.0, 2.0])]},
            {"a": [pliant.tensor([1.0, 2.5])]},
            r"\['a'\]\[0\]: element \(1,\) is 2.0",
        ),
        (pliant.ones(2), pliant.ones(1), "the shape is"),
        (pliant.ones(2), pliant.ones(2).double(), "the dtype is"),
        (pliant.tensor(np.nan), pliant.tensor(np.nan), "is nan"),
        (pliant.tensor(2**62), pliant.tensor(2**62 + 1), "1 of 1"),
        (pliant.ones(1).bfloat16(), pliant.zeros(1).bfloat16(), "is 1.0"),
        ([1, 2], [1], "2 items"),
        (None, pliant.ones(1), "it is None"),
    ],
)
def test_assert_close_refuses(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(actual, expected)


def test_assert_close_compares_the_rows_of_jagged_tensors():
    first, second = (pliant.jagged.from_lengths(pliant.ones(3), pliant.tensor(n)) for n in ([1, 2], [2, 1]))
    assert_close(first, first.clone())
    assert_close([pliant.ones(1), pliant.ones(2)], first)
    with pytest.raises(AssertionError, match=r"actual\[0\]: the shape"):
        assert_close(first, second)
