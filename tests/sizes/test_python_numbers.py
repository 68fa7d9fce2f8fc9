"""Where a symbolic number meets the limits of 64 bits, and NumPy."""

import numpy as np
import pytest

import pliant


@pytest.mark.parametrize("function", [lambda n: n**4, lambda n: n**4 / 2, lambda n: n**4 % 1000003, lambda n: -n << 50])
def test_a_size_never_wraps_around(function):
    compiled = pliant.compile(lambda x: function(x.shape[0]))
    assert compiled(pliant.ones(300)) == function(300)
    assert compiled(pliant.ones(100_000)) == function(100_000)


def test_numpy_sees_numbers():
    def arrays(x):
        n = x.shape[0]
        return [pliant.from_numpy(array) for array in (np.arange(n), np.array(x.shape), np.array([n / 2]))]

    compiled = pliant.compile(arrays)
    for n in (3, 2):
        pliant.testing.assert_close(compiled(pliant.ones(n)), arrays(pliant.ones(n)))
