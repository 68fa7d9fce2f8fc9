"""`pliant.multiprocessing`: every name of Python's `multiprocessing`. Another process gets a copy of a tensor."""

import multiprocessing
from collections.abc import Callable
from multiprocessing import *  # noqa: F403
from multiprocessing.connection import wait

__all__ = ["get_all_sharing_strategies", "get_sharing_strategy", "set_sharing_strategy", "spawn"]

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


def spawn(
    fn: Callable[..., object],
    args: tuple[object, ...] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Run `fn(number, *args)` in `nprocs` processes, and wait for them. If one fails, stop the others and raise."""
    if not join:
        raise NotImplementedError("spawn: join=False is not supported; start each multiprocessing.Process yourself")
    start = multiprocessing.get_context(start_method).Process  # type: ignore[attr-defined]
    processes = [start(target=fn, args=(number, *args), daemon=daemon) for number in range(nprocs)]
    running = {}
    try:
        for process in processes:
            process.start()
            running[process.sentinel] = process
        while running:
            ended = running.pop(wait(list(running))[0])
            ended.join()
            if ended.exitcode:
                raise RuntimeError(
                    f"spawn: process {processes.index(ended)} ended with code {ended.exitcode}; see above"
                )
    finally:
        for process in running.values():
            process.terminate()
            process.join()
