"""Random programs with views, writes, gradient modes and several results, and what a caller then does with those.

    PYTHONPATH=tests python -m fuzz.gradient_programs FIRST_SEED COUNT [--interpreted]

Each runs compiled, lazily and from a file, and is compared with eager code: its results and arguments, which of them
share memory, each gradient and whether it is `None`, and what its hooks and its `Function` have seen.
"""

import argparse
import contextlib
import io
import itertools
import linecache
import random
import re
import sys
import traceback
import types
import warnings
import weakref
from unittest import mock

import numpy as np
from fuzz.random_programs import assert_same

import pliant
from pliant.backends.cpu.executable import Executable
from pliant.core.tape import Saved
from pliant.graph.errors import CaptureError
from pliant.graph.interpreter import Evaluation
from pliant.graph.verify import verify
from pliant.primitives.elementwise import Elementwise
from pliant.primitives.views import expand
from pliant.utils.checkpoint import checkpoint


def templates(text):
    return [template.strip() for template in text.replace("\n", ";").split(";")]


# In a template, a and b are earlier values, and k is a small integer.
VIEWS = templates("""{a}[{k}:]; {a}[:-1]; {a}[::2]; {a}[0]; {a}[..., -1]; {a}.t(); {a}[None][0]; {a}.detach(); {a}.data
{a}.contiguous(); {a}.reshape(-1); {a}.diagonal(); {a}.chunk(2)[-1]; {a}""")
VALUES = templates("""{a} + {b}; {a} * {b}; {a} * {b}; {a} * 0.5; {a}.sin(); {a}.tanh(); {a}.clone(); {a}.sum(0)
{a}.sum(); {a}.cumsum(0); {a}.flip(0); {a}[{a} > 0.1]; {a} @ {b}.t(); T.where({a} > 0.1, {a}, {b}); T.zeros_like({a})
checkpoint(lambda s, t: (s * t).sin() * s, {a}, {b})""")
WRITES = templates("""{a}.add_({b}); {a}.mul_({b}); {a}.mul_(0.5); {a}.zero_(); {a}.copy_({b}); {a}[0] = {b}[-1]
{a}[1:] = {b}[:-1]; {a}[{a} > 0.3] = 0; {a}.tanh_()""")
# These keep a tensor's shape, so that a branch or a loop may assign them to its name.
UPDATES = templates(
    """{a} * 0.5; {a}.sin(); {a} * {b}.sum().tanh(); {a} + {b}.sum().cos(); {a}.detach() * 2; {a}.flip(0); {a}.sin()
{a} * {b}.sum().tanh(); {a}[None][0]"""
)
PYTHON = templates("""{new} = Bend.apply({a}, {b})[{k} % 2]; {a}.register_hook(hook); {a}.data = {a}.data * 2
{a}.data = {b}.data.sum() + {a}""")
MODES = ["with T.no_grad():", "with T.no_grad():", "with T.enable_grad():"]
REGIONS = ["if {a}.sum() > 0.1:", "if {a}.sum() > 0.1:", "for _ in range(x.shape[0] % 3):"]
CALLEES = ("compiled", "script", "lazy", "loaded")
PARAMETERS = ["x", "y", "v", "w"]
SIZES = [(4, 3), (3, 3), (1, 2), (5, 1), (0, 3)]
# Errors of eager code that a program may lack. It saves less, keeps what it overwrites, and may have more history.
NOT_RAISED = ("inplace", "second time", "cannot register a hook")
# What the manual says that a program refuses.
_REFUSALS = (
    "a view that a compiled call has written",
    "A loaded program has returned it",
    "this result of a loaded program",
    "written to its base",
)

# What the hook and the `Function` read and write. It changes between the forward and the backward pass.
outside = types.SimpleNamespace(scale=1.0, seen=[])


def hook(grad):
    outside.seen.append(grad.detach().clone())
    return grad.tanh() * outside.scale


class Bend(pliant.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x)
        ctx.rows = y.shape
        return x.sin(), x * y.sum()

    @staticmethod
    def backward(ctx, first, second):
        (x,) = ctx.saved_tensors
        return (first * x + second).tanh() * outside.scale, second.sum().expand(ctx.rows)


def make_inputs(seed, rows, columns):
    """The leaves, and the arguments. Of those only `w` is a leaf itself."""
    rng, choices = np.random.default_rng([seed, rows, columns]), random.Random(seed)
    shapes = [(rows, columns), (rows, columns), (columns,), (columns,)]
    leaves = [pliant.tensor(rng.standard_normal(shape), requires_grad=choices.random() < 0.8) for shape in shapes]
    arguments = [*(leaf.clone() for leaf in leaves[:3]), leaves[3]]
    layout = choices.random()
    if layout < 0.15:
        arguments[1] = arguments[1].t().contiguous().t()
    elif layout < 0.2:
        arguments[1] = arguments[0]
    elif layout < 0.25 and rows:
        arguments[2] = arguments[0][0]
    return leaves, arguments


def define(lines, results):
    source = f"def program({', '.join(PARAMETERS)}):\n" + "".join(f"    {line}\n" for line in lines)
    source += f"    return [{', '.join(results)}]\n"
    name = f"<gradient program {hash(source)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace = {"T": pliant, "checkpoint": checkpoint, "Bend": Bend, "hook": hook}
    exec(compile(source, name, "exec"), namespace)
    return namespace["program"], source


def statement(choices, names, new, depth, is_in_region=False):
    """Some lines. They may define the name `new`, unless they stand in a branch or a loop."""
    fields = {letter: choices.choice(names[-3:] if choices.random() < 0.5 else names) for letter in "ab"}
    fields.update(k=choices.randint(0, 2), new=fields["a"] if is_in_region else new)
    kind = choices.random()
    if depth and kind < (0.4 if is_in_region else 0.25):
        head = choices.choice(MODES if choices.random() < 0.6 else REGIONS).format(**fields)
        is_inside = is_in_region or not head.startswith("with")
        body = [statement(choices, names, new, depth - 1, is_inside) for _ in range(choices.randint(1, 2))]
        return [head, *(f"    {line}" for lines in body for line in lines)]
    kind = choices.random()
    if kind < 0.25:
        return [choices.choice(WRITES).format(**fields)]
    if kind < 0.33:
        return [choices.choice(PYTHON[:1] if is_in_region else PYTHON).format(**fields)]
    family = UPDATES if is_in_region else VIEWS if kind < 0.58 else VALUES
    return [f"{fields['new']} = {choices.choice(family).format(**fields)}"]


def generate(seed):
    """A program that runs on the first of `SIZES`."""
    choices = random.Random(seed)
    names, lines = list(PARAMETERS), []
    for _ in range(choices.randint(3, 12)):
        new = f"t{len(lines)}"
        added = statement(choices, names, new, depth=2)
        made = [new] if any(f"{new} = " in line for line in added) else []
        # Eager code runs a checkpointed function again on what its arguments have been given since.
        if "checkpoint" in (text := "".join(lines + added)) and ".data" in text:
            continue
        with contextlib.suppress(RuntimeError, IndexError):
            define(lines + added, names + made)[0](*make_inputs(seed, *SIZES[0])[1])
            names, lines = names + made, lines + added
    return define(lines, [names[-1], *choices.sample(names, 3)])


def elements(tensor):
    return np.zeros(0, bool) if tensor is None else np.array(tensor.tolist()).reshape([int(n) for n in tensor.shape])


def use(function, case, size, live):
    """Call `function` and use its results, yielding what each step shows. The first run fills in which are `live`."""
    seed = case.seed
    choices, rng = random.Random(seed + size[0]), np.random.default_rng(seed)
    outside.scale, outside.seen = 1.0, []
    leaves, arguments = make_inputs(seed, *size)
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    if seed % 7 == 0 and (hooked := arguments[seed % 3]).requires_grad:
        hooked.register_hook(hook)
    with pliant.set_grad_enabled(case.has_gradients):
        results = function(*arguments)
    if case.is_called_twice:
        results = [*results, *function(*arguments)]
    tensors = [*results, *arguments]
    tracked = live.setdefault("tensors", [tensor.requires_grad for tensor in tensors])
    yield [*map(elements, tensors), np.array([tensor.requires_grad for tensor in tensors])]
    sources = [result for result, flag in zip(results, tracked) if flag]

    watchable = sources if case.watches else []

    def loss():
        chosen = choices.sample(sources, choices.randint(1, min(len(sources), 2)))
        return sum((x * pliant.tensor(rng.standard_normal(elements(x).shape))).sum() for x in chosen)

    for turn in range(3 if sources else 0):
        outside.scale += 1
        action = choices.random()
        if action < 0.4:
            targets = leaves + choices.sample(watchable, min(len(watchable), 1))
            found = pliant.autograd.grad(
                loss(), targets, create_graph=action < 0.15, retain_graph=True, allow_unused=True
            )
            yield list(map(elements, found))
            # A program may give a history to a gradient that is constant, so eager code says which have one.
            curved = live.setdefault(turn, [x is not None and x.requires_grad for x in found])
            if any(curved):
                terms = [x for x in itertools.compress(found, curved) if x is not None and x.requires_grad]
                total = sum(x.square().sum() for x in terms)
                second = pliant.autograd.grad(total, leaves, retain_graph=True, allow_unused=True) if terms else ()
                # Through the history that only a program has, a second derivative is `None` or zero.
                yield [elements(x if x is not None and x.any() else None) for x in second or [None] * len(leaves)]
        else:
            watched = choices.sample(watchable, min(len(watchable), int(action < 0.7)))
            for tensor in watched:
                tensor.retain_grad() if action < 0.55 else tensor.register_hook(hook)
            loss().backward(retain_graph=choices.random() < 0.3 or case.retains)
            yield [elements(x.grad) for x in (*leaves, *(watched if action < 0.55 else []))]
        yield list(map(elements, outside.seen))
    for tensor in tensors:
        tensor.data.add_(1)
        yield list(map(elements, tensors))


def record(steps):
    """What `steps` yields, and then the error that ends it, if there is one."""
    found = []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found.extend(steps)
    except (RuntimeError, IndexError) as error:
        return found, error
    return found, None


def lazily(steps):
    with pliant.lazy():
        yield from steps


def finding_its_tensors(wrap, program):
    """A compiled function that reads two of its tensors from an object, as a module does its parameters."""
    found = types.SimpleNamespace()
    inner = wrap(lambda x, y: program(x, y, found.v, found.w))

    def outer(x, y, v, w):
        found.v, found.w = v, w
        return inner(x, y)

    return outer


def from_file(program, seed):
    file, example = io.BytesIO(), make_inputs(seed, *SIZES[0])[1]
    # A file serves arguments that require grad, whether or not those of its example did.
    pliant.jit.save(program, file, example_inputs=tuple(x.detach() if seed % 3 == 0 else x for x in example))
    return pliant.jit.load(io.BytesIO(file.getvalue()))


def compare_runs(got, want, mode):
    (found, error), (expected, expected_error) = got, want
    for step, pair in enumerate(zip(found, expected)):
        try:
            assert_same(*pair)
        except (AssertionError, ValueError) as difference:
            raise AssertionError(f"step {step}: {difference}") from None
    is_refused = mode == "loaded" and not found and re.search("loaded program|a leaf tensor|broadcast", str(error))
    is_refused = is_refused or (mode == "script" and not found and isinstance(error, CaptureError))
    if len(found) < len(expected) and not is_refused and not any(text in str(error) for text in _REFUSALS):
        raise AssertionError("eager code did not raise") from error
    if len(found) > len(expected) and not any(text in str(expected_error) for text in NOT_RAISED):
        raise AssertionError("only eager code raised") from expected_error


class Case:
    """A program, and which of the differences that the manual lists it could show."""

    def __init__(self, seed):
        self.seed = seed
        self.program, self.source = generate(seed)
        regions = re.findall(r"\b(?:if|for) ", self.source)
        # Whether the gradient for a result is asked for.
        self.watches = seed % 2 == 1
        x, y, v, _ = (each.detach().numpy() for each in make_inputs(seed, *SIZES[0])[1])
        overlaps = np.shares_memory(x, y) or np.shares_memory(x, v)
        # In eager code a second call would change, through `.data`, what the first one's derivative reads.
        self.is_called_twice = seed % 11 == 10 and ".data" not in self.source
        self.has_gradients = seed % 13 != 12
        # A file does not tell `enable_grad` from the mode that it was saved in.
        turns_on = not self.has_gradients and "enable_grad" in self.source
        self.can_be_saved = not (overlaps or turns_on or re.search("Bend|hook", self.source))
        # Eager code does not reach what has been wholly replaced. A graph may lead there, and use up what it passes.
        self.retains = bool((regions or self.can_be_saved) and re.search("zero_|copy_", self.source))

    def changes_saved_data(self, size):
        """Whether eager code differentiates with elements that `.data` has changed. A file has the true derivative."""
        saved, initialize = [], Saved.__init__

        def note(kept, tensor, *others):
            initialize(kept, tensor, *others)
            saved.append((kept, kept.tensor.detach().clone()))

        if ".data" in self.source:
            with mock.patch.object(Saved, "__init__", note), contextlib.suppress(RuntimeError, IndexError):
                self.program(*make_inputs(self.seed, *size)[1])
        return not all(kept.tensor.equal(elements) for kept, elements in saved)


def compare(seed, modes=CALLEES):
    """Raise `AssertionError`, with the program's source, if some mode and eager code disagree on it."""
    case = Case(seed)
    callees = {"compiled": pliant.compile(case.program), "lazy": case.program}
    if seed % 5 == 4:
        mode, wrap = ("compiled", pliant.compile) if seed % 2 else ("script", pliant.jit.script)
        callees[mode] = finding_its_tensors(wrap, case.program)
    if "loaded" in modes and case.can_be_saved:
        try:
            with contextlib.suppress(RuntimeError, TypeError):
                callees["loaded"] = from_file(case.program, seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}, saving\n{case.source}") from error
    for size in (SIZES[0], *random.Random(seed).sample(SIZES[1:], 2)):
        live = {}
        want = record(use(case.program, case, size, live))
        for mode in [mode for mode in modes if mode in callees and (mode != "lazy" or size == SIZES[0])]:
            if mode == "loaded" and case.changes_saved_data(size):
                continue
            steps = use(callees[mode], case, size, live)
            try:
                compare_runs(record(lazily(steps) if mode == "lazy" else steps), want, mode)
            except Exception as error:
                raise AssertionError(f"seed {seed}, size {size}, {mode}\n{case.source}") from error


class HeldToShapes(Evaluation):
    """NumPy goes by the sizes that arrays have. Machine code goes by those that the graph declares."""

    def step(self, node):
        super().step(node)
        for value in node.outputs:
            assert self.values[value].shape == tuple(map(self.size, value.shape)), f"{node.primitive} has other sizes"
        for value in node.inputs if node.primitive is expand or isinstance(node.primitive, Elementwise) else ():
            sizes = zip(value.shape[::-1], node.outputs[0].shape[::-1])
            assert all(own == 1 or self.size(own) == self.size(size) for own, size in sizes), "a symbol is broadcast"


@contextlib.contextmanager
def interpreted():
    """Run each graph node by node instead of as machine code. That is much quicker, and leaves the compiler out."""

    made = weakref.WeakSet()

    class CompiledWhenNeeded(Executable):
        def __call__(self, arrays, sizes=()):
            self.__class__ = Executable
            self.__init__(self.graph, self.updates)
            return self(arrays, sizes)

    def initialize(self, graph, updates=None):
        verify(graph)
        made.add(self)
        self.graph, self.updates = graph, dict(updates or {})

    def call(self, arrays, sizes=()):
        with pliant.core.state.setting(interpreter=None):
            outputs = [np.array(output, order="C") for output in HeldToShapes().run(self.graph, arrays, sizes)]
        for position, target in self.updates.items():
            arrays[target][...] = outputs[position]
        return [output for position, output in enumerate(outputs) if position not in self.updates]

    try:
        with mock.patch.multiple(Executable, __init__=initialize, __call__=call):
            yield
    finally:
        # Caches, such as that of lazy mode, keep some of them for later code.
        for executable in made:
            executable.__class__ = CompiledWhenNeeded


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--interpreted", action="store_true", help=interpreted.__doc__)
    parser.add_argument("--modes", nargs="+", default=CALLEES)
    options = parser.parse_args()
    failures = 0
    with interpreted() if options.interpreted else contextlib.nullcontext():
        for seed in range(options.first, options.first + options.count):
            try:
                compare(seed, options.modes)
            except AssertionError as error:
                failures += 1
                cause = error.__cause__.__cause__ or error.__cause__
                print(error, "".join(traceback.format_exception(cause, limit=-2))[-600:], sep="", flush=True)
    print(f"{options.count - failures} of {options.count} programs agree")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
