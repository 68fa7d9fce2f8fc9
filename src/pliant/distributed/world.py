"""The one group of processes, and this process's place in it."""

from __future__ import annotations

import functools
from datetime import timedelta

from pliant.capture.models.pure import asked_before_each_call
from pliant.distributed.transport import OneProcess, join_job

# MPI cannot start twice, so the job outlives `destroy_process_group`.
_job = functools.cache(join_job)
_is_initialized = False


def is_available() -> bool:
    """True: without MPI, the group is this one process."""
    return True


@asked_before_each_call
def is_initialized() -> bool:
    """Whether `init_process_group` has been called."""
    return _is_initialized


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
) -> None:
    """Join the processes that `mpiexec` has started, or without a launcher form a group of one.

    Every `backend` means MPI, whose launcher takes the place of `init_method`. It decides `world_size` and `rank` too,
    so if they are given they are only checked. `timeout` has no effect: a rank waits for as long as the others run.
    """
    global _is_initialized
    if _is_initialized:
        raise ValueError("init_process_group: the group exists already; test is_initialized() first")
    job = _job()
    if world_size not in (-1, job.size) or rank not in (-1, job.rank):
        raise ValueError(
            f"init_process_group: this process is rank {job.rank} of {job.size}, not rank {rank} of {world_size}; "
            "leave both out, and start the program with `mpiexec -n COUNT`"
        )
    _is_initialized = True


def destroy_process_group(group: None = None) -> None:
    """Leave the group."""
    global _is_initialized
    job_for("destroy_process_group", group)
    _is_initialized = False


def job_for(op: str, group: object = None) -> OneProcess:
    """The job, for an op that needs one."""
    if not _is_initialized:
        raise ValueError(f"{op}: there is no group of processes; call distributed.init_process_group() first")
    if group is not None:
        raise NotImplementedError(f"{op}: there is only the group of all processes, not {group!r}; leave `group` out")
    return _job()


@asked_before_each_call
def get_rank(group: None = None) -> int:
    """This process's number, from 0."""
    return job_for("get_rank", group).rank


@asked_before_each_call
def get_world_size(group: None = None) -> int:
    """The number of processes."""
    return job_for("get_world_size", group).size
