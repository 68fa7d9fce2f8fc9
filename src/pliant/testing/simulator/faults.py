"""What the simulator raises."""

from __future__ import annotations

from typing import Literal

Kind = Literal["out of bounds", "misaligned", "uninitialised", "race", "divergence", "trap", "unsupported", "misuse"]


class Fault(AssertionError):
    """A defect of a kernel or of its launch. It is no `RuntimeError`, so that nothing takes it for a user's error."""

    def __init__(self, kind: Kind, detail: str, thread: int | None = None) -> None:
        super().__init__(kind, detail, thread)
        self.kind, self.detail = kind, detail
        # The index in its wave of a thread that is to blame.
        self.thread = thread

    def __str__(self) -> str:
        return f"simulated GPU: {self.kind}: {self.detail}"
