"""A process for each library, so that none meets another's threads, memory or caches."""

import contextlib
import multiprocessing
import os
import statistics
import tempfile

import vectors
from timing import settle

# A peer this many times slower than the fastest cannot be the one to beat, and sits out the later rounds.
OUT_OF_THE_RACE = 2.0


def _serve(pipe, cache, factory, arguments):
    os.environ.update(PLIANT_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    if vectors.are_held():
        vectors.hold_pliant()
    served = factory(*arguments)
    pipe.send(None)
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(served, method)(*arguments))


class Worker:
    """A new process that holds `factory(*arguments)`. Its compile caches start empty, unless `cache` names a folder."""

    def __init__(self, factory, *arguments, cache=None):
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.cache = cache or self._scratch.name
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self.cache, factory, arguments))
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def call(self, method, *arguments):
        """The result of one of the held object's methods."""
        settle()
        self._pipe.send((method, arguments))
        return self._pipe.recv()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._pipe.close()
        self._process.join()
        self._scratch.cleanup()


def race(workers, rounds):
    """The seconds of each worker's `timed_pass`, round by round. Those whose names start with "pliant" are ours."""
    times = {name: [] for name in workers}
    running = list(workers)
    for _ in range(rounds):
        for name in running:
            times[name].append(workers[name].call("timed_pass"))
        fastest = min(min(times[name]) for name in peers_among(running))
        slow = [name for name in peers_among(running) if min(times[name]) > OUT_OF_THE_RACE * fastest]
        running = [name for name in running if name not in slow]
    return times


def peers_among(names):
    """The engines that are not Pliant."""
    return [name for name in names if not name.startswith("pliant")]


def speed_up(times, ours, peers):
    """The median, over the rounds, of the fastest peer's time over ours, and which peer that is."""
    return min((statistics.median(a / b for a, b in zip(times[peer], times[ours])), peer) for peer in peers)
