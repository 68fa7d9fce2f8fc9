"""Where compiled programs spend their time."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from pliant.backends.cpu import timeline


class Profile:
    """The kernels that ran inside `pliant.profile()`. Printing it gives the table."""

    def __init__(self, events: list[timeline.Event]) -> None:
        self._events = events

    def table(self, rows: int | None = 25) -> str:
        """The time in each kernel, longest first, with the line that it came from. `rows=None` shows all."""
        steps: dict[tuple[int, int], list[timeline.Event]] = {}
        for event in self._events:
            steps.setdefault(event.step, []).append(event)
        totals = [(sum(event.stop - event.start for event in runs), runs) for runs in steps.values()]
        overall = max(sum(total for total, _ in totals), 1)
        lines = [f"{'share':>6} {'total ms':>10} {'runs':>7} {'each us':>10}  kernel"]
        for total, runs in sorted(totals, key=lambda entry: -entry[0])[:rows]:
            figures = f"{total / overall:6.1%} {total / 1e6:10.3f} {len(runs):7} {total / len(runs) / 1e3:10.1f}"
            lines.append(f"{figures}  {runs[0].label.name}  at {runs[0].label.location}")
        return "\n".join(lines)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a timeline that Perfetto and Chrome's trace viewer open."""
        events = [
            {
                "name": event.label.name,
                "ph": "X",
                "pid": os.getpid(),
                "tid": event.thread,
                "ts": event.start / 1e3,
                "dur": (event.stop - event.start) / 1e3,
                "args": {"line": str(event.label.location)},
            }
            for event in self._events
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __str__(self) -> str:
        return self.table()


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time every kernel that compiled code runs inside the block, up to about a million runs. Read it afterwards."""
    with timeline.recording() as events:
        yield Profile(events)
