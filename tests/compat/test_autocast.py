"""Under autocast, results have PyTorch's dtypes, and its values to the precision of those."""

import numpy as np
import pytest
import torch

import pliant
from pliant.testing import assert_close

# `x` is a float32 matrix, `h` the same in bfloat16, and `d` in float64.
EXPRESSIONS = [
    "x @ h",
    "d @ d",
    "x.addmm(x, h)",
    "T.mv(x, x[0])",
    "T.mm(x, x, out=x.clone())",
    "T.einsum('ij,jk', x, h)",
    "T.einsum('i,j->ij', x[0], x[1])",
    "F.linear(h, x, bias=x[0])",
    "F.conv1d(x[None], x[:, :, None])",
    "F.scaled_dot_product_attention(x[None], h[None], x[None], is_causal=True)",
    "F.layer_norm(h, (4,), x[0])",
    "F.cross_entropy(h, T.arange(4))",
    "F.pad(h, (1, 1), mode='reflect')",
    "h.softmax(0) + h.sum()",
    "T.linalg.solve(h, x)",
    "T.cdist(x.repeat(8, 1), x + 1)",
    "T.cat([x, h])",
]


def matrix(T, rows=4):
    return T.tensor(np.random.default_rng(0).normal(size=(rows, 4)), dtype=T.float32)


def assert_alike(ours, theirs):
    assert str(ours.dtype).rpartition(".")[2] == str(theirs.dtype).rpartition(".")[2]
    tolerance = 2e-2 if theirs.dtype.itemsize == 2 else 1e-4
    np.testing.assert_allclose(ours.detach().double().numpy(), theirs.detach().double().numpy(), tolerance, tolerance)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_op_follows_pytorchs_rule(expression):
    def result(T):
        x = matrix(T)
        with T.autocast("cpu"):
            return eval(expression, {"T": T, "F": T.nn.functional, "x": x, "h": x.bfloat16(), "d": x.double()})

    assert_alike(result(pliant), result(torch))


@pytest.mark.parametrize(
    "source", ["TransformerEncoderLayer(4, 2, 8, 0.0)", "RNN(4, 3)", "GRU(4, 3)", "GRUCell(4, 3)", "PReLU()"]
)
def test_a_layer_trains_in_float32(source):
    theirs, ours = (eval(source, vars(T.nn)) for T in (torch, pliant))
    ours.load_state_dict({name: pliant.tensor(value.numpy()) for name, value in theirs.state_dict().items()})
    outputs = []
    for T, layer in ((pliant, ours), (torch, theirs)):
        with T.autocast("cpu"):
            output = layer(matrix(T))
            outputs.append(output[0] if isinstance(output, tuple) else output)
            outputs[-1].float().square().sum().backward()
    assert outputs[0].dtype.itemsize == outputs[1].dtype.itemsize
    assert_alike(outputs[0].bfloat16(), outputs[1].bfloat16())
    assert all(parameter.grad.dtype is pliant.float32 for parameter in ours.parameters())


def test_blocks_nest_and_are_left_after_an_error():
    x, on = matrix(pliant), pliant.autocast("cpu", pliant.float16)
    with pytest.raises(RuntimeError, match="cannot be multiplied"), on, on:
        assert pliant.autocast("cpu", enabled=False)(pliant.mm)(x, x).dtype is pliant.float32
        assert (x @ x).dtype is pliant.get_autocast_dtype("cpu") is pliant.float16
        x @ x[:3]
    assert not pliant.is_autocast_enabled("cpu")


def test_compiled_code_has_one_program_for_all_sizes_and_heeds_the_block_inside_it():
    layer = pliant.nn.Linear(4, 2)
    forward = pliant.autocast("cpu")(lambda x: layer(x))
    compiled = pliant.compile(forward)
    for x in (matrix(pliant, 3), matrix(pliant, 9)):
        assert_close(compiled(x), forward(x))
    rows = pliant.jagged.from_lengths(x, pliant.tensor([2, 7]))
    assert forward(rows).values().equal(forward(x)) and compiled.compile_count == 1


def test_a_program_is_guarded_on_the_block_around_its_call():
    compiled, x = pliant.compile(lambda x: x @ x), matrix(pliant)
    before = compiled(x)
    with pliant.autocast("cpu"):
        assert_close(compiled(x), x @ x)
    assert compiled(x).equal(before)


def test_a_custom_function_gets_the_autocast_of_its_forward_pass():
    seen = []

    class Square(pliant.autograd.Function):
        @staticmethod
        @pliant.amp.custom_fwd(device_type="cpu", cast_inputs=pliant.float32)
        def forward(context, x):
            return x @ x

        @staticmethod
        @pliant.amp.custom_bwd(device_type="cpu")
        def backward(context, grad):
            seen.append((grad @ grad).dtype)
            return grad

    with pliant.autocast("cpu"):
        (result := Square.apply(matrix(pliant).bfloat16().requires_grad_())).sum().backward()
    assert [result.dtype, *seen] == [pliant.float32] * 2


def test_the_scaler_skips_overflowing_steps_as_pytorchs_does():
    def history(T):
        weight, scaler = T.ones(2, requires_grad=True), T.amp.GradScaler("cpu", 4.0, growth_interval=2)
        optimizer, found = T.optim.SGD([weight], 0.25), []
        for factor in (1, 2, 1e38, 3, float("nan"), 1, 1):
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scaler.load_state_dict(scaler.state_dict())
            found.append((weight.tolist(), scaler.state_dict()))
        return found

    assert history(pliant) == history(torch)
