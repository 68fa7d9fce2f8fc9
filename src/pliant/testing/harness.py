"""`check_op`: an op's outputs, derivatives and compile count, in every mode and at several sizes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from pliant.autograd.gradcheck import central_difference, random_like, units
from pliant.core.state import setting
from pliant.core.tensor import Tensor
from pliant.testing.comparison import as_array, difference, is_inexact, widened
from pliant.testing.modes import MODES, runner
from pliant.testing.trials import Levels, Trial, as_arrays, differentiate, flattened

# By dtype: the relative error allowed. A tenth of it, times the largest element, is allowed anywhere.
_ROUNDING = {"bfloat16": 4e-2, "float16": 1e-2, "float32": 1e-4, "complex64": 1e-4, "float64": 1e-7, "complex128": 1e-7}
_STEP = 1e-6
# What central differences with that step can resolve in double precision, for a function of ordinary curvature.
_RESOLUTION = 1e-5

# Takes what the arrays are called, then the actual and the expected one, and raises unless they agree.
_Comparison = Callable[[str, np.ndarray, np.ndarray], None]


class _Mismatch(AssertionError):
    """A failed comparison, which does not yet say where it was made."""


@contextlib.contextmanager
def _checking(mode: str, index: int, trial: Trial) -> Iterator[None]:
    shapes = ", ".join(str(array.shape) for array in trial.arrays.values())
    where = f"check_op: mode {mode}, sample {index} (shapes {shapes})"
    try:
        yield
    except _Mismatch as mismatch:
        raise AssertionError(f"{where}: {mismatch}") from None
    except Exception as error:
        raise AssertionError(f"{where}: the call raised {type(error).__name__}: {error}") from error


def _compare(name: str, actual: np.ndarray, expected: np.ndarray, rtol: float | None, atol: float | None) -> None:
    rtol = _ROUNDING.get(actual.dtype.name, 0) if rtol is None else rtol
    if atol is None:
        magnitudes = abs(widened(expected)) if is_inexact(expected) else np.ones(1)
        atol = rtol / 10 * np.max(magnitudes, initial=1, where=np.isfinite(magnitudes))
    problem = difference(actual, expected, rtol, atol, equal_nan=True)
    if problem is not None:
        raise _Mismatch(f"{name}: {problem}")


def _compare_level(
    trial: Trial, order: int, actual: Sequence[Any], expected: Any, source: str, compare: _Comparison
) -> None:
    expected = [as_array(value) for value in flattened(expected)]
    if len(actual) != len(expected):
        kind = "gradients" if order else "outputs"
        raise _Mismatch(f"there are {len(actual)} {kind}, but {source} has {len(expected)}")
    for position, (own, other) in enumerate(zip(actual, expected)):
        compare(f"{trial.name_of(order, position)}, against {source}", own, other)


def _inner_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The terms of the inner product of two arrays as real vectors."""
    return (left.conj() * right).real


def _check_by_differences(function: Callable[..., Any], trial: Trial, order: int, gradients: Sequence[Any]) -> None:
    """Check one level against the slope of the level before it."""
    upstream = trial.seeds[order - 1]

    def previous_level() -> np.ndarray:
        values = as_arrays(differentiate(function, *trial.operands(order - 1)))[-1]
        terms = [_inner_product(seed, value).ravel() for seed, value in zip(upstream, values) if seed is not None]
        return np.concatenate([np.zeros(0), *terms])

    terms = previous_level()
    # An output that is infinite or NaN has no slope. Rounding in the others limits what a difference can show.
    is_finite = np.isfinite(terms)
    noise = 1e-14 / _STEP * (1 + np.linalg.norm(terms[is_finite]))

    def slope(array: np.ndarray, position: tuple[int, ...] | EllipsisType, direction: complex | np.ndarray) -> float:
        return central_difference(previous_level, array, position, direction, _STEP)[is_finite].sum()

    generator = np.random.default_rng(order)
    for index, (variable, gradient) in enumerate(zip(trial.variables, gradients)):
        array = trial.arrays[variable]
        # One random direction shows whether anything is wrong. Only then is each element worth a look of its own.
        direction = random_like(array, generator)
        predicted = _inner_product(gradient, direction)
        if abs(slope(array, ..., direction) - predicted.sum()) <= noise + _RESOLUTION / 10 * np.linalg.norm(predicted):
            continue
        numerical = np.zeros_like(array)
        for position, unit in units(array):
            numerical[position] += unit * slope(array, position, unit)
        name = f"{trial.name_of(order, index)}, against finite differences"
        largest = np.abs(numerical[np.isfinite(numerical)]).max(initial=0)
        _compare(name, gradient, numerical, _RESOLUTION, noise + _RESOLUTION / 10 * largest)


def _check_derivatives(
    function: Callable[..., object], trial: Trial, levels: Levels, first_order: int, compare: _Comparison
) -> None:
    """Check the levels from `first_order` on. Those of a narrow dtype are compared with checked wide ones."""
    precise = trial.in_double_precision()
    precise_levels = as_arrays(differentiate(function, *precise.operands()))
    for order in range(first_order, len(levels)):
        _check_by_differences(function, precise, order, precise_levels[order])
        _compare_level(trial, order, levels[order], precise_levels[order], "double precision", compare)


def _with_constants(function: Callable[..., object], samples: Sequence[Sequence[object]]) -> tuple[Any, list[int]]:
    """`function` of only those arguments that are tensors or that differ between samples, and their positions."""
    first = samples[0]
    positions = [
        position
        for position, value in enumerate(first)
        if isinstance(value, Tensor | np.ndarray) or any(sample[position] != value for sample in samples)
    ]
    if len(positions) == len(first):
        return function, positions

    def bound(*arguments: object) -> Any:
        given = dict(zip(positions, arguments))
        return function(*(given.get(position, value) for position, value in enumerate(first)))

    return bound, positions


def check_op(
    function: Callable[..., object],
    *samples: Any,
    reference: Callable[..., object] | None = None,
    order: int = 2,
    expected_grads: object = None,
    grad_outputs: object = None,
    no_grad: Collection[int] = (),
    finite_differences: bool = True,
    modes: Sequence[str] = MODES,
    compiles: int = 1,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise `AssertionError` unless `function` is right on every sample, eagerly and in each of `modes`.

    A sample is a tuple of arguments, or a single one. NumPy arrays become tensors. Give samples of several sizes:
    each mode must serve all of them with `compiles` programs.

    reference: gives the expected outputs from the sample as NumPy arrays.
    order: the highest derivative to check, for each floating-point or complex argument not listed in `no_grad`.
    grad_outputs: the upstream gradient of each output, in place of random ones. Each is broadcast.
    expected_grads: the gradient of each differentiated argument, in place of finite differences for the first order.
        It needs `grad_outputs`. Either may be a function of the sample as NumPy arrays.
    finite_differences: turn them off for an op whose gradient is not its true derivative.
    rtol, atol: replace the tolerances for the dtype, in every comparison but that with finite differences.
    """
    samples = tuple(sample if isinstance(sample, tuple) else (sample,) for sample in samples)
    if not samples or len(set(map(len, samples))) > 1:
        raise ValueError("check_op: expected one or more samples, each with the same number of arguments")
    if any(isinstance(x, Tensor | np.ndarray) for s in samples for y in s if isinstance(y, tuple | list) for x in y):
        raise ValueError("check_op: tensors must be arguments of their own; pass a lambda that builds the list")
    if not set(modes) <= set(MODES):
        raise ValueError(f"check_op: modes must be among {MODES}, not {modes!r}; eager mode is always checked")
    if expected_grads is not None and grad_outputs is None:
        raise ValueError("check_op: expected_grads depend on the upstream gradients; pass grad_outputs too")
    compare = functools.partial(_compare, rtol=rtol, atol=atol)
    trials = [Trial(sample, no_grad) for sample in samples]
    eager = []
    with setting(grad_enabled=True):
        for index, trial in enumerate(trials):
            with _checking("eager", index, trial):
                trial.choose_seeds(function, order, trial.given(grad_outputs))
                levels = as_arrays(differentiate(function, *trial.operands()))
                if reference is not None:
                    _compare_level(trial, 0, levels[0], trial.given(reference), "the reference", compare)
                if expected_grads is not None:
                    gradients = flattened(levels[1:2])
                    _compare_level(trial, 1, gradients, trial.given(expected_grads), "expected_grads", compare)
                if finite_differences and trial.seeds:
                    _check_derivatives(function, trial, levels, 1 if expected_grads is None else 2, compare)
            eager.append(levels)
        for mode in modes:
            _check_mode(mode, function, trials, eager, compiles, compare)


def _check_mode(
    mode: str,
    function: Callable[..., Any],
    trials: Sequence[Trial],
    eager: Sequence[Levels],
    compiles: int,
    compare: _Comparison,
) -> None:
    def compare_with_dtype(name: str, actual: np.ndarray, expected: np.ndarray) -> None:
        if actual.dtype != expected.dtype:
            raise _Mismatch(f"{name}: the dtype is {actual.dtype}, but {expected.dtype} was expected")
        compare(name, actual, expected)

    bound, positions = _with_constants(function, [trial.sample for trial in trials])
    with _checking(mode, 0, trials[0]):
        example = trials[0].operands()[0]
        run, program = runner(mode, bound, [example[position] for position in positions])
    for index, (trial, expected) in enumerate(zip(trials, eager)):
        with _checking(mode, index, trial):
            arguments, seeds = trial.operands()
            levels = as_arrays(run([arguments[position] for position in positions], seeds))
            for order, level in enumerate(levels):
                _compare_level(trial, order, level, expected[order], "eager mode", compare_with_dtype)
            if program is not None and program.compile_count > compiles:
                raise _Mismatch(
                    f"it took {program.compile_count} compiles to get here, but {compiles} should serve every sample; "
                    "the function has frozen a size or branched on one, and compile(function).explain(...) says where"
                )
    if program is not None and program.compile_count < compiles:
        raise AssertionError(f"check_op: mode {mode} took {program.compile_count} compiles, not {compiles}")
