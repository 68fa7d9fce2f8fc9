"""Random programs whose sizes shrink, coincide and broadcast, so that what is known of them keeps changing.

    python -m fuzz.shape_programs FIRST_SEED COUNT

runs it for as long as you like, and prints each program that disagrees with eager code.
"""

import contextlib
import random
import warnings

import numpy as np
from fuzz.gradient_programs import define, elements, interpreted, templates
from fuzz.random_programs import assert_same, sweep

import pliant

STEPS = templates("""{a}[:-1]; {a}[1:]; {a}[:, :-1]; {a}[:, 2:]; {a}[::2]; {a}[:, ::3]; {a}[:2]; {a}[-1:]; {a}[1:-1]
{a}.t(); {a}.t(); {a} * {b}; {a} + {b}; {a} - {b}.t(); {a} @ {b}; {a} @ {b}.t(); T.cat([{a}, {b}]); T.cat([{a}, {b}], 1)
{a}.repeat(2, 1); T.where({a} > 0, {b}, {c}); {a}.lerp({b}, {c}); {a}.expand_as({b}); {a}.clone().copy_({b})
{a}.clone().add_({b}); {a}.reshape({b}.shape); {a}.reshape(-1, {b}.shape[1]); {a}[: {b}.shape[1]]; {a}.chunk(2)[-1]
{a}.diagonal()[None]; {a}.sum(0, keepdim=True); {a}[{a}[:, 0] > 0]; {a}[{b}[0] > 0]; T.stack([{a}, {b}]).sum(0)
T.einsum("ij,ij->ij", {a}, {b}); {a}[None].matmul({b}[:, :, None])[..., 0]; {a}.squeeze().reshape(1, -1)
{a}.masked_fill({b} > 0, 1)""")


def make_inputs(seed, turn):
    rng = np.random.default_rng([seed, turn])
    sizes = np.random.default_rng(seed).integers(1, 6, (4, 2))
    sizes = sizes + [0, 0, 1, rng.integers(-1, 2, (4, 2))][turn]
    return [pliant.tensor(rng.standard_normal(tuple(shape)), requires_grad=True) for shape in sizes]


def generate(seed):
    """A program that runs on its first inputs."""
    choices = random.Random(seed)
    names, lines = ["x", "y", "v", "w"], []
    for _ in range(40):
        operands = {letter: choices.choice(names[-4:] if choices.random() < 0.6 else names) for letter in "abc"}
        line = f"t{len(lines)} = {choices.choice(STEPS).format(**operands)}"
        with contextlib.suppress(RuntimeError, IndexError):
            (made,) = define([*lines, line], [f"t{len(lines)}"])[0](*make_inputs(seed, 0))
            if 0 < made.numel() < 200 and len(lines) < 14:
                names, lines = [*names, f"t{len(lines)}"], [*lines, line]
    return define(lines, names[4:])


def observe(function, inputs):
    """The results and two orders of gradients, or `None` for an error."""
    try:
        results = function(*inputs)
    except (RuntimeError, IndexError):
        return None
    first = pliant.autograd.grad(sum(x.sin().sum() for x in results), inputs, create_graph=True, materialize_grads=True)
    total = sum(x.square().sum() for x in (*first, *inputs))
    return list(map(elements, (*results, *first, *pliant.autograd.grad(total, inputs))))


def compare(seed):
    """Raise `AssertionError`, with the program's source, if compiled and eager code disagree."""
    program, source = generate(seed)
    compiled = pliant.compile(program)
    for turn in range(4):
        try:
            want, got = (observe(function, make_inputs(seed, turn)) for function in (program, compiled))
            # Only eager code refuses to work out a -1 from no elements.
            if want is not None or "-1, " not in source:
                assert (got is None) == (want is None), "only one of them raised"
                assert_same(got or [], want or [])
        except Exception as error:
            raise AssertionError(f"seed {seed}, turn {turn}\n{source}") from error


def main():
    with interpreted(), warnings.catch_warnings():
        warnings.simplefilter("error")
        sweep(compare)


if __name__ == "__main__":
    main()
