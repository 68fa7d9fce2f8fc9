"""The rows for training: step time, compile time, the disk cache and uncompiled code."""

import argparse
import contextlib
import importlib
import statistics
import time

import numpy as np

from rows import NAMES, Row
from timing import seconds
from workers import Worker, peers_among, race, speed_up
from workloads import flops, ragged, torch_like

ENGINES = {
    "masked": ("pliant", "pliant-eager", "torch", "torch-compile", "jax"),
    "encoder": ("pliant", "pliant-eager", "torch-packed", "torch", "torch-compile", "jax"),
    "optics": ("pliant", "torch", "torch-compile", "jax"),
    "window": ("pliant", "torch", "torch-fused"),
    "alibi": ("pliant", "torch", "torch-fused"),
    "hstu": ("pliant", "torch"),
    "causal": ("pliant", "torch"),
    "experts": ("pliant", "torch", "torch-fused"),
    "graphs": ("pliant", "torch", "torch-compile"),
    "forces": ("pliant", "torch"),
}
# With AVX2 and with AVX-512, which widens Pliant's lead.
TARGETS = {"masked": (3, 3.5), "encoder": (1.8, 1.8), "window": (2.2, 3.5), "alibi": (2.2, 3.5), "hstu": (2.2, 4)}
TARGETS |= {"experts": (1.8, 2.5), **dict.fromkeys(("optics", "causal", "graphs", "forces"), (2.5, 2.5))}
# The peer of uncompiled Pliant, and the target.
UNCOMPILED = {"masked": ("torch", 0.8), "encoder": ("torch-packed", 0.8)}
COLD_COMPILES = ("masked", "encoder", "optics")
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
            make = getattr(torch_like, workload, None) or getattr(ragged, workload)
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

    def has_wide_vectors(self):
        """Whether Pliant's code uses AVX-512."""
        return importlib.import_module("pliant.backends.cpu.target").host_target().vector_bytes == 64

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
        target = TARGETS[workload][workers["pliant"].call("has_wide_vectors")]

    step = {engine: statistics.median(times[engine]) for engine in workers}
    ratio, peer = speed_up(times, "pliant", peers_among(workers))
    work = getattr(flops, workload)(np.random.default_rng(options.seed), options.width)

    def beside(ours, peer):
        return f"{step[ours] * 1e3:.3g} ms a step; {NAMES[peer]} {step[peer] * 1e3:.3g}"

    measured = f"`{workload}`{'' if options.width == 128 else f' of width {options.width}'} against the fastest peer"
    yield Row(measured, ratio, target, beside("pliant", peer), flop_rate=work / step["pliant"])
    if workload in COLD_COMPILES:
        ours, theirs = (sum(first_times[name]) - len(losses[name]) * step[name] for name in ("pliant", "torch-compile"))
        detail = f"{ours:.2f} s; {theirs:.1f} s"
        yield Row(f"`{workload}` cold compile against torch.compile", theirs / ours, 10, detail)
    if workload in UNCOMPILED:
        peer, target = UNCOMPILED[workload]
        ratio, _ = speed_up(times, "pliant-eager", [peer])
        yield Row(f"`{workload}` uncompiled against eager PyTorch", ratio, target, beside("pliant-eager", peer))


def measure_odd_width(options):
    """`encoder` with heads of 40 features, which fill no whole number of tiles."""
    yield next(measure("encoder", argparse.Namespace(width=160, seed=options.seed)))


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
