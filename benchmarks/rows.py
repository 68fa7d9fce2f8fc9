"""A row of the table of results."""

from dataclasses import dataclass

NAMES = {
    "jax": "JAX",
    "onnxruntime": "ONNX Runtime",
    "torch": "PyTorch",
    "torch-compile": "torch.compile",
    "torch-packed": "hand-packed PyTorch",
}


@dataclass
class Row:
    """A ratio and its target, which is a floor unless `is_ceiling`. `flop_rate` is the matrix FLOPs done a second."""

    measure: str
    ratio: float
    target: float
    detail: str
    is_ceiling: bool = False
    flop_rate: float | None = None

    @property
    def margin(self):
        """How many times better than its target the ratio is."""
        return self.target / max(self.ratio, 1e-9) if self.is_ceiling else self.ratio / self.target

    def cells(self, peak_flop_rate):
        """The row as text, under `HEADINGS`."""
        target = f"{'at most' if self.is_ceiling else 'at least'} {self.target:.3g}x"
        share = f"{self.flop_rate / peak_flop_rate:.0%}" if self.flop_rate else ""
        return [self.measure, f"{self.ratio:.2f}x", target, "yes" if self.margin >= 1 else "no", share, self.detail]


HEADINGS = ["Measure", "Measured", "Target", "Met", "Of the FLOP limit", "Figures"]


def format_table(rows, peak_flop_rate):
    """A Markdown table whose columns also line up as plain text."""
    lines = [HEADINGS, *(row.cells(peak_flop_rate) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    widths[-1] = len(HEADINGS[-1])
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(cell.ljust(width) for cell, width in zip(line, widths))} |" for line in lines)
