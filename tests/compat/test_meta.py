"""The meta device: shapes and dtypes without elements."""

import copy
import tracemalloc

import pytest
import torch

import pliant
from pliant import nn

HUGE = 10**6


@pytest.mark.parametrize(
    "expression",
    [
        "x",
        "(x.T @ x).softmax(-1)[1:, None].transpose(0, 2)",
        "x.new_zeros(3, dtype=T.int32)",
        "T.randn_like(x).normal_().argmax(0)",
        "T.ones_like(x[:1, :2], device='cpu')",
        "T.cat([x, x.double()]).add_(1)",
        "T.arange(HUGE**2, device='meta')",
        "T.tensor([1.0, 2.0]).to(x)",
        "T.as_tensor([1, 2], device=T.device('meta'))",
        "T.autograd.grad(x.requires_grad_().sin().sum(), x)[0]",
    ],
)
def test_an_expression_has_pytorchs_type_and_takes_no_memory(expression):
    def described(T):
        result = eval(expression, {"T": T, "HUGE": HUGE, "x": T.empty(HUGE, HUGE, device="meta")})
        return repr(result).replace(T.__name__, ""), str(result.device), result.is_meta, result.stride()

    assert described(pliant) == described(torch)


def build():
    layers = nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16), nn.BatchNorm1d(3), nn.Conv1d(3, 2, 2)
    return nn.Sequential(*layers).eval()


def test_a_huge_model_is_built_without_memory_or_random_draws():
    before = pliant.get_rng_state()
    tracemalloc.start()
    with pliant.device("meta"):
        model = nn.TransformerEncoderLayer(2**17, 8, HUGE)
        assert pliant.get_default_device() == pliant.device("meta") and not pliant.ones(1, device="cpu").is_meta
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7 and pliant.get_rng_state().equal(before) and not pliant.ones(1).is_meta
    assert model.eval()(pliant.empty(5, 2, 2**17, device="meta")).shape == (5, 2, 2**17)


def test_a_meta_model_gets_its_elements_later():
    real, ids = build(), pliant.randint(9, (4, 3))
    with pliant.device("meta"):
        assigned = build()
    filled = copy.deepcopy(real).to("meta")
    optimizer = pliant.optim.Adam(filled.parameters())
    filled(ids.to("meta")).sum().backward()
    assert all(x.is_meta for x in (*assigned.state_dict().values(), *filled.buffers(), filled[0].weight.grad))
    with pytest.warns(UserWarning, match="assign=True"):
        assigned.load_state_dict(real.state_dict())
    assigned.load_state_dict(real.state_dict(), assign=True)
    filled.to_empty(device="cpu").load_state_dict(real.state_dict())
    assert assigned(ids).equal(real(ids)) and filled(ids).equal(real(ids))
    filled(ids).sum().backward()
    optimizer.step()
    assert not filled[0].weight.equal(real[0].weight)
    assert not nn.utils.skip_init(nn.Linear, 2, 3).weight.any()


@pytest.mark.parametrize(
    "use",
    [
        "x.item()",
        "x.tolist()",
        "x.numpy()",
        "x.cpu()",
        "T.ones(1).copy_(x)",
        "x.nonzero()",
        "T.tensor(x, device='cpu')",
    ],
)
def test_reading_elements_raises(use):
    with pytest.raises(RuntimeError, match="meta tensor has no data"):
        eval(use, {"T": pliant, "x": pliant.ones(1, device="meta")})
