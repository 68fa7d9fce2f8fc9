"""Tools for testing ops and models: Pliant's own, and yours."""

from pliant.testing.comparison import assert_close
from pliant.testing.harness import check_op
from pliant.testing.simulator import simulated_gpu

__all__ = ["assert_close", "check_op", "simulated_gpu"]
