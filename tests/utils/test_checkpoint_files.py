"""No save loses data, and neither saving nor mapping takes memory."""

import errno
import gzip
import io
import os
import random
import resource
import signal
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch

import pliant
from pliant.utils import files


@pytest.fixture(params=["nameless", "named"])
def path(request, tmp_path, monkeypatch):
    """A path that holds `[1]`, on a file system with or without nameless files."""
    if request.param == "named":
        monkeypatch.setattr(files, "_nameless_file", lambda folder: None)
    pliant.save([1], tmp_path / "state")
    return tmp_path / "state"


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    with pytest.raises(TypeError, match=r"SGD at 'run.optimizer'; save its state_dict"):
        pliant.save({"run": {"optimizer": pliant.optim.SGD(pliant.nn.Linear(1, 1).parameters())}}, path)

    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    for name in ("replace", "fsync"):
        monkeypatch.setattr(os, name, fail)
        with pytest.raises(OSError, match=r"No space left on device: .*state'"):
            pliant.save([2], path)
        assert (pliant.load(path), os.listdir(path.parent)) == ([1], ["state"])


def test_a_save_keeps_links_and_modes(path):
    path.chmod(0o600)
    path.with_name("latest").symlink_to(path)
    pliant.save([2], path.with_name("latest"))
    assert (pliant.load(path), path.stat().st_mode & 0o777, path.with_name("latest").is_symlink()) == ([2], 0o600, True)


@pytest.mark.parametrize("buffering", [0, 2**20])
def test_a_full_disk_is_noticed(tmp_path, buffering):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with open(tmp_path / "state", "wb", buffering) as file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                pliant.save(pliant.zeros(999), file)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_save_that_is_killed_at_any_moment_leaves_a_whole_file(tmp_path):
    # Each child saves for ever, and its parent kills it when told to.
    program = """
import itertools, os, signal, sys, pliant
save, x = pliant.save, pliant.zeros(2**20)
save(x, sys.argv[1])
for _ in sys.stdin:
    if not (child := os.fork()):
        for count in itertools.count():
            x.numpy()[:] = count
            save(x, sys.argv[1])
    sys.stdin.readline()
    os.kill(child, signal.SIGKILL)
    print(os.waitpid(child, 0)[1], flush=True)
"""
    generator, pipes = random.Random(0), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "state"], **pipes) as parent:
        for _ in range(25):
            parent.stdin.write(b"start\n")
            time.sleep(generator.uniform(0, 0.06))
            parent.stdin.write(b"kill\n")
            assert int(parent.stdout.readline()) == signal.SIGKILL
            assert len(np.unique(pliant.load(tmp_path / "state").numpy())) == 1
    if (nameless := files._nameless_file(tmp_path)) is not None:
        os.close(nameless)
        # A file has its temporary name only when it is complete.
        assert all(len(pliant.load(path)) == 2**20 for path in tmp_path.iterdir())


def test_a_tensor_that_changes_during_a_save_never_makes_a_file_unreadable(tmp_path, monkeypatch):
    x = pliant.zeros(2**20)

    def training(file, contents):
        x.add_(1)
        file.write(contents)

    monkeypatch.setattr(pliant.serialization.safetensors_format, "write_all", training)
    pliant.save({"x": x}, tmp_path / "state")
    assert pliant.load(tmp_path / "state")["x"].shape == x.shape
    with pytest.raises(RuntimeError, match="'x' changed while it was written"):
        pliant.save({"x": x}, io.BytesIO())


def test_files_that_cannot_seek_or_take_little_at_a_time(tmp_path):
    class Narrow(io.RawIOBase):
        contents = b""

        def write(self, piece):
            self.contents += piece[:7]
            return len(piece[:7])

    pliant.save([pliant.ones(9)], narrow := Narrow())
    with gzip.open(tmp_path / "state.gz", "wb") as file:
        pliant.save([pliant.ones(9)], file)
    (tmp_path / "later").write_bytes(b"abc" + narrow.contents)
    with gzip.open(tmp_path / "state.gz") as compressed, open(tmp_path / "later", "rb") as later:
        later.seek(3)
        for file in (compressed, later):
            assert (pliant.load(file, mmap=True)[0] + 1).tolist() == [2] * 9
    with open(tmp_path / "later") as text, pytest.raises(TypeError, match="opened with 'rb'"):
        pliant.load(text)


def extra_memory(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_saving_copies_no_tensor_and_loading_each_once(tmp_path):
    x, save, load = pliant.ones(2048, 2048), pliant.save, pliant.load
    assert extra_memory(lambda: save([x, x.T, x[0].expand(2048, 2048)], tmp_path / "state"))[1] < 5
    assert extra_memory(lambda: load(tmp_path / "state"))[1] < 3 * 16 + 5


@pytest.mark.parametrize("form", ["pliant", "safetensors", "zip", "older"])
def test_a_mapped_file_takes_no_memory_and_is_never_written(tmp_path, form):
    path, state, load = tmp_path / "state", {"x": torch.ones(2**22)}, pliant.load
    if form == "pliant":
        pliant.save({"x": pliant.ones(2**22)}, path)
    elif form == "safetensors":
        safetensors.torch.save_file(state, path)
    else:
        # Bytes, since the older format does not align its elements.
        torch.save({"x": torch.ones(2**24, dtype=torch.uint8)}, path, _use_new_zipfile_serialization=form == "zip")
    mapped, megabytes = extra_memory(lambda: load(path, mmap=True))
    mapped["x"][0] = 7
    assert megabytes < 5 and load(path)["x"][0] == 1
    pliant.save({"x": mapped["x"][:2]}, path)
    assert (load(path)["x"].tolist(), mapped["x"][-1]) == ([7, 1], 1)
