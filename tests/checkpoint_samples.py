"""Small files of each format that `pliant.load` reads, and seeded damage to them.

usage: python tests/checkpoint_samples.py FIRST_SEED COUNT
"""

import argparse
import collections
import functools
import io
import json
import pathlib
import pickle
import random
import resource
import struct
import sys
import tarfile
import warnings
import zipfile

import numpy as np
import safetensors.torch
import torch

import pliant
from pliant.utils.serialization import safetensors_format
from pliant.utils.serialization.source import Source


def rezipped(contents, change, compression=zipfile.ZIP_STORED):
    """The archive with `change(name, data)` for each entry, and with checksums that fit."""
    source, file = zipfile.ZipFile(io.BytesIO(contents)), io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name in source.namelist():
            archive.writestr(name, change(name.partition("/")[2], source.read(name)))
    return file.getvalue()


def restructured(contents, change):
    """A file of Pliant's with `change(structure, arrays)` for its structure, and with a checksum that fits."""
    reader, file = safetensors_format.Reader(Source(io.BytesIO(contents))), io.BytesIO()
    arrays = {name: reader.array(name) for name in reader.entries}
    structure = change(reader.metadata["pliant.structure"], arrays)
    safetensors_format.write(file, arrays, reader.metadata | {"pliant.structure": structure})
    return file.getvalue()


def first_format():
    """A state dict in the tar format, which PyTorch still reads but cannot write."""
    dump = functools.partial(pickle.dumps, protocol=2)
    storages = dump(1) + dump((7, "cpu", torch.FloatStorage)) + struct.pack("<q6f", 6, *range(6)) + dump([(8, 7, 4, 2)])
    tensors = dump(2) + dump((1, 7, None)) + struct.pack("<6q", 2, 2, 2, 1, 2, 1)
    tensors += dump((2, 8, None)) + struct.pack("<4q", 1, 2, 1, 0)
    state = b"\x80\x02}(U\x06weightU\x011QU\x04biasU\x012Qu."
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:", format=tarfile.PAX_FORMAT) as archive:
        for name, data in {"sys_info": dump({}), "pickle": state, "tensors": tensors, "storages": storages}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue().rstrip(b"\0") + bytes(1024)


def written(save, value, **options):
    save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def _values(T):
    base = T.arange(12.0).view(3, 4)
    tensors = [base, base.t()[1:], T.nn.Parameter(base[0].bfloat16()), base > 3, T.tensor([1j]).conj()]
    tensors += [base.to(T.uint16), base[:2].to_sparse(), base[:2].to_sparse_csr()]
    tensors.append(T.nested.nested_tensor([base, base[:1]], layout=T.jagged))
    arguments = argparse.Namespace(folder=pathlib.Path("runs"), best=np.float32(1), counts=np.arange(2))
    others = [T.Size([1]), {2}, collections.deque([b"\xff"]), arguments, T.nn.Linear(1, 1)]
    return collections.OrderedDict(enumerate([*tensors, *others]))


@functools.cache
def samples():
    """The contents of a file of each format."""
    with warnings.catch_warnings(action="ignore"):
        theirs, ours = _values(torch), _values(pliant)
        theirs["objects"] = np.array([None, "a"], object)
        ours["scores"] = ours[8] @ ours[8].transpose(1, 2)
        return {
            "zip": written(torch.save, theirs),
            "deflated": rezipped(written(torch.save, theirs), lambda name, data: data, zipfile.ZIP_DEFLATED),
            "older": written(torch.save, theirs, _use_new_zipfile_serialization=False, pickle_protocol=4),
            "tar": first_format(),
            "script": written(torch.jit.save, torch.jit.script(torch.nn.Sequential(torch.nn.BatchNorm1d(1)))),
            "safetensors": safetensors.torch.save({"a": theirs[0], "b": theirs[3], "c": theirs[5]}),
            "pliant": written(pliant.save, ours),
        }


def _damaged_bytes(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice((1, 1, 2, 5))):
        place, other = generator.randrange(len(data) + 1), generator.randrange(len(data) + 1)
        pieces = (generator.randbytes(1), data[other : other + generator.randint(0, 9)], b"\xff", b"\xff" * 4, b"9")
        piece = generator.choice(pieces)
        data[place : place + generator.choice((len(piece), len(piece), len(piece), 0, 3))] = piece
    return bytes(data)


def _damaged_structure(text, arrays, generator):
    lists = [root := json.loads(text)]
    for node in lists:
        lists += [item for item in node if isinstance(item, list) and item]
    target, other = generator.choice(lists), json.loads(json.dumps(generator.choice(generator.choice(lists))))
    if generator.random() < 0.2:
        array = generator.choice([array for array in arrays.values() if array.dtype == np.int64])
        array.flat[generator.randrange(array.size)] = generator.choice((-1, 0, 5, 2**31, 2**62))
    else:
        target[generator.randrange(len(target))] = generator.choice((other, other, -1, 0, 1, 2**40, None, "", [], {}))
    return json.dumps(root)


def damaged(kind, seed):
    """A sample with seeded damage. Most of it is done under the checksums, so that it reaches the readers."""
    generator, contents = random.Random(f"{kind} {seed}"), samples()[kind]
    if kind in ("zip", "script") and seed % 4:
        target = ".py" if kind == "script" and seed % 4 == 1 else "data.pkl"
        return rezipped(contents, lambda name, data: _damaged_bytes(data, generator) if name.endswith(target) else data)
    if kind == "pliant" and seed % 4:
        return restructured(contents, lambda text, arrays: _damaged_structure(text, arrays, generator))
    return _damaged_bytes(contents, generator)


def is_refused(contents):
    """Whether `load` refuses a file. If it does not, every tensor must be readable. Anything else raises."""
    try:
        loaded = pliant.load(io.BytesIO(contents))
    except RuntimeError as error:
        assert str(error).startswith("load: ")
        return True
    for value in loaded.values() if isinstance(loaded, dict) else ():
        if isinstance(value, pliant.Tensor):
            stored = value._unwrap().detach()
            # A tensor that repeats one element may be of any size.
            assert stored.numel() > 2**20 or len(stored.numpy().tobytes()) == stored.nbytes
            if value.is_nested and value._packing.axes[0] is not None:
                value.tolist()
    return False


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    samples()
    in_use = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)
    for kind in samples():
        refusals = 0
        for seed in range(first, first + count):
            try:
                refusals += is_refused(damaged(kind, seed))
            except Exception as error:
                error.add_note(f"on the sample {kind!r} with seed {seed}")
                raise
        print(f"{kind}: {refusals} refused, and the rest loaded", flush=True)
