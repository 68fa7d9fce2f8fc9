"""The native routine for per-row products, in every layout and across its block sizes."""

import itertools

import numpy as np
import pytest

import pliant
from pliant.primitives.block_products import segment_matmul

# Each row's rows, depth and columns, where they are jagged.
SIZES = np.array([[1, 70, 300], [0, 3, 2], [110, 270, 5], [3, 0, 4], [7, 1, 64], [50, 9, 0], [60, 33, 280]])


def stored(matrices, pair, letters, jagged):
    """`[H, first, second]` matrices packed as `segment_matmul` takes them, and the offsets of the rows."""
    count = sum(letter in jagged for letter in letters)
    parts = [np.moveaxis(matrix if letters == pair else matrix.swapaxes(1, 2), 0, count) for matrix in matrices]
    parts = [part.reshape(int(np.prod(part.shape[:count])), *part.shape[count:]) for part in parts]
    return np.concatenate(parts), np.cumsum([0, *map(len, parts)])


@pytest.mark.parametrize(
    ("letters", "jagged"),
    [
        (("mk", "nk", "mn"), "mn"),
        (("mk", "kn", "mn"), "mk"),
        (("km", "kn", "mn"), "k"),
        (("mk", "nk", "nm"), "n"),
        (("km", "nk", "nm"), "mkn"),
    ],
)
def test_products_and_their_gradients(letters, jagged):
    def run(left, right, weights, *vectors):
        product = segment_matmul(left, right, *vectors, letters=letters, jagged=jagged, total=weights.shape[0])
        return product.detach(), *pliant.autograd.grad(product, (left, right), weights)

    rng, compiled = np.random.default_rng(0), pliant.compile(run)
    for heads, dense in itertools.product((1, 3), (2, 32)):
        sizes = np.where([letter in jagged for letter in "mkn"], SIZES, dense)
        a, b, c = (
            [rng.standard_normal((heads, *row[axes]), np.float32) for row in sizes] for axes in ([0, 1], [1, 2], [0, 2])
        )
        pairs = ("mk", "kn", "mn")
        values, offsets = zip(*(stored(*each, jagged) for each in zip((a, b, c), pairs, letters)))
        products = [[x @ y for x, y in zip(a, b)], [z @ y.mT for y, z in zip(b, c)], [x.mT @ z for x, z in zip(a, c)]]
        expected = [stored(each, pairs[role], letters[role], jagged)[0] for each, role in zip(products, (2, 0, 1))]
        operands = [pliant.from_numpy(x).requires_grad_() for x in values]
        vectors = [pliant.tensor(x) for x in (*offsets, *(sizes[:, "mkn".index(letter)] for letter in jagged))]
        for function in (run, compiled):
            for got, want in zip(function(*operands, *vectors), expected):
                np.testing.assert_allclose(got.numpy(), want, 1e-5, 1e-4, strict=True)
    assert compiled.compile_count == 1
