"""The one rule: an op on a jagged tensor equals the dense op on each row alone, to the second derivative."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pliant
import pliant.nn.functional as F
from pliant import jagged
from pliant.graph.interpreter import interpret
from pliant.graph.tracer import Tracer

WIDTH = 4


def weights(*shape):
    return pliant.from_numpy(np.random.default_rng(len(shape)).normal(size=shape))


def heads(x):
    return x.unflatten(-1, (2, 2)).transpose(1, 2)


def scores(x):
    return x @ x.sin().transpose(1, 2)


def channels(x):
    return x.transpose(1, 2)


def assigned(x, key, value):
    x = x * 1
    x[key] = value
    return x


def attention(query, key, **options):
    return F.scaled_dot_product_attention(heads(query), heads(key), heads(key.cos()), **options)


def merged_heads(x):
    batch, length, _ = x.shape
    q = heads(x).reshape(batch * 2, length, 2)
    return pliant.bmm(pliant.bmm(q, q.transpose(1, 2)).softmax(-1), q).view(batch, 2, length, 2)


def distances(x):
    positions = pliant.arange(x.shape[1])
    return positions[:, None] - positions


# Each takes `x` of shape (B, j, 4) and `y` of shape (B, 4), and gives a tensor with the batch first.
ANY_LENGTH = {
    "elementwise": lambda x, y: pliant.where(x > 0, x.exp() * y[:, None], x * weights(4)) + 1,
    "in place": lambda x, y: (x * 2).add_(y[:, None]).mul_(x),
    "complex": lambda x, y: (pliant.complex(x, x * x) * 1j).exp().sum(1).imag,
    "sum": lambda x, y: x.sum(1) * y + x.sum((1, 2))[:, None] + x.sum(2).sum(1, keepdim=True),
    "prod": lambda x, y: x.prod(1) + x.prod(2).sum(1)[:, None],
    "amax with initial": lambda x, y: x.amax(1, initial=0.0) + x.amin((1, 2), initial=1.0)[:, None],
    "any and all": lambda x, y: (x > 0).any(1) * y + (x > 0).all(1),
    "softmax": lambda x, y: x.softmax(1) + x.log_softmax(2) + x.log_softmax(1),
    "cumsum": lambda x, y: x.cumsum(1) + x.cumsum(2) + (x > 0).cumsum(1),
    "cumsum with heads": lambda x, y: heads(x).cumsum(2) + heads(x).cumsum(1),
    "other scans": lambda x, y: x.tanh().cumprod(1) + x.logcumsumexp(1) + x.cummax(1).values + x.cummin(1).indices,
    "sort": lambda x, y: x.sort(1).values + x.argsort(1, descending=True) + x.sort(2).values,
    "sort of vectors": lambda x, y: x[..., 0].sort(descending=True).values,
    "flip": lambda x, y: x.flip(1) + x.flip(1, 2) * x.flip(2),
    "roll": lambda x, y: x.roll(2, 1) * x,
    "last entries": lambda x, y: x[:, -3:],
    "shifted": lambda x, y: x[:, 1:] * x[:, :-1] + x.diff(dim=1),
    "strided": lambda x, y: x[:, 1::2, 1:3],
    "half": lambda x, y: x[:, x.shape[1] // 2 :],
    "mask": lambda x, y: x[x[..., 0] > 0] if x._is_wrapper else x[:, x[0, :, 0] > 0],
    "mask of elements": lambda x, y: x[x > 0] if x._is_wrapper else x[x > 0][None],
    "masked fill": lambda x, y: x.masked_fill(x < 0, 2) * assigned(x, x > 1, 3),
    "assigned slice": lambda x, y: assigned(x, (slice(None), slice(1, None)), x[:, :-1] * y[:, None]),
    "cat along length": lambda x, y: pliant.cat([y[:, None], x, x[:, 1:].sin()], 1),
    "cat along features": lambda x, y: pliant.cat([x, y[:, None].expand_as(x)], 2),
    "stack": lambda x, y: pliant.stack([x, x.sin()], 1),
    "pad": lambda x, y: F.pad(x, (1, 0, 2, 1), value=1.5),
    "repeat": lambda x, y: x.repeat(1, 2, 1),
    "flatten": lambda x, y: heads(x).flatten(1) * x.flatten(1),
    "reshape": lambda x, y: x.reshape(x.shape[0], -1, 2).sum(2),
    "reshape across axes": lambda x, y: heads(x).reshape(x.shape),
    "through the values": lambda x, y: (x.view(x.shape[0] * x.shape[1], 4) @ weights(4, 4)).view(x.shape) * x,
    "positions": lambda x, y: x + F.embedding(pliant.arange(x.shape[1]), weights(400, 4)),
    "table slice": lambda x, y: x * weights(1, 400, 4)[:, : x.size(1)],
    "table sliced twice": lambda x, y: scores(x) * weights(1, 70, 70)[:, : x.size(1), : x.size(1)],
    "table sliced by two lengths": lambda x, y: weights(70, 70)[: x.size(1), 1 : x.size(1) // 2 + 1] @ x[:, 1::2],
    "features sliced by the length": lambda x, y: x.repeat(1, 1, 16)[..., : x.size(1)],
    "rounded length": lambda x, y: x[:, : math.floor(x.size(1) * 0.7)],
    "sums of a table": lambda x, y: x * weights(70, 4)[: x.size(1)].sum(0).sort().values,
    "counts without a batch": lambda x, y: (
        x * weights(4).scatter_add(0, distances(x).flatten() % 4, distances(x).flatten().double())
    ),
    "joined scores": lambda x, y: (
        pliant.cat([scores(x), x, scores(x).sin()], 2) @ pliant.cat([x, y[:, :, None] * y[:, None], x], 1)
    ),
    "repeated positions": lambda x, y: x.repeat(1, 2, 1) * pliant.arange(x.size(1)).repeat(2)[:, None],
    "length as a number": lambda x, y: x.sum(1) / (x.shape[1] + 1) + (x * (x.size(1) + 2) ** -0.5).sum(1),
    "zeros of a shape": lambda x, y: x + pliant.ones(x.shape, dtype=x.dtype) + x.new_ones(x.shape[:2])[..., None],
    "gather": lambda x, y: x.gather(1, x.argsort(1)) + x.gather(2, x.argsort(2)),
    "scatter": lambda x, y: x.scatter_add(1, x.argsort(1), x.sin()),
    "scatter into bins": lambda x, y: y.scatter_reduce(1, x.argmax(2), x[..., 0], "amax"),
    "bucketize": lambda x, y: x * pliant.bucketize(x, pliant.tensor([-1.0, 0, 1], dtype=x.dtype)),
    "linear and norms": lambda x, y: F.rms_norm(F.layer_norm(F.linear(x, weights(4, 4)), (4,)), (4,), weights(4)),
    "normalize": lambda x, y: F.normalize(x, dim=1),
    "cross entropy": lambda x, y: F.cross_entropy(channels(x), x.argmin(2), reduction="none"),
    "fft": lambda x, y: pliant.fft.rfft(x).real,
    "determinant": lambda x, y: pliant.linalg.det(x.unflatten(2, (2, 2))),
    "row matrices": lambda x, y: x @ (y[:, :, None] * y[:, None].cos()),
    "contracted length": lambda x, y: channels(x) @ x.sin(),
    "dense queries": lambda x, y: (y[:, None] @ channels(x)).softmax(-1) @ x,
    "scores": lambda x, y: scores(x),
    "transposed scores": lambda x, y: scores(x) * scores(x).mT + scores(x).sum(1, keepdim=True),
    "product of scores": lambda x, y: scores(x).tanh() @ scores(x).tanh().mT,
    "pairs by broadcasting": lambda x, y: (x[:, :, None] - x[:, None]).square().sum(3),
    "own attention": lambda x, y: F.silu(scores(heads(x).sum(1)) + distances(x) * 0.1).tril() @ x,
    "scans of scores": lambda x, y: scores(x).cumsum(1) + scores(x).cumsum(2) + scores(x).sort(2).values,
    "slices of scores": lambda x, y: scores(x)[:, 1:, :-1].flip(1),
    "diagonal": lambda x, y: scores(x).diagonal(0, 1, 2),
    "einsum": lambda x, y: pliant.einsum("bhqk,bhkd->bqhd", heads(x) @ heads(x).mT, heads(x)),
    "heads in the batch": lambda x, y: merged_heads(x),
    "attention": lambda x, y: attention(x, x.sin()),
    "causal attention": lambda x, y: attention(x, x, is_causal=True, scale=0.3),
    "cross attention": lambda x, y: attention(x, x[:, 2:]),
    "attention from a dense query": lambda x, y: attention(y[:, None], x),
    "attention to dense keys": lambda x, y: attention(x, pliant.stack([y, y * y], 1)),
    "masked attention": lambda x, y: attention(x, x, attn_mask=distances(x).abs() < 2),
}

# The dense forms of these refuse a row that is empty, or shorter than 3.
LONG_ENOUGH = {
    "mean and variance": lambda x, y: x.mean(1) + x.var(1) + x.std((1, 2))[:, None] + x.logsumexp(1) + x.norm(dim=1),
    "extremes": lambda x, y: x.max(1).values + x.argmin(1) + x.amax((1, 2))[:, None],
    "order statistics": lambda x, y: x.median(1).values + x.topk(2, 1).values.sum(1) + x.kthvalue(2, 1).values,
    "entries": lambda x, y: x[:, 0] * x[:, -1] + x.narrow(1, 1, 2).sum(1),
    "index vector": lambda x, y: x[:, [0, -1, 1]],
    "index in each row": lambda x, y: x[pliant.arange(x.shape[0]), x[..., 0].argmax(1)],
    "assigned entry": lambda x, y: assigned(x, (slice(None), -1), y),
    "unfold": lambda x, y: x.unfold(1, 3, 2),
    "fft of a fixed length": lambda x, y: pliant.fft.fft(x, 5, 1).imag,
    "fft along the length": lambda x, y: pliant.fft.ifft2(x, norm="ortho").imag + pliant.fft.fft(x, dim=1).real,
    "real transforms": lambda x, y: pliant.fft.irfft(pliant.fft.rfft(x, dim=1) * (2 + 1j), x.size(1), 1),
    "real transforms of images": lambda x, y: pliant.fft.irfft2(pliant.fft.rfft2(x) * (2 + 1j)),
    "half of the largest": lambda x, y: x.topk(x.size(1) // 2, 1).values,
    "resized to one length": lambda x, y: F.interpolate(channels(x), 4, mode="linear") + F.interpolate(channels(x), 4),
    "resized by a factor": lambda x, y: F.interpolate(channels(x), None, 0.7, "linear", align_corners=True),
    "antialiased": lambda x, y: F.interpolate(x[:, None], 3, mode="bicubic", antialias=True),
    "reflected pad": lambda x, y: F.pad(channels(x), (2, 1), "reflect"),
    "convolution": lambda x, y: F.conv1d(channels(x), weights(6, 2, 3), weights(6), 2, 3, 2, groups=2),
    "same convolution": lambda x, y: F.conv1d(channels(x), weights(4, 4, 3), padding="same") + channels(x),
    "convolution of images": lambda x, y: F.conv2d(x[:, None], weights(2, 1, 3, 2), stride=(2, 1)),
    "transposed convolution": lambda x, y: F.conv_transpose1d(channels(x), weights(4, 2, 3), None, 2, 1, 1),
    "max pool": lambda x, y: F.max_pool1d(channels(x), 3, 2, 1),
    "average pool": lambda x, y: F.avg_pool1d(channels(x), 2, 2, 1, ceil_mode=True, count_include_pad=False),
    "pool of images": lambda x, y: F.max_pool2d(x[:, None], 2),
    "adaptive pool": lambda x, y: F.adaptive_avg_pool1d(channels(x), 3) + F.adaptive_max_pool1d(channels(x), 1),
    "norms over time": lambda x, y: F.group_norm(channels(x), 2) + F.instance_norm(channels(x)),
}
CASES = ANY_LENGTH | LONG_ENOUGH
# Every case is traced and interpreted. These, which between them reach each segment primitive, also run natively.
NATIVE = ("softmax", "last entries", "own attention", "causal attention", "other scans", "convolution")


def with_derivatives(result, inputs, flat):
    """The elements of a result, and the first and second derivatives of a scalar made from them."""
    options = {"allow_unused": True, "materialize_grads": True}
    first = pliant.autograd.grad(result.sin().sum(), inputs, create_graph=True, **options)
    second = pliant.autograd.grad(sum(gradient.sin().sum() for gradient in first), inputs, **options)
    return [tensor.detach() for tensor in (flat, *first, *second)]


def on_batch(function):
    def run(values, offsets, y):
        values, y = values.detach().requires_grad_(), y.detach().requires_grad_()
        result = function(jagged.from_offsets(values, offsets), y)
        return with_derivatives(result, (values, y), result.flatten())

    return run


def on_each_row(function, values, offsets, y):
    expected = [[np.zeros(0)] for _ in range(5)]
    for row, (start, stop) in enumerate(zip(offsets.tolist(), offsets.tolist()[1:])):
        inputs = [part.clone().requires_grad_() for part in (values[None, start:stop], y[row : row + 1])]
        result = function(*inputs)
        for parts, tensor in zip(expected, with_derivatives(result, inputs, result)):
            parts.append(tensor.numpy().ravel())
    return [np.concatenate(parts) for parts in expected]


def batch(lengths):
    random = np.random.default_rng(sum(lengths))
    arrays = random.normal(size=(sum(lengths), WIDTH)), np.cumsum([0, *lengths]), random.normal(size=(len(lengths), 4))
    return [pliant.from_numpy(array) for array in arrays]


def check(results, expected):
    for name, got, wanted in zip(("result", "dx", "dy", "second dx", "second dy"), results, expected, strict=True):
        tolerance = 1e-7 * max(1, np.abs(wanted).max(initial=0))
        np.testing.assert_allclose(np.asarray(got).ravel(), wanted, 1e-7, tolerance, err_msg=name)


def batches_for(name):
    least = 3 * (name in LONG_ENOUGH)
    # Batches of 1, 2 and 4 rows have the size of a broadcast axis, of the heads and of the features.
    return [[length + least for length in lengths] for lengths in ([3, 0, 5, 0], [], [2], [0, 0, 0], [1, 60])]


def traced(function, arguments):
    """`function` as one graph, for all numbers of values and of rows."""
    tracer = Tracer()
    inputs = [tracer.add_input((tracer.new_symbol("s"), *x.shape[1:]), x.dtype, x.numpy()) for x in arguments]
    with tracer.recording():
        graph = tracer.finish(function(*inputs))
    captured = [capture.original.numpy() for capture in tracer.captures.values()]
    return lambda *tensors: interpret(graph, [tensor.numpy() for tensor in tensors] + captured)


@pytest.mark.parametrize("name", CASES)
def test_op_equals_the_dense_op_on_each_row(name):
    run = on_batch(CASES[name])
    example = batch([4, 5, 3])
    engines = [run, traced(run, example)] + [pliant.compile(run)] * (name in NATIVE)
    for arguments in (example, *map(batch, batches_for(name))):
        expected = on_each_row(CASES[name], *arguments)
        for engine in engines:
            check(engine(*arguments), expected)
    assert name not in NATIVE or engines[-1].compile_count == 1


CHAINABLE = ("elementwise", "softmax", "cumsum", "sort", "flip", "roll", "last entries", "shifted", "half", "repeat")


@settings(max_examples=25)
@given(st.lists(st.sampled_from((*CHAINABLE, "cat along length")), max_size=3), st.lists(st.integers(0, 6), max_size=5))
def test_chains_of_ops_on_any_lengths(names, lengths):
    def chain(x, y):
        for name in names:
            x = CASES[name](x, y).tanh()
        return x * math.pi

    arguments = batch(lengths)
    check(on_batch(chain)(*arguments), on_each_row(chain, *arguments))
