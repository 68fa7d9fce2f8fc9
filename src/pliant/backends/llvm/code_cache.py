"""The disk cache of object code.

An entry is a digest followed by an object file. Loading damaged machine code could crash the process or give wrong
answers, so the digest is checked on every read. Whatever goes wrong with the disk costs only a recompile.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path

MAX_BYTES = 256 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size
# Each of 16 shelves is bounded alone, so that a write lists only a sixteenth of the cache.
_SHELVES = 16
_DISK_BLOCK_BYTES = 4096
_OUR_FILES = re.compile(r"[0-9a-f]{64}(\.\d+-\d+)?\.code")


def directory() -> Path:
    """Return the cache's folder: `PLIANT_CACHE_DIR`, or else `pliant` in the user's cache folder."""
    if chosen := os.environ.get("PLIANT_CACHE_DIR"):
        return Path(chosen).expanduser()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "pliant"


def fetch(description: str, produce: Callable[[], bytes]) -> bytes:
    """Return the code stored under `description`, which names all that it depends on, or produce and store it."""
    key = hashlib.sha256(description.encode()).hexdigest()
    try:
        path = directory() / key[0] / f"{key}.code"
    except RuntimeError:  # This user has no home folder.
        return produce()
    code = _read(path)
    if code is None:
        code = produce()
        with contextlib.suppress(OSError):
            _write(path, code)
            _trim(path.parent)
    return code


def _digest(path: Path, code: bytes) -> bytes:
    # With the name in the digest, a sound entry under another entry's name is rejected too.
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    code = entry[_DIGEST_BYTES:]
    if entry[:_DIGEST_BYTES] != _digest(path, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return code


def _write(path: Path, code: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.code")
    try:
        partial.write_bytes(_digest(path, code) + code)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _trim(shelf: Path) -> None:
    """Delete the entries used longest ago until the shelf is within its share of the bound."""
    entries = []
    for entry in list(os.scandir(shelf)):
        if _OUR_FILES.fullmatch(entry.name):
            with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
                status = entry.stat()
                entries.append((status.st_mtime_ns, max(status.st_size, _DISK_BLOCK_BYTES), entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES // _SHELVES:
            Path(path).unlink(missing_ok=True)
