"""What the benchmarks that run Pliant and PyTorch in one process share."""

import argparse
import time

import torch

import pliant


def parse_options(parser: argparse.ArgumentParser, threads: int | None = None) -> argparse.Namespace:
    """The options of `parser`, and `--threads`, which is applied to both libraries."""
    parser.add_argument("--threads", type=int, default=threads or pliant.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    pliant.set_num_threads(options.threads)
    return options


def add_clock_option(parser: argparse.ArgumentParser) -> None:
    """Add `--cpu-time`, which chooses the `clock` among the options."""
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="count processor time: for a busy machine, together with --threads 1",
    )


def copy_weights(theirs: torch.nn.Module, ours: pliant.nn.Module) -> None:
    """Give Pliant's model the parameters and buffers of PyTorch's."""
    ours.load_state_dict({name: pliant.from_dlpack(value) for name, value in theirs.state_dict().items()})
