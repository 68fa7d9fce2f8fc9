import pytest
from fuzz.gradient_programs import compare, interpreted


@pytest.mark.parametrize("seed", range(30))
def test_every_mode_agrees_with_eager(seed):
    with interpreted():
        compare(seed)


@pytest.mark.parametrize("seed", range(30, 33))
def test_machine_code_agrees_with_eager(seed):
    compare(seed, modes=["compiled"])
