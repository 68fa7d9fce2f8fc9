import pytest
from fuzz.gradient_programs import interpreted
from fuzz.shape_programs import compare


@pytest.mark.parametrize("seed", [*range(15), 66, 694, 3714, 4585, 21343, 22479])
def test_compiled_code_agrees_with_eager(seed):
    with interpreted():
        compare(seed)
