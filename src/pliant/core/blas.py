"""Keep NumPy's BLAS on one thread while Pliant uses it: its bits vary with threads, and two pools fight."""

import functools
from typing import Any

from pliant.core.locks import fork_safe_lock

_lock = fork_safe_lock()
_users = 0
_previous_counts: dict[Any, int] = {}


@functools.cache
def _libraries() -> list[Any]:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


class single_threaded_blas:
    """Limit BLAS to one thread. The setting is global, so the last of several threads to leave restores it."""

    def __enter__(self) -> None:
        global _users
        with _lock:
            if _users == 0:
                _previous_counts.clear()
                for library in _libraries():
                    if (count := library.get_num_threads()) != 1:
                        _previous_counts[library] = count
                        library.set_num_threads(1)
            _users += 1

    def __exit__(self, *exception: object) -> None:
        global _users
        with _lock:
            _users -= 1
            if _users == 0:
                for library, count in _previous_counts.items():
                    library.set_num_threads(count)
