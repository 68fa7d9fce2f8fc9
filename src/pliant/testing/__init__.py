"""Tools for testing ops and models: Pliant's own, and yours."""

from pliant.testing.comparison import assert_close
from pliant.testing.harness import check_op
from pliant.testing.modes import MODES

__all__ = ["MODES", "assert_close", "check_op"]
