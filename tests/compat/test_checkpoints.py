"""`pliant.load` on what PyTorch saved, on damaged copies of that, and on whole modules."""

import collections
import io
import itertools
import os
import pickle
import random
import subprocess
import sys
import zipfile

import pytest
import safetensors.torch
import torch

import pliant
from pliant.core.dtypes import BY_NAME
from pliant.interop.plain_pickle import read_pickle

both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "older"])


def saved(value, is_zip=True, **options):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=is_zip, **options)
    return file.getvalue()


def load(contents, **options):
    return pliant.load(io.BytesIO(contents), **options)


def rezipped(contents, change, compression=zipfile.ZIP_STORED):
    """The archive with `change(name, data)` for each entry, and with checksums that fit."""
    source, file = zipfile.ZipFile(io.BytesIO(contents)), io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name in source.namelist():
            archive.writestr(name, change(name.partition("/")[2], source.read(name)))
    return file.getvalue()


def assert_same(found, expected):
    torch.testing.assert_close(torch.from_dlpack(found.detach()), expected.detach(), rtol=0, atol=0)
    assert found.requires_grad == expected.requires_grad


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_of_every_dtype_and_layout_survive(is_zip, protocol):
    base, z = torch.arange(24.0).view(2, 3, 4), torch.tensor([1 + 2j, 3 - 4j])
    tensors = [base.to(getattr(torch, name)) for name in BY_NAME]
    tensors += [base.permute(2, 0, 1), base[1, ::2, 1:], base[0, 0].expand(3, 4), base[1, 1, 1], base[:, :0]]
    tensors += [torch.empty(0), z, z.conj(), torch.tensor([1 + 2j]).conj().imag, torch.ones(2, requires_grad=True)]
    tensors += [torch.nn.Buffer(torch.ones(2)), torch.nn.Parameter(torch.ones(2))]
    loaded = load(saved(tensors, is_zip, pickle_protocol=protocol))
    for found, expected in zip(loaded, tensors, strict=True):
        assert_same(found, expected)
        assert found.stride() == expected.stride() or not expected.numel()
    assert isinstance(loaded[-1], pliant.nn.Parameter)


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_plain_values_survive(is_zip, protocol):
    plain = {"a": [1, 2**70, -0.5, None, True, "é"], (1, 2): {3}, "b": (b"\xff\x00", b"", 1j, frozenset({4}))}
    plain |= {"ordered": collections.OrderedDict(z=1, a=2), "milestones": collections.Counter([3, 3])}
    special = [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")]
    found, others = load(saved([plain, special], is_zip, pickle_protocol=protocol))
    assert found == plain
    assert [type(value) for value in found.values()] == [type(value) for value in plain.values()]
    assert others == [pliant.Size([2, 3]), pliant.bfloat16, pliant.device("cuda:1")]


@both_formats
def test_shared_storage_stays_shared_and_autograd_knows(is_zip):
    base = torch.zeros(2, 3)
    whole, column = load(saved([base, base[:, 1]], is_zip))
    product = (pliant.ones(2, 3, requires_grad=True) * whole).sum()
    column.fill_(7)
    assert whole.tolist() == [[0, 7, 0]] * 2
    with pytest.raises(RuntimeError, match=r"in-?place"):
        product.backward()


def test_training_resumes_from_pytorchs_model_and_optimizer():
    def parts(library):
        model = library.nn.Sequential(library.nn.Linear(3, 4, bias=False), library.nn.BatchNorm1d(4))
        optimizer = library.optim.Adam(model.parameters(), 0.1)
        return model, optimizer, library.optim.lr_scheduler.MultiStepLR(optimizer, [2])

    def losses(library, model, optimizer, scheduler):
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(library.arange(15.0).view(5, 3).sin()).exp().mean()
            loss.backward()
            optimizer.step()
            scheduler.step()
            yield loss.item()

    torch.manual_seed(0)
    theirs, ours = parts(torch), parts(pliant)
    next(losses(torch, *theirs))
    for part, state in zip(ours, load(saved([part.state_dict() for part in theirs]), map_location="cpu")):
        part.load_state_dict(state)
    assert list(losses(pliant, *ours)) == pytest.approx(list(losses(torch, *theirs)), rel=1e-5)


def test_a_file_from_a_gpu_a_big_endian_machine_or_a_compressor_loads():
    def change(name, data):
        changed = {"byteorder": b"big", "data/0": b"\x01\x02"}.get(name, data)
        return changed.replace(b"\x03\x00\x00\x00cpu", b"\x06\x00\x00\x00cuda:0")

    contents = rezipped(saved(torch.zeros(1, dtype=torch.int16)), change, zipfile.ZIP_DEFLATED)
    assert load(contents).tolist() == [0x0102]
    with pytest.raises(RuntimeError, match="CPU only"):
        load(contents, map_location="cuda")


def test_loading_does_not_import_pytorch(tmp_path):
    (tmp_path / "x.pt").write_bytes(saved(torch.ones(2)))
    code = "import sys, pliant, pliant.interop; print(pliant.load('x.pt').tolist(), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "[1.0, 1.0] False\n"


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@both_formats
@pytest.mark.parametrize("weights_only", [True, False])
def test_anything_else_is_refused_by_name_and_not_run(is_zip, weights_only, tmp_path):
    others = {"mkdir": MakesFolder(str(tmp_path / "made")), "linear.Linear": torch.nn.Linear(1, 1)}
    for name, value in (others | {"_rebuild_sparse_tensor": torch.eye(2).to_sparse()}).items():
        with pytest.raises(RuntimeError, match=f"refers to '.*{name}', which Pliant refuses"):
            load(saved({"value": value}, is_zip), weights_only=weights_only)
    assert not (tmp_path / "made").exists()


@pytest.mark.filterwarnings("ignore:TypedStorage")
@both_formats
def test_a_loose_storage_or_class_is_refused(is_zip):
    for value in (torch.ones(2).storage(), torch.Size, torch.Tensor):
        with pytest.raises(RuntimeError, match="which Pliant refuses"):
            load(saved({"values": [(value,)]}, is_zip))


def test_an_archive_must_hold_exactly_one_checkpoint():
    def archive_of(*folders):
        source, file = zipfile.ZipFile(io.BytesIO(saved(torch.ones(1)))), io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("notes/byteorder", "big")
            for folder, name in itertools.product(folders, source.namelist()):
                archive.writestr(f"{folder}/{name.partition('/')[2]}", source.read(name))
        return file.getvalue()

    assert load(archive_of("runs/best")).tolist() == [1]
    for folders in ([], ["first", "second"]):
        with pytest.raises(RuntimeError, match=f"{len(folders)} entries called data.pkl"):
            load(archive_of(*folders))


class Described:
    """Pickles as a tensor with this layout over six floats."""

    def __init__(self, *layout):
        self.layout = layout

    def __reduce__(self):
        rebuild, (storage, *_) = torch.zeros(6).__reduce_ex__(2)
        return rebuild, (storage, *self.layout, False, {})


@both_formats
@pytest.mark.parametrize(
    "layout",
    [(1, (6,), (1,)), (0, (2, 3), (4, 1)), (6, (), ()), (0, (3,), (2**63,)), (-1, (2,), (1,)), (5, (2,), (-1,))],
)
def test_a_tensor_outside_its_storage_is_refused(is_zip, layout):
    assert load(saved(Described(0, (2, 3), (3, 1)), is_zip)).shape == (2, 3)
    with pytest.raises(RuntimeError, match=r"overruns its storage|not a whole number"):
        load(saved(Described(*layout), is_zip))


def test_a_short_storage_is_refused():
    with pytest.raises(RuntimeError, match="should have 24 bytes, but has 20"):
        load(rezipped(saved(torch.zeros(6)), lambda name, data: data[:-4] if name == "data/0" else data))


def test_a_key_that_would_take_for_ever_to_hash_is_refused():
    doubled = b"q\x00h\x00\x86" * 100
    with pytest.raises(ValueError, match="more than 256 parts"):
        read_pickle(io.BytesIO(b"\x80\x02})" + doubled + pickle.NONE + pickle.SETITEM + pickle.STOP), {})


def sample(is_zip):
    base = torch.arange(12.0).view(3, 4)
    values = [base, base.t()[1:], torch.nn.Parameter(base[0].bfloat16()), base > 3, torch.tensor([1j]).conj()]
    return saved(collections.OrderedDict(zip("abcdefg", [*values, torch.Size([1]), {2}])), is_zip)


@both_formats
def test_a_truncated_file_is_refused(is_zip):
    contents = sample(is_zip)
    for length in range(0, len(contents), 3):
        with pytest.raises(RuntimeError, match="load: "):
            load(contents[:length])


def damaged(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice((1, 1, 2, 5))):
        place, other = generator.randrange(len(data)), generator.randrange(len(data))
        pieces = (generator.randbytes(1), data[other : other + generator.randint(0, 9)], b"\xff")
        data[place : place + generator.choice((1, 1, 1, 0, 3))] = generator.choice(pieces)
    return bytes(data)


@pytest.mark.parametrize("part", ["older", "zip", "pickle in the zip"])
def test_a_damaged_file_is_refused_or_gives_tensors_that_can_be_read(part):
    generator, contents, refusals = random.Random(0), sample(part != "older"), 0
    for _ in range(600):
        if part == "pickle in the zip":
            copy = rezipped(contents, lambda name, data: damaged(data, generator) if name == "data.pkl" else data)
        else:
            copy = damaged(contents, generator)
        try:
            loaded = load(copy)
        except RuntimeError as error:
            assert str(error).startswith("load: ")
            refusals += 1
            continue
        for value in loaded.values() if isinstance(loaded, dict) else ():
            if isinstance(value, pliant.Tensor):
                assert len(value.detach().numpy().tobytes()) == value.nbytes
        if part == "zip":
            assert loaded["a"].flatten().tolist() == list(range(12))
    assert 300 < refusals < 600


def test_safetensors_files_go_both_ways(tmp_path):
    tensors = {"a.weight": torch.arange(6.0).view(2, 3).bfloat16(), "steps": torch.tensor(3)}
    safetensors.torch.save_file(tensors, tmp_path / "theirs", metadata={"format": "pt"})
    pliant.save(pliant.load(tmp_path / "theirs"), tmp_path / "ours")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "ours"), tensors, rtol=0, atol=0)


class Tied(pliant.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pliant.nn.Linear(2, 2), pliant.nn.Linear(2, 2)
        self.second.weight, self.again = self.first.weight, self.first
        self.activation, self.device = pliant.nn.functional.gelu, pliant.device("cpu")

    def forward(self, x):
        return self.second(self.activation(self.again(x)))


def test_a_whole_module_loads_if_its_class_is_vouched_for(tmp_path):
    model, path, x = Tied(), tmp_path / "model", pliant.ones(2)
    pliant.save(pliant.compile(model), path)
    with pliant.serialization.safe_globals([Tied]):
        listed = pliant.load(path)
    with pytest.raises(RuntimeError, match="Tied; pass weights_only=False"):
        pliant.load(path)
    for loaded in (listed, pliant.load(path, weights_only=False)):
        assert type(loaded) is Tied
        assert loaded.second.weight is loaded.first.weight and loaded.again is loaded.first
        assert pliant.equal(loaded(x), model(x))


class Cached(pliant.nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = object()

    def __getstate__(self):
        return vars(self) | {"cache": None}

    def __setstate__(self, attributes):
        vars(self).update(attributes, cache="made again")


def test_a_module_chooses_what_is_saved_as_it_does_for_pickle(tmp_path):
    pliant.save(Cached(), tmp_path / "model")
    assert pliant.load(tmp_path / "model", weights_only=False).cache == "made again"


def test_a_class_is_never_imported_and_a_hook_is_never_dropped(tmp_path, monkeypatch):
    model = Tied()
    pliant.save(model, tmp_path / "model")
    model.first.register_forward_hook(print)
    with pytest.raises(TypeError, match=r"Hook at .*state_dict"):
        pliant.save(model, tmp_path / "model")
    monkeypatch.delitem(sys.modules, __name__)
    with pytest.raises(RuntimeError, match="import that class"):
        pliant.load(tmp_path / "model", weights_only=False)
