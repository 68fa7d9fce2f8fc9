import inspect

import public_api
import pytest
import write_stubs

import pliant


def test_no_pinned_name_has_gone_or_changed():
    assert public_api.breaks(write_stubs.PINNED.read_text().splitlines()) == []


def test_generated_files_are_current():
    stale = [path.name for path, text in write_stubs.generated_files().items() if path.read_text("utf-8") != text]
    assert not stale, "run `make generated`"


@pytest.mark.parametrize(
    ("old", "new", "is_compatible"),
    [
        ("(x, dim=0)", "(x, dim=0, keepdim=False, *, out=None)", True),
        ("(x, *, dim)", "(x, dim=0)", True),
        ("(x, /)", "(input)", True),
        ("(*size, **options)", "(*shape, dtype=None, **more)", True),
        ("(x, dim=0)", "(x)", False),
        ("(x, dim=0)", "(x, axis=0)", False),
        ("(x, dim=0)", "(x, dim=1)", False),
        ("(x, dim=0)", "(x, dim)", False),
        ("(x, dim=0)", "(x, *, dim=0)", False),
        ("(x, dim=0)", "(x, keepdim=False, dim=0)", False),
        ("(x)", "(x, /)", False),
        ("(x)", "(x, *, dim)", False),
        ("(*size)", "(first=1, *size)", False),
        ("(x, **options)", "(x)", False),
    ],
)
def test_what_counts_as_a_break(old, new, is_compatible):
    assert (public_api.incompatibility(old, new) is None) == is_compatible


def test_a_removal_is_a_break():
    lines = ["pliant.nn.Linear.gone", "pliant.nn.modules", "pliant.tanh(input, dim)", "pliant.Tensor.tanh()"]
    assert len(public_api.breaks(lines)) == 3


@pytest.mark.parametrize("path", public_api.public_modules())
def test_a_module_exports_only_documented_names_of_its_own(path):
    module = public_api.public_modules()[path]
    assert len(set(module.__all__)) == len(module.__all__)
    for name, value in public_api.entries(module):
        assert not name.startswith("_") or name == "__version__"
        assert not isinstance(value, pliant.core.primitive.Primitive), name
        if inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value):
            assert public_api.is_ours(value), name
            assert public_api.summary(value), f"{name} has no docstring"
