"""The row for sampling from a small GPT without compiling, where the time is that of dispatching small ops."""

import importlib
import statistics

from rows import Row
from timing import seconds
from workers import Worker, race, speed_up

WORDS, WIDTH, HEADS, LAYERS, TOKENS, ROUNDS = 65, 128, 4, 4, 64, 5


class Sampler:
    """A model of characters that reads all its text again for each new one."""

    def __init__(self, engine):
        self.T = T = importlib.import_module(engine)
        nn = T.nn
        self.token, self.place, self.head = (
            nn.Embedding(WORDS, WIDTH),
            nn.Embedding(TOKENS, WIDTH),
            nn.Linear(WIDTH, WORDS),
        )
        self.blocks = [
            (
                nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)),
                nn.Linear(WIDTH, WIDTH),
                nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)),
            )
            for _ in range(LAYERS)
        ]
        self.timed_pass()

    def sample(self):
        """A text."""
        T, text = self.T, self.T.zeros(1, 1, dtype=self.T.int64)
        for _ in range(TOKENS):
            x = self.token(text) + self.place(T.arange(text.shape[1]))
            for project, mix, perceptron in self.blocks:
                heads = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in project(x).chunk(3, 2))
                x = x + mix(
                    T.nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
                )
                x = x + perceptron(x)
            text = T.cat([text, T.multinomial(self.head(x[:, -1]).softmax(-1), 1)], 1)
        return text

    def timed_pass(self):
        """The mean seconds of a token."""
        with self.T.no_grad():
            return seconds(self.sample) / TOKENS


def measure(options):
    """Race the two."""
    with Worker(Sampler, "pliant") as ours, Worker(Sampler, "torch") as theirs:
        times = race({"pliant": ours, "torch": theirs}, ROUNDS)
    detail = "{:.2f} ms a token; PyTorch {:.2f}".format(*(statistics.median(each) * 1e3 for each in times.values()))
    yield Row(
        "Sampling from a small GPT, uncompiled, against eager PyTorch",
        speed_up(times, "pliant", ["torch"])[0],
        0.6,
        detail,
    )
