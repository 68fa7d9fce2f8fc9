"""A file that is not what `jit.save` wrote gets a clear error."""

import copy
import io
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
from jit.saved_programs import loaded, opened, saved, sealed, sentences, wave

import pliant

FILES = {name: (Path(__file__).parent / f"{name}_v1.pliant").read_bytes() for name in ("classifier", "reader")}
ODD_VALUES = (None, True, -1, 0, 1, 2, 2**63, 10**30, 1.5, "", "add", "int64", [], {}, ["size", [1, 0]], ["tuple"])


@pytest.mark.parametrize("name", FILES)
def test_truncated_extended_and_flipped_files_are_refused(name):
    contents, generator = FILES[name], random.Random(0)
    damaged = [contents[:length] for length in (*range(12), *generator.sample(range(len(contents)), 60))]
    damaged += [contents + b"\0", (2**62).to_bytes(8, "little") + contents[8:]]
    for position in (*range(8), *generator.sample(range(len(contents)), 300)):
        damaged.append(contents[:position] + bytes([contents[position] ^ 0x41]) + contents[position + 1 :])
    for each in damaged:
        with pytest.raises(RuntimeError, match="load: "):
            loaded(each)


def places(tree):
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(item, dict | list):
            yield from places(item)


def mutated(document, generator):
    document = copy.deepcopy(document)
    everywhere = list(places(document))
    (owner, key), (other, other_key) = generator.sample(everywhere, 2)
    choice = generator.randrange(4)
    if choice == 0:
        del owner[key]
    elif choice == 1 and type(owner[key]) is int:
        owner[key] += generator.choice((-1, 1))
    else:
        owner[key] = copy.deepcopy(other[other_key] if choice == 2 else generator.choice(ODD_VALUES))
    return document


@pytest.mark.parametrize("name", FILES)
def test_an_edited_program_with_a_valid_checksum_loads_or_is_refused(name):
    (document, arrays), generator, messages = opened(FILES[name]), random.Random(0), []
    for _ in range(100):
        try:
            loaded(sealed(mutated(document, generator), arrays))
        except RuntimeError as error:
            messages.append(str(error))
    assert len(messages) > 60
    assert all(message.startswith("jit.load: ") for message in messages)


def edited(name, op, **params):
    document, arrays = opened(FILES[name])
    node = next(node for node in document["graph"]["nodes"] if node["op"] == op)
    node["op"] = params.pop("rename", op)
    node["params"].update(params)
    return sealed(document, arrays)


@pytest.mark.parametrize(
    ("op", "params", "message"),
    [
        ("add", {"rename": "host_step"}, "primitive 'host_step'"),
        ("add", {"rename": "negate"}, "does not take"),
        ("add", {"axis": 0}, "has the parameters"),
        ("sum", {"axes": ["tuple", 9]}, "does not take"),
        ("sum", {"axes": "all"}, "cannot have axes='all'"),
        ("check", {"error": ["error", "SystemExit"]}, "SystemExit"),
        ("check", {"template": "{0.__class__}"}, "does not take"),
        ("check", {"template": "{0[0]}"}, "does not take"),
        ("check", {"template": "{:9999999999}"}, "does not take"),
    ],
)
def test_a_node_must_fit_its_primitive(op, params, message):
    with pytest.raises(RuntimeError, match=message):
        loaded(edited("classifier", op, **params))


@pytest.mark.parametrize("function", [pliant.add, pliant.dot, lambda x, y: x.narrow(0, 0, y.shape[0])])
def test_sizes_are_checked_even_if_the_file_has_lost_its_checks(function):
    document, arrays = opened(saved(function, wave(5), wave(5)))
    document["graph"]["nodes"] = [node for node in document["graph"]["nodes"] if node["op"] != "check"]
    with pytest.raises(RuntimeError, match="inconsistent"):
        loaded(sealed(document, arrays))(wave(3), wave(100_000))


@pytest.mark.parametrize("function", [lambda x, at: x[at], lambda x, at: x.index_add(0, at, at.float())])
def test_indices_are_checked_even_if_the_file_has_lost_its_checks(function):
    document, arrays = opened(saved(function, wave(5), pliant.tensor([1])))
    document["graph"]["nodes"] = [node for node in document["graph"]["nodes"] if node["op"] != "ensure"]
    with pytest.raises(RuntimeError, match="inconsistent"):
        loaded(sealed(document, arrays))(wave(3), pliant.tensor([0, 2**40]))


def test_a_write_must_have_the_shape_of_its_target():
    document, arrays = opened(saved(lambda x, y: (x.add_(1), y + 1), wave(5), wave(5)))
    document["graph"]["outputs"][-1] = 1
    with pytest.raises(RuntimeError, match="inconsistent"):
        loaded(sealed(document, arrays))(wave(3), wave(1000))


def test_a_count_must_be_that_of_its_mask():
    document, arrays = opened(saved(lambda x: x[x > 0], wave(5)))
    next(node for node in document["graph"]["nodes"] if node["op"] == "sum").update(op="max")
    with pytest.raises(RuntimeError, match="inconsistent"):
        loaded(sealed(document, arrays))(wave(1000))


def test_weights_must_have_the_declared_types():
    document, arrays = opened(FILES["reader"])
    arrays["cell.weight"] = arrays["cell.weight"][:2]
    with pytest.raises(RuntimeError, match=r"'cell\.weight' does not have the type"):
        loaded(sealed(document, arrays))
    again = loaded(FILES["reader"])
    again.cell.weight = pliant.nn.Parameter(wave(2, 3))
    with pytest.raises(RuntimeError, match=r"cell\.weight to have shape \(3, 3\)"):
        again(*sentences(2))


def test_oversized_programs_are_refused():
    document, arrays = opened(FILES["reader"])
    atoms = document["graph"]["atoms"]
    for position in range(len(atoms) - 1, len(atoms) + 60):
        atoms.append(["min", ["size", [1, position]], ["size", [2, position]]])
    for text, message in ((document, "parts"), ("[" * 1_000_000, "not valid"), (" " * (2**26 + 1), "too large")):
        with pytest.raises(RuntimeError, match=message):
            loaded(sealed(text, arrays))


def test_other_files_are_told_apart():
    with pytest.raises(RuntimeError, match=r"version 2.*upgrade"):
        loaded(sealed({"version": 2}, {}))
    checkpoint, archive = io.BytesIO(), io.BytesIO()
    pliant.save({"weight": np.ones(2)}, checkpoint)
    with pytest.raises(RuntimeError, match=r"no program; read it with pliant\.load"):
        loaded(checkpoint.getvalue())
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("model/data.pkl", b"")
    with pytest.raises(RuntimeError, match="TorchScript"):
        loaded(archive.getvalue())


def test_names_and_lines_from_a_file_are_only_ever_data():
    """Both the Python that checks guards and the LLVM IR are generated as text."""
    odd = "a'\"]) }\n\\ %x"
    model = pliant.nn.Linear(3, 2)
    document, arrays = opened(saved(lambda x: {odd: model(x) + pliant.rand(()) * 0}, wave(2, 3)))
    stored = document["captured"][0][1]
    document["modules"] = [
        {"path": odd, "training": True, "reads_mode": True, "parameters": [[odd, stored, True]], "buffers": []}
    ]
    for node in document["graph"]["nodes"]:
        node["at"][0] = odd
    again = loaded(sealed(document, arrays))
    assert list(again.state_dict()) == [f"{odd}.{odd}"]
    pliant.testing.assert_close(again(wave(4, 3))[odd], model(wave(4, 3)))
    assert again.compile_count == 1
