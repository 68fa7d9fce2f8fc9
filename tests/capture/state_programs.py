"""Random programs with Python state, effects and branches on data, compiled and compared with their uncompiled run.

    PYTHONPATH=tests python -m capture.state_programs FIRST_SEED COUNT [--interpreted]

Each is called several times, while its caller changes the state between calls. Results, errors, all state, and the
order of all effects must be the same. One in ten also needs something that only Python can do.
"""

import argparse
import collections
import contextlib
import dataclasses
import io
import math
import random
import re
import signal
import sys
import warnings

import numpy as np
from fuzz.gradient_programs import interpreted

import pliant

MOST_SECONDS = 20

WORLD = """
import collections, contextlib, contextvars, dataclasses, functools, json, logging, math, queue, random, sys, types
import numpy as np
import pliant

class Meter:
    count = 0
    def __init__(self): self.total, self.seen, self._scale = 0.0, 0, 1.0
    def add(self, value):
        self.total += value
        self.seen += 1
        type(self).count += 1
    @property
    def scale(self): return self._scale
    @scale.setter
    def scale(self, value): self._scale = min(abs(value), 4.0)

class Slotted:
    __slots__ = ("value", "maybe")
    def __init__(self): self.value = 1

class Ring(list):
    at = 0
    def take(self):
        self.at = (self.at + 1) % len(self)
        return self[self.at]

@dataclasses.dataclass
class Batch:
    x: object
    name: str
    weight: float = 1.0

class Layer(pliant.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running", pliant.zeros((), dtype=pliant.float64))
        self.gain, self.calls = 0.5, 0
    def forward(self, value):
        self.calls += 1
        if self.training:
            self.running = self.running * 0.5 + value.detach()
        return value * self.gain + self.running

@contextlib.contextmanager
def section(name):
    log.append(("enter", name))
    try:
        yield
    finally:
        log.append(("exit", name))

def make_counter():
    n = 0
    def bump(by=1):
        nonlocal n
        n += by
        return n
    return bump

def pairs(limit):
    for position in range(limit):
        state.yielded += 1
        yield position, position * 0.5

@functools.cache
def table_of(size): return pliant.arange(size, dtype=pliant.float64)

state = types.SimpleNamespace(steps=0, best=1.0, flag=False, mode="a", last=None, yielded=0, seed=7)
meter, slotted, ring, layer, bump = Meter(), Slotted(), Ring([1.0, 2.0, 3.0]), Layer(), make_counter()
log, table, seen, window = [], {"a": 1.0, "b": 2}, set(), collections.deque(maxlen=3)
counts, ordered = collections.defaultdict(int), collections.OrderedDict(p=1, q=2)
alias, array, weights, ticks = table, np.zeros(3), pliant.ones(2, dtype=pliant.float64), 0
jobs, dice, variable = queue.Queue(), random.Random(0), contextvars.ContextVar("variable", default=1)
logger = logging.Logger("programs")
logger.addHandler(logging.StreamHandler(sys.stdout))

def observe():
    own = vars(state), vars(meter), Meter.count, slotted.value, getattr(slotted, "maybe", "unset"), ring, ring.at
    containers = log, table, alias, sorted(seen), window, counts, ordered, array, list(jobs.queue)
    return own, containers, layer.calls, layer.running, bump(0), weights, ticks, variable.get(), dice.getstate()[1][-1]
"""

FLOATS = """
    a.item() | b.item() | state.best | meter.total | meter.scale | table['a'] | 0.25 | r | r * 0.5 + 1 | batch.weight
    float(k) | k / 2 | ring.take() | float(a) | max(r, 0.5) | alias.get('c', 3.0) | float(array[1]) | sum(window, 0.0)
"""
INTS = """
    k | step | len(x) | state.steps | slotted.value | ticks | table['b'] | len(log) % 3 | counts['n'] | bump() | 2
    int(a > 0) | x.shape[0] % 2 | len(items) | len(seen) | Meter.count | variable.get() | ordered['p'] | len(table)
"""
CONDITIONS = """
    a > 0.3 | b < a | a.item() < state.best | k % 2 | len(x) > 2 | state.flag | state.last is None | 'c' in table
    (x > 0).all().item() is True | step % 2 == 0 | state.mode == 'a' | b > 0 and k > 0 | not items or a < 0 | window
    hasattr(slotted, 'maybe') | r > 1 | text.startswith('a') | any(v > 1 for v in items) | step in seen | layer.training
"""
STATEMENTS = """
    a = (a + b).sin() | b = a * 0.5 + {float} | a, b = b, a | a = layer(a) | b = b.cos() * weights.sum() | k = {int} % 5
    k += 1 | r = {float} | items.append({float}) | text = f"{{k}}:{{r:.3f}}" | text = batch.name | text += str(x.shape)
    state.steps += {int} | state.best = {float} | state.flag = not state.flag | state.flag = True | state.last = a * 2
    state.last = None | state.last = {{"b": b.clone(), "k": [k]}} | state.mode = "b" | state.mode = text[:1]
    state.seed = (state.seed * 6364136223846793005 + k) % 1000003 | meter.add({float}) | meter.scale = {float}
    slotted.value += 1 | slotted.maybe = {int} | ticks += 1 | bump({int}) | weights.mul_(0.9).add_(a * 0.1)
    table['a'] = {float} | alias['b'] += 1 | table['c'] = {float} | table.pop('c', None) | table.setdefault('d', r)
    table[step] = r | counts['n'] += 1 | counts[state.mode] += k | ordered.move_to_end('p') | ordered['q'] = {int}
    seen.add(step) | seen.discard(1) | seen.clear() | window.append({float}) | window.clear() | array[1] += {float}
    log.append({float}) | log.append((k, text)) | log.append(a) | log.extend(items) | log.clear()
    print(k, f"{{a.item():.4f}}") | print(text, x.shape) | print(json.dumps({{"k": k}}))
    log.append(list(table)) | logger.warning("%d rows", len(x))
    jobs.put(k) | variable.set({int}) | a = a + table_of(3).sum() * 0.1 | r = sum(v for _, v in pairs(2))
    batch.weight = {float} | r = {float} if {condition} else r | k = min(k, {int}) | box['v'] = box['v'] + a
"""
UNCOMPILED = "r = dice.random() | k = jobs.qsize() | r = float(np.sort(x.numpy()).sum()) | dice.shuffle(items)"
RESULT = "return a, b, k, r, text, items, box"
CHANGES = """
    state.best = 0.5 | state.flag = False | table['a'] += 1 | table.pop('c', None) | log.clear() | meter.scale = 2.0
    alias = dict(table) | alias = table | layer.eval() | layer.gain += 0.25 | state.mode = 'a' | ticks = 0 | pass | pass
    weights = weights + 1 | array[1] = 2 | table_of.cache_clear() | ring.append(0.5) | Meter.count = 9 | state.last = 1
"""


def pick(rng, choices):
    return rng.choice([each.strip() for line in choices.strip().splitlines() for each in line.split(" | ")])


def statement(rng, choices):
    parts = {"float": FLOATS, "int": INTS, "condition": CONDITIONS}
    return pick(rng, choices).format(**{name: f"({pick(rng, each)})" for name, each in parts.items()})


def block(rng, depth, jumps, may_need_python):
    lines = []
    for _ in range(rng.randint(1, 4 if depth == 2 else 2)):
        kind = rng.random() if depth else 1

        def inner(more=jumps):
            return block(rng, depth - 1, more, may_need_python)

        if kind < 0.27:
            lines += [f"if {pick(rng, CONDITIONS)}:", *inner()]
            lines += [f"    {rng.choice(jumps)}"] if rng.random() < 0.3 else []
            lines += ["else:", *inner()] if rng.random() < 0.3 else []
        elif kind < 0.37:
            head = rng.choice(
                [
                    ["for row in x:", "    b = b * 0.5 + row"],
                    ["for i in range(2):"],
                    ["for name in ('a', 'b'):", "    r = r + table[name]"],
                    ["k = 0", "while k < len(x) and b < 9:", "    k += 2"],
                ]
            )
            body = inner([*jumps, "break", "continue"])
            # A `while` whose counter is set again might never end.
            lines += head + [re.sub(r"\bk = .*", "pass", line) if "while" in "".join(head) else line for line in body]
        elif kind < 0.41:
            lines += ["try:", *inner(), "except ValueError:", *inner()] + rng.choice(
                [[], ["finally:", "    ticks += 1"]]
            )
        elif kind < 0.45:
            lines += [rng.choice(["with section(k):", "with pliant.no_grad():"]), *inner()]
        else:
            lines.append(statement(rng, UNCOMPILED if may_need_python and rng.random() < 0.2 else STATEMENTS))
    return ["    " + line for line in lines]


def program(seed):
    rng = random.Random(seed)
    start = [
        "def function(batch, step):",
        "    global ticks",
        "    x = batch.x",
        "    a, b, k, r, text, items, box = x.sum(), x.cos().sum(), 0, 0.5, 'a', [], {'v': 0}",
    ]
    body = block(rng, 2, [RESULT, "raise ValueError(f'at {k}')"], may_need_python=seed % 10 == 0)
    return "\n".join([*start, *body, "    " + RESULT, ""])


def plain(value):
    """A copy that shows the types too."""
    if isinstance(value, pliant.Tensor | np.ndarray):
        return "tensor", str(value.dtype), plain(value.tolist())
    if isinstance(value, dict):
        return type(value).__name__, plain(list(value.items()))
    if isinstance(value, list | tuple | collections.deque):
        return type(value).__name__, [plain(each) for each in value]
    return plain(vars(value)) if dataclasses.is_dataclass(value) else value


def is_close(got, want):
    if isinstance(want, list | tuple):
        return isinstance(got, list | tuple) and len(got) == len(want) and all(map(is_close, got, want))
    if isinstance(want, float):
        return isinstance(got, float) and math.isclose(got, want, rel_tol=1e-9, abs_tol=1e-12)
    return type(got) is type(want) and got == want


def history(seed, wrap):
    rng, seen = random.Random(-seed), []
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(_WORLD, names := {"__name__": "program"})
        exec(program(seed), names)
        function = wrap(names["function"])
        for step in range(5):
            x = pliant.tensor(np.random.default_rng([seed, step]).standard_normal(rng.choice((0, 1, 2, 3, 5))))
            batch, weights = names["Batch"](x, rng.choice("ab") + str(step)), names["weights"].clone()
            try:
                result = function(batch, step)
            except ValueError as error:
                result = str(error)
                # Only a compiled call that fails leaves its tensors as they were.
                names["weights"].copy_(weights)
            seen.append(plain((result, batch, names["observe"](), output.getvalue())))
            exec(pick(rng, CHANGES), names)
    return seen


_WORLD = compile(WORLD, "<world>", "exec")


def compare(seed):
    """Raise unless the compiled program does what the uncompiled one does. Give how many calls ran as Python."""
    before = pliant.stats().eager_calls
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pliant.RecompileWarning)
        wanted, found = history(seed, lambda function: function), history(seed, pliant.compile)
    for step, (got, want) in enumerate(zip(found, wanted, strict=True)):
        assert is_close(got, want), f"seed {seed}, call {step}:\n{program(seed)}\n{_difference(got, want)}"
    return pliant.stats().eager_calls - before


def _difference(got, want):
    if isinstance(got, list | tuple) and isinstance(want, list | tuple) and len(got) == len(want):
        return next(_difference(*pair) for pair in zip(got, want) if not is_close(*pair))
    return f"compiled {got!r}, uncompiled {want!r}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--interpreted", action="store_true", help=interpreted.__doc__)
    options = parser.parse_args()
    failures = uncompiled = 0
    # Capture takes any other exception for a reason to run Python.
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    with interpreted() if options.interpreted else contextlib.nullcontext():
        for seed in range(options.first, options.first + options.count):
            try:
                signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
                uncompiled += compare(seed)
            except KeyboardInterrupt:
                if signal.getitimer(signal.ITIMER_PROF)[0]:
                    raise
                failures += 1
                print(f"seed {seed} takes too long", flush=True)
            except Exception as error:
                failures += 1
                print(error if isinstance(error, AssertionError) else f"seed {seed}: {error!r}", flush=True)
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(f"{options.count - failures} of {options.count} programs agree; {uncompiled} of their calls ran as Python")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
