"""How much a file may ask of the process that loads it."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

DEEPEST_SAVED = 250
# Each level of a saved object is at most three levels of JSON.
DEEPEST_LOADED = 1000

# In bytes: a file may become this much, and this many times its own size.
_ALLOWED_TO_ANY, _ALLOWED_PER_BYTE = 128 << 20, 200
# What a Python object counts as.
OBJECT_BYTES = 128

_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class Refusal(Exception):
    """A file that need not be damaged, but is not loaded. The message says why, and what to do."""


def too_deep() -> Refusal:
    """The refusal of a file whose values are nested past the limit."""
    return Refusal(f"the file's values are nested too deeply, past {DEEPEST_LOADED} levels; save a flatter structure")


def parse_json(text: bytes) -> Any:
    """The value of JSON in UTF-8. Its depth is measured first, since Python's parser recurses on the C stack."""
    brackets = np.frombuffer(_JSON_STRING.sub(b"", text).translate(None, _NOT_BRACKETS), np.int8)
    # The second bit is set in an opening bracket, and not in a closing one.
    if np.cumsum((brackets & 2) - 1).max(initial=0) > DEEPEST_LOADED:
        raise too_deep()
    return json.loads(text.decode("utf-8-sig"))


class Allowance:
    """The memory and work that a file of some size may still ask for. Compression and repetition can ask for any."""

    def __init__(self, file_size: int) -> None:
        self.file_size = file_size
        self.left = self.total = _ALLOWED_TO_ANY + _ALLOWED_PER_BYTE * file_size

    def spend(self, size: int) -> None:
        """Count `size` bytes, before they are allocated."""
        self.left -= size
        if self.left < 0:
            raise Refusal(
                f"the file has {self.file_size:,} bytes, but unfolds to more than the {self.total:,} that are allowed "
                "for that size; if it is a compressed archive, pack it again without compression"
            )
