"""Move arrays and objects between the processes of a job. This is the only module that knows MPI."""

from __future__ import annotations

import atexit
import os
import sys
import time
from typing import Any

import numpy as np

from pliant.backends.cpu.threads import get_num_threads, set_num_threads
from pliant.core import journal

# Where the launchers of MPICH, Open MPI and Slurm put the number of processes.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_EXIT = "the end of the program"
# The launcher forwards output in its own time, and drops what it has not read when the job is aborted.
_SECONDS_TO_FORWARD_OUTPUT = 0.2


class OneProcess:
    """The job of a program that was started without a launcher."""

    rank, size = 0, 1

    def agree(self, description: str) -> None:
        """Wait until every rank is about to do something, and raise on all of them unless it is the same thing."""

    def all_reduce(self, array: np.ndarray, op: str) -> np.ndarray:
        """All ranks' arrays, combined by the MPI operation of this name."""
        return array.copy()

    def broadcast(self, array: np.ndarray, source: int) -> np.ndarray:
        """The array of rank `source`."""
        return array.copy()

    def all_gather(self, array: np.ndarray) -> np.ndarray:
        """All ranks' arrays, stacked."""
        return array[None].copy()

    def all_gather_object(self, value: Any) -> list[Any]:
        """All ranks' values."""
        return [value]


class MpiJob(OneProcess):
    """The processes that a launcher has started."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        # A communicator of our own keeps these messages apart from any that the program sends itself.
        self._world = mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._world.rank, self._world.size
        self._process = os.getpid()
        self._report = sys.excepthook
        sys.excepthook = self._abort
        atexit.register(self._leave)
        journal.is_needed = True
        self._share_processors()

    def _share_processors(self) -> None:
        neighbours = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        if "PLIANT_NUM_THREADS" not in os.environ and hasattr(os, "sched_getaffinity"):
            own = os.sched_getaffinity(0)
            sharing = sum(not own.isdisjoint(other) for other in neighbours.allgather(own))
            set_num_threads(min(get_num_threads(), max(1, len(own) // sharing)))
        neighbours.Free()

    def _abort(self, *exception: Any) -> None:
        """End the whole job, since the other ranks would wait for this one for ever."""
        self._report(*exception)
        if os.getpid() == self._process:
            sys.stdout.flush()
            print(f"Rank {self.rank} of {self.size} has failed, which ends the job.", file=sys.stderr, flush=True)
            time.sleep(_SECONDS_TO_FORWARD_OUTPUT)
            self._mpi.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        """Make a rank that still waits for this one raise. `sys.exit` does not pass through `sys.excepthook`."""
        if os.getpid() == self._process and not self._mpi.Is_finalized():
            try:
                self.agree(_EXIT)
            except RuntimeError as error:
                self._abort(type(error), error, None)

    def agree(self, description: str) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(f"{description}: a forked process is not a rank; call collectives in its parent")
        descriptions = self._world.allgather(description)
        for rank, other in enumerate(descriptions):
            if other != description:
                raise RuntimeError(
                    f"rank {self.rank} has reached {description}, but rank {rank} has reached {other}; every rank must "
                    "call the same collectives in the same order, and so take the same number of steps"
                )

    def all_reduce(self, array: np.ndarray, op: str) -> np.ndarray:
        result = np.empty(array.shape, array.dtype)
        self._world.Allreduce(np.ascontiguousarray(array).reshape(-1), result.reshape(-1), getattr(self._mpi, op))
        return result

    def broadcast(self, array: np.ndarray, source: int) -> np.ndarray:
        result = array.copy()
        self._world.Bcast(_bytes_of(result), source)
        return result

    def all_gather(self, array: np.ndarray) -> np.ndarray:
        result = np.empty((self.size, *array.shape), array.dtype)
        self._world.Allgather(_bytes_of(np.ascontiguousarray(array)), _bytes_of(result))
        return result

    def all_gather_object(self, value: Any) -> list[Any]:
        return self._world.allgather(value)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def join_job() -> OneProcess:
    """The job that this process belongs to. Call it once."""
    launched = max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)
    if launched == 1 and "PMIX_RANK" not in os.environ:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise RuntimeError("init_process_group: WORLD_SIZE is set, but not by MPI; start the program with mpiexec")
        return OneProcess()
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(
            "init_process_group: a launcher has started several processes, and joining them takes mpi4py; install "
            "Pliant with its `distributed` extra"
        ) from error
    if MPI.COMM_WORLD.size < launched:
        raise RuntimeError(
            f"init_process_group: the launcher has started {launched} processes, but MPI sees {MPI.COMM_WORLD.size}; "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
    return MpiJob(MPI)
