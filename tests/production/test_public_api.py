import ast
import inspect
from pathlib import Path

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
        ("(x, op=ReduceOp.SUM)", "(x, op=ReduceOp.AVG)", False),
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
    broken = ["pliant.nn.Linear.gone", "pliant.nn.modules", "pliant.tanh(input, dim)", "pliant.cuda.gone", "pliant.tpu"]
    assert len(public_api.breaks(broken)) == len(broken)
    assert public_api.breaks(["pliant.Tensor.tanh()", "pliant.nn.Linear.eval()", "pliant.mps"]) == []


def test_what_a_class_calls_internal_is_not_public():
    class Made:
        __module__ = "pliant"
        _internal = ("__init__", "kind")
        kind = size = 0

        def __init__(self, secret): ...

    assert (public_api.signature(Made), public_api.members(Made, set())) == (None, ["size"])


def declared(path, class_name=None):
    """The names that a reader of the source, such as an editor, finds at the top of a file or in one of its classes."""
    body = ast.parse((Path(pliant.__file__).parent / path).read_text("utf-8")).body
    if class_name:
        (body,) = (node.body for node in body if getattr(node, "name", None) == class_name)
    names = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    names |= {node.target.id for node in body if isinstance(node, ast.AnnAssign)}
    return names | {alias.asname for node in body if isinstance(node, ast.ImportFrom) for alias in node.names}


def test_editors_find_every_public_name_and_every_method_of_a_tensor():
    assert set(pliant.__all__) - declared("__init__.pyi") == set()
    members = declared("core/methods.pyi", "TensorMethods") | declared("core/tensor.py", "Tensor")
    assert {name for name in dir(pliant.Tensor) if not name.startswith("_")} - members == set()


@pytest.mark.parametrize("path", public_api.public_modules())
def test_a_module_exports_only_documented_names_of_its_own(path):
    module = public_api.public_modules()[path]
    assert len(set(module.__all__)) == len(module.__all__)
    for name, value in public_api.entries(module).items():
        assert not name.startswith("_") or name == "__version__" or name.startswith("_foreach_")
        assert not isinstance(value, pliant.core.primitive.Primitive), name
        if inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value):
            assert public_api.is_ours(value), name
            assert public_api.summary(value), f"{name} has no docstring"
