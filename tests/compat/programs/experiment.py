"""What the five programs share: their options, their first weights and their report.

The programs are written for PyTorch and never mention Pliant. They draw their data from NumPy, so that both libraries
see the same.
"""

import argparse
import json
import os

import torch


def options(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="the first run saves its initial weights here, and later runs load them")
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args(arguments)


def share_first_weights(model, folder):
    path = os.path.join(folder, "first.pth")
    if os.path.exists(path):
        model.load_state_dict(torch.load(path, map_location=torch.device("cpu"), weights_only=True))
    else:
        torch.save(model.state_dict(), path)


def report(losses, predictions, compiled):
    counts = [getattr(function, "compile_count", None) for function in compiled]
    print(json.dumps({"library": torch.__name__, "losses": losses, "predictions": predictions, "compiles": counts}))
