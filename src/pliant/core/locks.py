"""Locks that `fork` waits for. A child has only the forking thread, so a lock that another held would never open."""

from __future__ import annotations

import os
import threading

_locks: list[threading.RLock] = []


class _Held(threading.local):
    locks: tuple[threading.RLock, ...] = ()


_held = _Held()


def fork_safe_lock() -> threading.RLock:
    """A re-entrant lock that no other thread holds at the moment of a fork. It lives as long as the process."""
    lock = threading.RLock()
    _locks.append(lock)
    return lock


def _release_all() -> None:
    held, _held.locks = _held.locks, ()
    for lock in held:
        lock.release()


def _acquire_all() -> None:
    # Waiting for one lock while holding none cannot deadlock, in whatever order other threads nest them.
    while missing := [lock for lock in _locks if lock not in _held.locks]:
        if not missing[0].acquire(blocking=False):
            _release_all()
            missing[0].acquire()
        _held.locks += (missing[0],)


os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
