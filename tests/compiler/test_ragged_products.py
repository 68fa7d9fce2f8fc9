"""A jagged tensor times a matrix for each of its rows, as experts compute, against a loop over the rows."""

import pytest

import pliant
from pliant.nn import functional as F

# Rows that are empty, that take dot tiles, and that several tasks share.
LENGTHS = [[5, 0, 700, 1], [0, 0, 0, 0], [0, 2, 0, 193]]
ACTIVATIONS = {
    "bias and gelu": lambda h, bias: F.gelu(h + bias),
    "a gate": lambda h, bias: F.silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1] + bias[0],
    "a mirrored row": lambda h, bias: h * h.flip(-1) + bias,
}


def with_gradients(results, inputs):
    return [results, *pliant.autograd.grad(results.sin().sum(), inputs)]


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("depth", "width"), [(70, 300), (0, 32)])
def test_what_follows_the_product_is_its_epilogue(name, depth, width, contractions):
    weights = pliant.randn(4, width, depth, dtype=pliant.float64).div(8).requires_grad_()
    bias = pliant.randn(width, dtype=pliant.float64, requires_grad=True)

    @pliant.compile(fullgraph=True)
    def together(x, lengths):
        hidden = (pliant.jagged.from_lengths(x.view(len(x), depth), lengths) @ weights.mT).values()
        return with_gradients(ACTIVATIONS[name](hidden, bias), (x, weights, bias))

    for lengths in LENGTHS:
        x = pliant.randn(sum(lengths), depth, dtype=pliant.float64, requires_grad=True)
        hidden = pliant.cat([row @ weight.T for row, weight in zip(x.split(lengths), weights)])
        expected = with_gradients(ACTIVATIONS[name](hidden, bias), (x, weights, bias))
        pliant.testing.assert_close(together(x, pliant.tensor(lengths)), expected)
    assert together.compile_count == 1
    assert any(step.is_ragged and step.epilogue is not None for step in contractions())


def test_a_kernel_that_reads_other_rows_waits_for_the_whole_product(contractions):
    weights, x = pliant.randn(2, 16, 16), pliant.randn(900, 16)

    def run(x, lengths):
        hidden = (pliant.jagged.from_lengths(x.view(-1, 16), lengths) @ weights).values()
        return hidden - hidden.flip(0)

    pliant.testing.assert_close(*(f(x, pliant.tensor([500, 400])) for f in (pliant.compile(run), run)))
    assert [step.epilogue for step in contractions()] == [None]
