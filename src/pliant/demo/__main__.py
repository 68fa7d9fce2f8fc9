"""Train a small causal transformer on the paragraphs of a text file, one character at a time.

Paragraphs differ in length, so a batch is a jagged tensor of shape (batch, j): nothing is padded, and there are no
masks. Forward, backward and AdamW are one function, compiled once for every batch.
"""

import argparse
import collections
import math
import random
import sys
import time
from pathlib import Path

from tqdm import tqdm

import pliant
from pliant import Tensor, nn
from pliant.demo.corpus import UnusableFile, read_paragraphs
from pliant.nn import functional as F

WIDTH, HEADS, LAYERS, LONGEST = 128, 4, 2, 512
BATCH_SIZE, LEARNING_RATE = 16, 4e-3
WARMUP_STEPS = 30
MOST_PASSES = 12  # over a short file; more would only memorise it
START = "\n"  # marks the start of a paragraph; no paragraph contains it


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query_key_value, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:  # (batch, j, WIDTH)
        parts = self.query_key_value(self.attention_norm(x)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(-2))
        return x + self.mlp(self.mlp_norm(x))


class LanguageModel(nn.Module):
    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.token, self.position = nn.Embedding(vocabulary_size, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary_size))
        for embedding in (self.token, self.position):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        """The mean loss of predicting each token of a jagged batch from those before it."""
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        x = self.token(inputs) + self.position(pliant.jagged.positions(inputs))
        return F.cross_entropy(self.head(self.blocks(x)).values(), targets.values())


def train(model: LanguageModel, rows: list[Tensor], seconds: float) -> list[str]:
    """Train for about `seconds`, and return the lines of a report."""
    optimizer = pliant.optim.AdamW(model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0.1)

    @pliant.compile
    def step(batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    # A short text gets small batches, so that its few passes still make enough steps.
    batch_size = min(BATCH_SIZE, len(rows), max(2, len(rows) // 32))
    shapes: list[tuple[int, ...]] = []
    start, progress = time.perf_counter(), 0.0
    with tqdm(total=1.0, bar_format="training {percentage:3.0f}%|{bar}| {elapsed}{postfix}", smoothing=0) as bar:
        while progress < 1:
            batch = random.sample(rows, batch_size)
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((len(shapes) + 1) / WARMUP_STEPS, 1 - progress)
            loss = step(pliant.jagged.from_list(batch).to(model.token.weight.device))
            shapes.append(tuple(len(row) - 1 for row in batch))
            elapsed = time.perf_counter() - start
            progress = min(1.0, max(elapsed / seconds, len(shapes) * batch_size / (MOST_PASSES * len(rows))))
            bar.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
            bar.update(progress - bar.n)

    tokens, padded = sum(map(sum, shapes)), sum(len(lengths) * max(lengths) for lengths in shapes)
    return [
        f"tokens per second  {tokens / elapsed:,.0f} (compiling included)",
        f"padding avoided    {padded - tokens:,} tokens, {1 - tokens / padded:.0%} of what padded batches would hold",
        f"batch shapes       {len(set(shapes)):,} different ones in {len(shapes):,} steps",
        f"compiles           {step.compile_count}",
    ]


@pliant.no_grad()
def held_out_loss(model: LanguageModel, rows: list[Tensor]) -> float:
    """The mean loss over all the characters of `rows`, computed eagerly."""
    total = 0.0
    for start in range(0, len(rows), BATCH_SIZE):
        batch = pliant.jagged.from_list(rows[start : start + BATCH_SIZE]).to(model.token.weight.device)
        total += model(batch).item() * batch[:, 1:].numel()
    return total / sum(len(row) - 1 for row in rows)


def unigram_loss(training: list[str], held_out: list[str], vocabulary_size: int) -> float:
    """The loss of guessing each character from its frequency alone."""
    counts, text = collections.Counter("".join(training)), "".join(held_out)
    total = counts.total() + vocabulary_size  # Each count is raised by one, so that no character is impossible.
    return -sum(math.log((counts[character] + 1) / total) for character in text) / len(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pliant.demo", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a text file (default: the Python language reference)")
    parser.add_argument("--encoding", default="utf-8", help="of the file, such as cp1252 (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=55, help="how long to train at most (default: %(default)s)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="to train on (default: %(default)s)")
    arguments = parser.parse_args()
    if not arguments.seconds > 0:
        parser.error("--seconds must be positive")
    try:
        pliant.empty(0, device=arguments.device)
    except RuntimeError as error:
        parser.error(str(error))
    try:
        paragraphs = read_paragraphs(arguments.file, LONGEST, arguments.encoding)
    except UnusableFile as error:
        sys.exit(f"pliant.demo: {error}")

    random.seed(0)
    pliant.manual_seed(0)
    random.shuffle(paragraphs)
    held_out_count = max(1, min(len(paragraphs) // 10, 200))
    held_out, training = paragraphs[:held_out_count], paragraphs[held_out_count:]
    vocabulary = {character: index for index, character in enumerate(sorted(set(START + "".join(paragraphs))))}

    def encode(texts: list[str]) -> list[Tensor]:
        return [pliant.tensor([vocabulary[character] for character in START + text]) for text in texts]

    print(f"paragraphs: {len(training):,} to train on, {len(held_out):,} held out; characters: {len(vocabulary)}")
    model = LanguageModel(len(vocabulary)).to(arguments.device)
    report = train(model, encode(training), arguments.seconds)
    loss, baseline = held_out_loss(model, encode(held_out)), unigram_loss(training, held_out, len(vocabulary))
    print(f"held-out loss      {loss:.3f} nats a character (unigram baseline {baseline:.3f})", *report, sep="\n")


if __name__ == "__main__":
    main()
