"""Measure Pliant beside its peers, and print each figure with its target. Run nothing else meanwhile.

The results also go to a JSON file, from which `report.py` writes the table and the chart of the documentation.
"""

import argparse
import compileall
import dataclasses
import functools
import importlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import statistics
import sys
import time
import traceback
from pathlib import Path

import decoding
import embedding
import hub
import overheads
import sampling
import scaling
import training
import vectors
from rows import Row, describe_limits, format_table
from workers import Worker

RESULTS = Path(__file__).parents[1] / "build" / "bench.json"
RESULTS_WITH_AVX2 = RESULTS.with_stem("bench-avx2")
LIMITS = ("peak_flop_rate", "peak_byte_rate")
PACKAGES = ("pliant", "llvmlite", "numpy", "torch", "jax", "onnxruntime")


class Products:
    """`matmul.py`, which loads all three libraries, in a process of its own."""

    def run(self, name):
        """The result of one of its functions."""
        return getattr(importlib.import_module("matmul"), name)()


def measure_matmul(options):
    """The routine's speed over that of the faster of NumPy and PyTorch."""
    with Worker(Products) as worker:
        speeds = worker.call("run", "measure")
    ratios = {case: ours / max(peers) for case, (ours, *peers) in speeds.items()}
    worst = min(ratios, key=ratios.get)
    mean, best = statistics.geometric_mean(ratios.values()), max(ours for ours, *_ in speeds.values())
    detail = f"{len(ratios)} products, at up to {best / 1e9:.0f} GFLOP/s"
    yield Row("float32 matmul against NumPy and PyTorch: geometric mean", mean, 1, detail)
    yield Row("float32 matmul against NumPy and PyTorch: lowest", ratios[worst], 0.75, worst)


MEASURES = {
    **{workload: functools.partial(training.measure, workload) for workload in training.ENGINES},
    **{case: functools.partial(embedding.measure, case) for case in embedding.CASES},
    "encoder-160": training.measure_odd_width,
    **decoding.MEASURES,
    **hub.MEASURES,
    "sampling": sampling.measure,
    "attention-memory": scaling.measure_attention_memory,
    "cache": training.measure_disk_cache,
    "matmul": measure_matmul,
    "call": overheads.measure_calls,
    "import": overheads.measure_import,
    "memory": scaling.measure_memory,
    "tokens": scaling.measure_tokens,
    "layers": scaling.measure_layers,
    "neighbour": scaling.measure_neighbour,
}


# Those whose targets depend on the vectors. ONNX Runtime and llama.cpp cannot be held to AVX2 once they are built.
WITH_AVX2 = [*training.ENGINES, "encoder-160"]


def describe_machine():
    """The processor, and the versions of what is measured."""
    listing = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    named = re.search(r"model name\s*: (.*)", listing)
    widest = next((name for flag, name in (("avx512f", "AVX-512"), ("avx2", "AVX2")) if flag in listing), "")
    widest = "held to AVX2" if vectors.are_held() else widest
    processor = named[1] if named else platform.processor()
    hardware = ", ".join(filter(None, (f"{os.cpu_count()} cores of {processor}", widest, platform.system())))
    versions = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in PACKAGES)
    return f"{hardware}; Python {platform.python_version()}, {versions}"


def main():
    """Take the chosen measures. Exit with 1 if one could not be taken, as when two engines' answers differ."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"any of {', '.join(MEASURES)}; all by default")
    parser.add_argument("--width", type=int, default=128, help="of the training workloads: a multiple of 4")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=5, help="the most rounds of an `embed` row")
    parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2; only the training workloads")
    parser.add_argument("--json", type=Path, help=f"where to write the results; by default in {RESULTS.parent.name}/")
    parser.add_argument("--update", action="store_true", help="keep the other measures, and any higher limits")
    options = parser.parse_args()
    offered = WITH_AVX2 if options.avx2 else list(MEASURES)
    if unknown := [name for name in options.measures if name not in offered]:
        parser.error(f"there is no measure {unknown[0]}; choose from {', '.join(offered)}")
    options.json = options.json or (RESULTS_WITH_AVX2 if options.avx2 else RESULTS)
    if options.avx2:
        vectors.hold_peers()
    # Installing a package compiles it to bytecode, as the peers have been. An editable checkout may have none.
    compileall.compile_dir(Path(importlib.util.find_spec("pliant").origin).parent, quiet=1)

    earlier = json.loads(options.json.read_text()) if options.update else {}
    measured, peaks = earlier.get("measures", {}), {name: earlier.get(name, 0) for name in LIMITS}
    failed = []
    options.json.parent.mkdir(parents=True, exist_ok=True)
    with Worker(Products) as products:
        for name in options.measures or offered:
            start = time.perf_counter()
            try:
                measured[name] = [dataclasses.asdict(row) for row in MEASURES[name](options)]
            except Exception:  # The other measures are still worth their minutes.
                traceback.print_exc()
                measured.pop(name, None)
                failed.append(name)
            # A shared machine has slow minutes, so a limit that is taken once may lie below what a workload reaches.
            peaks = {limit: max(best, products.call("run", limit)) for limit, best in peaks.items()}
            results = {"machine": describe_machine(), **peaks, "measures": measured}
            options.json.write_text(json.dumps(results, indent=1))
            print(f"{name}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
    print(f"\n{results['machine']}. {describe_limits(results)}\n")
    print(format_table([Row(**row) for rows in measured.values() for row in rows], **peaks))
    if failed:
        sys.exit(f"could not measure: {', '.join(failed)}")


if __name__ == "__main__":
    main()
