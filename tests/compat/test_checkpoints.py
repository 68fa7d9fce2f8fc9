"""`pliant.load` on what PyTorch and transformers saved, and on whole modules."""

import argparse
import collections
import copy
import dataclasses
import datetime
import enum
import io
import itertools
import json
import os
import pathlib
import subprocess
import sys
import types
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoint_samples import first_format, rezipped
from pliant.serialization import Placeholder

import pliant
from pliant.core.dtypes import BY_NAME

both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "older"])


def saved(value, is_zip=True, **options):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=is_zip, **options)
    return file.getvalue()


def load(contents, **options):
    return pliant.load(io.BytesIO(contents), **options)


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
def test_nothing_in_a_file_is_run(is_zip, tmp_path):
    contents = saved({"value": MakesFolder(str(tmp_path / "made")), "function": os.mkdir, "w": torch.ones(1)}, is_zip)
    for weights_only in (None, False):
        value, function, weight = load(contents, weights_only=weights_only).values()
        assert (value.class_name, value.arguments, weight.item()) == ("posix.mkdir", (str(tmp_path / "made"),), 1)
        with pytest.raises(TypeError, match="has no code"):
            function(str(tmp_path / "made"))
    with pytest.raises(RuntimeError, match=r"refers to 'posix\.mkdir', which Pliant refuses with weights_only=True"):
        load(contents, weights_only=True)
    assert not (tmp_path / "made").exists()


@dataclasses.dataclass
class Settings:
    rate: float
    parent: object = None


@dataclasses.dataclass(slots=True)
class Slotted:
    depth: int


class Entries(dict):
    pass


class Rows(list):
    pass


Stage = enum.Enum("Stage", "fit")
Pair = collections.namedtuple("Pair", "first second")


@both_formats
@pytest.mark.parametrize("protocol", [2, 5])
def test_placeholders_hold_their_data_and_can_be_saved_again(is_zip, protocol):
    settings = Settings(0.5)
    settings.parent = settings
    others = [settings, Slotted(3), Entries(w=torch.ones(1)), Rows([4]), {Stage.fit: Pair(5, 6)}, torch.Tensor]
    first, file = load(saved(others, is_zip, pickle_protocol=protocol)), io.BytesIO()
    pliant.save(first, file)
    for loaded in (first, copy.deepcopy(first), load(file.getvalue())):
        settings, slotted, entries, rows, ((stage, pair),), kind = *loaded[:4], loaded[4].items(), loaded[5]
        assert all(isinstance(each, Placeholder) for each in (settings, slotted, entries, rows, stage, pair, kind))
        assert (settings.rate, settings.parent, slotted.depth, list(rows)) == (0.5, settings, 3, [4])
        assert entries.w is entries["w"] is dict(entries)["w"] and entries.w.tolist() == [1]
        assert (pair.arguments, kind.arguments, kind.class_name) == ((5, 6), None, "torch.Tensor")
        with pytest.raises(AttributeError, match="Settings'> has no attribute 'absent'"):
            _ = settings.absent


def test_records_are_made_again_if_their_classes_are_vouched_for(tmp_path, monkeypatch):
    records = [Settings(0.5, Slotted(3)), {Stage.fit: Pair(5, [6])}]
    pliant.save(records, tmp_path / "records")
    with pliant.serialization.safe_globals([Settings, Slotted, Stage, Pair]):
        assert repr(pliant.load(tmp_path / "records")) == repr(records)
    assert pliant.load(tmp_path / "records", weights_only=False) == records
    with pytest.raises(RuntimeError, match="Settings; pass weights_only=False"):
        pliant.load(tmp_path / "records")
    monkeypatch.delitem(sys.modules, __name__)
    assert pliant.load(tmp_path / "records")[0].parent.depth == 3


def network():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Sequential(torch.nn.BatchNorm1d(2)))
    model[0].constant, model[0].sizes, model[0].table = torch.ones(1), [1, 2], {"a": 1.0}
    return model.eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["zip", "older", "traced", "scripted"])
def test_the_weights_of_a_whole_model_can_be_read(form):
    model, file = network(), io.BytesIO()
    if form in ("zip", "older"):
        model[0].register_buffer("scratch", torch.ones(1), persistent=False)
        file.write(saved(model, form == "zip"))
    else:
        torch.jit.save(
            torch.jit.script(model) if form == "scripted" else torch.jit.trace(model, torch.ones(1, 2)), file
        )
    state = load(file.getvalue()).state_dict()
    assert list(state) == list(model.state_dict())
    for name, expected in model.state_dict().items():
        assert_same(state[name], expected)


@both_formats
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_arguments_and_the_values_of_the_standard_library_survive(is_zip, protocol):
    values = [argparse.Namespace(folder=pathlib.Path("a/é")), argparse.Namespace(), types.SimpleNamespace(depth=3)]
    values += [collections.deque([1, 2], 5), collections.defaultdict(list, a=[1]), range(3), slice(1, None)]
    values += [
        bytearray(b"\xff"),
        pathlib.PureWindowsPath("C:/runs"),
        datetime.date(2024, 1, 31),
        datetime.timedelta(1),
    ]
    values += [datetime.datetime(2024, 1, 31, 1, 2, 3, 456_789, zone) for zone in (None, datetime.UTC)]
    assert repr(load(saved(values, is_zip, pickle_protocol=protocol), weights_only=True)) == repr(values)


@both_formats
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpys_values_survive(is_zip, protocol):
    grid = np.arange(24.0).reshape(2, 3, 4)
    values = [
        np.float64(0.25),
        np.int8(-3),
        np.bool_(True),
        np.str_("é"),
        np.str_(""),
        np.dtype("u2"),
        np.zeros((0, 2)),
    ]
    values += [grid, grid.T, grid.transpose(1, 0, 2), grid[:, ::2], grid.astype(">c8"), np.array(1, np.float16)]
    values += [np.array(["cat", "é"]), np.array([b"a"]), np.array([[None, "b"], [1, 2.0]], object).T]
    values.append(np.random.RandomState(0).get_state())
    loaded = load(saved(values, is_zip, pickle_protocol=protocol), weights_only=True)
    assert repr(loaded) == repr(values).replace("'>c8'", "complex64")
    np.testing.assert_equal(loaded, values)
    others = [np.zeros(1, "i4,f4"), np.array(["2024"], "M8[D]"), np.random.default_rng(0)]
    assert [type(each) for each in load(saved(others, is_zip, pickle_protocol=protocol))] == [Placeholder] * 3


def test_strings_of_python_2_are_decoded_as_told():
    # A list of a string, and of a NumPy scalar whose bytes are another.
    scalar = (
        b"cnumpy.core.multiarray\nscalar\ncnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffK\x00tb"
    )
    text = b"\x80\x02](U\x02\xc3\xa9" + scalar + b"U\x01\xe9\x86Re."
    contents = rezipped(saved(None), lambda name, data: text if name == "data.pkl" else data)
    assert (load(contents), load(contents, encoding="latin1")) == (["é", 0xE9], ["Ã©", 0xE9])


@pytest.mark.filterwarnings("ignore")
@both_formats
def test_sparse_nested_and_quantized_tensors_and_storages(is_zip):
    dense, rows = torch.tensor([[0.0, 2], [3, 0], [0, 0]]), [torch.arange(6.0).view(3, 2), torch.ones(1, 2)]
    sparse = [dense.to_sparse(), dense.to_sparse(1), dense.to_sparse_csr(), dense.to_sparse_csc()]
    sparse.append(torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,)))
    for found, expected in zip(load(saved(sparse, is_zip)), sparse, strict=True):
        assert found.layout.name == str(expected.layout).removeprefix("torch.")
        assert_same(found.to_dense(), expected.to_dense())
    nested = [torch.nested.nested_tensor(rows, layout=layout) for layout in (torch.strided, torch.jagged)]
    strided, jagged, transposed = load(saved([*nested, nested[1].transpose(1, 2)], is_zip))
    assert strided.tolist() == jagged.tolist() == transposed.transpose(1, 2).tolist() == [x.tolist() for x in rows]
    quantized, storage = load(saved([torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8), dense.storage()], is_zip))
    assert (quantized.arguments[0].tolist(), storage.tolist()) == ([0, 4, 6, 0, 0, 0], dense.flatten().tolist())


def test_the_first_format_loads_as_in_pytorch(tmp_path):
    (tmp_path / "first.pth").write_bytes(first_format())
    found, expected = pliant.load(tmp_path / "first.pth"), torch.load(tmp_path / "first.pth", weights_only=False)
    assert list(found) == list(expected) == ["weight", "bias"]
    for name in found:
        assert_same(found[name], expected[name])


def test_files_of_the_older_format_may_follow_each_other():
    file = io.BytesIO(saved(torch.ones(1), False) + saved([torch.zeros(2)], False))
    assert (pliant.load(file).tolist(), pliant.load(file)[0].tolist()) == ([1], [0, 0])


def test_checksums_may_be_left_out_but_not_wrong():
    torch.serialization.set_crc32_options(False)
    try:
        assert load(saved(torch.full((4,), 7, dtype=torch.uint8))).tolist() == [7] * 4
    finally:
        torch.serialization.set_crc32_options(True)
    with pytest.raises(RuntimeError, match="checksum of data/0"):
        load(saved(torch.full((4,), 7, dtype=torch.uint8)).replace(b"\7" * 4, bytes(4)))


@pytest.mark.parametrize("write", [torch.save, safetensors.torch.save_file], ids=["zip", "safetensors"])
def test_an_index_gives_all_its_shards(tmp_path, write):
    def index(**places):
        (tmp_path / "blob").write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2), "utf-8-sig")
        return tmp_path / "snapshot" / "index.json"

    (tmp_path / "snapshot").mkdir()
    index().symlink_to(tmp_path / "blob")
    write({"a": torch.ones(1), "c": torch.zeros(1)}, tmp_path / "snapshot" / "one")
    write({"b": torch.full((1,), 2)}, tmp_path / "snapshot" / "two")
    loaded = pliant.load(index(a="one", b="two", c="one"))
    assert [(name, x.item()) for name, x in loaded.items()] == [("a", 1), ("b", 2), ("c", 0)]
    with pytest.raises(FileNotFoundError, match="shard 'three'"):
        pliant.load(index(a="one", b="three"))
    faults = {"two": "'two' lacks 'a'", "../blob": "outside its folder", "index.json": "in the shard .*damaged"}
    for name, message in faults.items():
        with pytest.raises(RuntimeError, match=message):
            pliant.load(index(a=name))
    with pytest.raises(RuntimeError, match="pass its path"):
        load(index(a="one").read_bytes())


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


def test_a_tensor_of_a_dtype_that_pliant_lacks_is_a_placeholder():
    tensors = {"packed": torch.ones(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), "scale": torch.ones(1)}
    for contents in (saved(tensors), safetensors.torch.save(tensors)):
        loaded = load(contents)
        assert (type(loaded["packed"]), loaded["scale"].item()) == (Placeholder, 1)


def test_safetensors_files_go_both_ways(tmp_path):
    tensors = {"a.weight": torch.arange(6.0).view(2, 3).bfloat16(), "steps": torch.tensor(3)}
    tensors |= {str(dtype): torch.arange(3).to(dtype) for dtype in safetensors.torch._TYPES.values()}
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
    loaded = pliant.load(tmp_path / "model", weights_only=False)
    assert isinstance(loaded, Placeholder) and __name__ not in sys.modules
    pliant.testing.assert_close(loaded.state_dict(), model.state_dict())
