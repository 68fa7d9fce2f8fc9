"""The file format is a promise: old files open, and a change to a primitive's interface is noticed."""

from pathlib import Path

import numpy as np
import pytest
from jit.saved_programs import Classifier, Reader, filled, loaded, sentences, wave

import pliant
from pliant.core.primitive import Primitive
from pliant.jit.loading import register_primitives
from pliant.testing import assert_close

FOLDER = Path(__file__).parent


def test_a_version_1_model_opens():
    old, model = pliant.jit.load(FOLDER / "classifier_v1.pliant"), filled(Classifier())
    assert_close(old.state_dict(), model.state_dict())
    for shape in ((3, 2, 11), (1, 2, 2)):
        assert_close(old(wave(*shape), 0.5), model(wave(*shape), 0.5))


@pytest.mark.parametrize("lengths", [(3, 0, 2, 5, 1), (0,)])
def test_a_version_1_program_with_loops_a_mask_and_jagged_input_opens(lengths):
    old, model = pliant.jit.load(FOLDER / "reader_v1.pliant"), filled(Reader())
    (hidden, rows), (expected_hidden, expected_rows) = (each(*sentences(*lengths)) for each in (old, model))
    assert_close((hidden, rows.values()), (expected_hidden, expected_rows.values()))
    assert rows.lengths().tolist() == list(lengths)


def test_primitives_keep_their_names_operands_and_parameters():
    """Add a line when a primitive is released. To change or remove one, teach the loader to translate old files."""
    register_primitives()
    signatures = {name: each.signature for name, each in Primitive.registry.items() if each.signature}
    found = {" ".join([name, each.operands or "-", *sorted(each.params)]) for name, each in signatures.items()}
    assert found >= set((FOLDER / "primitives_v1.txt").read_text().splitlines())


def test_version_1_programs_of_every_kind_give_what_they_gave():
    """Small programs, most with their gradients, and the results that the release which wrote them computed."""
    with np.load(FOLDER / "programs_v1.npz") as archive:
        stored = dict(archive)
    for name in sorted({key.split("/")[0] for key in stored}):
        inputs, outputs = (
            [stored[key] for key in stored if key.startswith(f"{name}/{part}")] for part in ("input", "output")
        )
        program = loaded(stored[f"{name}/program"].tobytes())
        pliant.manual_seed(0)
        results = [result.detach().numpy() for result in program.forward(*map(pliant.from_numpy, inputs))]
        assert_close(results, outputs, equal_nan=True, msg=lambda message, name=name: f"{name}: {message}")
