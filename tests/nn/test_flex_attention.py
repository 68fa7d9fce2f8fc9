"""`flex_attention` against PyTorch's, uncompiled and compiled."""

import numpy as np
import pytest
import torch
import torch.nn.attention.flex_attention

import pliant
from pliant.nn.attention.flex_attention import AuxRequest, create_block_mask, create_mask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def attend(T, q, k, v, slopes):
    flex = T.nn.attention.flex_attention
    near = flex.and_masks(lambda b, h, i, j: j < i, flex.or_masks(lambda b, h, i, j: i - j <= 20))
    mask = flex.create_block_mask(near, None, None, q.shape[2], k.shape[2], device="cpu")
    return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[b][h] * (j - i), mask, enable_gqa=True)


def operands(T, queries, keys):
    shapes = (2, 4, queries, 16), (2, 2, keys, 16), (2, 2, keys, 8), (2, 4)
    return [T.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32)) for shape in shapes]


def test_it_agrees_with_pytorch_and_stores_no_scores():
    compiled = pliant.compile(lambda *tensors: attend(pliant, *tensors))
    for lengths in ((50, 70), (130, 9), (1, 1)):
        expected = attend(torch, *operands(torch, *lengths))
        for result in (compiled(*operands(pliant, *lengths)), attend(pliant, *operands(pliant, *lengths))):
            np.testing.assert_allclose(result.numpy(), expected.numpy(), rtol=1e-4, atol=1e-4)
    report = str(compiled.explain(*operands(pliant, 50, 70)))
    assert (report.count("contraction for"), report.count("unstored"), report.count(" only ")) == (1, 1, 1)


def test_the_module_is_the_function_and_has_the_gradients_of_plain_attention():
    q, k, v = (x.requires_grad_() for x in operands(pliant, 6, 6)[:3])
    mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, 6, 6)
    ours = pliant.nn.attention.flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
    plain = pliant.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    for got, want in zip(*(pliant.autograd.grad(x.square().sum(), (q, k, v)) for x in (ours, plain))):
        pliant.testing.assert_close(got, want)
    assert create_mask(mask.mask_mod, None, 2, 6, 6).equal(pliant.ones(1, 2, 6, 6).tril().bool())


def test_further_results():
    q, k = operands(pliant, 6, 6)[1:2] * 2
    _, more = flex_attention(q, k, k, scale=1, return_aux=AuxRequest(lse=True, max_scores=True))
    pliant.testing.assert_close(more.lse, (q @ k.mT).logsumexp(-1))
    pliant.testing.assert_close(more.max_scores, (q @ k.mT).amax(-1))
    assert flex_attention(q, k, k, scale=1, return_lse=True)[1].equal(more.lse)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_gqa": False}, "4 heads and the key 2"),
        ({"block_mask": create_block_mask(lambda b, h, i, j: j <= i, None, None, 5, 6)}, "made for shape"),
        ({"score_mod": lambda s, b, h, i, j: s.expand(2)}, "one number"),
        ({"return_lse": True, "return_aux": AuxRequest()}, "return_lse"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        flex_attention(*operands(pliant, 6, 6)[:3], **{"enable_gqa": True, **options})
