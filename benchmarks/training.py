"""The rows for training: step time, compile time, the disk cache and uncompiled code."""

import contextlib
import importlib
import statistics
import time

import numpy as np

from rows import NAMES, Row
from timing import seconds
from workers import Worker, peers_among, race, speed_up
from workloads import flops

ENGINES = {
    "masked": ("pliant", "pliant-eager", "torch", "torch-compile", "jax"),
    "encoder": ("pliant", "pliant-eager", "torch-packed", "torch", "torch-compile", "jax"),
    "optics": ("pliant", "torch", "torch-compile", "jax"),
}
TARGETS = {"masked": 3.0, "encoder": 1.8, "optics": 2.5}
# The peer of uncompiled Pliant, and the target.
UNCOMPILED = {"masked": ("torch", 0.7), "encoder": ("torch-packed", 0.8)}
ROUNDS = 5


class Trainer:
    """One engine's model, optimizer and batches."""

    def __init__(self, engine, workload, options, *arguments):
        self.rng = np.random.default_rng(options.seed)
        if engine == "jax":
            make = getattr(importlib.import_module("workloads.jax_bucketed"), workload)
            self.step, self.batches = make(self.rng, options.width)
        else:
            self.library = importlib.import_module(engine.partition("-")[0])
            make = getattr(importlib.import_module("workloads.torch_like"), workload)
            self.step, self.batches = make(self.library, engine, self.rng, options.width, *arguments)

    def first_step(self):
        """The seconds that a step on the first batch takes."""
        return seconds(lambda: self.step(*self.batches[0]).item())

    def first_pass(self):
        """The seconds that each step takes, compiling included, and each loss."""
        times, losses = [], []
        for batch in self.batches:
            start = time.perf_counter()
            losses.append(self.step(*batch).item())
            times.append(time.perf_counter() - start)
        return times, losses

    def timed_pass(self):
        """The mean seconds of a step, over all batches."""
        return seconds(lambda: [self.step(*batch).item() for batch in self.batches]) / len(self.batches)

    def compile_count(self):
        """How many programs Pliant has captured."""
        return self.step.compile_count


def measure(workload, options):
    """Race the engines on a workload, having checked that their losses agree."""
    with contextlib.ExitStack() as cleanup:
        workers, first_times, losses = {}, {}, {}
        for engine in ENGINES[workload]:
            workers[engine] = cleanup.enter_context(Worker(Trainer, engine, workload, options))
            first_times[engine], losses[engine] = workers[engine].call("first_pass")
            np.testing.assert_allclose(losses["pliant"], losses[engine], rtol=5e-3, err_msg=f"the losses of {engine}")
        times = race(workers, ROUNDS)
        assert workers["pliant"].call("compile_count") == 1

    step = {engine: statistics.median(times[engine]) for engine in workers}
    ratio, peer = speed_up(times, "pliant", peers_among(workers))
    work = getattr(flops, workload)(np.random.default_rng(options.seed), options.width)

    def beside(ours, peer):
        return f"{step[ours] * 1e3:.3g} ms a step; {NAMES[peer]} {step[peer] * 1e3:.3g}"

    measured = f"`{workload}` against the fastest peer"
    yield Row(measured, ratio, TARGETS[workload], beside("pliant", peer), flop_rate=work / step["pliant"])
    ours, theirs = (sum(first_times[name]) - len(losses[name]) * step[name] for name in ("pliant", "torch-compile"))
    yield Row(f"`{workload}` cold compile against torch.compile", theirs / ours, 10, f"{ours:.2f} s; {theirs:.1f} s")
    if workload in UNCOMPILED:
        peer, target = UNCOMPILED[workload]
        ratio, _ = speed_up(times, "pliant-eager", [peer])
        yield Row(f"`{workload}` uncompiled against eager PyTorch", ratio, target, beside("pliant-eager", peer))


def measure_disk_cache(options):
    """The first `encoder` step of a second process, which finds the first one's machine code on disk."""
    samples = []
    for _ in range(3):
        with Worker(Trainer, "pliant", "encoder", options) as first:
            cold = first.call("first_step")
            with Worker(Trainer, "pliant", "encoder", options, cache=first.cache) as second:
                samples.append((cold, second.call("first_step")))
    cold, warm = map(statistics.median, zip(*samples))
    yield Row(
        "First `encoder` step, warm disk cache over cold", warm / cold, 1 / 3, f"{warm:.2f} s; {cold:.2f} s", True
    )
