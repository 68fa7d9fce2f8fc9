"""The prover's work grows with the program, and no faster."""

import numpy as np

import pliant
from pliant.graph.tracer import Tracer
from pliant.sizes import prover


def bounds_tried(layers, monkeypatch):
    """Trace a decoding step whose caches each have sizes of their own."""
    tried, bounds = [], prover._Search._bounds
    tracer = Tracer()

    def counted(*arguments, **options):
        for bound in bounds(*arguments, **options):
            tried.append(bound)
            yield bound

    def given(length):
        shape = [tracer.new_symbol("s"), 4]
        return tracer.add_input(shape, pliant.float32, np.zeros((length, 4), np.float32))

    with monkeypatch.context() as patch, tracer.recording():
        patch.setattr(prover._Search, "_bounds", counted)
        x, start = given(5), tracer.add_size_input(3)
        end = start + x.shape[0]
        for _ in range(layers):
            keys, values = given(64), given(64)
            keys[start:end] = values[start:end] = x
            x = (x @ keys[:end].T).softmax(-1) @ values[:end]
    return len(tried)


def test_each_layer_of_a_preallocated_cache_costs_the_same(monkeypatch):
    assert bounds_tried(8, monkeypatch) < 5 * bounds_tried(2, monkeypatch) < 25_000
