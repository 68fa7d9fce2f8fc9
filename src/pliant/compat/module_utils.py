"""`pliant.nn.modules.utils`: helpers that custom layers borrow from PyTorch, although most names are private."""

from collections.abc import Callable, MutableMapping, Sequence
from functools import partial

from pliant.nn.functional.spatial import per_dimension


def _ntuple(n: int, name: str = "") -> Callable[[object], tuple[object, ...]]:
    return partial(per_dimension, rank=n)


_single, _pair, _triple, _quadruple = map(_ntuple, (1, 2, 3, 4))


def _reverse_repeat_tuple(t: Sequence[int], n: int) -> tuple[int, ...]:
    return tuple(item for item in t[::-1] for _ in range(n))


def consume_prefix_in_state_dict_if_present(state_dict: MutableMapping[str, object], prefix: str) -> None:
    """Take `prefix`, such as "module.", off the keys that have it."""
    for entries, bare in ((state_dict, None), (getattr(state_dict, "_metadata", {}), prefix.rstrip("."))):
        for key in [key for key in entries if key.startswith(prefix) or key == bare]:
            entries[key[len(prefix) :]] = entries.pop(key)
