import runpy
from pathlib import Path


def test_the_example_recovers_the_phase(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "phase_retrieval.py"))
    assert example["main"]() < 0.01
    assert "after 1 compile" in capsys.readouterr().out
