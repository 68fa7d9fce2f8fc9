import pytest
from fuzz.random_programs import compare


@pytest.mark.parametrize("seed", range(60))
def test_compiled_code_agrees_with_eager(seed):
    compare(seed)
