"""The programs behind the files of format version 1 in this folder, and helpers for saving to memory.

Those files must never be written again: they stand for what users have on disk.
"""

import io
import json

import numpy as np

import pliant
from pliant import nn
from pliant.nn import functional as F


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.BatchNorm1d(3), nn.GELU())
        self.head = nn.Linear(3, 4)

    def forward(self, x, temperature):
        scores = self.head(F.max_pool1d(self.features(x), 2).mean(-1)) / temperature
        return {"log_chances": scores.log_softmax(-1), "best": scores.argmax(-1), "rows": x.shape[0]}


class Reader(nn.Module):
    """A jagged argument, a mask, a counted loop, a branch and a loop on data."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 3)
        self.cell = nn.Linear(3, 3)

    def forward(self, tokens, keep):
        embedded = self.embedding(tokens)
        rows = embedded.sum(1)[keep]
        hidden = rows.new_zeros(3)
        for step in range(rows.shape[0]):
            hidden = pliant.tanh(self.cell(hidden) + rows[step])
        if hidden.sum() < 0:
            hidden = -hidden
        while hidden.abs().max() > 0.25:
            hidden = hidden / 2
        return hidden, embedded * hidden


def filled(module):
    """Weights that depend on no random stream."""
    with pliant.no_grad():
        for position, parameter in enumerate(module.parameters()):
            parameter.copy_(wave(*parameter.shape, phase=position))
    return module.eval()


def wave(*shape, phase=0):
    return pliant.from_numpy(np.sin(1.7 * np.arange(np.prod(shape)) + phase).reshape(shape).astype(np.float32))


def sentences(*lengths):
    tokens = pliant.jagged.from_lengths(pliant.arange(sum(lengths)) * 3 % 7, pliant.tensor(lengths, dtype=pliant.int64))
    return tokens, pliant.arange(len(lengths)) % 3 != 1


def saved(program, *example, **keywords):
    file = io.BytesIO()
    pliant.jit.save(program, file, example_inputs=example or None, example_kwarg_inputs=keywords or None)
    return file.getvalue()


def loaded(contents):
    return pliant.jit.load(io.BytesIO(contents))


def reloaded(program, *example, **keywords):
    return loaded(saved(program, *example, **keywords))


def opened(contents):
    """The JSON of a file, and its arrays."""
    arrays = pliant.load(io.BytesIO(contents))
    return json.loads(arrays.pop("pliant.program").tobytes()), arrays


def sealed(document, arrays):
    """A file with a valid checksum."""
    text = document if isinstance(document, str) else json.dumps(document)
    file = io.BytesIO()
    pliant.save({"pliant.program": np.frombuffer(text.encode(), np.uint8), **arrays}, file)
    return file.getvalue()
