"""The file format is a promise: old files open, and a change to a primitive's interface is noticed."""

import inspect
from pathlib import Path

import pytest
from jit.saved_programs import Classifier, Reader, filled, sentences, wave

import pliant
from pliant.core.primitive import Primitive
from pliant.graph.saved.signatures import SIGNATURES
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
    """Add a line for a new primitive. To change or remove one, teach the loader to translate old files."""
    found = {" ".join([name, each.operands or "-", *sorted(each.params)]) for name, each in SIGNATURES.items()}
    assert found == set((FOLDER / "primitives_v1.txt").read_text().splitlines())


def test_every_primitive_has_a_signature():
    register_primitives()
    modules = ("pliant.primitives.", "pliant.graph.", "pliant.autograd.")
    assert {name for name, each in Primitive.registry.items() if each.__module__.startswith(modules)} == set(SIGNATURES)


def test_signatures_have_the_parameters_that_evaluation_takes():
    register_primitives()
    for name, signature in SIGNATURES.items():
        evaluate = Primitive.registry[name].evaluate
        if inspect.ismethod(evaluate):
            parameters = inspect.signature(evaluate).parameters.values()
            named = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
            takes_more = any(each.kind is each.VAR_KEYWORD for each in parameters)
            assert named <= set(signature.params) if takes_more else named == set(signature.params), name
