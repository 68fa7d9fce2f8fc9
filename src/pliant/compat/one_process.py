"""`pliant.distributed`, for programs that import it and then run as one process."""

from __future__ import annotations

from typing import Any, NoReturn

from pliant.compat.accelerator import is_available

__all__ = ["destroy_process_group", "init_process_group", "is_available", "is_initialized"]


def is_initialized() -> bool:
    """False: there is no group of processes."""
    return False


def init_process_group(*args: Any, **kwargs: Any) -> NoReturn:
    """Raises, since Pliant trains in one process."""
    raise RuntimeError("init_process_group: Pliant trains in one process; run the program without a launcher")


def destroy_process_group(group: Any = None) -> NoReturn:
    """Raises, since there is no group."""
    raise RuntimeError("destroy_process_group: there is no group of processes; test is_initialized() first")
