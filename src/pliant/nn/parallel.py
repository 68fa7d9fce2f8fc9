"""Wrappers that train copies of one model on different data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pliant
from pliant import distributed
from pliant.autograd.completion import after_backward
from pliant.autograd.engine import possible_grad
from pliant.autograd.hooks import after_possible_accumulation
from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.nn.modules.module import Module
from pliant.ops.types import DeviceLike

__all__ = ["DataParallel", "DistributedDataParallel", "data_parallel"]


def data_parallel(
    module: Module,
    inputs: object,
    device_ids: object = None,
    output_device: DeviceLike = None,
    dim: int = 0,
    module_kwargs: dict[str, object] | None = None,
) -> object:
    """Call `module`, as `DataParallel` does."""
    return module(*(inputs if isinstance(inputs, tuple) else (inputs,)), **(module_kwargs or {}))


class DataParallel(Module):
    """Calls `module`, as PyTorch's does on a machine without GPUs. Keys of its state dict begin with "module."."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: object, **kwargs: object) -> Any:
        return self.module(*args, **kwargs)


class DistributedDataParallel(Module):
    """Keeps `module` the same on every rank: it starts as rank 0's, and `backward()` averages its gradients.

    Any backward pass that reaches one of the parameters does that, outside `no_sync`, and with `broadcast_buffers` it
    also copies rank 0's buffers. A parameter that a rank has not used counts as having a gradient of zero there. The
    arguments after `bucket_cap_mb` are PyTorch's speed hints, and have no effect.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        *,
        process_group: None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        if device_ids or output_device is not None:
            raise ValueError("DistributedDataParallel: there is only the CPU; leave device_ids and output_device out")
        self.module = module
        self.broadcast_buffers = broadcast_buffers
        self.bucket_bytes_cap = int((25 if bucket_cap_mb is None else bucket_cap_mb) * 2**20)
        self.require_backward_grad_sync = True
        if distributed.get_world_size(process_group) > 1:
            self._check_same_model()
            self._broadcast([*module.parameters(), *module.buffers()])
        self._watch_parameters()

    def __setstate__(self, attributes: dict[str, object]) -> None:
        # Copies of parameters have no hooks.
        vars(self).update(attributes)
        self._watch_parameters()

    def _watch_parameters(self) -> None:
        self._identities = frozenset(map(id, self.module.parameters()))
        if not distributed.is_initialized() or distributed.get_world_size() == 1:
            return
        for parameter in self.module.parameters():
            if parameter.dtype.is_inexact:
                # A frozen parameter takes no hook, but keeps one until it is unfrozen.
                is_trained = parameter.requires_grad
                after_possible_accumulation(parameter.requires_grad_(), self._on_gradient)
                parameter.requires_grad_(is_trained)

    def forward(self, *args: object, **kwargs: object) -> Any:
        for name, parameter in self.module.named_parameters():
            if id(parameter) not in self._identities:
                raise RuntimeError(
                    f"DistributedDataParallel: the parameter {name} is new, so ranks would not agree on it; finish "
                    "building the module before wrapping it, and load weights without assign=True"
                )
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let gradients accumulate on each rank alone. The next backward pass outside averages the sums."""
        previous, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = previous

    def _check_same_model(self) -> None:
        tensors = [*self.module.named_parameters(), *self.module.named_buffers()]
        own = [f"{name}: {x.dtype}{list(x.shape)}, requires_grad={x.requires_grad}" for name, x in tensors]
        models: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(models, own)
        for rank, model in enumerate(models):
            for first, other in zip([*models[0], "nothing"], [*model, "nothing"]):
                if first != other:
                    raise RuntimeError(
                        f"DistributedDataParallel: where rank 0 has {first}, rank {rank} has {other}; build the same "
                        "model on every rank"
                    )

    def _on_gradient(self) -> None:
        after_backward(self._synchronize)

    def _synchronize(self) -> None:
        if not self.require_backward_grad_sync:
            return
        with pliant.no_grad():
            for bucket in self._buckets(x for x in self.module.parameters() if x.requires_grad):
                _average_gradients(bucket)
            if self.broadcast_buffers:
                self._broadcast(self.module.buffers())

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        for bucket in self._buckets(tensors):
            joined = pliant.cat([tensor.detach().reshape(-1) for tensor in bucket])
            distributed.broadcast(joined, 0)
            for tensor, part in zip(bucket, joined.split([tensor.numel() for tensor in bucket])):
                # Through `data`, since a graph that is retained may have saved a buffer.
                tensor.data.copy_(part.view(tensor.shape))

    def _buckets(self, tensors: Iterable[Tensor]) -> list[list[Tensor]]:
        """Groups of one dtype, each small enough to be sent as one message unless it is a single tensor."""
        buckets: list[list[Tensor]] = []
        latest: dict[DType, list[Tensor]] = {}
        used: dict[DType, int] = {}
        for tensor in tensors:
            dtype, size = tensor.dtype, tensor.numel() * tensor.dtype.itemsize
            if dtype not in latest or used[dtype] + size > self.bucket_bytes_cap:
                latest[dtype], used[dtype] = [], 0
                buckets.append(latest[dtype])
            latest[dtype].append(tensor)
            used[dtype] += size
        return buckets


def _average_gradients(parameters: list[Tensor]) -> None:
    gradients = list(map(possible_grad, parameters))
    parts = [pliant.zeros_like(x) if gradient is None else gradient for x, gradient in zip(parameters, gradients)]
    # A parameter that no rank has used keeps `None`, so that optimizers skip it as they would in one process.
    conditions = [gradient is not None and gradient._exists for gradient in gradients]
    is_used = pliant.tensor(conditions, dtype=parameters[0].dtype, device=parameters[0].device)
    joined = pliant.cat([*(part.reshape(-1) for part in parts), is_used])
    distributed.all_reduce(joined, distributed.ReduceOp.AVG)
    *averages, shares = joined.split([*(x.numel() for x in parameters), len(parameters)])
    for position, (parameter, gradient, average) in enumerate(zip(parameters, gradients, averages)):
        if gradient is not None:
            if gradient.requires_grad:
                raise NotImplementedError(
                    "DistributedDataParallel: the average of gradients has no derivative; use autograd.grad in place "
                    "of backward(create_graph=True)"
                )
            gradient.copy_(average.view(parameter.shape))
            if gradient._exists is not True:
                gradient._exists = (shares[position] != 0).item()
        elif shares[position] != 0:
            parameter.grad = average.view(parameter.shape).clone()
