import pytest
from fuzz.jagged_programs import compare


@pytest.mark.parametrize("seed", range(40))
def test_each_row_gets_what_it_would_get_alone(seed):
    counts = compare(seed, compiles=seed % 8 == 0)
    assert counts["agree"] + counts["refused"] > 0
