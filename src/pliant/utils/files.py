"""Read and write whole files, given as paths or as open binary files."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from typing import IO

File = str | os.PathLike[str] | IO[bytes]


def read_all(file: File) -> bytes:
    """The contents of a file, or what is left of an open one."""
    if not isinstance(file, str | os.PathLike):
        return file.read()
    with open(file, "rb") as opened:
        return opened.read()


def write_atomically(file: File, contents: bytes) -> None:
    """Write `contents`. Whatever goes wrong, a path holds either all of them or what it held before."""
    if not isinstance(file, str | os.PathLike):
        file.write(contents)
        return
    # Replacing a symbolic link would leave its target out of date.
    path = os.path.realpath(file)
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device cannot be replaced by a file.
        with open(path, "wb") as opened:
            opened.write(contents)
        return
    temporary = os.path.join(os.path.dirname(path), f".pliant-{secrets.token_hex(8)}.part")
    try:
        with open(temporary, "xb") as opened:
            opened.write(contents)
            opened.flush()
            os.fsync(opened.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.remove(temporary)
        if isinstance(error, OSError) and error.filename == temporary:
            error.filename = os.fspath(file)
        raise
