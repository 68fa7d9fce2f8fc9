"""The modes of the running thread: who interprets primitives, and whether the tape records them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from pliant.autograd.forward_ad import DualLevel
    from pliant.autograd.forward_mode import ForwardMode
    from pliant.core.dtypes import DType
    from pliant.core.location import Location
    from pliant.core.primitive import Primitive
    from pliant.core.storage import Storage
    from pliant.core.tape import TapeNode
    from pliant.core.tensor import Tensor
    from pliant.ops.making.generators import Generator

_Result = TypeVar("_Result")


class Interpreter(Protocol):
    """Something that gives primitives a meaning other than running them at once, as a tracer does."""

    # Whether the tape that is recorded now is the one that will be differentiated, rather than a replay of the graph.
    keeps_tape: bool
    # Whether equal ops that have a history may be one node. Not where gradients will be taken from the graph alone.
    merges_histories: bool
    # Whether a derivative that the user wrote may stay Python although the tape is not kept.
    keeps_python: bool

    def adopt(self, tensor: Tensor) -> Tensor:
        """The tensor that stands for `tensor` here. One from outside gets a stand-in, so the original never changes."""

    def run(self, primitive: Primitive, inputs: Sequence[Tensor], params: Mapping[str, Any]) -> tuple[Any, ...]:
        """The data of each result of `primitive` on adopted inputs."""

    def read(self, tensor: Tensor, lower: Any = None, upper: Any = None) -> Any:
        """The value of a 0-d tensor as a number, which may be symbolic. An integer is known to keep the bounds."""

    def freeze(self, tensor: Tensor) -> Any:
        """The elements of `tensor` as a NumPy array."""

    def peek(self, tensor: Tensor) -> Any:
        """The elements of `tensor` if they can be had without assuming anything, else `None`."""

    def value_of(self, tensor: Tensor) -> Any:
        """The data that stands for the elements of an adopted tensor."""

    def created(self, tensor: Tensor) -> None:
        """Told of each new tensor whose data is not an array."""

    def defers_write(self, target: Tensor, value: Tensor) -> bool:
        """Whether a write is to be recorded. If not, both tensors have arrays and it happens at once."""

    def writing(self, tensor: Tensor) -> None:
        """Told of each tensor whose data a write is about to replace."""

    def written(self, storage: Storage) -> None:
        """Told when a write is complete."""

    def noticing_history(self) -> None:
        """Told when the ops that follow might be others if other tensors had a history."""

    def reshaping(self, tensor: Tensor, op: str) -> None:
        """Told of each tensor whose shape is about to change in place. It may refuse."""

    def rebinding(self, tensor: Tensor) -> Tensor:
        """Told of each tensor that is about to be given other memory. It may refuse, or gives `_step_aside()`."""

    def overwrite(self, old: Tensor, new: Tensor) -> Any:
        """Data that has the elements of `new` and the history of `old`, for a write that autograd does not see."""

    def gradient_of(self, tensor: Tensor) -> Tensor | None:
        """The `.grad` of an adopted tensor."""


class _State(threading.local):
    interpreter: Interpreter | None = None
    grad_enabled = True
    # Set while tangents may be asked for: inside `func.jvp` or a level of `forward_ad`, which is then `dual_level`.
    forward: ForwardMode | None = None
    dual_level: DualLevel | None = None
    # Whether autograd is on for those tangents alone, since the user's code has turned it off.
    tangents_only = False
    # The dtype in which products run under autocast, or `None`.
    autocast: DType | None = None
    # The device of new tensors.
    default_device = "cpu"
    # The device of the op that is running, unless that is the CPU. What the op makes for itself goes there too.
    device: str | None = None
    # What draws random numbers in place of the default generator.
    generator: Generator | None = None
    # Memory that is about to be written anyway, so the next primitive that reads it first may put its result there.
    donated: Storage | None = None
    # Called with each new node of the tape. Anomaly detection uses it to note the forward line.
    node_observer: Callable[[TapeNode], None] | None = None
    # The user's line that traced nodes are credited to, if not the one that is running: in a replay or backward.
    location: Location | None = None
    # Called before an op warns. A trace that could not repeat the warning raises from it.
    warning_observer: Callable[[], None] | None = None
    # While Python is being captured: gives the version of a callable whose loads, stores and effects are logged.
    follower: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None


state = _State()


def builds_program() -> bool:
    """Whether a trace is under way of which only the graph will remain. In eager and lazy mode none is."""
    return state.interpreter is not None and not state.interpreter.keeps_tape


def followed(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """What to call in place of a user's function that the framework has found by itself, such as a hook."""
    return function if state.follower is None else state.follower(function)


@contextlib.contextmanager
def setting(**modes: Any) -> Iterator[None]:
    """Set some of this thread's modes for the duration of a block."""
    previous = {name: getattr(state, name) for name in modes}
    vars(state).update(modes)
    try:
        yield
    finally:
        vars(state).update(previous)
