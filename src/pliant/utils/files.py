"""Read and write whole files, given as paths or as open binary files."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import secrets
import stat
from collections.abc import Iterator
from typing import IO

File = str | os.PathLike[str] | IO[bytes]


def read_all(file: File) -> bytes:
    """The contents of a file, or what is left of an open one."""
    if not isinstance(file, str | os.PathLike):
        return file.read()
    with open(file, "rb") as opened:
        return opened.read()


def write_all(file: IO[bytes], contents: bytes) -> None:
    """Write `contents`, or raise. An unbuffered file may take only a part, and reports why at the next attempt."""
    while contents:
        count: int | None = file.write(contents)
        if count is None and not isinstance(file, io.RawIOBase):
            return
        if not count:
            raise OSError(errno.EAGAIN, f"save: the file took none of {len(contents)} bytes; give a blocking file")
        contents = contents[count:]


class Draft(io.BufferedWriter):
    """A new file that nothing else can see yet."""


@contextlib.contextmanager
def writing(file: File) -> Iterator[IO[bytes]]:
    """`file`, open for writing. Whatever goes wrong, a path holds either all that is written or what it held before."""
    if not isinstance(file, str | bytes | os.PathLike):
        if isinstance(file, io.TextIOBase) or not hasattr(file, "write"):
            raise TypeError(f"save: expected a path or a file opened with 'wb', not a {type(file).__name__}")
        yield file
        # A full disk would otherwise show only when the file is closed, if it ever is.
        getattr(file, "flush", lambda: None)()
    elif (os.path.exists(file) and not os.path.isfile(file)) or not os.path.basename(file):
        # A pipe or a device cannot be replaced by a file.
        with open(file, "wb") as opened:
            yield opened
    else:
        try:
            # Replacing a symbolic link would leave its target out of date.
            with _replacing(os.path.realpath(os.fsdecode(file))) as draft:
                yield draft
        except OSError as error:
            if error.errno is None:
                raise
            raise OSError(error.errno, error.strerror, os.fspath(file)) from None


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[Draft]:
    folder, old = os.path.dirname(path), os.stat(path) if os.path.exists(path) else None
    if old and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    temporary = os.path.join(folder, f".pliant-{secrets.token_hex(8)}.part")
    nameless = _nameless_file(folder)
    try:
        with Draft(io.FileIO(temporary, "xb") if nameless is None else io.FileIO(nameless, "wb")) as draft:
            if old:
                # Only root may give a file away, and some file systems have neither owners nor modes.
                with contextlib.suppress(OSError):
                    os.fchown(draft.fileno(), old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
                with contextlib.suppress(OSError):
                    os.fchmod(draft.fileno(), stat.S_IMODE(old.st_mode))
            yield draft
            draft.flush()
            os.fsync(draft.fileno())
            if nameless is not None:
                # An absolute path ignores the descriptor, but giving one makes Python follow the link.
                os.link(f"/proc/self/fd/{nameless}", temporary, src_dir_fd=nameless)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(temporary)
        raise
    # The new name survives a power cut only once the folder is on disk too. Not every file system can be asked to.
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        descriptor = os.open(folder, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        os.fsync(descriptor)


def _nameless_file(folder: str) -> int | None:
    """A file that vanishes with this process, however that ends. Only Linux has these, on local file systems."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None
