"""Linear layers whose weights are kept in 8 and in 4 bits."""

import copy
import io

import pytest

import pliant
from pliant import nn
from pliant.testing import assert_close

both_formats = pytest.mark.parametrize("format", ["int8", "int4"])


def perceptron():
    return nn.Sequential(nn.Linear(256, 70), nn.ReLU(), nn.Linear(70, 5, bias=False))


@both_formats
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_weights_come_back_within_a_step(format, size):
    layer = nn.Linear(70, 9).requires_grad_(False)
    layer.weight.normal_().mul_(size)[3] = 0
    before = layer.weight.double()
    assert nn.quantize(layer, format) is layer
    error = (layer.weight.double() - before).abs().amax(1)
    assert (error <= before.abs().amax(1) * (0.501 / 127 if format == "int8" else 2 / 8)).all()
    assert (layer.weight.double() - before).norm() < before.norm() * (0.01 if format == "int8" else 0.1)
    assert layer.values.nbytes == 9 * (70 if format == "int8" else 48)


@both_formats
def test_every_mode_multiplies_by_the_weight_that_the_layer_stands_for(format):
    model = nn.quantize(perceptron(), format)
    compiled, (first, _, last) = pliant.compile(model), model
    with pliant.no_grad():
        for rows in (3, 0, 1, 40):
            x = pliant.randn(rows, 256)
            for result in (model(x), compiled(x)):
                assert_close(result, (x @ first.weight.T + first.bias).relu() @ last.weight.T)
        acquired = [line for line in str(compiled.explain(x)).splitlines() if "acquire" in line]
    assert acquired and all(line.count("[") == line.count("[s0, ") for line in acquired), acquired
    x = pliant.randn(2, 256).requires_grad_()
    first(x).sum().backward()
    assert_close(x.grad, first.weight.sum(0).expand(2, -1))
    assert model(x.bfloat16()).dtype is pliant.bfloat16


@both_formats
def test_a_quantized_model_is_saved_copied_and_compiled_anew(format):
    model, x, file = perceptron(), pliant.randn(2, 256), io.BytesIO()
    compiled = pliant.compile(model)
    before = compiled(x)
    pliant.save(nn.quantize(model, format).state_dict(), file)
    file.seek(0)
    other = nn.quantize(perceptron(), format)
    other.load_state_dict(pliant.load(file))
    assert other(x).equal(model(x)) and copy.deepcopy(model)(x).equal(model(x)) and not before.equal(model(x))
    assert_close(compiled(x), model(x))
    assert f"format={format}" in repr(model)


def test_a_refusal_changes_nothing():
    model = perceptron().requires_grad_(False)
    with pytest.raises(ValueError, match="'int8' or 'int4', not 'int3'"):
        nn.quantize(model, "int3")
    model[2].weight[0, 0] = float("nan")
    with pytest.raises(ValueError, match="layer '2' holds NaN"):
        nn.quantize(model, "int8")
    assert type(model[0]) is nn.Linear
