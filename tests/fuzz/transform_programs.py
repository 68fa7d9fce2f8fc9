"""The programs of `gradient_programs` under transforms, and with their backward pass inside the compiled function.

    python -m fuzz.transform_programs FIRST_SEED COUNT

Each is held to something that does not use the transform: a loop over rows, differences, or a plain backward pass.
"""

import contextlib
import random
import re
import warnings
from functools import partial

import numpy as np
from fuzz.gradient_programs import NOT_RAISED, SIZES, Case, elements, from_file, interpreted, make_inputs, outside
from fuzz.random_programs import assert_same, sweep

import pliant
from pliant import func, jagged
from pliant.autograd import forward_ad

STEP = 1e-6
ROWS = 3
# What the manual says that a loaded program refuses.
_REFUSALS = "loaded program|use reverse mode"


def loss_of(results):
    return sum((result * (place + 1)).sin().sum() for place, result in enumerate(results))


def inputs(seed, size, has_history=True):
    """Leaves, and arguments of the same elements that may be written to."""
    leaves = [x.detach().clone().requires_grad_(has_history) for x in make_inputs(seed, *size)[0]]
    return leaves, [x.clone() for x in leaves]


def gradients(loss, leaves):
    if not loss.requires_grad:
        return [pliant.zeros_like(x) for x in leaves]
    return pliant.autograd.grad(loss, leaves, materialize_grads=True)


def differences(function, seed, size):
    """The derivative of `function` in the direction of the cosines of its arguments."""
    ends = [function(*(x + step * x.cos() for x in inputs(seed, size, False)[1])) for step in (STEP, -STEP)]
    return [(after - before) / (2 * STEP) for after, before in zip(*ends)]


def tangents(function):
    return lambda *arguments: func.jvp(function, arguments, tuple(x.detach().cos() for x in arguments))[1]


def by_tape(program):
    """The gradients of the loss, without a transform."""

    def run(*arguments):
        leaves = [x.detach().requires_grad_() for x in arguments]
        return gradients(loss_of(program(*(x.clone() for x in leaves))), leaves)

    return run


def by_grad(program):
    return func.grad(lambda *arguments: loss_of(program(*arguments)), (0, 1, 2, 3))


def looped(function):
    """For each result of `function`, that of each row."""
    return lambda *batches: list(zip(*(function(*(x[row].clone() for x in batches)) for row in range(ROWS))))


def batches(seed, size):
    """Leaves that hold the values of some batches, and those batches. For some seeds `x` and `y` are jagged."""
    rows = [make_inputs(seed + row, size[0] + row * (seed % 4 == 0), size[1])[0] for row in range(ROWS)]
    columns = list(zip(*rows))
    leaves = [pliant.cat(column).detach().requires_grad_() for column in columns]
    joined = [jagged.from_lengths(x.clone(), list(map(len, column))) for x, column in zip(leaves, columns)]
    dense = [x.clone().view(ROWS, *column[0].shape) for x, column in zip(leaves, columns) if seed % 4 or x.ndim == 1]
    return leaves, [*joined[: 4 - len(dense)], *dense]


def all_rows(results):
    return [row for result in results for row in (result if isinstance(result, tuple) else result.unbind())]


# Each takes the program, a `subject` that means the same, and what is put around the transform. It gives what is
# expected and what is found, as functions of a seed and a size.


def inner_backward(program, subject, wrap):
    def step(function, *arguments):
        results = function(*arguments)
        if (loss := loss_of(results)).requires_grad:
            loss.backward()
        return results

    def run(step, seed, size):
        leaves, arguments = make_inputs(seed, *size) if subject is program else inputs(seed, size)
        results = step(*arguments)
        return [*results, *arguments, *(x.grad for x in leaves)]

    return partial(run, partial(step, program)), partial(run, wrap(partial(step, subject)))


def reverse_mode(program, subject, wrap):
    def run(function, seed, size):
        return function(*inputs(seed, size, seed % 2 == 1)[1])

    return partial(run, by_tape(program)), partial(run, wrap(by_grad(subject)))


def forward_mode(program, subject, wrap):
    def by_duals(*arguments):
        with pliant.no_grad(), forward_ad.dual_level():
            results = subject(*(forward_ad.make_dual(x, x.cos()) for x in arguments))
            found = [forward_ad.unpack_dual(result).tangent for result in results]
        return [pliant.zeros_like(x) if tangent is None else tangent for x, tangent in zip(results, found)]

    forms = wrap(tangents(subject)), wrap(by_duals)
    return partial(differences, program), lambda seed, size: forms[seed % 3 == 0](*inputs(seed, size, seed % 3 == 1)[1])


def forward_over_reverse(program, subject, wrap):
    transformed = wrap(tangents(by_grad(subject)))
    return partial(differences, by_tape(program)), lambda seed, size: transformed(*inputs(seed, size, False)[1])


def mapped(program, subject, wrap):
    def run(function, seed, size):
        leaves, arguments = batches(seed, size)
        rows = all_rows(function(*arguments))
        return [*rows, *gradients(loss_of(rows), leaves)]

    return partial(run, looped(program)), partial(run, wrap(func.vmap(subject)))


def mapped_gradients(program, subject, wrap):
    def run(function, seed, size):
        return all_rows(function(*(x.detach() for x in batches(seed, size)[1])))

    return partial(run, looped(by_tape(program))), partial(run, wrap(func.vmap(by_grad(subject))))


def lazy(function):
    return pliant.lazy()(function)


def eager(function):
    return function


def observed(function, seed, size):
    """What `function` gives, and its error if it raises instead."""
    outside.scale, outside.seen = 1.0, []
    try:
        return list(map(elements, function(seed, size))), None
    except (RuntimeError, IndexError) as error:
        return None, error


def compare_runs(expected, found, is_approximate):
    (want, wanted_error), (got, error) = expected, found
    if wanted_error is not None:
        assert error or any(text in str(wanted_error) for text in NOT_RAISED), wanted_error
    elif error is not None:
        if not re.search(_REFUSALS, str(error)):
            raise error
    elif is_approximate:
        for one, other in zip(got, want, strict=True):
            np.testing.assert_allclose(one, other, 1e-5, 1e-6 * np.abs(other).max(initial=1))
    else:
        assert_same(got, want)


def compare(seed):
    """Raise `AssertionError`, with the program's source, if a transform gives anything else than its definition."""
    case, choices = Case(seed), random.Random(seed)
    # Eager code differentiates with what `.data` has changed since it was saved. A graph has the true derivative.
    is_true = ".data" not in case.source
    subjects = {"plain": case.program, "compiled": pliant.compile(case.program)}
    if case.can_be_saved and is_true:
        with contextlib.suppress(RuntimeError, TypeError):
            subjects["loaded"] = from_file(case.program, seed)
    checks = [inner_backward, reverse_mode]
    checks += [mapped, mapped_gradients] if is_true else []
    # Differences see through what stops or bends a derivative.
    checks += [] if re.search(r"detach|\.data|Bend|hook", case.source) else [forward_mode, forward_over_reverse]
    for check in checks:
        kind, wrap = choices.choice([*subjects, "plain"]), choices.choice([eager, lazy, pliant.compile, pliant.compile])
        runs = check(case.program, subjects[kind], wrap)
        for size in (SIZES[0], choices.choice(SIZES[1:])):
            try:
                compare_runs(*(observed(run, seed, size) for run in runs), check.__name__.startswith("forward"))
            except Exception as error:
                where = f"seed {seed}, size {size}, {wrap.__name__} {check.__name__} of the {kind} program"
                raise AssertionError(f"{where}\n{case.source}") from error


def main():
    with interpreted(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sweep(compare)


if __name__ == "__main__":
    main()
