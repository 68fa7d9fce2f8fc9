"""The floating-point operations in each workload's matrix products, with no padding and nothing computed twice."""

import functools
import importlib

import numpy as np

from workloads import data, ragged

# A product with a weight is made three times in training: forward, and for the gradient of each operand.
PASSES = 3


def masked(rng, width):
    """The mean of a step. The first layer's input needs no gradient."""
    rows = np.mean([keep.sum() for _, _, keep in data.masked_batches(rng, width)])
    return 2 * rows * ((PASSES - 1) * (width // 2) * width + PASSES * (width + 1) * width)


def optics(rng, width):
    """The mean of a step. A complex field times a real weight is two real products, in each of three layers."""
    rows = np.mean([len(field) for field, _ in data.signal_batches(rng, width)])
    return 2 * rows * PASSES * 3 * 2 * width**2


def encoder(rng, width):
    """The mean of a step."""
    return PASSES * np.mean([transformer(offsets, width, 2) for _, _, offsets, _ in data.text_batches(rng, width)])


def transformer(offsets, width, layers):
    """A forward pass over the rows that `offsets` bound."""
    lengths = np.diff(offsets)
    return 2.0 * layers * (12 * width**2 * lengths.sum() + 2 * width * (lengths**2).sum())


def _batches(workload, rng, width):
    _, batches = getattr(ragged, workload)(importlib.import_module("torch"), "torch", rng, width)
    return [[tensor.numpy() for tensor in batch] for batch in batches]


def _attention(window, rng, width):
    """The mean of a step. Only the pairs that the mask shows count."""
    batches = [counts for _, _, counts, _ in _batches("causal", rng, width)]
    pairs = np.mean([sum(np.arange(1, n + 1).clip(max=window).sum() for n in counts) for counts in batches])
    return 2 * PASSES * (5 * width**2 * np.mean([counts.sum() for counts in batches]) + 2 * width * pairs)


window = functools.partial(_attention, 64)
causal = alibi = hstu = functools.partial(_attention, 1024)


def experts(rng, width):
    """The mean of a step. Each token meets two experts, and the input needs no gradient."""
    tokens = np.mean([len(x) for x, _ in _batches("experts", rng, width)])
    return 2 * tokens * ((PASSES - 1) * (64 * width + 8 * width**2) + PASSES * 4 * width**2)


def graphs(rng, width):
    """The mean of a step."""
    return 2 * np.mean([len(x) for x, *_ in _batches("graphs", rng, width)]) * (3 * PASSES - 1) * width**2


def forces(rng, width):
    """The mean of a step. The forces repeat each product backwards, and training differentiates both."""
    counts, half = [], width // 2
    for _, places, molecule, *_ in _batches("forces", rng, width):
        near = (np.square(places[:, None] - places).sum(-1) < 9) & (molecule[:, None] == molecule)
        counts.append((near.sum() - len(places)) * (32 + half) * half + len(places) * 3 * half**2)
    return 2 * 2 * PASSES * 3 * np.mean(counts)
