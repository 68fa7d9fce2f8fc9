"""The programs of `gradient_programs` under transforms, and with their backward pass inside the compiled function.

    python -m fuzz.transform_programs FIRST_SEED COUNT

Each is held to something that does not use the transform: a loop over rows, differences, or a plain backward pass.
"""

import re
import warnings

import numpy as np
from fuzz.gradient_programs import NOT_RAISED, SIZES, Case, elements, generate, interpreted, make_inputs, outside
from fuzz.random_programs import assert_same, sweep

import pliant
from pliant import func
from pliant.autograd import forward_ad

STEP = 1e-6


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


# Each gives what is expected and what is found, as functions of a seed and a size.


def inner_backward(program, wrap):
    def step(*arguments):
        results = program(*arguments)
        if (loss := loss_of(results)).requires_grad:
            loss.backward()
        return results

    def run(step, seed, size):
        leaves, arguments = make_inputs(seed, *size)
        return [*step(*arguments), *arguments, *(x.grad for x in leaves)]

    wrapped = wrap(step)
    return lambda *case: run(step, *case), lambda *case: run(wrapped, *case)


def reverse_mode(program, wrap):
    def expected(seed, size):
        leaves, arguments = inputs(seed, size)
        return gradients(loss_of(program(*arguments)), leaves)

    transformed = wrap(func.grad(lambda *arguments: loss_of(program(*arguments)), (0, 1, 2, 3)))
    return expected, lambda seed, size: transformed(*inputs(seed, size, seed % 2 == 1)[1])


def forward_mode(program, wrap):
    def expected(seed, size):
        ends = [program(*(x + step * x.cos() for x in inputs(seed, size, False)[1])) for step in (STEP, -STEP)]
        return [(after - before) / (2 * STEP) for after, before in zip(*ends)]

    def by_jvp(*arguments):
        return func.jvp(program, arguments, tuple(x.detach().cos() for x in arguments))[1]

    def by_duals(*arguments):
        with pliant.no_grad(), forward_ad.dual_level():
            results = program(*(forward_ad.make_dual(x, x.cos()) for x in arguments))
            tangents = [forward_ad.unpack_dual(result).tangent for result in results]
        return [pliant.zeros_like(x) if tangent is None else tangent for x, tangent in zip(results, tangents)]

    transformed = wrap(by_jvp), wrap(by_duals)
    return expected, lambda seed, size: transformed[seed % 3 == 0](*inputs(seed, size, seed % 3 == 1)[1])


def mapped(program, wrap):
    def run(function, seed, size):
        rows = [make_inputs(seed + row, *size)[0] for row in range(3)]
        leaves = [pliant.stack(column).detach().requires_grad_() for column in zip(*rows)]
        results = function(*(x.clone() for x in leaves))
        by_row = [x if isinstance(x, list) else list(x.unbind()) for x in results]
        every = [row for result in by_row for row in result]
        return [*every, *gradients(loss_of(every), leaves)]

    def looped(*batches):
        return list(map(list, zip(*(program(*(x[row].clone() for x in batches)) for row in range(3)))))

    transformed = wrap(func.vmap(program))
    return lambda *case: run(looped, *case), lambda *case: run(transformed, *case)


def observed(function, seed, size):
    """What `function` gives, and its error if it raises instead."""
    outside.scale, outside.seen = 1.0, []
    try:
        return list(map(elements, function(seed, size))), None
    except (RuntimeError, IndexError) as error:
        return None, error


def compare(seed):
    """Raise `AssertionError`, with the program's source, if a transform gives anything else than its definition."""
    program, source = generate(seed)
    checks = [inner_backward, reverse_mode]
    # A loop differentiates with what `.data` has changed since it was saved. A graph has the true derivative.
    checks += [] if any(Case(seed).changes_saved_data(size) for size in SIZES) else [mapped]
    # Differences see through what stops or bends a derivative.
    checks += [] if re.search(r"detach|\.data|Bend|hook", source) else [forward_mode]
    for check in checks:
        for wrap in (pliant.compile,) if check is inner_backward else (lambda function: function, pliant.compile):
            expected, found = check(program, wrap)
            for size in (SIZES[0], SIZES[1 + seed % 4]):
                try:
                    (want, wanted_error), (got, error) = observed(expected, seed, size), observed(found, seed, size)
                    if wanted_error is None and error is not None:
                        raise error
                    if wanted_error is not None:
                        assert error or any(text in str(wanted_error) for text in NOT_RAISED), wanted_error
                    elif check is forward_mode:
                        for one, other in zip(got, want, strict=True):
                            np.testing.assert_allclose(one, other, 1e-5, 1e-6)
                    else:
                        assert_same(got, want)
                except Exception as failure:
                    mode = "compiled" if wrap is pliant.compile else "eager"
                    raise AssertionError(f"seed {seed}, size {size}, {mode} {check.__name__}\n{source}") from failure


def main():
    with interpreted(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sweep(compare)


if __name__ == "__main__":
    main()
