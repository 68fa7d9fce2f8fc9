"""Compare a compiled function with the function itself."""

import pliant
from pliant.testing import assert_close


def assert_same(got, want):
    if isinstance(want, tuple | list):
        assert len(got) == len(want)
        for pair in zip(got, want):
            assert_same(*pair)
    elif isinstance(want, pliant.Tensor):
        assert_close(got, want)
    else:
        assert got == want and type(got) is type(want)


def agrees(function, samples, compiles=1, wrap=pliant.compile):
    compiled = wrap(function)
    for sample in samples:
        assert_same(compiled(*sample), function(*sample))
    assert compiled.compile_count == compiles
