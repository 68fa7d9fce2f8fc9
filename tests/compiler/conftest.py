import pytest

from pliant.compiler import pipeline
from pliant.compiler.contraction import Contraction


@pytest.fixture
def contractions(monkeypatch):
    """Those of the largest program that has been compiled."""
    programs = []
    monkeypatch.setattr(pipeline, "observers", [*pipeline.observers, lambda _, program: programs.append(program)])

    def steps(kind=Contraction):
        largest = max(programs, key=lambda program: len(program.body.steps))
        return [step for step in largest.body.steps if isinstance(step, kind)]

    return steps
