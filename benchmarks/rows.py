"""A row of the table of results."""

from dataclasses import dataclass

NAMES = {
    "jax": "JAX",
    "onnxruntime": "ONNX Runtime",
    "torch": "PyTorch",
    "torch-compile": "torch.compile",
    "torch-fused": "PyTorch's fused op",
    "torch-packed": "hand-packed PyTorch",
}


@dataclass
class Row:
    """A ratio and its target, which is a floor unless `is_ceiling`. The rates are of matrix FLOPs and of bytes read."""

    measure: str
    ratio: float
    target: float
    detail: str
    is_ceiling: bool = False
    flop_rate: float | None = None
    byte_rate: float | None = None

    @property
    def margin(self):
        """How many times better than its target the ratio is."""
        return self.target / max(self.ratio, 1e-9) if self.is_ceiling else self.ratio / self.target

    def cells(self, peak_flop_rate, peak_byte_rate):
        """The row as text, under `HEADINGS`."""
        target = f"{'at most' if self.is_ceiling else 'at least'} {self.target:.3g}x"
        share = f"{self.flop_rate / peak_flop_rate:.0%}" if self.flop_rate else ""
        share = f"{self.byte_rate / peak_byte_rate:.0%} of bandwidth" if self.byte_rate else share
        return [self.measure, f"{self.ratio:.2f}x", target, "yes" if self.margin >= 1 else "no", share, self.detail]


def describe_limits(results):
    """The two rates that the shares are of."""
    flops, size = results["peak_flop_rate"] / 1e9, results["peak_byte_rate"] / 1e9
    return f"The FLOP limit is {flops:.0f} GFLOP/s, and the bandwidth of memory {size:.0f} GB/s."


HEADINGS = ["Measure", "Measured", "Target", "Met", "Of the limit", "Figures"]


def format_table(rows, peak_flop_rate, peak_byte_rate):
    """A Markdown table whose columns also line up as plain text."""
    lines = [HEADINGS, *(row.cells(peak_flop_rate, peak_byte_rate) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    widths[-1] = len(HEADINGS[-1])
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(cell.ljust(width) for cell, width in zip(line, widths))} |" for line in lines)
