"""Devices, modes, older names and other everyday glue."""

import copy
import importlib
import pickle

import numpy as np
import pytest
import torch

import pliant
from pliant._aliases import ALIASES

IDIOMS = [
    "T.FloatTensor([1, 2])",
    "T.LongTensor(np.array([[1.0, 2.0]]))",
    "T.IntTensor([[1], [2]])",
    "T.ByteTensor(2, 3).fill_(1)",
    "T.BoolTensor(x.size()).fill_(0)",
    "T.DoubleTensor()",
    "T.LongTensor(range(3))",
    "T.FloatTensor(x)",
    "T.LongTensor(np.arange(3, dtype=np.uint16))",
    "x.clone().resize_(2, 2)",
    "x.clone().resize_(3, 3)[:2]",
    "x.new().resize_as_(x).zero_()",
    "T.cosine_similarity(x, x.flip(0))",
    "T.where((x > 2).byte() * 3, x, -x)",
    "x.clone().add_(-0.5, x)",
    "T.sub(x, 2, x.flip(0))",
    "x.clone().addcmul_(0.5, x, x).addcdiv_(2, x, x + 1)",
    "T.Tensor(2, 3).zero_()",
    "x.long().new(2).zero_()",
    "x.new([1, 2])",
    "x.type(T.LongTensor)",
    "x.long().type(x.type())",
    "T.tensor([isinstance(x, T.FloatTensor), isinstance(x, T.LongTensor), isinstance(x, T.autograd.Variable)])",
    "T.tensor([x.is_cuda, x.is_sparse, x.get_device(), x.device == T.device('cpu'), T.is_tensor(x)])",
    "T.autograd.Variable(x, requires_grad=True)",
    "x.to(T.device('cpu'), T.float64)",
    "x[np.array([1, 0]), np.array([2, 2])]",
    "T.zeros(T.tensor(2), x.argmax())",
    "x[:, : T.tensor(2)]",
    "T.as_tensor(np.asarray(x))",
    "T.nn.DataParallel(T.nn.ReLU())(x)",
    "T.tensor(T.nn.modules.utils._pair(3))",
    "T.nn.init.constant(T.nn.modules.conv._ConvNd(2, 4, (3,), (1,), (0,), (1,), 1, (0,), 2, 0, 'zeros').weight, 1)",
    "T.distributions.Categorical(x + 1).log_prob(T.tensor([[0], [2]]))",
    "T.distributions.Categorical(x).logits",
    "T.distributions.Categorical(logits=x.log()).entropy()",
    "T.distributions.Categorical(logits=x).probs",
    "T.distributions.Categorical(T.eye(3)).sample((2, 4))",
    "T.distributions.Categorical(T.eye(3)[1]).sample()",
]


@pytest.mark.filterwarnings("ignore:This overload", "ignore:where received a uint8", "ignore::FutureWarning")
@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_means_what_it_does_in_pytorch(idiom):
    found, expected = (eval(idiom, {"T": T, "np": np, "x": T.arange(6.0).view(2, 3)}) for T in (pliant, torch))
    torch.testing.assert_close(torch.from_dlpack(found.detach()), expected.detach())
    assert found.requires_grad == expected.requires_grad


@pytest.mark.parametrize("path", ALIASES)
def test_pytorchs_module_paths_can_be_imported_and_reached(path):
    importlib.import_module(f"torch.{path}")
    assert eval(f"pliant.{path}") is importlib.import_module(f"pliant.{path}")


@pytest.mark.parametrize(
    "request_for_gpu",
    [
        lambda: pliant.ones(1).cuda(),
        lambda: pliant.ones(1).to("cuda:0"),
        lambda: pliant.ones(1, device=pliant.device("mps")),
        lambda: pliant.nn.Linear(1, 1).cuda(),
        lambda: pliant.cuda.set_device(0),
        lambda: pliant.cuda.FloatTensor([1]),
        lambda: pliant.set_default_device("cuda"),
    ],
)
def test_asking_for_a_gpu_raises(request_for_gpu):
    assert not pliant.cuda.is_available() and not pliant.accelerator.is_available()
    with pytest.raises(RuntimeError, match="CPU only"):
        request_for_gpu()


def test_mixed_precision_for_a_gpu_is_off():
    x = pliant.ones(2, 2)
    assert pliant.autocast("cpu", enabled=False)(pliant.matmul)(x, x).dtype is pliant.float32
    with pytest.warns(UserWarning, match="disabled"), pliant.cuda.amp.autocast():
        assert (x @ x).dtype is pliant.float32
    with pytest.warns(UserWarning, match="disabled"):
        assert pliant.cuda.amp.GradScaler(enabled=True).scale(x) is x


def test_compiled_code_sees_writes_through_data():
    layer, x = pliant.nn.Linear(2, 1, bias=False), pliant.ones(2)
    compiled = pliant.compile(layer, mode="reduce-overhead", fullgraph=True)
    layer.weight.data.fill_(1)
    assert compiled(x).item() == 2
    layer.weight.data[0, 1] = 4
    assert compiled(x).item() == 5
    layer.weight.data = pliant.tensor([[3.0, 3.0]])
    assert compiled(x).item() == 6
    layer.weight.data -= 1
    assert compiled(x).item() == 4
    assert compiled._orig_mod is layer


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copied_module_keeps_its_ties_and_shares_nothing(duplicate):
    model = pliant.nn.Sequential(pliant.nn.Linear(2, 2), pliant.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    copied = duplicate(model)
    assert pliant.equal(copied(pliant.ones(2)), model(pliant.ones(2)))
    assert copied[1].weight is copied[0].weight
    assert copied[0].weight.data_ptr() != model[0].weight.data_ptr()


def test_categorical_draws_in_proportion_and_compiles_once():
    draw = pliant.compile(lambda weights: pliant.distributions.Categorical(weights).sample((4000,)))
    pliant.manual_seed(0)
    for weights in (pliant.tensor([1.0, 0.0, 3.0]), pliant.ones(4)):
        shares = draw(weights).bincount() / 4000
        assert shares.tolist() == pytest.approx((weights / 4).tolist(), abs=0.03)
    assert draw.compile_count == 1
    with pytest.raises(ValueError, match="non-negative"):
        draw(pliant.tensor([2.0, -1.0]))
    with pytest.raises(ValueError, match=r"value must be an integer from 0 to 2, but one is 3"):
        pliant.distributions.Categorical(pliant.ones(3)).log_prob(pliant.tensor(3))


def test_the_default_tensor_type_sets_the_default_dtype():
    try:
        pliant.set_default_tensor_type("torch.DoubleTensor")
        assert pliant.Tensor(1).dtype is pliant.float64
    finally:
        pliant.set_default_tensor_type(pliant.FloatTensor)
    assert pliant.get_default_dtype() is pliant.float32


def test_compiled_code_sees_a_write_to_a_numpy_argument():
    total, array = pliant.compile(lambda array: pliant.LongTensor(array * 2).sum()), np.ones(3, np.int32)
    assert total(array).item() == 6
    array[0] = 5
    assert total(array).item() == 14


class Annotated(pliant.nn.Module):
    scale: pliant.jit.Final[int] = 2

    @pliant.jit.export
    def doubled(self, x):
        return pliant.jit.annotate(pliant.Tensor, x * self.scale)

    @pliant.jit.ignore
    def forward(self, x):
        return x if pliant.jit.is_scripting() or pliant.jit.is_tracing() else self.doubled(x)


def test_torchscripts_annotations_change_nothing():
    scripted, x = pliant.jit.script(Annotated()), pliant.ones(1)
    assert scripted(x).item() == scripted.doubled(x).item() == 2
