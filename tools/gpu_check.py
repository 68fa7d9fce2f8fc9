"""Check Pliant on a real GPU: the tests, the demo, and then the benchmarks. It ends within ten minutes.

It needs pytest, pytest-xdist and hypothesis, and for the benchmarks a PyTorch with CUDA. It uses no network.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 580
# Compiling takes far longer than running, so there is a process for each core. Each holds some of the GPU's memory.
PROCESSES = min(os.cpu_count() or 1, 16)


class Stage(NamedTuple):
    """The arguments of a Python process, and the most seconds that it may take."""

    arguments: list[str]
    seconds: float


DESCRIBE = """
import pliant
from pliant.backends.cuda import driver
print(driver.hardware().properties)
assert pliant.arange(1000, device="cuda").cumsum(0)[-1].item() == 499500
"""
TESTS = f"-m pytest tests/cuda -q --tb=short --maxfail=40 -n {PROCESSES} --dist worksteal -p no:cacheprovider"
STAGES = {
    "driver": Stage(["-c", DESCRIBE], 30),
    "tests": Stage(TESTS.split(), 330),
    "demo": Stage(["-m", "pliant.demo", "--device", "cuda", "--seconds", "20"], 70),
    "benchmarks": Stage(["benchmarks/gpu.py"], TOTAL_SECONDS),
}


def run(stage, seconds, environment):
    """How a stage ended. One that takes too long is stopped, with all that it has started."""
    command = [sys.executable, "-u", *stage.arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0) as process:
        try:
            return "failed" if process.wait(max(min(stage.seconds, seconds), 0)) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def check(stages):
    """Run the stages, print how each ended, and return whether all passed."""
    deadline, lines, has_passed = time.monotonic() + TOTAL_SECONDS, [], True
    with tempfile.TemporaryDirectory() as cache:
        paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
        environment = {"GPU_OPS_EVERY": "1", "GPU_PROGRAMS": str(4 * PROCESSES), **os.environ}
        environment |= {"PLIANT_CUDA": "1", "PLIANT_CACHE_DIR": cache, "PYTHONPATH": paths}
        for name, stage in stages.items():
            print(f"== {name}", flush=True)
            start = time.monotonic()
            outcome = run(stage, deadline - start, environment)
            lines.append(f"{name:<11} {outcome} after {time.monotonic() - start:.0f} s")
            has_passed &= outcome == "passed"
            # Without a GPU the tests would pass on the simulator, which is not what is asked.
            if name == "driver" and not has_passed:
                break
    print("== summary", *lines, sep="\n")
    return has_passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help=f"some of the stages: {', '.join(STAGES)} (default: all)")
    only = parser.parse_args().only
    if unknown := set(only) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)!r}")
    sys.exit(not check({name: stage for name, stage in STAGES.items() if name in ("driver", *(only or STAGES))}))


if __name__ == "__main__":
    main()
