"""Random programs, as source text, and their comparison between compiled and eager code.

    python tests/fuzz/random_programs.py FIRST_SEED COUNT

runs it for as long as you like, and prints each program that disagrees.
"""

import contextlib
import linecache
import random
import sys
import traceback
import warnings

import numpy as np

import pliant

# In a template, a, b and c are earlier values, d and e are dimensions, and k is a small integer.
VIEWS = """{a}.transpose({d}, {e}); {a}.unsqueeze({d}); {a}.squeeze(-1); {a}[{k}:]; {a}[:-1]; {a}[::2]; {a}[..., 1:{k}]
{a}[{k}]; {a}[..., -1]; {a}.reshape(-1); {a}.flatten(-2); {a}.contiguous(); {a}.detach(); {a}.diagonal()
{a}[None].expand(2, *{a}.shape); {a}.unfold({d}, 2, 1); {a}.chunk(2, {d})[-1]; {a}.movedim(0, -1); {a}.real; {a}.imag
{a}[{a}.shape[0] // 2 :]; {a}.unflatten(-1, (2, -1)); {a}[:, None]"""
ELEMENTWISE = """{a} + {b}; {a} - {b}; {a} * {b}; {a} / ({b}.abs() + 1); {a} * 0.5; {a} + {k}; -{a}; {a}.abs()
{a}.tanh(); {a}.sin(); {a}.sigmoid(); {a}.relu(); {a}.clamp(-0.7, 0.6); T.maximum({a}, {b})
T.where({a} > 0.1, {b}, {c})
{a}.clone(); {a} > 0.2; ({a} * 3).long(); {a}.double(); {a} * {b}.shape[0]; {a} / ({a}.numel() + 1); {a} // 2; {a} % 3
{a} ** 2; {a} * (1 + 0.5j); {a}.conj(); {a}.masked_fill({b} < -0.1, 2); T.zeros_like({a}); {a}.tril()
({a} > 0.1) & ({b} < 0.3)"""
REDUCTIONS = """{a}.sum(); {a}.sum({d}); {a}.sum({d}, keepdim=True); {a}.sum((0, -1)); {a}.mean({d}); {a}.amax({d})
{a}.amin({d}, keepdim=True); {a}.softmax({d}); {a}.cumsum({d}); {a}.logsumexp({d}); ({a} > 0.1).any({d})
{a} @ {b}; {a} @ {b}.transpose(-1, -2); {a}.transpose(-1, -2) @ {b}; F.layer_norm({a}, {a}.shape[-1:])"""
MOVEMENT = """T.cat([{a}, {b}], {d}); T.stack([{a}, {b}], {d}); {a}.flip({d}); {a}.roll(1, {d}); F.pad({a}, (1, {k}))
{a}[{b} > 0.1]; {a}[{a} > 0.1]; {a}[keep]; {a}[index]; {a}[:, keep]; ({a} > 0.1).nonzero(); {a}.sort({d})[0]
{a}.index_add(0, index, {a}[index]); {a}.repeat_interleave(2, {d}); T.arange({a}.shape[0]); {a}[: keep.sum().item()]
T.cond({b}.sum().real > 0.1, lambda t: t * 2, lambda t: t.flip(0) + 1, ({a},))
T.while_loop(lambda i, t: i < index.shape[0] % 4, lambda i, t: (i + 1, t * 0.5 - t.flip(0) * {a}), (0, {a} * 1.0))[1]"""
WRITES = """{a}.add_({b}); {a}.mul_({b}); {a}.mul_(0.5); {a}.sub_({k}); {a}.zero_(); {a}.copy_({b}); {a}.clamp_(max=0.3)
{a}[{k}] = {b}; {a}[{k}] += 1; {a}[1:] = {b}[:-1]; {a}[..., 0] = {b}[..., -1]; {a}[::2] = {k}; {a}[{a} > 0.3] = 0
{a}[keep] = {b}[keep]; {a}[keep] *= 2; {a}.index_add_(0, index, {b}[index]); {a}[-1:] -= {b}[:1]"""
TEMPLATES = [
    [template.strip() for template in family.replace("\n", ";").split(";")]
    for family in (VIEWS, ELEMENTWISE, REDUCTIONS, MOVEMENT, WRITES)
]
PARAMETERS = ["x", "y", "v", "w", "keep", "index"]
# Rows and columns. The first is the example; the last is large enough for several threads and blocks.
SIZES = [(5, 4), (0, 4), (1, 4), (3, 1), (4, 4), (7, 18), (301, 130)]
LARGEST_TENSOR = 2000


def make_inputs(seed, rows, columns):
    """The leaves that may be differentiated, and the arguments, which are copies that may be written to."""
    rng, choices = np.random.default_rng([seed, rows, columns]), random.Random(seed)
    shapes = [(rows, columns), (rows, columns), (columns,), (columns, 6)]
    leaves = [pliant.tensor(rng.standard_normal(shape)) for shape in shapes]
    differentiable = choices.random() < 0.5
    arguments = [leaf.requires_grad_(differentiable and choices.random() < 0.8).clone() for leaf in leaves]
    layout = choices.random()
    if layout < 0.2:
        arguments[1] = arguments[1].t().contiguous().t()
    elif layout < 0.3:
        arguments[0] = arguments[0].repeat(1, 2)[:, ::2]
    elif layout < 0.4:
        arguments[1] = arguments[0]
    elif layout < 0.5 and rows:
        arguments[2] = arguments[0][0]
    keep, index = rng.random(rows) < 0.6, rng.integers(0, max(rows, 1), rows + rows // 2)
    return [leaf for leaf in leaves if leaf.requires_grad], [
        *arguments,
        pliant.tensor(keep),
        pliant.tensor(index),
    ]


def define(lines, results):
    source = f"def program({', '.join(PARAMETERS)}):\n" + "".join(f"    {line}\n" for line in lines)
    source += f"    return [{', '.join(results)}]\n"
    name = f"<random program {hash(source)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace = {"T": pliant, "F": pliant.nn.functional}
    exec(compile(source, name, "exec"), namespace)
    return namespace["program"], source


def generate(seed):
    """A program that runs on the example's sizes. It may well raise on others, and then compiled code must too."""
    choices = random.Random(seed)
    names, lines = PARAMETERS[:4], []
    wanted = choices.randint(3, 14)
    while len(lines) < wanted:
        family = choices.choices(TEMPLATES, weights=[4, 4, 3, 3, 4])[0]
        operands = {letter: choices.choice(names[-4:] if choices.random() < 0.6 else names) for letter in "abc"}
        numbers = {"d": choices.randint(-1, 1), "e": choices.randint(-1, 1), "k": choices.randint(0, 3)}
        text = choices.choice(family).format(**operands, **numbers)
        made = [] if family is TEMPLATES[-1] else [f"t{len(lines)}"]
        line = f"{made[0]} = {text}" if made else text
        try:
            values = define([*lines, line], [*names, *made])[0](*make_inputs(seed, *SIZES[0])[1])
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        # An integer divided or averaged gives float32, whose rounding would need a looser comparison.
        if (
            values[-1].numel() <= LARGEST_TENSOR
            and values[-1].ndim <= 3
            and values[-1].dtype.to_real() is not pliant.float32
        ):
            names, lines = [*names, *made], [*lines, line]
    return define(lines, [names[-1], *choices.sample(names, 2)])


def derivatives(tensors, leaves, seed, order):
    """The derivatives of `tensors` along random directions, up to `order`."""
    live = [tensor for tensor in tensors if tensor.requires_grad]
    if not (live and leaves and order):
        return [pliant.zeros_like(leaf).cpu().numpy() for leaf in leaves] * order
    rng = np.random.default_rng([seed, order])
    # Every tensor draws its direction, so that one which is constant in only one mode does not shift the others.
    drawn = [pliant.tensor(np.asarray(rng.standard_normal(tuple(x.shape)))).to(x.dtype) for x in tensors]
    directions = [direction for direction, tensor in zip(drawn, tensors) if tensor.requires_grad]
    gradients = pliant.autograd.grad(live, leaves, directions, create_graph=order > 1, materialize_grads=True)
    return [
        *(gradient.detach().cpu().numpy() for gradient in gradients),
        *derivatives(gradients, leaves, seed, order - 1),
    ]


def observe(function, seed, size):
    """Everything that a call leaves behind: its results, its arguments, and the derivatives of both."""
    leaves, arguments = make_inputs(seed, *size)
    seen = [*function(*arguments), *arguments]
    arrays = [tensor.detach().cpu().numpy().copy() for tensor in seen]
    try:
        return arrays, derivatives(seen, leaves, seed, order=1 + seed % 2)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return arrays, None


def assert_same(got, want):
    for position, (actual, expected) in enumerate(zip(got, want, strict=True)):
        scale = np.abs(expected[np.isfinite(expected)].astype(complex)).max(initial=1)
        np.testing.assert_allclose(actual, expected, 1e-8, 1e-9 * scale, err_msg=f"value {position}", strict=True)


def compare(seed, device="cpu"):
    """Raise `AssertionError`, with the program's source, if code compiled for `device` and eager code disagree."""
    program, source = generate(seed)
    compiled = pliant.compile(program)
    # A program that gives a tensor several long axes would not fit in memory at the largest size.
    stays_small = all(tensor.numel() <= 60 for tensor in program(*make_inputs(seed, *SIZES[0])[1]))
    sizes = SIZES if stays_small and "None" not in source and "unsqueeze" not in source else SIZES[:-1]
    for size in sizes:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compare_at(program, compiled, seed, size, device)
        except Exception as error:
            raise AssertionError(f"seed {seed}, size {size}\n{source}") from error


def compare_at(program, compiled, seed, size, device):
    try:
        want, want_gradients = observe(program, seed, size)
    except (RuntimeError, IndexError) as expected:
        try:
            with pliant.device(device):
                arguments = make_inputs(seed, *size)[1]
                compiled(*arguments)
        except (RuntimeError, IndexError):
            wanted = make_inputs(seed, *size)[1]
            # A program writes nothing when it fails. A call that ran as Python has written what eager code does.
            if "Runs as Python\n  because" in compiled.explain():
                with contextlib.suppress(RuntimeError, IndexError):
                    program(*wanted)
            assert_same(*([tensor.detach().cpu().numpy() for tensor in tensors] for tensors in (arguments, wanted)))
            return
        raise AssertionError("only eager code raised") from expected
    with pliant.device(device):
        got, gradients = observe(compiled, seed, size)
    assert_same(got, want)
    # Where eager code has overwritten a tensor that it saved, it has no gradient to compare with.
    if want_gradients is not None:
        assert gradients is not None, "only compiled code lost a saved tensor"
        assert_same(gradients, want_gradients)


def sweep(compare):
    """Compare the seeds that the command line names, and exit."""
    first, count = map(int, sys.argv[1:])
    failures = 0
    for seed in range(first, first + count):
        try:
            compare(seed)
        except AssertionError as error:
            failures += 1
            print(error, "".join(traceback.format_exception(error.__cause__, limit=-2))[-700:], sep="", flush=True)
    print(f"{count - failures} of {count} programs agree")
    sys.exit(bool(failures))


if __name__ == "__main__":
    sweep(compare)
