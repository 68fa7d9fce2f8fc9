"""The rows for how a step holds up: its memory, more tokens, more layers, and a busy neighbour."""

import contextlib
import importlib
import statistics
import subprocess
import sys

import numpy as np
import psutil

from rows import Row
from timing import MEBIBYTE, peak_bytes, take_turns
from training import Trainer
from workers import Worker
from workloads import data, ragged

FACTOR = 10
STEPS = 10_000


def resident_bytes():
    """The memory of this process now."""
    return psutil.Process().memory_info().rss


class Encoder(Trainer):
    """The `encoder` workload, on batches other than its usual ones."""

    def __init__(self, engine, options, layers=2):
        super().__init__(engine, "encoder", options, layers)
        arrays = [[tensor.numpy() for tensor in batch] for batch in self.batches]
        self.rows = [row for ids, _, offsets, _ in arrays for row in np.split(ids, offsets[1:-1])]

    def batch_of(self, rows):
        """The step's arguments for some rows of token ids."""
        return [self.library.from_numpy(array) for array in data.labelled(rows)]

    def memory(self):
        """The bytes that a first step on five tokens leaves behind, and those that a pass then adds at its peak."""
        loaded = resident_bytes()
        self.step(*self.batch_of([np.arange(2), np.arange(3)]))
        idle = resident_bytes()
        self.timed_pass()
        return idle - loaded, peak_bytes() - idle

    def memory_over_time(self):
        """The resident bytes after each tenth of many steps, each on a new random batch of one to three rows."""
        samples = []
        for _ in range(10):
            for _ in range(STEPS // 10):
                picks = self.rng.integers(len(self.rows), size=self.rng.integers(1, 4))
                self.step(*self.batch_of([self.rows[pick] for pick in picks]))
            samples.append(resident_bytes())
        return samples

    def token_scaling(self):
        """The mean seconds of a step on one of ten batches, and of a step on all ten at once."""
        batches = self.batches[:FACTOR]
        joined = self.batch_of(self.rows[: sum(len(labels) for *_, labels in batches)])
        apart, together = take_turns([lambda: [self.step(*batch) for batch in batches], lambda: self.step(*joined)], 5)
        return apart / FACTOR, together


def measure_memory(options):
    """The peak beside hand-packed PyTorch's, and the growth over many steps."""
    with Worker(Encoder, "torch-packed", options) as worker:
        their_start, theirs = np.divide(worker.call("memory"), MEBIBYTE)
    with Worker(Encoder, "pliant", options) as worker:
        our_start, ours = np.divide(worker.call("memory"), MEBIBYTE)
        early, *_, late = np.divide(worker.call("memory_over_time"), MEBIBYTE)
    ours, theirs = ours + our_start, theirs + their_start
    detail = f"{ours:.0f} MiB; {theirs:.0f} MiB. Of that, warming up took {our_start:.0f} and {their_start:.0f} MiB."
    yield Row("`encoder` peak memory over hand-packed PyTorch's", ours / theirs, 1, detail, True)
    detail = f"{late:.1f} MiB; {early:.1f} MiB"
    yield Row(f"Memory after {STEPS:,} steps over that after {STEPS // 10:,}", late / early, 1.01, detail, True)


class LongRow:
    """A block of attention, on a batch that has one row of 4,096."""

    def __init__(self, kind):
        lengths, library = [[8] * 16, [4096] + [32] * 15], importlib.import_module("pliant")
        self.step, self.batches = ragged.attention(kind, library, "pliant", np.random.default_rng(0), 128, lengths)

    def memory(self):
        """The mebibytes that a step adds at its peak, once it is compiled."""
        self.step(*self.batches[0])
        idle = resident_bytes()
        self.step(*self.batches[1])
        return (peak_bytes() - idle) / MEBIBYTE


def measure_attention_memory(options):
    """The peak of hand-written attention beside that of `scaled_dot_product_attention`."""
    peaks = {}
    for kind in ("causal", "window", "alibi", "hstu"):
        with Worker(LongRow, kind) as worker:
            peaks[kind] = worker.call("memory")
    detail = ", ".join(f"`{kind}` {peak:.0f} MiB" for kind, peak in peaks.items())
    causal, *by_hand = peaks.values()
    yield Row("Hand-written attention: peak memory over `causal`'s", max(by_hand) / causal, 2, detail, True)


def measure_tokens(options):
    """The step time of ten times the tokens."""
    with Worker(Encoder, "pliant", options) as worker:
        one, ten = worker.call("token_scaling")
    yield Row("Ten times the tokens: step time", ten / one, 11, f"{ten * 1e3:.0f} ms; {one * 1e3:.1f} ms", True)


def measure_layers(options):
    """The cold compile time of many equal layers."""
    times = []
    for layers in (4, 48):
        with Worker(Encoder, "pliant", options, layers) as worker:
            times.append(worker.call("first_step") - worker.call("first_step"))
    few, many = times
    yield Row("48 layers over 4: cold compile", many / few, 3, f"{many:.1f} s; {few:.2f} s", True)


@contextlib.contextmanager
def busy_process():
    """Keep one other process spinning."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure_neighbour(options):
    """The slowdown beside one busy process, on the training workload where it is worst."""
    slowdowns = {}
    for workload in ("masked", "encoder", "optics"):
        with Worker(Trainer, "pliant", workload, options) as worker:
            worker.call("first_step")
            ratios = []
            for _ in range(3):
                alone = worker.call("timed_pass")
                with busy_process():
                    ratios.append(worker.call("timed_pass") / alone)
        slowdowns[workload] = statistics.median(ratios)
    detail = ", ".join(f"`{workload}` {ratio:.2f}x" for workload, ratio in slowdowns.items())
    yield Row("One other busy process: step time", max(slowdowns.values()), 2.5, detail, True)
