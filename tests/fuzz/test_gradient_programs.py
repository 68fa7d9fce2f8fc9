import pytest
from fuzz.gradient_programs import compare, interpreted


@pytest.mark.parametrize("seed", range(30))
def test_every_mode_agrees_with_eager(seed):
    with interpreted():
        compare(seed)


@pytest.mark.parametrize("seed", range(30, 33))
def test_machine_code_agrees_with_eager(seed):
    compare(seed, modes=["compiled"])


# Seeds whose programs reach code that the first few do not.
RARE = """
    43 707 998 1348 1767 1884 2846 3184 3847 7787 11865 12113 12713 14649 17314 18502 20739 20839 21591 21607 21912
    22099 24094 24993 24994 27260 31914 32910 33606 40095 41085 42497 42983 43299 43315 43641 45577 50748 51754 51985
    52277 52935 72450 73443 73856 74242 82008 84200 84638 84874 90921 91519 92666 94191 100163 100914 104531 110013
    110037 110153 111825 113019 121723 132172 133380 143663 143767 151195 151206 151217 152578 160556 162771 200707
    201865 222767 231010 233599 351653 358482 359016 438114 441083 450289
"""


@pytest.mark.parametrize("seed", [int(seed) for seed in RARE.split()])
def test_programs_that_combine_rare_cases(seed):
    with interpreted():
        compare(seed)
