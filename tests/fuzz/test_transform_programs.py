import pytest
from fuzz.gradient_programs import interpreted
from fuzz.transform_programs import compare

pytestmark = pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")


@pytest.mark.parametrize(
    "seed", [*range(16), 28, 37, 43, 70, 80, 86, 89, 92, 117, 126, 1109, 1253, 1283, 1386, 10746, 13962, 22157]
)
def test_transforms_agree_with_their_definitions(seed):
    with interpreted():
        compare(seed)
