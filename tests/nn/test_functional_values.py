"""What the op table cannot say about `nn.functional`: extreme inputs, true gradients, and jagged inputs."""

import itertools
import math

import numpy as np
import pytest
import torch

import pliant
from pliant.nn import functional as F


def normal(*shape):
    return pliant.from_numpy(np.random.default_rng(shape).standard_normal(shape))


def two_derivatives(function, x):
    x = x.requires_grad_()
    y = function(x)
    (first,) = pliant.autograd.grad(y.sum(), x, create_graph=True)
    (second,) = pliant.autograd.grad(first.sum(), x)
    return [value.detach().numpy() for value in (y, first, second)]


@pytest.mark.parametrize("name", ["elu", "selu", "celu", "softplus", "logsigmoid", "mish", "silu", "gelu", "hardswish"])
def test_activations_stay_finite_on_large_inputs(name):
    assert np.isfinite(two_derivatives(getattr(F, name), pliant.tensor([-1e4, -100, 0, 100, 1e4]))).all()


def test_the_logistic_loss_has_its_curvature_at_zero():
    def loss(x):
        return F.binary_cross_entropy_with_logits(x, pliant.ones(3), reduction="none")

    values = two_derivatives(loss, pliant.tensor([-200.0, 0.0, 200.0]))
    np.testing.assert_allclose(values, [[200, math.log(2), 0], [-1, -0.5, 0], [0, 0.25, 0]], atol=1e-6)


def test_a_confident_mistake_has_a_bounded_loss():
    def loss(x):
        return F.binary_cross_entropy(x, pliant.tensor([1.0, 0.0, 0.0, 1.0]), reduction="none")

    values = two_derivatives(loss, pliant.tensor([0.0, 1.0, 0.0, 1.0]))
    np.testing.assert_array_equal(values, [[100, 100, 0, 0], [0, 0, 1, -1], [0, 0, 1, 1]])


def test_cross_entropy_takes_classes_that_are_ruled_out():
    logits = pliant.tensor([[1e4, -math.inf, 1e4]])
    loss, first, _ = two_derivatives(lambda x: F.cross_entropy(x, pliant.tensor([0])), logits)
    assert loss == pytest.approx(math.log(2))
    np.testing.assert_allclose(first, [[-0.5, 0, 0.5]])


@pytest.mark.parametrize("weight", [None, pliant.ones(3)])
def test_a_batch_that_is_all_ignored_gives_no_gradient(weight):
    x = pliant.zeros(2, 3, requires_grad=True)
    loss = F.cross_entropy(x, pliant.tensor([-100, -100]), weight)
    loss.backward()
    assert math.isnan(loss.item())
    assert not x.grad.any()


def test_cross_entropy_takes_an_empty_square_of_logits():
    def contrastive(x):
        return F.cross_entropy(x @ x.t(), pliant.arange(x.shape[0]), reduction="sum")

    compiled = pliant.compile(contrastive)
    for function in (contrastive, compiled):
        assert [function(pliant.ones(n, 2)).item() for n in (2, 0)] == pytest.approx([2 * math.log(2), 0])
    assert compiled.compile_count == 1


@pytest.mark.parametrize(
    "loss", [F.nll_loss, lambda *operands, **options: F.cross_entropy(*operands, label_smoothing=0.2, **options)]
)
def test_each_sample_may_have_its_own_number_of_classes(loss):
    scores, target = pliant.jagged.from_lengths(normal(6), pliant.tensor([1, 3, 2])), pliant.tensor([0, 2, 1])
    want = [loss(row, label).item() for row, label in zip(scores.unbind(), target)]
    for function in (loss, pliant.compile(loss)):
        assert function(scores, target, reduction="none").tolist() == pytest.approx(want)
        with pytest.raises(IndexError, match="target 2 is out of bounds"):
            function(scores, pliant.tensor([0, 2, 2]), reduction="none")


@pytest.mark.parametrize(
    "call",
    [
        lambda T, F: F.l1_loss(T.full((3,), 200).byte(), T.zeros(3).byte(), reduction="sum"),
        # The threshold lies just below the element, and would round up to it.
        lambda T, F: F.threshold(T.ones(1).half(), 0.9999, 5.0),
    ],
)
def test_narrow_dtypes_are_not_rounded_too_soon(call):
    got, want = (call(T, T.nn.functional).numpy() for T in (pliant, torch))
    np.testing.assert_array_equal(got, want, strict=True)


def test_equal_points_have_finite_derivatives():
    for function in (F.pdist, F.normalize, lambda x: F.cosine_similarity(x, x)):
        values = two_derivatives(function, pliant.zeros(3, 2, dtype=pliant.float64))
        assert all(np.isfinite(value).all() for value in values)


def test_too_few_rows_have_no_pairs():
    pdist = pliant.compile(F.pdist)
    assert [pdist(pliant.ones(n, 2)).shape for n in (3, 0, 1)] == [(3,), (0,), (0,)]
    assert pdist.compile_count == 1


def test_an_empty_batch_leaves_running_statistics_alone():
    for function in (F.batch_norm, pliant.compile(F.batch_norm)):
        mean, variance, weight = pliant.zeros(2), pliant.ones(2), pliant.ones(2, requires_grad=True)
        function(pliant.zeros(0, 2), mean, variance, weight, training=True).sum().backward()
        assert (mean.tolist(), variance.tolist(), weight.grad.tolist()) == ([0, 0], [1, 1], [0, 0])


def test_the_gradient_of_ctc_is_minus_the_share_of_alignments():
    # The alignments of label 1 to two steps are (1, 1), (1, blank) and (blank, 1).
    log_probs = pliant.full((2, 2), math.log(0.5))
    loss, first, _ = two_derivatives(lambda x: F.ctc_loss(x, pliant.tensor([1]), (2,), (1,)), log_probs)
    assert loss == pytest.approx(-math.log(0.75))
    np.testing.assert_allclose(first, [[-1 / 3, -2 / 3]] * 2, rtol=1e-5)


def test_ctc_without_an_alignment_is_infinite_and_has_no_gradient():
    log_probs = pliant.tensor([[0.0, -math.inf], [0.0, -math.inf]])
    for labels in ([1], [1, 1]):
        arguments = pliant.tensor(labels), (2,), (len(labels),)
        loss, first, second = two_derivatives(lambda x, rest=arguments: F.ctc_loss(x, *rest), log_probs)
        assert loss == math.inf
        assert not first.any() and not second.any()


def test_a_bag_scales_gradients_by_frequency():
    weight = pliant.ones(3, 1, requires_grad=True)
    F.embedding_bag(pliant.tensor([[2, 2, 0], [2, 0, 2]]), weight, mode="sum", scale_grad_by_freq=True).sum().backward()
    assert weight.grad.tolist() == [[1], [0], [1]]


@pytest.mark.parametrize(
    "options",
    [{"mode": mode} for mode in ("nearest", "nearest-exact", "area")]
    + [{"mode": "lanczos", "antialias": True}]
    + [
        {"mode": mode, "align_corners": align_corners, "antialias": antialias}
        for mode, align_corners, antialias in itertools.product(("bilinear", "bicubic"), (False, True), (False, True))
    ],
    ids=str,
)
def test_interpolate_places_samples_as_pytorch_does(options):
    # The images are wide because PyTorch rounds differently in small ones, and antialiases one column wrongly.
    for old, new in itertools.product((1, 2, 5, 14, 46), (1, 2, 5, 7, 23, 82)):
        x = normal(1, 1, old, 130).float()
        for arguments in ({"size": (new, 130)}, {"scale_factor": ((new + 0.3) / old, 1.0)}):
            want = torch.nn.functional.interpolate(torch.from_numpy(x.numpy()), **arguments, **options)
            got = F.interpolate(x, **arguments, **options)
            np.testing.assert_allclose(got.numpy(), want.numpy(), atol=1e-4, err_msg=f"{old} {arguments}")


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_resized_to_within_one_level(mode):
    image = np.random.default_rng(0).integers(0, 256, (1, 3, 9, 14), np.uint8)
    want = torch.nn.functional.interpolate(torch.from_numpy(image), (13, 6), mode=mode, antialias=True)
    got = F.interpolate(pliant.from_numpy(image), (13, 6), mode=mode, antialias=True)
    assert got.dtype is pliant.uint8
    np.testing.assert_allclose(got.int().numpy(), want.int().numpy(), atol=1)


def test_a_changing_scale_factor_compiles_once():
    def resize(x, factor):
        return F.interpolate(x, scale_factor=factor, mode="bilinear", antialias=True)

    compiled = pliant.compile(resize)
    for size, factor in ((6, 1.5), (9, 0.4), (4, 2.3)):
        x = normal(1, 2, size, size + 1)
        np.testing.assert_allclose(compiled(x, factor).numpy(), resize(x, factor).numpy(), atol=1e-12)
    assert compiled.compile_count == 1


def test_a_wild_grid_reads_nothing_out_of_bounds():
    grid = pliant.tensor([1e30, -math.inf, math.nan, 0.0]).reshape(1, 1, 4, 1).expand(1, 1, 4, 2)
    sample = pliant.compile(lambda x, grid: F.grid_sample(x, grid, "nearest", align_corners=True))
    assert sample(pliant.ones(1, 1, 3, 3), grid).flatten().tolist() == [0, 0, 0, 1]


PROJECTIONS = normal(12, 4), normal(12), normal(4, 4), normal(4)


def attention(x, **options):
    x = x.transpose(0, 1)
    arguments = x, x, x, 4, 2, *PROJECTIONS[:2], None, None, False, 0.0, *PROJECTIONS[2:]
    if options.get("is_causal") and type(x.shape[0]) is int:
        options["attn_mask"] = pliant.ones(x.shape[0], x.shape[0]).triu(1).bool()
    return F.multi_head_attention_forward(*arguments, **options)[0].transpose(0, 1)


def positive(x):
    return (x.detach() > 0).long()


ROW_BY_ROW = {
    "linear": lambda x: F.linear(x, normal(3, 4), normal(3)),
    "bilinear": lambda x: F.bilinear(x, x, normal(3, 4, 4)),
    "activations": lambda x: F.glu(F.elu(F.gelu(x)) + F.silu(F.relu(x)) + F.softplus(F.hardtanh(x))),
    "layer_norm": lambda x: F.layer_norm(x, (4,), normal(4), normal(4)),
    "rms_norm": lambda x: F.rms_norm(x, (4,), normal(4)),
    "group_norm": lambda x: F.group_norm(x.transpose(1, 2), 2, normal(4)).transpose(1, 2),
    "instance_norm": lambda x: F.instance_norm(x.transpose(1, 2)).transpose(1, 2),
    "softmax": lambda x: F.softmax(x, 1),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "pad": lambda x: F.pad(x, (1, 2)),
    "pad rows": lambda x: F.pad(x, (0, 0, 1, 2)),
    "embedding": lambda x: F.embedding(positive(x), normal(2, 3), padding_idx=0) * x[..., None],
    "embedding_bag": lambda x: F.embedding_bag(positive(x[..., 0]), normal(2, 4)) * x.sum(1),
    "one_hot": lambda x: F.one_hot(positive(x), 2) * x[..., None],
    "cross_entropy": lambda x: F.cross_entropy(x.transpose(1, 2), positive(x[..., 0]), normal(4), reduction="none"),
    "binary": lambda x: F.binary_cross_entropy_with_logits(x, x.sigmoid(), reduction="none"),
    "huber_loss": lambda x: F.huber_loss(x, x.tanh(), reduction="none"),
    "attention": lambda x: attention(x, need_weights=False, is_causal=True),
    "attention with weights": lambda x: attention(x, is_causal=True),
}


def jagged_batch(lengths=(3, 2, 5)):
    values = normal(sum(lengths), 4).requires_grad_()
    return values, pliant.jagged.from_lengths(values, pliant.tensor(lengths))


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_a_jagged_batch_equals_its_rows(name):
    values, batch = jagged_batch()
    got = pliant.cat(ROW_BY_ROW[name](batch).unbind())
    want = pliant.cat([ROW_BY_ROW[name](row[None])[0] for row in batch.unbind()])
    for pair in ((got, want), [pliant.autograd.grad(y.sin().sum(), values, retain_graph=True)[0] for y in (got, want)]):
        np.testing.assert_allclose(*(y.detach().numpy() for y in pair), atol=1e-10)


def test_a_jagged_model_compiles_once():
    def loss(values, lengths):
        x = F.layer_norm(pliant.jagged.from_lengths(values, lengths), (4,))
        x = F.gelu(attention(x, need_weights=False, is_causal=True))
        return F.cross_entropy(x.transpose(1, 2), positive(x[..., 0]))

    compiled = pliant.compile(loss)
    for lengths in ((3, 2, 5), (1,), (0, 4)):
        arguments = normal(sum(lengths), 4), pliant.tensor(lengths)
        assert compiled(*arguments).item() == pytest.approx(loss(*arguments).item())
    assert compiled.compile_count == 1


SPANNING = {
    "batch_norm": lambda x: F.batch_norm(x.transpose(1, 2), None, None, training=True).sin().sum(),
    "cross_entropy": lambda x: F.cross_entropy(x.transpose(1, 2), positive(x[..., 0]), ignore_index=1),
    "mse_loss": lambda x: F.mse_loss(x, x.tanh()),
    "dropout": lambda x: F.dropout(x, 0.3, inplace=False).sum(),
}


@pytest.mark.parametrize("name", SPANNING)
def test_what_spans_a_jagged_batch_sees_only_its_values(name):
    values, batch = jagged_batch((3, 0, 1, 5))
    results = []
    for x in (batch, values[None]):
        pliant.manual_seed(0)
        results.append(SPANNING[name](x).item())
    assert results[0] == pytest.approx(results[1])


def test_attention_takes_its_extra_key_and_value_as_vectors():
    x, weight, extra = pliant.randn(3, 2, 4), pliant.randn(12, 4), pliant.randn(2, 4)

    def attend(biases):
        return F.multi_head_attention_forward(x, x, x, 4, 2, weight, None, *biases, False, 0.0, weight[:4], None)[0]

    assert attend(extra).equal(attend(extra.view(2, 1, 1, 4)))
