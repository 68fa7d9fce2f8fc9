"""Calls of a primitive, made from nothing but its contract.

A search starts from random operands and parameters, and changes one thing at a time. It keeps each change after which
at least as many of the contract's conditions hold in a row, until all do.
"""

import math
import random
from typing import NamedTuple

import numpy as np

from pliant.core import dtypes
from pliant.core.contract import FIXED_DTYPES, OneOf
from pliant.core.primitive import TensorType
from pliant.core.tensor import from_array

# The dtypes that primitives compute in.
DTYPES = [
    dtypes.BY_NAME[name]
    for name in ("bool", "uint8", "int32", "int64", "float32", "float64", "complex64", "complex128")
]
SIZES = (0, 1, 1, 2, 2, 2, 3, 3, 4)
RANKS = (0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 5)
STEPS_PER_CONDITION, TRIES = 1000, 50


class Sample(NamedTuple):
    arrays: tuple
    params: dict

    @property
    def types(self):
        return [TensorType(array.shape, dtypes.BY_NUMPY[array.dtype]) for array in self.arrays]

    def __repr__(self):
        return f"{[f'{array.dtype}{list(array.shape)}' for array in self.arrays]} {self.params}"


def any_value(rng, depth=0):
    """A value that some parameter might have."""
    kind = rng.randrange(depth > 0, 5 if depth < 2 else 3)
    if kind == 0:
        return rng.choice([None, True, False, 1.5, "text", ValueError, np.arange(3.0), *DTYPES])
    if kind < 3:
        return rng.choice((-1, *SIZES))
    if kind == 3:
        return tuple(rng.choice(SIZES) for _ in range(rng.choice(RANKS)))
    return tuple(any_value(rng, depth + 1) for _ in range(rng.randrange(3)))


def parameter(accepts, rng):
    if isinstance(accepts, OneOf):
        return rng.choice(accepts.choices)
    for _ in range(10_000):
        value = any_value(rng)
        # A bool is an int too, but ops pass none for one.
        if accepts(value) and not (isinstance(value, bool) and accepts(2)):
            return value
    raise AssertionError("no value fits a parameter's type; add one to any_value")


def elements(shape, dtype, rng):
    """Small numbers, which may serve as indices or offsets. Floats wait for `with_floats`."""
    if dtype.is_inexact:
        return np.zeros(shape, dtype.numpy)
    values = rng.choices(range(rng.randint(1, 5)), k=math.prod(shape))
    return np.array(sorted(values) if rng.random() < 0.5 else values, dtype.numpy).reshape(shape)


def with_floats(sample, rng):
    generator = np.random.default_rng(rng.getrandbits(32))
    for array in sample.arrays:
        for part in {"f": [array], "c": [array.real, array.imag]}.get(array.dtype.kind, []):
            part[...] = generator.normal(size=array.shape)
    return sample


def changed(sizes, rng):
    """A tuple with one entry changed."""
    place = rng.randrange(len(sizes))
    entry = sizes[place]
    entry = changed(entry, rng) if isinstance(entry, tuple) and entry else rng.choice(SIZES)
    return (*sizes[:place], entry, *sizes[place + 1 :])


def any_shape(rng):
    return tuple(rng.choice(SIZES) for _ in range(rng.choice(RANKS)))


def start(signature, rng):
    shared = rng.choice([dtype for dtype in DTYPES if dtype.kind in signature.kinds])
    letters = rng.choice(
        [found for count in range(len(signature.operands) + 2) if (found := signature.letters(count)) is not None]
    )
    kinds = [shared if letter == "T" else FIXED_DTYPES.get(letter) or rng.choice(DTYPES) for letter in letters]
    arrays = tuple(elements(any_shape(rng), dtype, rng) for dtype in kinds)
    return Sample(arrays, {name: parameter(accepts, rng) for name, accepts in signature.params.items()})


def neighbour(sample, signature, rng):
    place = rng.choice([*range(len(sample.arrays)), *sample.params])
    if isinstance(place, str):
        accepts, value = signature.params[place], sample.params[place]
        if not (isinstance(value, tuple) and value and rng.random() < 0.6 and accepts(value := changed(value, rng))):
            value = parameter(accepts, rng)
        return sample._replace(params={**sample.params, place: value})
    array = sample.arrays[place]
    shapes = [array.shape, any_shape(rng), rng.choice(sample.arrays).shape, array.shape and changed(array.shape, rng)]
    array = elements(rng.choice(shapes), dtypes.BY_NUMPY[array.dtype], rng)
    return sample._replace(arrays=(*sample.arrays[:place], array, *sample.arrays[place + 1 :]))


def conditions(primitive, sample):
    for margin in primitive.requires(*sample.types, **sample.params):
        yield margin is not False and margin >= 0
    for result in primitive.result_types(sample.types, sample.params):
        yield min(result.shape, default=0) >= 0
    for holds in primitive.requires_of_elements(*map(from_array, sample.arrays), **sample.params):
        yield holds._data.all()


def progress(primitive, sample):
    """How many conditions hold before the first that does not, or `None` if all hold."""
    return next((count for count, holds in enumerate(conditions(primitive, sample)) if not holds), None)


def sample_of(primitive, seed):
    """A call that meets the contract of `primitive`."""
    rng = random.Random(f"{primitive.name} {seed}")
    for _ in range(TRIES):
        sample = start(primitive.signature, rng)
        best = progress(primitive, sample)
        patience = STEPS_PER_CONDITION
        while best is not None and (patience := patience - 1):
            other = neighbour(sample, primitive.signature, rng)
            if (count := progress(primitive, other)) is None or count >= best:
                patience = patience if count == best else STEPS_PER_CONDITION
                sample, best = other, count
        if best is None:
            return with_floats(sample, rng)
    raise AssertionError(f"found no call of {primitive.name} that meets its contract; the last was {sample}")
