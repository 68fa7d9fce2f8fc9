"""Write the results of `table.py` into docs/performance.md, between its markers, and draw their chart."""

import argparse
import json
import re
import textwrap
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from rows import Row, describe_limits, format_table
from table import RESULTS, RESULTS_WITH_AVX2

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
BETWEEN_MARKERS = re.compile(
    r"(?<=<!-- results: written by benchmarks/report.py -->\n).*(?=<!-- end of results -->)", re.S
)


def draw(rows, path):
    """A bar for Pliant's speed relative to the fastest peer on each workload, and a tick at its target."""
    figure = Figure(figsize=(7.5, 1.2 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = [row.measure.replace("`", "").partition(" against")[0].rstrip(",") for row in rows]
    axes.barh(names, [row.ratio for row in rows], height=0.6, color="#3572a5")
    axes.plot(
        [row.target for row in rows], names, "|", color="#e07b00", markersize=22, markeredgewidth=2, label="target"
    )
    for name, row in zip(names, rows):
        axes.text(max(row.ratio, row.target) + 0.08, name, f"{row.ratio:.2f}x", verticalalignment="center")
    axes.axvline(1, color="black", linewidth=1, linestyle=":", label="the fastest peer")
    axes.set_xlabel("Pliant's speed over the fastest peer's")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False, markerscale=0.5)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pliant"}):
        figure.savefig(path, metadata={"Date": None})


def section_for(results):
    """The machine and the table of one run, and the rows in it."""
    rows = [Row(**row) for rows in results["measures"].values() for row in rows]
    machine = textwrap.fill(f"Measured on {results['machine']}. {describe_limits(results)}", 120)
    return f"{machine}\n\n{format_table(rows, results['peak_flop_rate'], results['peak_byte_rate'])}\n\n", rows


def main():
    """Rewrite the page and the chart."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=RESULTS)
    parser.add_argument("--avx2-json", type=Path, default=RESULTS_WITH_AVX2, help="left out if there is no such file")
    options = parser.parse_args()
    table, rows = section_for(json.loads(options.json.read_text()))
    draw([row for row in rows if row.flop_rate or row.byte_rate], CHART)
    chart = f"![Pliant's speed over the fastest peer's, on each workload]({CHART.name})"
    section = f"\n{chart}\n\n{table}"
    if options.avx2_json.exists():
        section += f"### With AVX2 alone\n\n{section_for(json.loads(options.avx2_json.read_text()))[0]}"
    PAGE.write_text(BETWEEN_MARKERS.sub(lambda _: section, PAGE.read_text()))


if __name__ == "__main__":
    main()
