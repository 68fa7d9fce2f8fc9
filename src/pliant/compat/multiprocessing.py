"""`pliant.multiprocessing`: every name of Python's `multiprocessing`. Another process gets a copy of a tensor."""

from multiprocessing import *  # noqa: F403

__all__ = ["get_all_sharing_strategies", "get_sharing_strategy", "set_sharing_strategy"]

_strategy = "file_descriptor"


def get_all_sharing_strategies() -> set[str]:
    """The names that `set_sharing_strategy` accepts."""
    return {"file_descriptor", "file_system"}


def get_sharing_strategy() -> str:
    """The name that was last set."""
    return _strategy


def set_sharing_strategy(new_strategy: str) -> None:
    """Choose how PyTorch would share memory between processes. Pliant copies tensors whichever is chosen."""
    global _strategy
    if new_strategy not in get_all_sharing_strategies():
        raise ValueError(f"set_sharing_strategy: expected 'file_descriptor' or 'file_system', not {new_strategy!r}")
    _strategy = new_strategy
