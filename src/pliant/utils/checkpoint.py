"""Trade time for memory: forget what a function saved for its derivative, and compute it again when it is needed."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pliant.autograd.engine import run_backward
from pliant.autograd.function import separated
from pliant.capture.structures import leaves, map_leaves
from pliant.core.dispatch import current
from pliant.core.state import builds_program, setting, state
from pliant.core.tape import Edge, Gradient, Leaf, TapeNode, already_released, history_of, reachable
from pliant.core.tensor import Tensor
from pliant.ops.making.generators import get_rng_state, set_rng_state

__all__ = ["checkpoint", "checkpoint_sequential"]

_Result = TypeVar("_Result")


def _dense_tensors(value: object) -> list[Tensor]:
    """The dense form of each distinct tensor inside nested containers."""
    tensors = (current(leaf._unwrap()) for leaf in leaves(value) if isinstance(leaf, Tensor))
    return list({id(tensor): tensor for tensor in tensors}.values())


@contextlib.contextmanager
def _random_state(saved: Tensor | None) -> Iterator[None]:
    if saved is None:
        yield
        return
    present = get_rng_state()
    set_rng_state(saved)
    try:
        yield
    finally:
        set_rng_state(present)


class _Segment:
    """A call that can be made again. The nodes that it creates have an `order` of at least `floor`."""

    def __init__(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        preserve_rng_state: bool,
    ) -> None:
        self.call = functools.partial(function, *args, **kwargs)
        self.arguments = _dense_tensors((args, kwargs))
        self.versions = {tensor._storage: tensor._storage.version for tensor in self.arguments}
        self.random_state = get_rng_state() if preserve_rng_state else None
        self.autocast = state.autocast
        self.floor = TapeNode((), ()).order

    def computed(self, returned: object) -> list[Tensor]:
        """The tensors in `returned` whose history the call made."""
        return [x for x in _dense_tensors(returned) if x.grad_fn is not None and x.grad_fn.order >= self.floor]

    def nodes(self, outputs: Sequence[Tensor]) -> list[TapeNode]:
        """The part of the tape behind `outputs` that the call made."""
        behind = reachable((x._node for x in outputs if x._node is not None), self.floor)
        return [node for node in behind if node.order >= self.floor]

    def sources(self, outputs: Sequence[Tensor]) -> list[Edge]:
        """The edges by which gradients leave that part: to the arguments, and to parameters that the call found."""
        edges = (edge for node in self.nodes(outputs) for edge in node.edges if edge is not None)
        return list(dict.fromkeys(edge for edge in edges if edge[0].order < self.floor or isinstance(edge[0], Leaf)))

    def watch(self, outputs: Sequence[Tensor]) -> None:
        """Note the versions of what the call saved, so that a later write to a parameter is found too."""
        for node in self.nodes(outputs):
            for saved in node.kept() or ():
                self.versions.setdefault(saved.tensor._storage, saved.tensor._storage.version)
        # Outputs that are views of one another get separate histories, so a write to one would miss the other's.
        for storage, count in collections.Counter(output._storage for output in outputs).items():
            if count > 1:
                self.versions.setdefault(storage, storage.version)

    def repeat(self) -> list[Tensor]:
        """The computed outputs again, with their history."""
        if any(storage.version != version for storage, version in self.versions.items()):
            raise RuntimeError(
                "checkpoint: a tensor needed for gradient computation has been modified by an inplace operation, so "
                "the function cannot be run again; write to a clone() of it instead"
            )
        with _random_state(self.random_state), setting(grad_enabled=True, autocast=self.autocast):
            return self.computed(self.call())


class CheckpointBackward(TapeNode):
    """Stands on the tape for all the nodes of a segment."""

    __slots__ = ("segment",)

    def __init__(self, segment: _Segment, outputs: Sequence[Tensor]) -> None:
        super().__init__((), outputs)
        self.edges = [*segment.sources(outputs)]
        self.segment: _Segment | None = segment

    def backward(self, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Gradient | None]:
        if self.segment is None:
            raise already_released(self)
        outputs, floor = self.segment.repeat(), self.segment.floor
        # A leaf that the function made itself is a new one each time.
        sources = {edge for edge in self.segment.sources(outputs) if edge[0].order < floor}
        is_same = sources == {edge for edge in self.edges if edge is not None and edge[0].order < floor}
        if not is_same or [(x.shape, x.dtype) for x in outputs] != self.outputs:
            raise RuntimeError(
                "checkpoint: the function did something else when it was run again; pass whatever changes between "
                "the forward and the backward pass as an argument"
            )
        seeds = [(edge, grad) for x, grad in zip(outputs, grads) if (edge := history_of(x)) and grad is not None]
        targets = [edge for edge, is_wanted in zip(self.edges, wanted) if edge is not None and is_wanted]
        gradients = dict(zip(targets, run_backward(seeds, targets, False, state.grad_enabled, floor)))
        return [None if edge is None else gradients.get(edge) for edge in self.edges]

    def release(self) -> None:
        self.segment = None


def checkpoint(
    function: Callable[..., _Result],
    *args: object,
    use_reentrant: bool | None = None,
    context_fn: None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: object,
) -> _Result:
    """`function(*args, **kwargs)`, keeping only the arguments for the backward pass, which runs the function again.

    The second run draws the same random numbers unless `preserve_rng_state` is false. `use_reentrant`,
    `determinism_check`, `debug` and `early_stop` have no effect.
    """
    if context_fn is not None:
        raise NotImplementedError("checkpoint: context_fn is not supported; enter the context inside the function")
    # Tangents are read from the whole tape.
    if not state.grad_enabled or state.forward is not None:
        return function(*args, **kwargs)
    segment = _Segment(function, args, kwargs, preserve_rng_state)
    if not builds_program():
        return _with_node(segment, function(*args, **kwargs))[0]
    # Eager code has no use for the tracer, which these would load.
    from pliant.autograd.recomputation import forget_since, mark
    from pliant.capture.repeating import expect_by_the_end, watching

    start = mark()
    with watching() as watch:
        returned = function(*args, **kwargs)
    if not watch.has_changes:
        forget_since(start, _dense_tensors(returned))
        return returned
    returned, node = _with_node(segment, returned)
    expect_by_the_end(
        lambda: node.segment is None or not node.outputs,
        "it checkpoints a function that changes state, which a later backward pass must do again",
    )
    return returned


def _with_node(segment: _Segment, returned: _Result) -> tuple[_Result, CheckpointBackward]:
    """What the segment has returned, with one node in place of its history."""
    outputs = segment.computed(returned)
    segment.watch(outputs)
    results = [separated(output, segment.arguments) for output in outputs]
    node = CheckpointBackward(segment, outputs)
    node.attach(results)
    replacements = {id(output): result for output, result in zip(outputs, results)}

    def replaced(leaf: object) -> object:
        if isinstance(leaf, Tensor) and (result := replacements.get(id(leaf._unwrap()))) is not None:
            return leaf._rewrap(result)
        return leaf

    return map_leaves(replaced, returned), node


def checkpoint_sequential(
    functions: Iterable[Callable[[_Result], _Result]],
    segments: int,
    input: _Result,
    use_reentrant: bool | None = None,
    **kwargs: Any,
) -> _Result:
    """Run a `Sequential`, or a list of functions, as `segments` parts, of which all but the last are checkpointed."""
    steps = list(functions)
    if not 1 <= segments <= len(steps):
        raise ValueError(f"checkpoint_sequential: segments must be between 1 and {len(steps)}, not {segments}")

    def run(part: Sequence[Callable[[_Result], _Result]], value: _Result) -> _Result:
        return functools.reduce(lambda result, step: step(result), part, value)

    length = len(steps) // segments
    last = length * (segments - 1)
    for start in range(0, last, length):
        input = checkpoint(run, steps[start : start + length], input, **kwargs)
    return run(steps[last:], input)
