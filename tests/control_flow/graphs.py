"""Capture a function's Python into a graph, without a backend."""

import functools

import pliant
from pliant.capture.control.branches import Capturing
from pliant.capture.log.values import Lessons
from pliant.capture.program import traced
from pliant.graph.verify import verify


def captured(function, *arrays):
    def admit(trace, arguments):
        for argument in arguments:
            trace.machine.use(argument)

    tensors = tuple(map(pliant.tensor, arrays))
    trace = traced(functools.partial(function, pliant), tensors, {}, Lessons(), Capturing.ALL, admit)
    if trace.error is not None:
        raise trace.exception()
    with trace.recording():
        graph = trace.tracer.finish(trace.machine.bridge.outward(trace.result))
    verify(graph)
    return graph
