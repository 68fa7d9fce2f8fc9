"""Keep NumPy's BLAS on one thread while Pliant uses it: its bits vary with threads, and two pools fight."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
_users = 0
_previous_counts: list[int] = []


@functools.cache
def _libraries() -> list[Any]:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread. The setting is global, so the last of several threads to leave restores it."""
    global _users
    with _lock:
        if _users == 0:
            _previous_counts[:] = [library.get_num_threads() for library in _libraries()]
            for library in _libraries():
                library.set_num_threads(1)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                for library, count in zip(_libraries(), _previous_counts):
                    library.set_num_threads(count)
