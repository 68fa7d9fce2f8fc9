"""The memory of one compiled training step on 255 rows of length 8 and one long row, beside even rows of equal total.

    python benchmarks/jagged_memory.py

Each batch runs in a process of its own, which reports how far the step raised its peak resident memory.
"""

import subprocess
import sys

import pliant
from pliant import jagged, nn
from timing import MEBIBYTE, peak_bytes

WIDTH = 64


def measure(lengths):
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
    optimizer = pliant.optim.AdamW(layer.parameters())

    @pliant.compile
    def step(x):
        optimizer.zero_grad()
        layer(x).mean(1).square().mean().backward()
        optimizer.step()

    step(jagged.from_lengths(pliant.randn(5, WIDTH), [2, 3]))
    x = jagged.from_lengths(pliant.randn(sum(lengths), WIDTH), lengths)
    before = peak_bytes()
    step(x)
    return (peak_bytes() - before) / MEBIBYTE


def main():
    if len(sys.argv) > 1:
        print(measure(list(map(int, sys.argv[1:]))))
        return
    print(f"{'batch':28}{'values':>8}{'padded':>10}{'MiB':>8}{'KiB a value':>13}")
    for longest in (8192, 16384):
        even = round((255 * 8 + longest) / 256)
        for name, lengths in ((f"255 x 8 and {longest}", [8] * 255 + [longest]), (f"256 x {even}", [even] * 256)):
            command = [sys.executable, __file__, *map(str, lengths)]
            used = float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
            print(f"{name:28}{sum(lengths):8}{256 * max(lengths):10}{used:8.1f}{1024 * used / sum(lengths):13.1f}")


if __name__ == "__main__":
    main()
