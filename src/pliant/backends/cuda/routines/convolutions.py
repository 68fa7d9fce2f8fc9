"""Convolutions as direct sums, with a thread or a team of lanes for each element. They use no tiles yet."""

from __future__ import annotations

from collections.abc import Sequence

from pliant import scalar
from pliant.backends.cuda.frame import Plan
from pliant.backends.cuda.routines.elements import Elements, plan_elements
from pliant.compiler.kernel_ir import Call, loop_variable
from pliant.core.primitive import Index
from pliant.primitives.convolution import Window
from pliant.scalar.pairs import Element, from_parts, parts_of
from pliant.sizes.arithmetic import ceiling_divide, flatten_index, floor_divide, maximum, minimum, remainder
from pliant.sizes.expression import Extent, Symbol


def _window(call: Call) -> Window:
    return Window(*(call.node.params[name] for name in Window._fields))


def _sum(variables: Sequence[Symbol], term: Element) -> Element:
    for variable in reversed(variables):
        term = from_parts(*(scalar.reduce_over("add", variable, part) for part in parts_of(term)))
    return term


def _place(window: Window, outputs: Sequence[Extent], taps: Sequence[Extent]) -> list[Extent]:
    """Where in the image a tap of a window lies."""
    axes = zip(outputs, window.stride, window.padding, taps, window.dilation)
    return [output * stride - padding + tap * dilation for output, stride, padding, tap, dilation in axes]


def _padded(image: Elements, leading: Index, place: Sequence[Extent]) -> Element:
    """The element of an image at a `place` that may lie in its padding, where it is zero."""
    # A loop of one pass or none reads only what is there, even if the image is empty.
    once = [Symbol("r", maximum(at, 0), minimum(at, size - 1)) for at, size in zip(place, image.shape[2:])]
    return _sum(once, image[(*leading, *once)])


def plan_convolution(call: Call) -> Plan:
    """The response."""
    window = _window(call)

    def element(index: Index, image: Elements, filters: Elements) -> Element:
        batch, own, *outputs = index
        width = floor_divide(image.shape[1], window.groups)
        channel, taps = loop_variable("r", width), [loop_variable("r", count) for count in window.kernel]
        first = floor_divide(own, floor_divide(filters.shape[0], window.groups)) * width
        value = _padded(image, (batch, first + channel), _place(window, outputs, taps))
        return _sum([channel, *taps], value * filters[own, flatten_index((channel, *taps), (width, *window.kernel))])

    return plan_elements(call, element)


def plan_filters(call: Call) -> Plan:
    """The gradient of the filters."""
    window, (image, response) = _window(call), call.operands
    width = floor_divide(image.shape[1], window.groups)

    def element(index: Index, image: Elements, response: Elements) -> Element:
        own, channel, *taps = index
        batch, *outputs = (loop_variable("r", size) for size in (response.shape[0], *response.shape[2:]))
        first = floor_divide(own, floor_divide(response.shape[1], window.groups)) * width
        value = _padded(image, (batch, first + channel), _place(window, outputs, taps))
        return _sum([batch, *outputs], value * response[(batch, own, *outputs)])

    return plan_elements(call, element, (response.shape[1], width, *window.kernel))


def plan_transposed(call: Call) -> Plan:
    """The image. Each of its elements collects from the windows that cover it."""
    window, channels = _window(call), call.results[0].shape[1]

    def element(index: Index, response: Elements, filters: Elements) -> Element:
        batch, channel, *place = index
        width, count = floor_divide(channels, window.groups), floor_divide(filters.shape[0], window.groups)
        member, taps = loop_variable("r", count), [loop_variable("r", size) for size in window.kernel]
        own, outputs = floor_divide(channel, width) * count + member, []
        for axis, at in enumerate(place):
            # There is a window here only if the stride divides this.
            reach, stride = at + window.padding[axis] - taps[axis] * window.dilation[axis], window.stride[axis]
            last = minimum(floor_divide(reach, stride), response.shape[2 + axis] - 1)
            outputs.append(Symbol("r", maximum(ceiling_divide(reach, stride), 0), last))
        weight = filters[own, flatten_index((remainder(channel, width), *taps), (width, *window.kernel))]
        return _sum([*taps, *outputs, member], response[(batch, own, *outputs)] * weight)

    return plan_elements(call, element)
