"""Each layer takes PyTorch's weights, and then gives its outputs, gradients and buffers, eager and compiled."""

import inspect
import warnings
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

import pliant


class Case(NamedTuple):
    # An expression over `nn` and `T` that builds the layer.
    build: str
    # The arguments of a call, as an expression over `n` and the makers in `arguments`.
    call: str = "x(n, 4)"
    # Layers that only pass their settings to a function leave the compiled check to that function's tests.
    is_compiled: bool = False


def arguments(T, case, n):
    """The arguments of a call, and the leaves behind them."""
    rng, leaves = np.random.default_rng(n), []

    def leaf(tensor):
        leaves.append(tensor.requires_grad_())
        return tensor

    makers = {
        "x": lambda *shape: leaf(T.from_numpy(rng.normal(size=shape) * 2)),
        "p": lambda *shape: T.from_numpy(rng.uniform(0.1, 0.9, shape)),
        "i": lambda high, *shape: T.from_numpy(rng.integers(0, high, shape)),
        "sign": lambda *shape: T.from_numpy(rng.choice([-1.0, 1.0], shape)),
        "causal": lambda size: T.from_numpy(np.triu(np.ones((size, size), bool), 1)),
        "last": lambda rows, size: T.from_numpy((np.arange(size) == size - 1) & (np.arange(rows)[:, None] % 2 == 0)),
    }
    return eval(f"({case.call},)", {"T": T, "n": n, **makers}), leaves


def each(names, settings="", call="x(n, 4)", is_compiled=False):
    return [Case(f"nn.{name}({settings})", call, is_compiled) for name in names.split()]


def each_rank(names, settings, ranks=(1, 2, 3)):
    calls = {1: "x(2, 4, n + 4)", 2: "x(2, 4, 5, n + 4)", 3: "x(2, 4, 5, 6, n + 2)"}
    return [Case(f"nn.{name}{rank}d({settings})", calls[rank]) for name in names.split() for rank in ranks]


WEIGHT = "T.tensor([1.0, 2, 3, 4])"
SAMPLES = "_random_samples=T.full((2, 4, {}), 0.3)"
CASES = [
    *each("Identity ReLU ReLU6 SELU SiLU Mish Hardsigmoid Hardswish Sigmoid LogSigmoid Tanh Tanhshrink Softsign"),
    *each("ELU CELU Hardshrink Softshrink LeakyReLU Softplus", "0.7"),
    *each("Softmax Softmin LogSoftmax", "0"),
    *each("GELU GLU Hardtanh PReLU"),
    Case("nn.GELU('tanh')"),
    Case("nn.Threshold(0.2, -1.0)"),
    Case("nn.PReLU(4, 0.1)"),
    Case("nn.RReLU(0.1, 0.3).eval()"),
    Case("nn.Softmax2d()", "x(n, 3, 2, 2)"),
    *each("Dropout AlphaDropout FeatureAlphaDropout", "0.0"),
    *[case._replace(build=case.build + ".eval()") for case in each_rank("Dropout", "0.5")],
    Case("nn.Linear(4, 3)", is_compiled=True),
    Case("nn.Linear(4, 3, bias=False)"),
    Case("nn.Bilinear(4, 3, 2)", "x(n, 4), x(n, 3)"),
    Case("nn.Embedding(6, 3, padding_idx=-2)", "i(6, n, 5)", True),
    Case("nn.Embedding(6, 3, max_norm=1.0, scale_grad_by_freq=True)", "i(6, n, 5)"),
    Case("nn.EmbeddingBag(6, 3, mode='sum', padding_idx=1)", "i(6, n + 2), T.tensor([0, 2]), p(n + 2)"),
    Case("nn.EmbeddingBag.from_pretrained(T.eye(6), False, None, 2.0, False, 'sum')", "i(6, n, 3)"),
    *each("LayerNorm RMSNorm", "4, eps=0.01"),
    *each("LayerNorm RMSNorm", "[4], elementwise_affine=False"),
    Case("nn.LayerNorm(4, bias=False)"),
    Case("nn.GroupNorm(2, 4)", "x(n, 4, 3)"),
    Case("nn.LocalResponseNorm(3, 0.1)", "x(n, 4, 3)"),
    *each_rank("BatchNorm InstanceNorm", "4"),
    Case("nn.BatchNorm1d(4, momentum=None)", is_compiled=True),
    Case("nn.BatchNorm1d(4, bias=False).eval()"),
    Case("nn.BatchNorm1d(4, affine=False, track_running_stats=False).eval()"),
    Case("nn.InstanceNorm1d(4, affine=True, track_running_stats=True)", "x(4, n)", True),
    *each_rank("Conv", "4, 6, 3, stride=2, padding=1, groups=2"),
    *[Case(f"nn.Conv2d(4, 2, (2, 3), padding={padding}, padding_mode='{mode}', bias=False)", "x(4, 5, n + 2)")
      for padding, mode in [("'same'", "reflect"), ([1, 2], "circular"), ("'valid'", "replicate"), (2, "zeros")]],
    *each_rank("ConvTranspose", "4, 6, 3, 2, 1, 1, 2"),
    Case("nn.ConvTranspose1d(4, 2, 3, stride=2)", "x(1, 4, n), [2 * n + 2]"),
    *each_rank("MaxPool", "3, 2, 1, return_indices=True, ceil_mode=True"),
    *each_rank("MaxPool AvgPool AdaptiveMaxPool AdaptiveAvgPool", "2"),
    *each_rank("AvgPool", "3, 2, 1, True, False"),
    *each_rank("LPPool", "2, 3, 2"),
    *[case for rank in (2, 3) for case in each_rank("FractionalMaxPool", f"2, 3, {SAMPLES.format(rank)}", (rank,))],
    *[Case(f"nn.MaxUnpool{rank}d(2)", f"x(n, 2{', 1' * rank}), i(2, n, 2{', 1' * rank})") for rank in (1, 2, 3)],
    *each_rank("ZeroPad ReflectionPad ReplicationPad CircularPad", "2"),
    *each_rank("ConstantPad", "1, 2.5"),
    Case("nn.LayerNorm(range(3, 5))", "x(n, 3, 4)"),
    Case("nn.Flatten()", "x(n, 2, 3)"),
    Case("nn.Unflatten(1, (2, 2))"),
    Case("nn.Unfold(2, padding=1, stride=2)", "x(n, 2, 4, 5)"),
    Case("nn.Fold((3, 4), 2)", "x(n, 8, 6)"),
    *each("PixelShuffle PixelUnshuffle ChannelShuffle", "2", "x(n, 4, 2, 4)"),
    *each("Upsample UpsamplingNearest2d UpsamplingBilinear2d", "scale_factor=2", "x(n, 2, 2, 3)"),
    *each("CosineSimilarity PairwiseDistance L1Loss MSELoss SmoothL1Loss HuberLoss", "", "x(n, 4), x(n, 4)"),
    *each("L1Loss MSELoss", "size_average=False", "x(n, 4), x(n, 4)"),
    Case("nn.SmoothL1Loss(reduce=False, beta=0.3)", "x(n, 4), x(n, 4)"),
    Case("nn.HuberLoss('sum', 0.3)", "x(n, 4), x(n, 4)"),
    *each("SoftMarginLoss HingeEmbeddingLoss", "", "x(n, 4), sign(n, 4)"),
    *each("NLLLoss CrossEntropyLoss", f"{WEIGHT}, ignore_index=1", "x(n + 4, 4), i(4, n + 4)"),
    Case("nn.CrossEntropyLoss(label_smoothing=0.1)", "x(n, 4), p(n, 4)"),
    Case("nn.LinearCrossEntropyLoss(4, 3, bias=True)", "x(n, 4), i(3, n)"),
    Case("nn.LinearCrossEntropyLoss(4, 3, out_features=(2,))", "x(n, 4), i(3, n, 2)"),
    Case(f"nn.BCELoss({WEIGHT})", "x(n, 4).sigmoid(), p(n, 4)"),
    Case(f"nn.BCEWithLogitsLoss(pos_weight={WEIGHT})", "x(n, 4), p(n, 4)", True),
    *each("MultiLabelSoftMarginLoss PoissonNLLLoss KLDivLoss", "reduction='sum'", "x(n, 4), p(n, 4)"),
    Case("nn.GaussianNLLLoss(full=True)", "x(n, 4), x(n, 4), p(n, 4)"),
    Case("nn.MultiLabelMarginLoss()", "x(n, 4), T.tensor([[2, 0, -1, 1]] * n)"),
    Case(f"nn.MultiMarginLoss(2, 0.5, {WEIGHT})", "x(n, 4), i(4, n)"),
    Case("nn.CosineEmbeddingLoss(0.1)", "x(n, 4), x(n, 4), sign(n)"),
    Case("nn.MarginRankingLoss(0.1)", "x(n), x(n), sign(n)"),
    *each("TripletMarginLoss TripletMarginWithDistanceLoss", "margin=2.0, swap=True", "x(n, 4), x(n, 4), x(n, 4)"),
    Case("nn.TripletMarginWithDistanceLoss(distance_function=nn.CosineSimilarity())", "x(n, 4), x(n, 4), x(n, 4)"),
    Case("nn.Sequential(nn.Linear(4, 2), nn.Tanh())"),
    Case("nn.MultiheadAttention(4, 2)", "*[x(n, 2, 4)] * 3", True),
    Case("nn.MultiheadAttention(4, 2, bias=False, batch_first=True)", "x(2, 3, 4), *[x(2, n, 4)] * 2, last(2, n)"),
    Case("nn.MultiheadAttention(4, 2, 0, True, True, True, 3, 5)", "x(2, 4), x(n, 3), x(n, 5), None, 1, None, False"),
    Case("nn.TransformerEncoderLayer(4, 2, 8, 0.0, 'gelu', norm_first=True)", "x(n, 4), causal(n), None, True", True),
    Case("nn.TransformerDecoderLayer(4, 2, 8, 0.0, bias=False)", "x(n, 2, 4), x(3, 2, 4), causal(n)"),
    Case("nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0), 2)", "x(n, 2, 4), None, last(2, n)"),
    Case("nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8, 0.0), 2)", "x(n, 4), x(3, 4)"),
    Case(
        "nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True)",
        "x(2, 3, 4), x(2, n, 4), None, causal(n), None, last(2, 3), last(2, n), last(2, 3)",
    ),
    *each("RNN GRU LSTM", "4, 3", "x(n, n - 1, 4)", True),
    *each("RNN GRU LSTM", "4, 3, 2, bias=False", "x(n, 4)"),
    Case("nn.RNN(4, 3, 2, 'relu', True, True, 0.5, True).eval()", "x(2, n, 4), x(4, 2, 3)"),
    Case("nn.GRU(4, 3, 2, bidirectional=True)", "x(n, 4), x(4, 3)"),
    Case("nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True, proj_size=2)", "x(2, n, 4), (x(4, 2, 2), x(4, 2, 3))"),
    Case("nn.LSTM(4, 3, batch_first=True, bidirectional=True)", "x(2, n, 4), (x(2, 2, 3), x(2, 2, 3))", True),
    *each("RNNCell GRUCell LSTMCell", "4, 3"),
    Case("nn.RNNCell(4, 3, False, 'relu')", "x(4), x(3)"),
    Case("nn.LSTMCell(4, 3)", "x(n, 4), (x(n, 3), x(n, 3))"),
    Case("nn.CTCLoss(1, 'sum')", "x(n + 3, 2, 4).log_softmax(2), T.tensor([[2, 3], [0, 0]]), (n + 3, 4), (2, 2)"),
]  # fmt: skip


def built(T, case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return eval(case.build, {"T": T, "nn": T.nn}).double()


def tensors_in(value: Any):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if hasattr(value, "requires_grad") else []


def observed(T, layer, args, leaves):
    """The outputs, the gradients of inputs and parameters, and the state afterwards."""
    outputs = tensors_in(layer(*args))
    leaves = [tensor for tensor in (*leaves, *layer.parameters()) if tensor.requires_grad]
    grads = T.autograd.grad(sum(output.sin().sum() for output in outputs if output.requires_grad), leaves)
    return [tensor.detach().numpy() for tensor in (*outputs, *grads, *layer.state_dict().values())]


def check(case, wrap):
    torch.manual_seed(0)
    theirs, ours = built(torch, case), built(pliant, case)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(torch.randn_like(parameter) / 4)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: pliant.tensor(value.numpy()) for key, value in theirs.state_dict().items()})
    ours = wrap(ours)
    for n in (3, 5):
        expected = observed(torch, theirs, *arguments(torch, case, n))
        for got, wanted in zip(observed(pliant, ours, *arguments(pliant, case, n)), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-7, atol=1e-7, strict=True)
    return ours


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.build)
def test_layer_matches_pytorch(case):
    assert repr(check(case, lambda layer: layer)).startswith(case.build[3:].split("(")[0].split(".")[0])


@pytest.mark.parametrize("case", [case for case in CASES if case.is_compiled], ids=lambda case: case.build)
def test_compiled_layer_matches_pytorch_with_one_compile(case):
    assert check(case, pliant.compile).compile_count == 1


LAYERS = [
    name for name, value in vars(pliant.nn).items() if isinstance(value, type) and issubclass(value, pliant.nn.Module)
]
# PyTorch has nothing to compare it with. `test_quantization.py` tests it.
LAYERS.remove("QuantizedLinear")


def test_every_layer_has_a_case():
    untested = {name for name in LAYERS if not any(f"nn.{name}(" in case.build for case in CASES)}
    # Those that are lazy, and the adaptive softmax, are in `test_parametrizations.py`.
    assert {name for name in untested if not name.startswith(("Lazy", "AdaptiveLog"))} == {
        "SyncBatchNorm",
        "DataParallel",
        "Module",
        "ModuleDict",
        "ModuleList",
        "ParameterDict",
        "ParameterList",
        "RNNBase",
        "RNNCellBase",
    }


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, getattr(each.default, "__name__", each.default)) for each in parameters]


def test_methods_are_pytorchs_and_have_its_signatures():
    different = set()
    for name in set(LAYERS) - {"DataParallel"}:
        for method, ours in inspect.getmembers(getattr(pliant.nn, name), inspect.isroutine):
            if method == "__init__" or not method.startswith("_"):
                theirs = signature(getattr(getattr(torch.nn, name), method))
                is_open_ended = any(kind is inspect.Parameter.VAR_POSITIONAL for _, kind, _ in theirs)
                if not is_open_ended and signature(ours) != theirs:
                    different.add(f"{name}.{method}")
    # PyTorch's has two more spellings of its bounds, which it has deprecated.
    assert different == {"Hardtanh.__init__"}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_layers_have_pytorchs_settings_and_bases():
    lacking = set()
    for case in CASES:
        ours, theirs = built(pliant, case), built(torch, case)
        for name, value in vars(theirs).items():
            if not hasattr(ours, name):
                lacking.add(name)
            elif isinstance(value, int | float | str | tuple | None):
                assert getattr(ours, name) == value, (case.build, name)
        for base in LAYERS:
            assert isinstance(ours, getattr(pliant.nn, base)) == isinstance(theirs, getattr(torch.nn, base)), case.build
    assert {name for name in lacking if name[0] != "_"} == {"name", "activation_relu_or_gelu", "use_nested_tensor"}


@pytest.mark.parametrize(
    "build",
    [
        "nn.Linear(30, 400)",
        "nn.Bilinear(9, 4, 400)",
        "nn.Embedding(100, 40, padding_idx=3)",
        "nn.Conv2d(6, 400, 3, groups=2)",
        "nn.ConvTranspose1d(6, 400, 3)",
        "nn.BatchNorm1d(3)",
        "nn.PReLU()",
        "nn.LSTM(9, 100, proj_size=20)",
        "nn.GRUCell(9, 130)",
        "nn.MultiheadAttention(400, 2, add_bias_kv=True, kdim=9)",
        "nn.Transformer(400, 2, 1, 0, 400)",
    ],
)
def test_first_values_have_pytorchs_distribution(build):
    torch.manual_seed(0)
    pliant.manual_seed(0)
    theirs, ours = (built(T, Case(build)).state_dict() for T in (torch, pliant))
    for key, value in theirs.items():
        levels = [0.1, 0.3, 0.5, 0.7, 0.9]
        expected, got = (np.quantile(tensor.numpy(), levels) for tensor in (value, ours[key]))
        np.testing.assert_allclose(got, expected, atol=6 * np.ptp(expected) / value.numel() ** 0.5, err_msg=key)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("nn.Dropout(1.5)", ValueError, "between 0 and 1"),
        ("nn.Sigmoid(inplace=True)", TypeError, "inplace"),
        ("nn.MSELoss()(T.ones(2), T.ones(2), T.ones(1))", TypeError, "positional"),
        ("nn.Conv2d(3, 4, 1, groups=2)", ValueError, "divide both"),
        ("nn.Conv2d(3, 4, 3, 2, 'same')", ValueError, "stride of 1"),
        ("nn.ConvTranspose1d(1, 1, 3, 2)(T.ones(1, 1, 4), [12])", ValueError, "from 9 to 10"),
        ("nn.Embedding(3, 2, padding_idx=3)", AssertionError, "outside a table"),
        ("nn.BatchNorm2d(3)(T.ones(2, 3))", ValueError, "must have 4 dimensions"),
        ("nn.MultiheadAttention(5, 2)", AssertionError, "must divide"),
        ("nn.GRU(4, 3, proj_size=2)", ValueError, "LSTM only"),
        ("nn.LSTM(4, 3)(T.ones(2, 2, 5))", RuntimeError, "input_size, 4, but is 5"),
        ("nn.LSTM(4, 3)(T.ones(2, 2, 4), T.ones(1, 2, 3))", TypeError, "pair"),
        ("nn.GRU(4, 3)(T.ones(2, 2, 4), T.ones(1, 1, 3))", RuntimeError, r"expected \(1, 2, 3\)"),
    ],
)
def test_bad_arguments_are_explained(source, error, message):
    with pytest.raises(error, match=message):
        eval(source, {"T": pliant, "nn": pliant.nn})


def test_compiled_recurrent_layer_serves_lengths_zero_and_one():
    layer = pliant.nn.GRU(2, 3, bidirectional=True).requires_grad_(False)
    compiled = pliant.compile(layer)
    for length in (4, 1, 0):
        sequence, first = pliant.randn(length, 2, 2), pliant.randn(2, 2, 3)
        pliant.testing.assert_close(compiled(sequence, first), layer(sequence, first))
    assert compiled(sequence, first)[1].tolist() == first.tolist()
    assert compiled.compile_count == 1


def test_a_cell_base_has_one_block_of_rows_for_each_chunk():
    shapes = [[tuple(weight.shape) for weight in T.nn.RNNCellBase(3, 2, True, 5).parameters()] for T in (pliant, torch)]
    assert shapes[0] == shapes[1]


def test_choosing_an_attention_kernel_changes_nothing():
    from pliant.nn.attention import SDPBackend, sdpa_kernel

    def hinted(x):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], set_priority=True):
            return pliant.nn.functional.scaled_dot_product_attention(x, x, x)

    x = pliant.randn(2, 3, 4)
    pliant.testing.assert_close(pliant.compile(hinted)(x), pliant.nn.functional.scaled_dot_product_attention(x, x, x))
    assert list(SDPBackend.__members__) == list(torch.nn.attention.SDPBackend.__members__)
    with pytest.raises(AssertionError, match="expected an SDPBackend"), sdpa_kernel("flash"):
        pass
