"""One sample of an op's arguments, and what the op gives on it: outputs, then derivatives along fixed directions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from pliant.autograd import grad
from pliant.autograd.gradcheck import random_like
from pliant.core.tensor import Tensor
from pliant.ops.making.creation import from_numpy
from pliant.primitives.creation import zeros_like
from pliant.testing.comparison import as_array, is_inexact, widened

# The outputs, then for each order a gradient for each variable.
Levels = list[list[Any]]


def flattened(value: object) -> list[Any]:
    """What is inside nested tuples, lists and dicts, without `None`."""
    if isinstance(value, tuple | list | Mapping):
        return [leaf for item in (value.values() if isinstance(value, Mapping) else value) for leaf in flattened(item)]
    return [] if value is None else [value]


def differentiate(function: Callable[..., object], arguments: Sequence[object], seeds: Levels) -> Levels:
    """The outputs, then the gradients of each level's product with its `seeds`, for the arguments that require grad."""
    variables = [x._unwrap() for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    levels = [[y._unwrap() if isinstance(y, Tensor) else y for y in flattened(function(*arguments))]]
    for order, upstream in enumerate(seeds, 1):
        live = [(y, seed) for y, seed in zip(levels[-1], upstream) if isinstance(y, Tensor) and y.requires_grad]
        gradients: Sequence[Any] = [None] * len(variables)
        if live:
            outputs, directions = zip(*live)
            gradients = grad(outputs, variables, directions, create_graph=order < len(seeds), allow_unused=True)
        levels.append([zeros_like(x) if gradient is None else gradient for x, gradient in zip(variables, gradients)])
    return [[y.detach() if isinstance(y, Tensor) else y for y in level] for level in levels]


def as_arrays(levels: Levels) -> Levels:
    """`levels`, copied into NumPy."""
    return [[as_array(value) for value in level] for level in levels]


class Trial:
    """A sample, held as arrays so that every run starts from fresh tensors."""

    def __init__(self, sample: Sequence[object], no_grad: Collection[int]) -> None:
        self.sample = sample
        self.arrays = {k: as_array(x) for k, x in enumerate(sample) if isinstance(x, Tensor | np.ndarray)}
        # The positions of the arguments that are differentiated, and the upstream gradients of each level.
        self.variables = [k for k, array in self.arrays.items() if is_inexact(array) and k not in no_grad]
        self.seeds: Levels = []

    def given(self, option: object) -> Any:
        """The value of an option of `check_op`, which may be a function of the sample as NumPy arrays."""
        if not callable(option):
            return option
        return option(*(np.copy(self.arrays[k]) if k in self.arrays else x for k, x in enumerate(self.sample)))

    def choose_seeds(self, function: Callable[..., object], order: int, grad_outputs: object) -> None:
        """Fix the upstream gradients of `order` derivatives. They are random, unless those of the outputs are given."""
        if not self.variables or not order:
            return
        generator = np.random.default_rng(0)
        outputs = [as_array(y) for y in flattened(function(*self.arguments(differentiable=False)))]
        levels = [outputs] + [[self.arrays[position] for position in self.variables]] * (order - 1)
        self.seeds = [[random_like(y, generator) if is_inexact(y) else None for y in level] for level in levels]
        if grad_outputs is not None:
            given = [as_array(seed) for seed in flattened(grad_outputs)]
            if len(given) != len(outputs):
                raise ValueError(f"check_op: got {len(given)} grad_outputs for {len(outputs)} outputs")
            self.seeds[0] = [np.broadcast_to(seed, y.shape).astype(y.dtype) for seed, y in zip(given, outputs)]

    def arguments(self, differentiable: bool = True) -> list[Any]:
        """The sample as new tensors."""
        arguments = list(self.sample)
        for position, array in self.arrays.items():
            tensor = from_numpy(array.copy()).requires_grad_(differentiable and position in self.variables)
            original = self.sample[position]
            arguments[position] = original._rewrap(tensor) if isinstance(original, Tensor) else tensor
        return arguments

    def operands(self, order: int | None = None) -> tuple[list[Any], Levels]:
        """The arguments and the seeds of `differentiate`, up to `order` or as far as there are seeds."""
        seeds = [[None if seed is None else from_numpy(seed.copy()) for seed in level] for level in self.seeds[:order]]
        return self.arguments(differentiable=bool(seeds)), seeds

    def in_double_precision(self) -> Trial:
        """The same trial with wider arrays of its own."""
        trial = Trial(self.sample, ())
        trial.variables = self.variables
        trial.arrays = {position: widened(array) for position, array in self.arrays.items()}
        trial.seeds = [[None if seed is None else widened(seed) for seed in level] for level in self.seeds]
        return trial

    def name_of(self, order: int, position: int) -> str:
        """What a failure calls an entry of the levels."""
        if not order:
            return f"output {position}"
        return f"{'the gradient' if order == 1 else f'derivative {order}'} for input {self.variables[position]}"
