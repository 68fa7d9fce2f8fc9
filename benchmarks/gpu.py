"""Time Pliant on a GPU beside PyTorch and torch.compile. It needs `PLIANT_CUDA=1`, and a PyTorch with CUDA."""

import argparse
import contextlib
import importlib
import statistics

import numpy as np

from rows import NAMES, Row, format_table
from timing import seconds
from training import ROUNDS, Trainer
from workers import Worker, race, speed_up

TARGETS = {"torch": 1, "torch-compile": 2}
CALLS = 20
# A function of two square matrices, their dtype, and the operations and the bytes of a call with sides of `n`.
KERNELS = {
    "bfloat16 product": (lambda x, y: x @ y, "bfloat16", lambda n: (2 * n**3, None)),
    "float32 product": (lambda x, y: x @ y, "float32", lambda n: (2 * n**3, None)),
    "float32 sum of two tensors": (lambda x, y: x + y, "float32", lambda n: (None, 12 * n**2)),
    "float32 softmax": (lambda x, y: x.softmax(-1), "float32", lambda n: (None, 8 * n**2)),
}


class GpuTrainer(Trainer):
    """A model and its batches on the GPU. Reading each loss waits for the step."""

    def __init__(self, engine, workload, options):
        with importlib.import_module(engine.partition("-")[0]).device("cuda"):
            super().__init__(engine, workload, options)
        self.batches = [[tensor.to("cuda") for tensor in batch] for batch in self.batches]


class Kernels:
    """One library's single ops."""

    def __init__(self, engine, side):
        self.library, self.side = importlib.import_module(engine), side

    def choose(self, name):
        """Make `name` the op to time, and return a sample of its result."""
        T, (function, dtype, _) = self.library, KERNELS[name]
        arrays = np.random.default_rng(0).standard_normal((2, self.side, self.side), np.float32)
        operands = [T.from_numpy(array).to("cuda").to(getattr(T, dtype)) for array in arrays]
        function = T.compile(function) if T.__name__ == "pliant" else function
        self.call = lambda: function(*operands)
        return self.call()[-1].float().cpu().numpy()

    def timed_pass(self):
        """The mean seconds of a call."""

        def calls():
            for _ in range(CALLS):
                self.call()
            self.library.cuda.synchronize()

        return seconds(calls) / CALLS


def measure_kernels(options):
    """Single ops on large tensors, which show how near the generated code comes to the hardware's limits."""
    with Worker(Kernels, "pliant", options.side) as ours, Worker(Kernels, "torch", options.side) as theirs:
        for name, (_, dtype, work) in KERNELS.items():
            got, want = ours.call("choose", name), theirs.call("choose", name)
            tolerance = (2e-2 if dtype == "bfloat16" else 1e-4) * np.abs(want).max()
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, err_msg=name)
            times = race({"pliant": ours, "torch": theirs}, ROUNDS)
            flops, size = work(options.side)
            rates = ((flops or size) / statistics.median(own) / 1e12 for own in times.values())
            detail = "{:.3g} {unit}; PyTorch {:.3g}".format(*rates, unit="TFLOP/s" if flops else "TB/s")
            yield Row(f"{name} against PyTorch", speed_up(times, "pliant", ["torch"])[0], 1, detail)


def measure_training(workload, options):
    """A training step and its compile time, having checked that the engines' losses agree."""
    with contextlib.ExitStack() as cleanup:
        workers, first_times, losses = {}, {}, {}
        for engine in ("pliant", *TARGETS):
            workers[engine] = cleanup.enter_context(Worker(GpuTrainer, engine, workload, options))
            first_times[engine], losses[engine] = workers[engine].call("first_pass")
            np.testing.assert_allclose(losses["pliant"], losses[engine], rtol=5e-3, err_msg=f"the losses of {engine}")
        times = race(workers, ROUNDS)
        assert workers["pliant"].call("compile_count") == 1
    step = {engine: statistics.median(own) for engine, own in times.items()}
    for peer, target in TARGETS.items():
        detail = f"{step['pliant'] * 1e3:.3g} ms a step; {NAMES[peer]} {step[peer] * 1e3:.3g}"
        yield Row(f"`{workload}` against {NAMES[peer]}", speed_up(times, "pliant", [peer])[0], target, detail)
    ours, theirs = (sum(first_times[name]) - len(losses[name]) * step[name] for name in ("pliant", "torch-compile"))
    yield Row(f"`{workload}` cold compile against torch.compile", theirs / ours, 10, f"{ours:.2f} s; {theirs:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=128, help="of the models (default: %(default)s)")
    parser.add_argument("--side", type=int, default=4096, help="of the single ops' matrices (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for library in ("pliant", "torch"):
        if not importlib.import_module(library).cuda.is_available():
            parser.error(f"{library}.cuda.is_available() is false")
    # Each table is printed as soon as it is known, since the time on a GPU may run out.
    for rows in (measure_kernels(options), *(measure_training(name, options) for name in ("encoder", "hstu"))):
        print(format_table(list(rows), None, None), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
