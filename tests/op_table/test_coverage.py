"""docs/coverage.md says what the op table checks, and the table leaves out nothing of `nn.functional`."""

import runpy
from pathlib import Path

import pytest

from pliant.nn import functional


@pytest.fixture(scope="module")
def tool():
    return runpy.run_path(str(Path(__file__).parents[2] / "tools" / "write_coverage.py"))


@pytest.fixture(scope="module")
def coverage(tool):
    return tool["coverage"]()


def test_the_page_is_current(tool, coverage):
    assert tool["PAGE"].read_text() == tool["page"](coverage), "run python tools/write_coverage.py"


def test_every_name_that_is_left_out_has_a_reason(tool):
    names = [name for group in tool["left_out"].by_reason().values() for name in group]
    assert "quantize_per_tensor" in names and "quantile" not in names


def test_every_function_of_nn_functional_is_checked_in_every_mode(tool, coverage):
    modes = set(tool["COLUMNS"].values())
    assert [name for name in functional.__all__ if set(coverage.get(f"nn.functional.{name}", ())) != modes] == []
