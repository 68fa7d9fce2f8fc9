"""How every benchmark takes a time, or the peak of its memory."""

import re
import resource
import statistics
import sys
import time
from pathlib import Path

MEBIBYTE = 2**20


def seconds(call, clock=time.perf_counter):
    """The time of one call."""
    start = clock()
    call()
    return clock() - start


def median_seconds(call, calls=3, duration=0.0):
    """The median time of a call, after one to warm up, over at least `calls` calls and `duration` seconds."""
    call()
    samples = []
    end = time.perf_counter() + duration
    while len(samples) < calls or time.perf_counter() < end:
        samples.append(seconds(call))
    return statistics.median(samples)


def take_turns(calls, rounds, clock=time.perf_counter):
    """The median time of each call. They take turns, so that a change in the machine's load meets them all.

    A call runs twice in its turn, the first time while the last library's threads go to sleep.
    """
    samples = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, samples):
            call()
            own.append(seconds(call, clock))
    return [statistics.median(own) for own in samples]


def settle():
    """Wait for the threads of the library that ran last to stop spinning."""
    time.sleep(0.2)


def peak_bytes():
    """The most memory that this process has had."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux `ru_maxrss` starts at what the parent had, which would hide a smaller peak.
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024
