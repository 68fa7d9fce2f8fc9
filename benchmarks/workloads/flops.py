"""The floating-point operations in each workload's matrix products, with no padding and nothing computed twice."""

import numpy as np

from workloads import data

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
