"""Every primitive keeps its contract. A new one is tested as soon as it is defined, with no record here.

`CONTRACT_SAMPLES=40 pytest tests/graph/test_contracts.py` is the long sweep.
"""

import contextlib
import functools
import importlib
import inspect
import json
import os

import numpy as np
import pytest
from graph.contract_samples import Sample, sample_of

import pliant
from pliant.backends.cpu.executable import Executable
from pliant.core import dtypes
from pliant.core.dispatch import apply, evaluate
from pliant.core.primitive import Primitive
from pliant.core.tensor import from_array
from pliant.graph.interpreter import interpret
from pliant.graph.regions import Cond, Loop
from pliant.graph.saved.encoding import decode_graph, encode_graph
from pliant.graph.saved.securing import secured
from pliant.graph.size_nodes import item
from pliant.graph.tracer import Tracer
from pliant.jagged import dispatch as jagged_dispatch
from pliant.jit.loading import register_primitives

SAMPLE_COUNT = int(os.environ.get("CONTRACT_SAMPLES", 4))

register_primitives()
importlib.import_module("pliant.distributed.primitives")
PRIMITIVES = {name: each for name, each in Primitive.registry.items() if each.__module__.startswith("pliant.")}


def runs_alone(primitive):
    """Not so one that needs other processes, code to run or a symbol to define. Those have tests of their own."""
    has_code = primitive.only_for_gradients or isinstance(primitive, Cond | Loop)
    return primitive.signature and not (primitive.is_collective or has_code or primitive is item)


SAMPLED = list(filter(runs_alone, PRIMITIVES.values()))
every_primitive = pytest.mark.parametrize("primitive", PRIMITIVES.values(), ids=repr)
every_sampled = pytest.mark.parametrize("primitive", SAMPLED, ids=repr)


@functools.cache
def samples(primitive):
    return [sample_of(primitive, seed) for seed in range(SAMPLE_COUNT)]


def outcome(primitive, sample):
    """The results, or `None` for a failure that the contract allows."""
    try:
        return evaluate(primitive, sample.arrays, sample.params)
    except Exception as error:
        if not primitive.can_fail(**sample.params):
            error.add_note(f"{primitive} says that it cannot fail, for {sample}")
            raise


def filled(sample, value):
    arrays = (np.full_like(array, value) if array.dtype.kind in "fc" else array for array in sample.arrays)
    return Sample(tuple(arrays), sample.params)


def traced(primitive, calls, keeps_results=True):
    tracer, outputs = Tracer(), []
    with tracer.recording():
        for call in calls:
            results = apply(primitive, [tracer.add_input(*each) for each in call.types], call.params)
            outputs += results if primitive.has_many_results else [results]
    return tracer.finish(outputs if keeps_results else [])


@every_primitive
def test_the_signature_has_the_parameters_that_evaluation_takes(primitive):
    assert primitive.signature is not None
    if inspect.ismethod(primitive.evaluate):
        parameters = inspect.signature(primitive.evaluate).parameters.values()
        named = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
        takes_more = any(each.kind is each.VAR_KEYWORD for each in parameters)
        assert named <= set(primitive.signature.params) if takes_more else named == set(primitive.signature.params)


@every_sampled
def test_results_have_the_inferred_types_and_only_views_alias(primitive):
    for sample in samples(primitive):
        before = [array.copy() for array in sample.arrays]
        results = outcome(primitive, sample)
        np.testing.assert_equal(list(sample.arrays), before)
        if results is None:
            continue
        types = [(result.shape, dtypes.BY_NUMPY[result.dtype]) for result in results]
        assert types == list(primitive.result_types(sample.types, sample.params)), sample
        given = [*sample.arrays, *(param for param in sample.params.values() if isinstance(param, np.ndarray))]
        for position, result in enumerate(results):
            is_shared = any(np.shares_memory(result, other) for other in (*given, *results[:position]))
            assert is_shared == (primitive.is_view and result.size > 0), sample


@every_sampled
def test_a_primitive_fails_only_if_it_says_so_and_then_is_never_dropped(primitive):
    for sample in samples(primitive):
        for value in (0, np.nan, np.inf):
            outcome(primitive, filled(sample, value))
        is_kept = any(node.primitive is primitive for node in traced(primitive, [sample], keeps_results=False).nodes)
        assert is_kept == primitive.can_fail(**sample.params)


@pytest.mark.parametrize("primitive", [each for each in PRIMITIVES.values() if each.is_view], ids=repr)
def test_a_view_has_the_strides_that_it_states_and_writes_back_what_it_shows(primitive):
    for sample in samples(primitive):
        (base,), params = sample.arrays, sample.params
        (view,) = outcome(primitive, sample)
        if not view.size:
            continue
        stated = primitive.strides(base.shape, tuple(step // base.itemsize for step in base.strides), bool, **params)
        for size, step, expected in zip(view.shape, view.strides, stated, strict=True):
            assert size == 1 or step == expected * view.itemsize, sample
        if primitive.is_invertible:
            value, expected = (np.arange(view.size) % 7).astype(view.dtype).reshape(view.shape), base.copy()
            primitive.evaluate(expected, **params)[...] = value
            actual = primitive.write_back(from_array(base), from_array(value), **params)
            np.testing.assert_array_equal(actual._data, expected, strict=True)


@every_sampled
def test_a_derivative_reads_only_what_is_saved_for_it(primitive):
    for sample in samples(primitive):
        if outcome(primitive, sample) is None:
            continue
        for position in range(len(sample.arrays)):
            inputs = [from_array(array) for array in sample.arrays]
            if not inputs[position].dtype.is_inexact:
                continue
            results = apply(
                primitive,
                [*inputs[:position], inputs[position].requires_grad_(), *inputs[position + 1 :]],
                sample.params,
            )
            for result in results if primitive.has_many_results else [results]:
                if result.requires_grad:
                    # A derivative may refuse, but an input that was not saved gives a TypeError or AttributeError.
                    with contextlib.suppress(NotImplementedError):
                        result.backward(pliant.ones_like(result), retain_graph=True)
            assert inputs[position].grad is None or inputs[position].grad.shape == inputs[position].shape


@every_sampled
def test_a_saved_and_compiled_call_gives_what_evaluation_does(primitive):
    calls = [sample for sample in samples(primitive) if outcome(primitive, sample) is not None]
    arrays = [array for call in calls for array in call.arrays]
    expected = [result for call in calls for result in outcome(primitive, call)]
    stored = {}

    def store(array):
        stored[str(len(stored))] = array
        return str(len(stored) - 1)

    text = json.dumps(encode_graph(traced(primitive, calls), store))
    graph = secured(decode_graph(json.loads(text), stored.__getitem__))
    np.testing.assert_equal(interpret(graph, arrays), expected)
    for position, (actual, result) in enumerate(zip(Executable(graph)(arrays), expected, strict=True)):
        message = repr(calls[position * len(calls) // len(expected)])
        np.testing.assert_allclose(actual, result, rtol=1e-4, atol=1e-5, strict=True, err_msg=message)


def test_each_jagged_rule_is_named_by_a_primitive_and_each_name_has_its_rule():
    assert {each.jagged_rule for each in PRIMITIVES.values()} - {None} == set(jagged_dispatch._rules)


def in_rows(array, rank):
    """Multiples of `array`, along two new leading axes of which the second is jagged."""
    entries = [array * (1 + step) if array.dtype.kind in "fc" else array for step in range(3)]
    values = np.stack(entries).reshape(len(entries), *(1,) * (rank - array.ndim), *array.shape)
    return pliant.jagged.from_offsets(from_array(values), OFFSETS)


OFFSETS = pliant.tensor([0, 2, 3])


def is_row_by_row(primitive):
    # A random draw also depends on the element's position in the batch.
    return primitive.jagged_rule in ("elementwise", "on_values", "matrix_function") and not primitive.name.startswith(
        "draw_"
    )


@pytest.mark.parametrize("primitive", list(filter(is_row_by_row, SAMPLED)), ids=repr)
def test_a_rule_for_any_leading_axes_gives_each_row_what_it_gets_alone(primitive):
    """The other rules depend on their axes, and `tests/jagged` holds them to a loop over rows."""
    for sample in samples(primitive)[:2]:
        if outcome(primitive, sample) is None:
            continue
        inputs = [in_rows(array, max(array.ndim for array in sample.arrays)) for array in sample.arrays]
        results = primitive(*inputs, **sample.params)
        for row, parts in enumerate(zip(*(x.unbind() for x in inputs))):
            alone = evaluate(primitive, [part.numpy()[None] for part in parts], sample.params)
            for result, expected in zip(results if primitive.has_many_results else [results], alone, strict=True):
                np.testing.assert_allclose(result.unbind()[row].numpy(), expected[0], rtol=1e-5, atol=1e-6, strict=True)
