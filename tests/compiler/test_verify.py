"""The check that `conftest.py` runs after every pass notices what a faulty pass would leave."""

import dataclasses

import pytest
from compiler.test_programs import build, kernels, normal, only

from pliant.compiler import kernel_ir as ir
from pliant.compiler import pipeline
from pliant.compiler.verify import MalformedProgram, verify
from pliant.scalar import cast, from_size
from pliant.sizes.expression import Symbol


def drop_the_first(kind):
    return lambda program: program.body.steps.remove(only(program.body.steps, kind)[0])


def release_too_early(program):
    steps = program.body.steps
    position = steps.index(only(steps, ir.Release)[0])
    steps.insert(position - 1, steps.pop(position))


def change_the_last_store(**changes):
    def damage(program):
        launch = only(program.body.steps, ir.Launch)[-1]
        kernel, scale = launch.stages[-1]
        store = kernel.stores[0]._replace(**{name: change(program) for name, change in changes.items()})
        launch.stages[-1] = ir.Stage(dataclasses.replace(kernel, stores=(store,)), scale)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_the_first(ir.Launch), "read before it is written"),
        (drop_the_first(ir.Acquire), "has no memory"),
        (release_too_early, "has no memory"),
        (change_the_last_store(address=lambda _: Symbol("stray")), "stray.* before it has a value"),
        (change_the_last_store(value=lambda _: cast(from_size(1), normal(1).view("i4").dtype)), "not int32"),
        (change_the_last_store(combiner=lambda _: "add"), "is no update"),
        (change_the_last_store(buffer=lambda program: program.inputs[1]), "the input .* is written"),
    ],
)
def test_damage_is_noticed(damage, message):
    program = build(lambda x, unused: [x.exp().cumsum(0) + 1], normal(5, 3), normal(5, 3)).program
    assert len(kernels(program.body.steps)) == 2
    damage(program)
    with pytest.raises(MalformedProgram, match=message):
        verify("memory", program)


def test_every_pass_is_checked(monkeypatch):
    assert verify in pipeline.observers
    names = []
    monkeypatch.setattr(pipeline, "observers", [lambda name, program: names.append(name)])
    build(lambda x: [x + 1], normal(2))
    assert (names[0], names[-1]) == ("lowering", "memory")
