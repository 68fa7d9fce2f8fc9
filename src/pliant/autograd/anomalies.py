"""Anomaly detection: when a derivative fails or gives NaN, name the line of the forward pass that it belongs to."""

from __future__ import annotations

import contextlib
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pliant.autograd.presence import taken_apart
from pliant.core.location import user_location
from pliant.core.state import setting, state
from pliant.core.tape import Gradient, TapeNode
from pliant.core.tensor import Tensor
from pliant.primitives.checks import ensure
from pliant.sizes import as_template


@dataclass(frozen=True)
class _Detector:
    """The observer of new nodes while detection is on."""

    check_nan: bool

    def __call__(self, node: TapeNode) -> None:
        node.origin = state.location or user_location()


def is_anomaly_enabled() -> bool:
    """Whether anomaly detection is on in this thread."""
    return isinstance(state.node_observer, _Detector)


def is_anomaly_check_nan_enabled() -> bool:
    """Whether anomaly detection is on, and looks for NaN."""
    return isinstance(state.node_observer, _Detector) and state.node_observer.check_nan


@contextlib.contextmanager
def detect_anomaly(check_nan: bool = True) -> Iterator[None]:
    """Turn anomaly detection on for a block, which should hold both the forward and the backward pass."""
    with setting(node_observer=_Detector(check_nan)):
        yield


class set_detect_anomaly:
    """Turn anomaly detection on or off: at once when called, and until the end of the block when used as a context."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._previous = state.node_observer
        state.node_observer = _Detector(check_nan) if mode else None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        state.node_observer = self._previous


def _forward_line(node: TapeNode) -> str:
    if node.origin is None:
        return "its forward call was made before anomaly detection was turned on"
    return f"its forward call was at {node.origin}: {linecache.getline(*node.origin).strip()}"


def checked_backward(
    node: TapeNode, grads: Sequence[Tensor | None], wanted: Sequence[bool]
) -> Sequence[Gradient | None]:
    """`node.backward` while anomaly detection is on."""
    try:
        gradients = node.backward(grads, wanted)
    except Exception as error:
        error.add_note(f"{node.name()} failed; {_forward_line(node)}")
        raise
    for position, (gradient, is_wanted) in enumerate(zip(gradients, wanted)):
        if gradient is not None and is_wanted and is_anomaly_check_nan_enabled():
            message = f"{node.name()} returned nan values in the gradient of input {position}; {_forward_line(node)}"
            tensor, _ = taken_apart(gradient)
            ensure(tensor == tensor, as_template(message))
    return gradients
