"""`nn.functional` has PyTorch's names, signatures and exception types."""

import inspect
import warnings

import pytest
import torch

import pliant
from pliant.nn import functional

LEFT_OUT = {"scaled_mm", "scaled_grouped_mm", "grouped_mm"}
HELPERS = {
    "assert_int_or_pair",
    "boolean_dispatch",
    "handle_torch_function",
    "has_torch_function",
    "has_torch_function_unary",
    "has_torch_function_variadic",
}
# PyTorch's functions that are written in C++ have no signature to inspect. These are the documented ones.
NATIVE = {
    "bilinear": lambda input1, input2, weight, bias=None: None,
    "celu_": lambda input, alpha=1.0: None,
    "channel_shuffle": lambda input, groups: None,
    "cosine_similarity": lambda x1, x2, dim=1, eps=1e-8: None,
    "elu_": lambda input, alpha=1.0: None,
    "gelu": lambda input, approximate="none": None,
    "hardshrink": lambda input, lambd=0.5: None,
    "hardtanh_": lambda input, min_val=-1.0, max_val=1.0: None,
    "leaky_relu_": lambda input, negative_slope=0.01: None,
    "linear": lambda input, weight, bias=None: None,
    "logsigmoid": lambda input: None,
    "native_channel_shuffle": lambda input, groups: None,
    "one_hot": lambda tensor, num_classes=-1: None,
    "pairwise_distance": lambda x1, x2, p=2.0, eps=1e-6, keepdim=False: None,
    "pdist": lambda input, p=2: None,
    "pixel_shuffle": lambda input, upscale_factor: None,
    "pixel_unshuffle": lambda input, downscale_factor: None,
    "prelu": lambda input, weight: None,
    "relu_": lambda input: None,
    "rrelu_": lambda input, lower=1 / 8, upper=1 / 3, training=False: None,
    "selu_": lambda input: None,
    "softplus": lambda input, beta=1, threshold=20: None,
    "softshrink": lambda input, lambd=0.5: None,
    "threshold_": lambda input, threshold, value: None,
}


def pytorch_functions():
    members = vars(torch.nn.functional).items()
    return {
        name: f for name, f in members if inspect.isroutine(f) and name[0] != "_" and name not in HELPERS | LEFT_OUT
    }


def parameters(function):
    return [(p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()]


def test_exports_exactly_the_functions_of_pytorch():
    assert sorted(functional.__all__) == sorted(pytorch_functions())


def test_parameters_have_the_names_and_defaults_of_pytorch():
    inspectable = {name: f for name, f in pytorch_functions().items() if inspect.isfunction(f)}
    for name, reference in (inspectable | NATIVE).items():
        # PyTorch picks between two forms of max pooling in a wrapper that hides their signature.
        if parameters(reference)[0][0] != "args":
            assert parameters(getattr(functional, name)) == parameters(reference), name


def classes(T, *values):
    return T.tensor(values)


# Each takes the library, its `nn.functional`, and a (2, 3) matrix of halves.
MISTAKES = {
    "class beyond the last": lambda T, F, x: F.cross_entropy(x, classes(T, 0, 3)),
    "negative class": lambda T, F, x: F.nll_loss(x, classes(T, 0, -1)),
    "batch mismatch": lambda T, F, x: F.cross_entropy(x, classes(T, 0, 1, 1)),
    "float classes": lambda T, F, x: F.cross_entropy(x, x[:, 0]),
    "class weights": lambda T, F, x: F.nll_loss(x, classes(T, 0, 1), x[:, 0]),
    "smoothing above 1": lambda T, F, x: F.cross_entropy(x, x, label_smoothing=1.5),
    "ignored probabilities": lambda T, F, x: F.cross_entropy(x, x, ignore_index=1),
    "unknown reduction": lambda T, F, x: F.mse_loss(x, x, reduction="median"),
    "input is no probability": lambda T, F, x: F.binary_cross_entropy(x + 1, x),
    "target is no probability": lambda T, F, x: F.binary_cross_entropy(x, x - 1),
    "binary shapes": lambda T, F, x: F.binary_cross_entropy_with_logits(x, x[:, :1]),
    "loss weights": lambda T, F, x: F.mse_loss(x, x, weight=x[0]),
    "negative variance": lambda T, F, x: F.gaussian_nll_loss(x, x, -x),
    "variance shape": lambda T, F, x: F.gaussian_nll_loss(x, x, x[:, :2]),
    "huber delta": lambda T, F, x: F.huber_loss(x, x, delta=0.0),
    "triplet margin": lambda T, F, x: F.triplet_margin_loss(x, x, x, margin=0.0),
    "margin class": lambda T, F, x: F.multi_margin_loss(x, classes(T, 0, 3)),
    "margin label": lambda T, F, x: F.multilabel_margin_loss(x, (x * 6).long()),
    "ctc input length": lambda T, F, x: F.ctc_loss(x[:, None], classes(T, [1]), classes(T, 3), classes(T, 1)),
    "ctc target length": lambda T, F, x: F.ctc_loss(x[:, None], classes(T, [1]), classes(T, 2), classes(T, 2)),
    "ctc blank": lambda T, F, x: F.ctc_loss(x[:, None], classes(T, [1]), (2,), (1,), blank=3),
    "embedding index": lambda T, F, x: F.embedding(classes(T, 2), x),
    "negative embedding index": lambda T, F, x: F.embedding(classes(T, -1), x),
    "padding row": lambda T, F, x: F.embedding(classes(T, 0), x, padding_idx=2),
    "bag index": lambda T, F, x: F.embedding_bag(classes(T, [0, 2]), x),
    "bag offsets missing": lambda T, F, x: F.embedding_bag(classes(T, 0, 1), x),
    "first bag offset": lambda T, F, x: F.embedding_bag(classes(T, 0, 1), x, classes(T, 1)),
    "last bag offset": lambda T, F, x: F.embedding_bag(classes(T, 0, 1), x, classes(T, 0, 3)),
    "weighted mean of bags": lambda T, F, x: F.embedding_bag(x.long(), x, per_sample_weights=x),
    "one_hot class": lambda T, F, x: F.one_hot((x * 6).long(), 3),
    "linear features": lambda T, F, x: F.linear(x, x.t()),
    "linear dtypes": lambda T, F, x: F.linear(x, x.double()),
    "normalized shape": lambda T, F, x: F.layer_norm(x, (2,)),
    "groups": lambda T, F, x: F.group_norm(x, 2),
    "one value per channel": lambda T, F, x: F.batch_norm(x[:1], None, None, training=True),
    "no running statistics": lambda T, F, x: F.batch_norm(x, None, None),
    "dropout probability": lambda T, F, x: F.dropout(x, 1.5),
    "odd gate": lambda T, F, x: F.glu(x),
    "slopes": lambda T, F, x: F.prelu(x, x[:, 0]),
    "hardtanh limits": lambda T, F, x: F.hardtanh(x, 1.0, 0.0),
    "integer gelu": lambda T, F, x: F.gelu(x.long()),
    "wide reflection": lambda T, F, x: F.pad(x, (3, 0), "reflect"),
    "wide wrap": lambda T, F, x: F.pad(x, (4, 0), "circular"),
    "odd padding": lambda T, F, x: F.pad(x, (1, 1, 1)),
    "padding value overflows": lambda T, F, x: F.pad(x.char(), (1, 0), value=300),
    "threshold overflows": lambda T, F, x: F.threshold(x.char(), 300, 0),
    "limit overflows": lambda T, F, x: F.hardtanh(x.char(), -200, 200),
    "average of bytes": lambda T, F, x: F.avg_pool2d(x[None].byte(), 2),
    "filter dtype": lambda T, F, x: F.conv1d(x, x[None].double()),
    "convolution bias dtype": lambda T, F, x: F.conv1d(x, x[None], x[0, :1].double()),
    "class weight dtype": lambda T, F, x: F.cross_entropy(x.half(), classes(T, 0, 1), x[0]),
    "deep crop": lambda T, F, x: F.pad(x, (-2, -2)),
    "size and factor": lambda T, F, x: F.interpolate(x[None], 2, 2.0),
    "empty resize": lambda T, F, x: F.interpolate(x[None], scale_factor=0.1),
    "mode and rank": lambda T, F, x: F.interpolate(x[None], 2, mode="bilinear"),
    "grid coordinates": lambda T, F, x: F.grid_sample(x[None, None], x[None, None], align_corners=True),
    "affine matrices": lambda T, F, x: F.affine_grid(x.t()[None], (1, 1, 2, 2), align_corners=True),
    "shuffled channels": lambda T, F, x: F.pixel_shuffle(x[..., None], 2),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_what_pytorch_raises(name):
    with warnings.catch_warnings(), pytest.raises(Exception) as expected:
        warnings.simplefilter("ignore")
        MISTAKES[name](torch, torch.nn.functional, torch.full((2, 3), 0.5))

    def mistake(x):
        return MISTAKES[name](pliant, functional, x)

    for function in (mistake, pliant.compile(mistake)):
        with pytest.raises(expected.type):
            function(pliant.full((2, 3), 0.5))


def test_a_compiled_loss_checks_every_call():
    loss, x = pliant.compile(functional.cross_entropy), pliant.zeros(2, 3)
    loss(x, pliant.tensor([0, 2]))
    with pytest.raises(IndexError, match="target 7 is out of bounds for 3 classes"):
        loss(x, pliant.tensor([0, 7]))
    with pytest.raises(ValueError, match="batch size 2, but the target has 3"):
        loss(x, pliant.tensor([0, 1, 1]))


def test_broadcasting_a_regression_target_warns():
    with pytest.warns(UserWarning, match=r"shape \(4,\) differs from the input's \(4, 1\)"):
        functional.mse_loss(pliant.zeros(4, 1), pliant.zeros(4))


@pytest.mark.filterwarnings("error")
def test_a_symbolic_size_of_one_does_not_warn():
    loss = pliant.compile(lambda x, y: functional.mse_loss(x.sum(1, keepdim=True), y))
    assert loss(pliant.ones(4, 2), pliant.zeros(4, 1)).item() == 4


def test_the_deprecated_flags_choose_the_reduction():
    x, y = pliant.ones(4), pliant.zeros(4)
    with pytest.warns(UserWarning, match="deprecated"):
        assert functional.l1_loss(x, y, size_average=False).item() == 4
        assert functional.l1_loss(x, y, reduce=False).shape == (4,)


def test_a_warning_names_the_line_of_the_user_through_a_layer():
    with pytest.warns(UserWarning) as caught:
        pliant.nn.Softmax()(pliant.ones(2))
        pliant.nn.Dropout2d()(pliant.ones(1, 2, 3))
        pliant.nn.L1Loss(size_average=False)
    assert [warning.filename for warning in caught] == [__file__] * 3
