"""A checkpoint in several files, with an index that says which of them holds each tensor."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path, PurePath

from pliant.utils.serialization.limits import Refusal, parse_json


def is_index(head: bytes) -> bool:
    """Whether a file begins as JSON does. The length that begins a safetensors file has zero bytes."""
    return b"\0" not in head[:8] and head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")


def read_shards(index: bytes, path: object, read: Callable[[Path], object]) -> dict[str, object]:
    """The entries of all the shards that the `index` at `path` names. `read` gives those of one."""
    places = parse_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise Refusal("the file is JSON without a weight_map; give the weights, or the index of their shards")
    if not isinstance(path, str | bytes | os.PathLike):
        raise Refusal("the file is the index of shards that lie beside it; pass its path")
    # The path is not resolved: in a cache of Hugging Face, each file is a link to another folder.
    folder = Path(os.fsdecode(path)).parent
    shards: dict[PurePath, dict[str, object]] = {}
    for name in dict.fromkeys(map(PurePath, places.values())):
        if name.is_absolute() or ".." in name.parts:
            raise Refusal(f"the index names the shard {str(name)!r}, outside its folder; keep them together")
        if not (folder / name).is_file():
            raise FileNotFoundError(f"load: the index names the shard {str(name)!r}; put that file into {folder}")
        try:
            shard = read(folder / name)
        except Refusal as refusal:
            raise Refusal(f"in the shard {str(name)!r}, {refusal}") from None
        if not isinstance(shard, dict):
            raise Refusal(f"the shard {str(name)!r} holds a {type(shard).__name__}; it should hold a dict of tensors")
        shards[name] = shard
    merged = {}
    for key, name in places.items():
        if key not in shards[PurePath(name)]:
            raise Refusal(f"the shard {name!r} lacks {key!r}; get the index and the shards of one checkpoint")
        merged[key] = shards[PurePath(name)][key]
    return merged | {key: value for shard in shards.values() for key, value in shard.items() if key not in merged}
