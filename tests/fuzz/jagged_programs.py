"""Random programs on jagged batches, eager and compiled, against a loop that runs each row alone as a dense tensor.

    python tests/fuzz/jagged_programs.py FIRST_SEED COUNT

runs it for as long as you like, and prints each program that disagrees. A program may refuse a batch, but then in
every mode, and not because two sizes happen to be equal.
"""

import argparse
import collections
import itertools
import linecache
import math
import random
import sys
import traceback
import warnings

import numpy as np

import pliant
from pliant import jagged

# In a template, a and b are earlier values, d and e are dimensions, k is a small integer, n a fixed size that some
# batch also has, and j a length.
MADE = """T.ones({n}, {j}); T.ones({j}, {n}); T.ones({j}, {j}).tril(); T.arange({j}); T.arange({j})[:, None]
T.arange({j})[None]; T.arange({n}) * {j}; T.ones(B, {j}, 1); T.ones({j}, B, {n}); T.zeros(B, {n}) + {j}; table[:{j}]
table[None, :{j}]; table[:{j}, :{n}]; table[:{n}]; table[:{n}, :{n}, None]; T.eye({n}); T.eye({j}); table[{j}]
T.full(({n}, 1, 1), {j}); {a}.new_ones({a}.shape); T.zeros_like({a}); x.new_ones(B, 1, {j}); T.tensor({j})
y[:, None].expand(-1, {j}, -1); y[:, None].expand(B, {j}, -1); T.ones(y.shape[0], {j}, 1); w[0].expand({j}, -1)
w.expand(B, -1, -1); T.arange({j}).expand(B, -1); T.linspace(0, 1, {j}); T.ones({n}, {j}).sum(1)"""
SCALED = """{a} / ({j} + 1); {a} * {j}; {a} + {j} / 2; {a} * ({j} + 1) ** -0.5; {j} - {a}; {a} * ({j} > {k})
w / ({j} + 1); w[0] * {j}; {a}.clamp(max={j} * 0.3); {a}.masked_fill({a} > 0.1, {j}); {a} * {j} ** 2
{a} @ (w * {j}); x.sum(1) / ({j} + 1); {a}.sum({d}) * {j}; T.where({a} > 0.1, {a}, 0.5 * {j})"""
ELEMENTWISE = """{a} + {b}; {a} * {b}; {a} - {b}; T.maximum({a}, {b}); T.where({a} > 0.1, {a}, {b}); {a}.tanh()
{a}.tril(); {a} * {b}.unsqueeze({d}); {a}.unsqueeze({d}) + {b}.unsqueeze({e}); {a}.float().double(); {a}.clone()"""
REDUCTIONS = """{a}.sum({d}); {a}.sum({d}, keepdim=True); {a}.sum(); {a}.mean({d}); {a}.amax({d}); {a}.sum((1, -1))
{a}.softmax({d}); {a}.cumsum({d}); {a}.logsumexp({d}); {a}.sort({d})[0]; {a}.max({d})[0]; {a}.var({d}, correction=0)
{a} @ {b}; {a} @ {b}.mT; {a}.mT @ {b}; F.linear({a}, w); F.layer_norm({a}, {a}.shape[-1:]); {a}.topk(1, {d})[0]
T.einsum("kd,bjd->bkj", {a}, {b}); T.einsum("bjd,bd->bj", {a}, {b}); T.einsum("bid,bjd->bij", {a}, {b})
T.einsum("ij,bjd->bid", {a}, {b}); T.einsum("bjd,jk->bkd", {a}, {b}); F.scaled_dot_product_attention({a}, {b}, {b})
F.scaled_dot_product_attention({a}, {b}, {b}, T.ones({a}.shape[-2], {b}.shape[-2]).tril() > 0)
F.scaled_dot_product_attention({a}, {b}, {b}, is_causal=True, scale=1 / ({j} + 1))"""
MOVEMENT = """{a}.transpose({d}, {e}); {a}.unsqueeze({d}); {a}[:, {k}:]; {a}[:, :-1]; {a}[:, ::2]; {a}[..., :{k}]
{a}[:, -1]; {a}[..., 0]; {a}[:, : {j} // 2]; {a}[..., : {j}]; {a}[:, {j} - 1]; {a}[:, math.floor({j} * 0.4) :]
{a}.flip({d}); {a}.roll(1, {d}); {a}.flatten(1); {a}.flatten(-2); {a}.unflatten(-1, (2, -1)); {a}.reshape(B, -1)
{a}.reshape(B, {j}, 2, -1); {a}.reshape({b}.shape); {a}.expand_as({b}); T.cat([{a}, {b}], {d}); T.stack([{a}, {b}], {d})
F.pad({a}, (0, 0, 1, {k})); F.pad({a}, (0, {j} % 2)); {a}.repeat_interleave(2, {d}); {a}.diagonal(0, -2, -1)
{a}[T.arange(B)[:, None], T.arange({j})[None]]; {a}[:, T.arange({j}) // 2]; {a}[T.arange({j}) % 2]
{a}.gather({d}, {a}.argsort({d})); F.avg_pool1d({a}, 2, 1, 1); F.conv1d({a}.mT, w[..., None], padding=1).mT"""
WRITES = """{a}.mul_(0.5); {a}.add_({b}); {a}[:, 1:] += 1; {a}[:, :1] *= 2; {a}[..., -1] = {k}; {a}[:, ::2].zero_()
{a}.div_({j} + 1); {a}[:, 1:] = {b}[:, :-1] * 2; {a}[{a} > 0.3] = 0; {a}[:, -1].sub_({j})"""
MADE, SCALED, ELEMENTWISE, REDUCTIONS, MOVEMENT, WRITES = (
    [template.strip() for template in family.replace("\n", ";").split(";")]
    for family in (MADE, SCALED, ELEMENTWISE, REDUCTIONS, MOVEMENT, WRITES)
)
FAMILIES = [MADE, MADE, SCALED, SCALED, ELEMENTWISE, ELEMENTWISE, REDUCTIONS, REDUCTIONS, MOVEMENT, MOVEMENT, WRITES]
CONDITIONS = """{j} % 2; {j} == {n}; {j} != 1; {j} > {k}; not {j}; {j} % 2 == 0; {j} / 2 < {k}; 1 < {j} <= {n}; j == m
{j} in (1, {n}); ({j} > 1) & ({j} < 5); j < m or {j} == 2; x.shape == other.shape; max({j}, 2) == 2""".replace(
    "\n", "; "
)
WIDTH = 4
# The lengths of the rows. No size of the first batch equals another. The others have as many rows as there are
# features, heads or entries, or rows that agree on every branch.
DISTINCT = [5, 9, 6, 8, 5, 10, 9]
BATCHES = [DISTINCT, [4, 1, 3, 2], [3, 5, 2], [2, 0], [1, 3], [3], [1], [4, 4, 4, 4], [3, 3, 3], [2, 2], [1, 1], [0, 0]]
# The dense batch on which a new line must treat each row on its own, and the lengths to try it with.
ROWS, LENGTHS = 7, (5, 6)
REFUSALS = (RuntimeError, IndexError, ValueError)
LARGEST_ROW = 1500


def rows_of(lengths):
    """The arguments for each row alone. `x` and `z` have these lengths, and `other` has as many in even batches."""
    random = np.random.default_rng([len(lengths), *lengths])
    extra = len(lengths) % 2
    return [[random.normal(size=(1, *s, WIDTH)) for s in ([n], [n], [n + 6 * extra], [])] for n in lengths]


def shared():
    random = np.random.default_rng(0)
    return [random.normal(size=(WIDTH, WIDTH)), random.normal(size=(40, WIDTH))]


def defined(name, lines, results):
    head = ["def program(x, z, other, y, w, table):", "B, j, m = x.shape[0], x.shape[1], other.shape[1]"]
    source = "\n    ".join([*head, *lines, f"return [{', '.join(results)}]\n"])
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope = {"T": pliant, "F": pliant.nn.functional, "math": math, "__name__": name}
    exec(compile(source, name, "exec"), scope)
    return scope["program"], source


def batch_axes(lines, names):
    """Each value's rank and batch axis, which may be `None`. It raises unless the rows of a dense batch stay apart."""
    program, found = defined("<trial>", lines, names)[0], set()
    # Among large elements, a softmax across the batch may give all weight to a row's own.
    for length, scale in zip(LENGTHS, (1, 0.1)):
        rows = [[array * scale for array in row] for row in rows_of([length] * ROWS)]
        together, alone = (
            [value.numpy() for value in program(*(pliant.from_numpy(array.copy()) for array in (*arrays, *shared())))]
            for arrays in (map(np.concatenate, zip(*rows)), rows[1])
        )
        axes = tuple(
            value.shape.index(ROWS) if value.shape != own.shape else None for value, own in zip(together, alone)
        )
        for value, own, axis in zip(together, alone, axes):
            part = value if axis is None else value.take([1], axis)
            if part.shape != own.shape or not np.allclose(part, own) or not 0 < own.size < LARGEST_ROW:
                raise ValueError("the line mixes rows")
        found.add(tuple(zip((value.ndim for value in alone), axes)))
    (axes,) = found
    return dict(zip(names, axes))


def _unlike_rows(name, rank, axis):
    return f"{name} = {name} + y[:, 0].view({[-1 if a == axis else 1 for a in range(rank)]})"


def generate(seed):
    """A program, its source, and the batch axis of each result."""
    choices, lines, names = random.Random(seed), [], ["x", "z", "other", "y", "w"]

    def filled(template):
        a, b = (choices.choice([*names, "x", *names[5:][-2:] * 3]) for _ in "ab")
        d, e = (choices.choice([1, 1, 2, -1, -1, -2, 0]) for _ in "de")
        rank, axis = known[a]
        length = choices.choice(["j"] * 5 + ["m", f"{a}.shape[{d}]" if d % max(rank, 1) != axis else "j"])
        return template.format(a=a, b=b, d=d, e=e, j=length, k=choices.randint(1, 3), n=choices.randint(2, 4))

    known, count = batch_axes(lines, names), choices.randint(2, 6)
    for _ in range(60):
        family, name = choices.choice(FAMILIES), f"v{len(lines)}"
        arms = [filled(choices.choice(family)) for _ in range(1 + (choices.random() < 0.15))]
        # Through such a view, rows of different lengths would write differently to a tensor that all of them share.
        if family is WRITES and any(f"{arm[:2]} = w[0].expand" in line for arm in arms for line in lines):
            continue
        statements, grown = (arms, names) if family is WRITES else ([f"{name} = {arm}" for arm in arms], [*names, name])
        if len(arms) == 2:
            condition = filled(choices.choice(CONDITIONS.split("; ")))
            statements.append(f"if {condition}:\n        {statements[0]}\n    else:\n        {statements[1]}")
        try:
            outcomes = [batch_axes([*lines, statement], grown) for statement in statements]
            # Rows that hold the same constants would not show that they have been mixed.
            unlike = [_unlike_rows(name, *known[name]) for name in names[5:] if known[name][1] is not None]
            for statement in statements[:2] if unlike else ():
                batch_axes([*lines, *unlike, statement], grown)
        except Exception:
            continue
        if all(outcome == outcomes[0] for outcome in outcomes):
            lines, names, known = [*lines, statements[-1]], grown, outcomes[0]
        if len(lines) == count:
            break
    # A value without a batch can be read once it has met one.
    results = [
        f"{name}[None] * T.ones(B{', 1' * rank}, dtype=T.int8)" if axis is None else name
        for name, (rank, axis) in list(known.items())[-3:]
    ]
    axes = [axis or 0 for _, axis in list(known.values())[-3:]]
    return *defined(f"<jagged program {seed}>", lines, [*results, "x"]), [*axes, 0]


def leaves_of(lengths):
    arrays = [*rows_of(lengths), shared()]
    return [[pliant.tensor(array).requires_grad_() for array in group] for group in arrays]


def with_gradients(rows, leaves):
    """The elements of each row's results, and the leaves' gradients unless a write has spoilt a saved tensor."""
    values = [value for row in rows for value in row]
    arrays = [value.detach().cpu().numpy().copy() for value in values]
    loss = sum(value.nan_to_num(0, 0, 0).sin().sum() for value in values if value.requires_grad)
    try:
        gradients = pliant.autograd.grad(loss, [*itertools.chain(*leaves)], allow_unused=True, materialize_grads=True)
    except RuntimeError as error:
        if "modified by an inplace" not in str(error):
            raise
        return arrays, None
    return arrays, [gradient.cpu().numpy() for gradient in gradients]


def on_each_row(program, axes, lengths):
    *rows, common = leaves = leaves_of(lengths)
    results = [program(*(leaf.clone() for leaf in (*row, *common))) for row in rows]
    return with_gradients([[value.select(axis, 0) for value, axis in zip(row, axes)] for row in results], leaves)


def on_batch(program, axes, lengths):
    *rows, common = leaves = leaves_of(lengths)
    *ragged, y = ([leaf[0] for leaf in column] for column in zip(*rows))
    results = program(*map(jagged.from_list, ragged), pliant.stack(y), *(leaf.clone() for leaf in common))
    # What came from the plain tensor `y` alone does not know its batch, and has to meet one before it can be read.
    unknown = [value.is_nested and value._packing.axes[0] is None for value in results]
    batch = jagged.from_list(ragged[0]).shape[0]
    ones = (pliant.ones(batch, *[1] * (value.ndim - axis - 1), dtype=value.dtype) for value, axis in zip(results, axes))
    rows = (
        (value * one if lacks else value).unbind(axis) for value, one, lacks, axis in zip(results, ones, unknown, axes)
    )
    return *with_gradients(list(zip(*rows, strict=True)), leaves), any(unknown)


def assert_same(got, wanted):
    for value, expected in zip(got[0], wanted[0], strict=True):
        np.testing.assert_allclose(value, expected, 2e-4, 2e-5, strict=True)
    # Where a row is not finite, which of its gradients are is a matter of the order of the operations.
    if got[1] and wanted[1] and all(np.isfinite(array).all() for array in (*wanted[0], *wanted[1])):
        for value, expected in zip(got[1], wanted[1], strict=True):
            np.testing.assert_allclose(value, expected, 2e-3, 2e-3 * max(1, np.abs(expected).max(initial=0)))


def refusal(program, axes, lengths, wanted):
    """The error with which `program` refuses the batch, or `None` if it gives what is `wanted`."""
    try:
        got = on_batch(program, axes, lengths)
    except REFUSALS as error:
        return error
    assert_same(got, wanted)
    return RuntimeError("a result does not know its batch") if got[2] else None


def compare(seed, compiles=True, device="cpu"):
    """Raise `AssertionError`, with the program's source, if it is wrong. Else count the batches by their outcome."""
    program, source, axes = generate(seed)
    compiled, counts, is_supported = pliant.compile(program), collections.Counter(), False
    for lengths in [DISTINCT, *random.Random(seed).sample(BATCHES[1:], 4)]:
        try:
            wanted = on_each_row(program, axes, lengths)
        except (*REFUSALS, ZeroDivisionError):
            counts["invalid for a row alone"] += 1
            continue
        try:
            with warnings.catch_warnings(), pliant.device(device):
                warnings.simplefilter("ignore")
                error = refusal(program, axes, lengths, wanted)
                is_supported |= lengths is DISTINCT and error is None and "if " not in source
                if error is not None and is_supported and not is_excused(error, lengths):
                    raise AssertionError("only sizes that coincide are refused") from error
                if compiles and (late := refusal(compiled, axes, lengths, wanted)) is not None and error is None:
                    raise AssertionError("only compiled code refuses") from late
        except Exception as failure:
            raise AssertionError(f"seed {seed}, lengths {lengths}\n{source}") from failure
        counts["agree" if error is None else "refused"] += 1
    return counts


def is_excused(error, lengths):
    """Whether a row alone gets by only because a length of 1 broadcasts, which a jagged size never does."""
    return "broadcast" in str(error) and min(lengths) <= 3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many programs")
    parser.add_argument("--compile-every", type=int, default=1, metavar="N", help="run the others in eager mode only")
    options = parser.parse_args()
    failures, counts = 0, collections.Counter()
    for seed in range(options.first, options.first + options.count):
        try:
            counts += compare(seed, seed % options.compile_every == 0)
        except AssertionError as error:
            failures += 1
            cause = error.__cause__.__cause__ or error.__cause__
            print(
                error,
                repr(error.__cause__)[:60],
                "".join(traceback.format_exception(cause, limit=-2))[-600:],
                flush=True,
            )
    print(f"{options.count - failures} of {options.count} programs agree; their batches: {dict(counts)}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
