"""A damaged file is refused with a message, and one that only claims to be large takes no memory."""

import io
import json
import pickle
import tracemalloc
import zipfile

import pytest
import torch
from checkpoint_samples import damaged, is_refused, restructured, rezipped, samples, written

import pliant

KINDS = ["zip", "deflated", "older", "tar", "script", "safetensors", "pliant"]


def load(contents):
    return pliant.load(io.BytesIO(contents))


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_file_is_refused(kind):
    contents = samples()[kind]
    assert not is_refused(contents)
    # A tar file ends with padding.
    end = len(contents.rstrip(b"\0")) if kind == "tar" else len(contents)
    assert all(is_refused(contents[:length]) for length in range(0, end, end // 100 + 1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_refused_or_gives_tensors_that_can_be_read(kind):
    assert sum(is_refused(damaged(kind, seed)) for seed in range(120)) > 20


def with_pickle(text, compression=zipfile.ZIP_STORED):
    change = {"data.pkl": b"\x80\x02" + text + pickle.STOP}
    return rezipped(written(torch.save, None), lambda name, data: change.get(name, data), compression)


def with_structure(text):
    return restructured(written(pliant.save, None), lambda structure, arrays: text)


def with_header(header, size=None):
    return (size or len(header)).to_bytes(8, "little") + header


def jagged_with(offsets):
    def change(structure, arrays):
        arrays["offsets.0"][:] = arrays["offsets.1"][:] = offsets
        return structure

    rows = pliant.jagged.from_list([[1.0], [2.0]])
    return restructured(written(pliant.save, rows[:, None] * rows[:, :, None]), change)


def inflating():
    contents = bytearray(rezipped(written(torch.save, None), lambda name, data: data, zipfile.ZIP_DEFLATED))
    size = contents.index(b"PK\x01\x02") + 24
    contents[size : size + 4] = (2**32 - 2).to_bytes(4, "little")
    return bytes(contents)


HUGE_TENSOR = json.dumps({"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}).encode()
OLDER_START = written(torch.save, None, _use_new_zipfile_serialization=False)[:15]
DEQUES = b"ccollections\ndeque\nq\x00" + b")R" + b"h\x00)R" * 10_001 + b"a" * 10_001
ENCODING = b"c_codecs\nencode\nq\x00X\x00\x00\x01\x00" + b"a" * 2**16 + b"N\x86q\x01"
HOSTILE = {
    "long header": (lambda: with_header(b"{}", 2**31), "no complete header"),
    "huge tensor": (lambda: with_header(HUGE_TENSOR), "cut short"),
    "deep header": (lambda: with_header(b'{"a":' * 10**5), "nested too deeply"),
    "deep index": (lambda: b'{"a":' * 10**5, "nested too deeply"),
    "deep structure": (lambda: with_structure('["list",' * 10**5), "nested too deeply"),
    "unknown tag": (lambda: with_structure('["eval", "1"]'), "structure is not valid"),
    "absent tensor": (lambda: with_structure('["tensor", "absent", false, false]'), "structure is not valid"),
    "falling offsets": (lambda: jagged_with([0, 3, 2]), "offsets or the axes"),
    "huge rows": (lambda: jagged_with([0, 1, 2**31]), "unfolds to more"),
    "deep pickle": (lambda: with_pickle(b"]" * 10**4 + b"a" * (10**4 - 1)), "nested too deeply"),
    "deep deques": (lambda: with_pickle(DEQUES), "nested too deeply"),
    "slow key": (lambda: with_pickle(b"})" + b"q\x00h\x00\x86" * 100 + b"Ns"), "more than 256 parts"),
    "long bytes": (lambda: OLDER_START + b"\x8e" + (2**40).to_bytes(8, "little"), "damaged"),
    "far memo": (lambda: with_pickle(b"Nr\xff\xff\xff\x7fN"), "damaged"),
    "inflating entry": (inflating, "unfolds to more"),
    "repeated call": (lambda: with_pickle(ENCODING + b"h\x00h\x01R0" * 10**4), "unfolds to more"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_what_a_file_only_claims_is_refused_in_little_memory(name):
    make, message = HOSTILE[name]
    contents = make()
    pliant.load(io.BytesIO(written(pliant.save, None)))
    tracemalloc.start()
    try:
        with pytest.raises(RuntimeError, match=message):
            load(contents)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
