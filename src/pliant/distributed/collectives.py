"""Operations that every rank calls together. Those on tensors work in compiled code too, and record no gradient."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

from pliant.core import dtypes, journal
from pliant.core.state import builds_program, setting
from pliant.core.tensor import Tensor
from pliant.distributed import primitives
from pliant.distributed.transport import OneProcess
from pliant.distributed.world import job_for
from pliant.ops.making.creation import full, zeros
from pliant.ops.shaping.joining import stack
from pliant.sizes import require_shape


class ReduceOp(enum.Enum):
    """How `all_reduce` combines the ranks' elements."""

    SUM = "SUM"
    AVG = "AVG"
    PRODUCT = "PROD"
    MIN = "MIN"
    MAX = "MAX"


def _job_for(op: str, group: object, async_op: bool, *tensors: object) -> OneProcess:
    job = job_for(op, group)
    if async_op:
        raise NotImplementedError(f"{op}: async_op=True is not supported; leave it out, and do not call wait()")
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor._is_wrapper:
            raise TypeError(f"{op}: expected a dense tensor, not a {type(tensor).__name__}; pass a tensor's values()")
    return job


def _check_source(op: str, source: Any, job: OneProcess) -> int:
    if source not in range(job.size):
        raise ValueError(f"{op}: src must be a rank from 0 to {job.size - 1}, not {source!r}")
    return int(source)


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: None = None, async_op: bool = False) -> None:
    """Replace `tensor`, on every rank, with the combination of all ranks' tensors."""
    job = _job_for("all_reduce", group, async_op, tensor)
    dtype = tensor.dtype
    if not isinstance(op, ReduceOp):
        raise TypeError(f"all_reduce: op must be a ReduceOp, such as ReduceOp.SUM, not {op!r}")
    is_ordered = op in (ReduceOp.MIN, ReduceOp.MAX)
    if (op is ReduceOp.AVG and not dtype.is_inexact) or (is_ordered and dtype.is_complex):
        raise ValueError(f"all_reduce: {op} is not defined for {dtype}; convert the tensor to a floating-point dtype")
    with setting(grad_enabled=False):
        # MPI has no arithmetic on booleans or 16-bit floats.
        wide = tensor.to(dtypes.int32 if dtype is dtypes.bool else dtypes.computation_dtype(dtype))
        if op is ReduceOp.AVG:
            tensor.copy_(primitives.all_reduce(wide, op="SUM") / job.size)
        elif is_ordered and dtype.is_floating_point:
            # MPI leaves the result open where there is a NaN, and ranks may then disagree.
            gathered = primitives.all_gather(wide, count=job.size)
            tensor.copy_(gathered.amin(0) if op is ReduceOp.MIN else gathered.amax(0))
        else:
            tensor.copy_(primitives.all_reduce(wide, op=op.value))


def broadcast(tensor: Tensor, src: int, group: None = None, async_op: bool = False) -> None:
    """Replace `tensor`, on every rank, with that of rank `src`."""
    source = _check_source("broadcast", src, _job_for("broadcast", group, async_op, tensor))
    with setting(grad_enabled=False):
        tensor.copy_(primitives.broadcast(tensor, source=source))


def all_gather(tensor_list: Sequence[Tensor], tensor: Tensor, group: None = None, async_op: bool = False) -> None:
    """Copy each rank's `tensor` into its entry of `tensor_list`. All have one shape; for others, gather objects."""
    job = _job_for("all_gather", group, async_op, tensor, *tensor_list)
    _check_length("all_gather", tensor_list, job)
    for target in tensor_list:
        # A copy would convert and broadcast without a word.
        if target.dtype is not tensor.dtype:
            raise ValueError(f"all_gather: the list holds a tensor of {target.dtype}; give it {tensor.dtype} ones")
        require_shape(target.shape, tensor.shape, "all_gather: the list holds a tensor of shape {}, and needs shape {}")
    with setting(grad_enabled=False):
        gathered = primitives.all_gather(tensor, count=job.size)
        for rank, target in enumerate(tensor_list):
            target.copy_(gathered[rank])


def barrier(group: None = None, async_op: bool = False) -> None:
    """Wait until every rank has called this."""
    _job_for("barrier", group, async_op)
    primitives.barrier(zeros((), dtype=dtypes.bool))


def mean_over_ranks(total: Tensor, count: int | Tensor) -> Tensor:
    """The sum of all ranks' `total` over the sum of their `count`: the mean loss of the joined batch.

    Its gradient is weighted so that the average over ranks, which `DistributedDataParallel` takes, is the gradient of
    that mean. So every token counts the same, however many each rank holds, even none.
    """
    job = _job_for("mean_over_ranks", None, False, total)
    if total.ndim or not total.dtype.is_floating_point or (isinstance(count, Tensor) and count.ndim):
        raise ValueError(
            f"mean_over_ranks: expected a floating-point scalar and a number, not a {total.dtype} tensor of shape "
            f"{tuple(total.shape)} and {count!r}; compute the loss with reduction='sum'"
        )
    count = count.detach().double() if isinstance(count, Tensor) else full((), count, dtype=dtypes.float64)
    sums = primitives.all_reduce(stack([total.detach().double(), count]), op="SUM")
    mean, weighted = sums[0] / sums[1], total.double() * (job.size / sums[1])
    # The difference is zero, and carries the gradient. It would be NaN for an infinite total.
    return (mean + (weighted - weighted.detach())).where(weighted.isfinite(), mean).to(total.dtype)


def _check_length(op: str, entries: Sequence[object], job: OneProcess) -> None:
    if len(entries) != job.size:
        raise ValueError(f"{op}: the list has {len(entries)} entries for {job.size} ranks; give it one for each")


def _gather_objects(description: str, job: OneProcess, value: object) -> list[Any]:
    if builds_program():
        raise RuntimeError(f"{description}: compiled code can exchange only tensors; call this outside")

    def exchange() -> list[object]:
        job.agree(description)
        return job.all_gather_object(value)

    return journal.once(description, exchange)


def all_gather_object(object_list: list[Any], obj: object, group: None = None) -> None:
    """Put each rank's `obj`, which is pickled, in its entry of `object_list`."""
    job = job_for("all_gather_object", group)
    _check_length("all_gather_object", object_list, job)
    object_list[:] = _gather_objects("all_gather_object", job, obj)


def broadcast_object_list(object_list: list[Any], src: int = 0, group: None = None) -> None:
    """Replace the entries of `object_list`, on every rank, with those of rank `src`, which are pickled."""
    job = job_for("broadcast_object_list", group)
    source = _check_source("broadcast_object_list", src, job)
    description = f"broadcast_object_list(src={source})"
    object_list[:] = _gather_objects(description, job, object_list if job.rank == source else None)[source]
