"""Training steps of a packed BiLSTM under CTC and under a CRF: Pliant with one `compile` line against eager PyTorch.

Both libraries run the same source from the same weights, on the same batches of 32 sequences of 5 to 100 entries.
They take turns, and the median time of a pass over the batches is reported.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import pliant
from side_by_side import add_clock_option, copy_weights, parse_options
from timing import take_turns

WIDTH, BATCH, SHORTEST, LONGEST, CLASSES = 128, 32, 5, 100, 29


def model_for(library: Any, objective: str) -> Any:
    """A module that gives the loss of a batch."""
    nn = library.nn

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.lstm = nn.LSTM(WIDTH, WIDTH, bidirectional=True)
            self.classify = nn.Linear(2 * WIDTH, CLASSES)
            self.moves = nn.Parameter(0.1 * library.randn(CLASSES, CLASSES))

        def forward(self, frames: Any, lengths: Any, labels: Any) -> Any:
            packed = nn.utils.rnn.pack_padded_sequence(frames, lengths, enforce_sorted=False)
            scores = self.classify(nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0])[0])
            if objective == "crf":
                return self.crf_loss(scores, lengths, labels)
            targets = labels[: labels.size(0) // 3].t()
            return nn.functional.ctc_loss(scores.log_softmax(2), targets, lengths, lengths // 3)

        def crf_loss(self, scores: Any, lengths: Any, tags: Any) -> Any:
            mask = library.arange(scores.size(0)).unsqueeze(1) < lengths
            gold = (scores.gather(2, tags.unsqueeze(2)).squeeze(2) * mask).sum(0)
            gold = gold + (self.moves[tags[:-1], tags[1:]] * mask[1:]).sum(0)
            paths = scores[0]
            for i in range(1, scores.size(0)):
                longer = (paths.unsqueeze(2) + self.moves).logsumexp(1) + scores[i]
                paths = library.where(mask[i].unsqueeze(1), longer, paths)
            return (paths.logsumexp(1) - gold).mean()

    return Model()


def training_step(library: Any, model: Any) -> Callable[..., Any]:
    """Forward, backward and Adam."""
    optimizer = library.optim.Adam(model.parameters(), lr=1e-3)

    def step(*batch: Any) -> Any:
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss

    return step


def batches(count: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Padded frames, their lengths, and a label for each frame."""
    random = np.random.default_rng(0)
    for _ in range(count):
        lengths = random.integers(SHORTEST, LONGEST + 1, BATCH)
        shape = (lengths.max(), BATCH)
        yield random.standard_normal((*shape, WIDTH), np.float32), lengths, random.integers(1, CLASSES, shape)


def compare(objective: str, rounds: int, clock: Callable[[], float]) -> None:
    """Print one line of results."""
    torch.manual_seed(0)
    theirs, ours = model_for(torch, objective), model_for(pliant, objective)
    copy_weights(theirs, ours)
    steps = {torch: training_step(torch, theirs), pliant: pliant.compile(training_step(pliant, ours))}
    data = {library: [list(map(library.from_numpy, batch)) for batch in batches(8)] for library in steps}

    expected, found = ([step(*batch).item() for batch in data[library]] for library, step in steps.items())
    np.testing.assert_allclose(found, expected, rtol=1e-4)

    def one_pass(library: Any) -> None:
        for batch in data[library]:
            steps[library](*batch)

    passes = [functools.partial(one_pass, library) for library in steps]
    eager, compiled = (1e3 * seconds / len(expected) for seconds in take_turns(passes, rounds, clock))
    print(
        f"{objective}: PyTorch {eager:.1f} ms a step, Pliant {compiled:.1f} ms, {eager / compiled:.2f} times as fast, "
        f"{steps[pliant].compile_count} compile"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    add_clock_option(parser)
    options = parse_options(parser)
    for objective in ("ctc", "crf"):
        compare(objective, options.rounds, options.clock)


if __name__ == "__main__":
    main()
