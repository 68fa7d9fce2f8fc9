"""The rows for inference: real paragraphs through a pretrained sentence encoder. Tokenising is not timed."""

import contextlib
import importlib
import statistics
import time

import numpy as np

from rows import NAMES, Row
from workers import Worker, peers_among, race, speed_up
from workloads import flops

ENGINES = ("pliant", "onnxruntime", "torch")
# The batch size, whether paragraphs are sorted by length, the target and the rounds. Shuffled is what a server sees,
# and sorted is the best case for padding. The longer a pass takes, the fewer rounds give a steady figure.
CASES = {"shuffled": (32, False, 4.0, 2), "sorted": (32, True, 1.2, 3), "singly": (1, False, 1.0, 5)}


class Embedder:
    """One engine's model, and the batches."""

    def __init__(self, engine, size, by_length, seed):
        self.minilm = importlib.import_module("workloads.minilm")
        self.batches = self.minilm.batches(np.random.default_rng(seed), size, by_length)
        self.run = self.minilm.build(engine)
        # The longest row grows each library's buffers to their full size.
        self.run(*max(self.batches, key=lambda batch: np.diff(batch[2]).max()))

    def timed_pass(self):
        """The seconds that all batches take."""
        start = time.perf_counter()
        self.results = [self.run(*batch) for batch in self.batches]
        return time.perf_counter() - start

    def embeddings(self):
        """The results of the last pass."""
        return np.concatenate(self.results)

    def work(self):
        """The matrix FLOPs of a pass."""
        return sum(flops.transformer(offsets, self.minilm.WIDTH, self.minilm.LAYERS) for *_, offsets in self.batches)


def measure(case, options):
    """Race the engines, and check that their embeddings agree."""
    size, by_length, target, rounds = CASES[case]
    with contextlib.ExitStack() as cleanup:
        workers = {
            name: cleanup.enter_context(Worker(Embedder, name, size, by_length, options.seed)) for name in ENGINES
        }
        times = race(workers, min(rounds, options.rounds))
        ours, *theirs = (worker.call("embeddings") for worker in workers.values())
        work = workers["pliant"].call("work")
    for embeddings in theirs:
        np.testing.assert_allclose(ours, embeddings, rtol=0, atol=1e-4)
    ratio, peer = speed_up(times, "pliant", peers_among(ENGINES))
    own, other = (statistics.median(times[name]) for name in ("pliant", peer))
    detail = f"{len(ours) / own:.0f} paragraphs/s; {NAMES[peer]} {len(ours) / other:.0f}"
    yield Row(f"`embed`, {case}, against the fastest peer", ratio, target, detail, flop_rate=work / own)
