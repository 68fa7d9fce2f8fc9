"""Move arrays and objects between the processes of a job. This is the only module that knows MPI."""

from __future__ import annotations

import atexit
import os
import pickle
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from pliant.backends.cpu.threads import get_num_threads, set_num_threads
from pliant.core import journal

# What PyTorch's launcher tells a process, and where the launchers of Open MPI, MPICH and Slurm put the same.
_LAUNCH_VARIABLES = {
    "RANK": ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"),
    "WORLD_SIZE": ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"),
    "LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"),
    "LOCAL_WORLD_SIZE": ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
}
# Before its version 4, which Open MPI lacks, MPI counts in 32 bits. A larger message goes in pieces.
_LARGEST_MESSAGE = 2**30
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
        if hasattr(os, "sched_getaffinity"):
            own = os.sched_getaffinity(0)
            sharing = sum(not own.isdisjoint(other) for other in neighbours.allgather(own))
            if not (os.environ.get("PLIANT_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")):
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
        for own, combined in zip(_pieces(np.ascontiguousarray(array)), _pieces(result)):
            self._world.Allreduce(own, combined, getattr(self._mpi, op))
        return result

    def broadcast(self, array: np.ndarray, source: int) -> np.ndarray:
        result = array.copy()
        self._broadcast_into(result, source)
        return result

    def _broadcast_into(self, array: np.ndarray, source: int) -> None:
        for piece in _pieces(_bytes_of(array)):
            self._world.Bcast(piece, source)

    def all_gather(self, array: np.ndarray) -> np.ndarray:
        result = np.empty((self.size, *array.shape), array.dtype)
        result[self.rank] = array
        if result.nbytes <= _LARGEST_MESSAGE:
            self._world.Allgather(self._mpi.IN_PLACE, _bytes_of(result))
        else:
            for source in range(self.size):
                self._broadcast_into(result[source : source + 1], source)
        return result

    def all_gather_object(self, value: Any) -> list[Any]:
        own = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        values = []
        for source, length in enumerate(self._world.allgather(len(own))):
            values.append(np.frombuffer(bytearray(own) if source == self.rank else bytearray(length), np.uint8))
            self._broadcast_into(values[-1], source)
        return [pickle.loads(pickled.data) for pickled in values]


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """Views that make up a contiguous array, each small enough for one message."""
    elements, step = array.reshape(-1), _LARGEST_MESSAGE // array.itemsize
    return (elements[start : start + step] for start in range(0, elements.size, step))


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def launch_variables() -> dict[str, str]:
    """The environment variables that PyTorch's launcher would have set. Without a launcher there are none."""
    found = {
        name: values[0]
        for name, sources in _LAUNCH_VARIABLES.items()
        if (values := [os.environ[source] for source in sources if source in os.environ])
    }
    # Programs take `RANK` to mean that they are distributed, which a lone task of Slurm is not meant to be.
    is_launched = "LOCAL_WORLD_SIZE" in found or int(found.get("WORLD_SIZE", 1)) > 1
    return found if is_launched else {}


def join_job() -> OneProcess:
    """The job that this process belongs to. Call it once."""
    launched = int(launch_variables().get("WORLD_SIZE", 1))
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
