"""Collectives as primitives. In a compiled program each is a host call, and `core.journal` keeps it from repeating."""

from __future__ import annotations

from typing import Any

import numpy as np

from pliant.core import journal
from pliant.core.contract import COUNT, TEXT, Signature
from pliant.core.primitive import Primitive, TensorType
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor, from_array
from pliant.distributed.transport import OneProcess
from pliant.distributed.world import job_for
from pliant.sizes.scope import using_scope
from pliant.sizes.symbolic import DataDependentError


class Collective(Primitive):
    """A primitive of one tensor that every rank calls together."""

    is_differentiable = False
    is_collective = True

    def __call__(self, tensor: Tensor, **params: object) -> Any:
        interpreter = state.interpreter
        if interpreter is not None and interpreter.keeps_tape:
            # Lazy mode drops its pending ops when one of them fails, and the other ranks would not.
            array = interpreter.freeze(tensor)
            with setting(interpreter=None), using_scope(None):
                return super().__call__(from_array(array), **params)
        if getattr(interpreter, "parent", None) is not None:
            # The derivative of a region runs it again.
            raise DataDependentError(f"{self.name}: a captured branch or loop cannot call a collective; move it out")
        return super().__call__(tensor, **params)

    def infer(self, tensor: TensorType, **params: object) -> TensorType:
        return tensor

    def evaluate(self, array: np.ndarray, **params: object) -> np.ndarray:
        job = job_for(self.name)
        arguments = [f"{array.dtype}{list(array.shape)}", *(f"{name}={params[name]}" for name in sorted(params))]
        description = f"{self.name}({', '.join(arguments)})"

        def exchange() -> np.ndarray:
            job.agree(description)
            return self.exchange(job, array, **params)

        result = journal.once(description, exchange)
        # The caller may write to the result, and a later attempt must not see that.
        return result.copy() if journal.is_open() else result

    def exchange(self, job: OneProcess, array: np.ndarray, **params: object) -> np.ndarray:
        """The result, as a new array, once the ranks have agreed on the call."""
        raise NotImplementedError


class AllReduce(Collective):
    """Every rank's tensor, combined element by element."""

    signature = Signature("T", op=TEXT)

    def exchange(self, job: OneProcess, array: np.ndarray, op: str) -> np.ndarray:
        return job.all_reduce(array, op)


class Broadcast(Collective):
    """The tensor of rank `source`."""

    signature = Signature("T", source=COUNT)

    def exchange(self, job: OneProcess, array: np.ndarray, source: int) -> np.ndarray:
        return job.broadcast(array, source)


class AllGather(Collective):
    """The tensors of all `count` ranks, stacked."""

    signature = Signature("T", count=COUNT)

    def infer(self, tensor: TensorType, count: int) -> TensorType:
        return TensorType((count, *tensor.shape), tensor.dtype)

    def exchange(self, job: OneProcess, array: np.ndarray, count: int) -> np.ndarray:
        if count != job.size:
            raise RuntimeError(f"all_gather: this program is for {count} ranks, not {job.size}; compile it again")
        return job.all_gather(array)


class Barrier(Collective):
    """Its input, once every rank has arrived."""

    signature = Signature("T")

    def exchange(self, job: OneProcess, array: np.ndarray) -> np.ndarray:
        return array.copy()


all_reduce = AllReduce("all_reduce")
broadcast = Broadcast("broadcast")
all_gather = AllGather("all_gather")
barrier = Barrier("barrier")
