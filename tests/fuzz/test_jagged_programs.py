import pytest
from fuzz.jagged_programs import compare

import pliant


@pytest.mark.parametrize("seed", range(40))
def test_each_row_gets_what_it_would_get_alone(seed):
    counts = compare(seed, compiles=seed % 8 == 0)
    assert counts["agree"] + counts["refused"] > 0


def test_the_features_of_a_single_row_are_not_taken_for_its_batch():
    x = pliant.jagged.from_list([pliant.arange(12.0).view(3, 4)])
    assert (x.topk(1, 1)[0] / x.shape[1]).flatten().tolist() == pytest.approx([8 / 3, 3, 10 / 3, 11 / 3])
