"""Functions of PyTorch's tensors and its own modules, compiled, against the same code uncompiled."""

import copy
import gc
import pickle
import threading
import weakref

import pytest

import pliant

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def seeded_and_compiled(request):
    torch.manual_seed(0)
    before = pliant.stats().eager_calls
    yield
    may_run_as_python = request.node.get_closest_marker("filterwarnings") is not None
    assert (pliant.stats().eager_calls > before) == may_run_as_python


def same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)


def gradients(output, inputs, **options):
    return torch.autograd.grad(output.sin().sum(), list(inputs), **options)


def test_a_function_compiles_once_and_pytorch_computes_nothing():
    def function(x, keep):
        return F.gelu(x[keep]).softmax(-1) + torch.arange(x.shape[1], dtype=torch.float32, device=x.device)

    fast = pliant.compile(function)
    for rows, width in ((5, 3), (1, 1), (0, 4), (9, 7)):
        x, keep = torch.randn(rows, width), torch.rand(rows) > 0.4
        same(fast(x, keep), function(x, keep))
    with torch.profiler.profile() as profile:
        fast(x, keep)
    assert not {"aten::gelu", "aten::softmax", "aten::add", "aten::index"} & {event.name for event in profile.events()}
    assert fast.compile_count == 1


def test_constants_and_results_are_pytorchs():
    names = {torch.float32: "single", torch.float64: "double"}

    def function(x):
        kinds = isinstance(x, torch.Tensor), isinstance(x, nn.Parameter), x.dtype in frozenset(names), x.type()
        return x.shape, x.dtype, x.device, names[x.dtype], f"{x.dtype}", kinds, x.tolist(), list(x), x

    fast = pliant.compile(function)
    for x in (torch.randn(3), torch.randn(2).double()):
        got, wanted = fast(x), function(x)
        assert list(map(type, got)) == list(map(type, wanted))
        assert repr(got) == repr(wanted)
        assert got[-1] is x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int32, torch.bool, torch.complex64])
def test_dtypes_and_layouts(dtype):
    fast, x = pliant.compile(lambda x: (x * x).flip(0)), (torch.randn(4, 6) * 3).to(dtype)
    for view in (x, x.T, x[1:, ::2], x[:1].expand(3, 6)):
        same(fast(view), (view * view).flip(0))


def test_writes_reach_the_arguments_and_outdate_saved_tensors():
    x, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    product = weight * x
    assert pliant.compile(lambda x: x.add_(1))(x) is x
    assert x.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
    assert x.resize_(100).shape == (100,)


def test_only_a_write_to_what_the_derivative_reads_is_an_error():
    fast, x = pliant.compile(lambda x: (x.exp(), (x * x).sum())), torch.ones(3, requires_grad=True)
    _, total = fast(x)
    total /= 2
    total.backward()
    assert x.grad.tolist() == [1, 1, 1]
    power, total = fast(x)
    power += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        power.sum().backward()
    _, total = fast(x)
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_results_that_are_views_stay_views():
    def function(x, y):
        doubled = x * 2
        return doubled, doubled[1:].T, y[0], doubled.detach()

    outcomes = []
    for each in (function, pliant.compile(function)):
        x = torch.arange(6.0).reshape(3, 2).requires_grad_()
        y = x + 1
        whole, part, row, detached = each(x, y)
        part.mul_(3)
        row.mul_(5)
        assert not detached.requires_grad
        outcomes.append((whole, y, detached, gradients(whole + y, [x])))
    same(*outcomes)


def test_second_derivatives_and_repeated_passes():
    def function(x, weight):
        return (x @ weight).tanh()

    fast, inputs = pliant.compile(function), [torch.randn(3, 3).double().requires_grad_() for _ in range(2)]
    assert torch.autograd.gradgradcheck(fast, inputs)
    output = fast(*inputs)
    same(gradients(output, inputs, retain_graph=True), gradients(output, inputs))
    with pytest.raises(RuntimeError, match="second time"):
        gradients(output, inputs)


def test_an_unused_parameter_gets_no_gradient_and_a_frozen_one_is_seen():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    fast = pliant.compile(lambda x: model[0](x) + model[1].bias.detach().sum())
    model[0].bias.requires_grad_(False)
    fast(torch.ones(1, 3)).sum().backward()
    assert [each.grad is None for each in model.parameters()] == [False, True, True, True]
    model[0].bias.requires_grad_(True)
    fast(torch.ones(1, 3)).sum().backward()
    assert model[0].bias.grad.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
def test_a_sparse_embedding_gets_a_sparse_gradient():
    table, ids = nn.Embedding(9, 2, sparse=True), torch.tensor([4, 1, 4])
    (got,), (wanted,) = (gradients(each(ids), [table.weight]) for each in (pliant.compile(table), table))
    assert got.is_sparse
    same(got.to_dense(), wanted.to_dense())


MODULES = {
    "convolution": (lambda: nn.Sequential(nn.Conv1d(4, 3, 2), nn.BatchNorm1d(3), nn.ReLU(True), nn.MaxPool1d(2))),
    "encoder": (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, 0, batch_first=True), 1)),
    "lstm": (lambda: nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True)),
    "gru": (lambda: nn.GRU(6, 3, bias=False)),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 2))),
}


@pytest.mark.parametrize("name", MODULES)
def test_pytorchs_own_modules_train(name):
    model = MODULES[name]()
    fast = pliant.compile(copy.deepcopy(model))
    for rows in (2, 5):
        x, outcomes = torch.randn(rows, 4, 6), []
        for each in (fast, model):
            output = each(x)
            output = output[0] if isinstance(output, tuple) else output
            outcomes.append((output, gradients(output, each.parameters()), dict(each.state_dict())))
        same(*outcomes)
    assert fast.compile_count == 1


def test_changes_to_a_module_are_seen():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)), torch.randn(2, 3)
    fast, layer = pliant.compile(model), model[0]
    changes = [
        (lambda: None, 1),
        (lambda: layer.weight.data.mul_(-2), 1),
        (lambda: layer.weight.detach().numpy().__imul__(3), 1),
        (lambda: setattr(layer.weight, "data", torch.randn(3, 3)), 1),
        (lambda: (model.share_memory(), layer.bias.data.add_(1)), 1),
        (lambda: setattr(layer, "weight", nn.Parameter(torch.randn(3, 3))), 2),
        (lambda: setattr(layer, "weight", nn.Parameter(torch.randn(3, 3))), 2),
        (lambda: setattr(model[1], "eps", 1.0), 3),
        (lambda: layer.register_forward_hook(lambda module, inputs, output: output.sin()), 4),
        (lambda: fast.append(nn.Tanh()), 5),
    ]
    for change, compiles in changes:
        with torch.no_grad():
            change()
            same(fast(x), model(x))
        assert fast.compile_count == compiles


def test_a_compiled_module_is_a_module():
    model, x = nn.Linear(3, 2), torch.randn(2, 3)
    fast = pliant.compile(model)
    assert isinstance(fast, nn.Linear)
    assert fast.weight is model.weight
    for duplicate in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        same(duplicate.forward(x), model(x))
        assert duplicate.compile_count == 1
        assert duplicate.weight is not model.weight


def test_memory_at_an_odd_address():
    buffer = bytearray(33)
    x, weight = (torch.frombuffer(each, dtype=torch.float32, offset=1) for each in (buffer, bytearray(33)))
    parameter, fast = nn.Parameter(weight), pliant.compile(torch.add)
    for value in (1.0, 2.0):
        x.fill_(value), weight.fill_(10 * value)
        assert fast(x, parameter).tolist() == [11 * value] * 8


def test_arguments_are_not_kept_alive():
    fast, x = pliant.compile(torch.sin), torch.ones(3)
    fast(torch.ones(2)), fast(x)
    memory = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert memory() is None


def test_modes():
    @torch.no_grad()
    def frozen(x):
        return x * 2

    def function(x):
        with torch.autocast("cpu", enabled=False):
            exact = x @ x
        return x @ x, exact, frozen(x)

    fast, x = pliant.compile(function), torch.ones(2, 2, requires_grad=True)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        with mode():
            got, wanted = fast(x), function(x)
        same(got, wanted)
        assert [each.requires_grad for each in got] == [each.requires_grad for each in wanted]
    assert pliant.is_grad_enabled()


def test_pytorchs_seed_decides_the_random_numbers():
    fast, x, own = pliant.compile(nn.Dropout(0.5)), torch.ones(200), pliant.get_rng_state()
    draws = []
    for _ in range(2):
        torch.manual_seed(3)
        draws.append([fast(x).tolist(), fast(x).tolist()])
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]
    assert 60 < draws[0][0].count(0) < 140
    assert pliant.get_rng_state().equal(own)


def test_threads_share_weights_but_not_gradients():
    model, found = nn.Linear(3, 1), {}
    fast = pliant.compile(model)

    def work(scale):
        found[scale] = {
            torch.autograd.grad(fast(torch.full((3,), scale)), model.weight)[0].sum().item() for _ in range(50)
        }

    threads = [threading.Thread(target=work, args=(scale,)) for scale in (1.0, 2.0)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert found == {1.0: {3.0}, 2.0: {6.0}}


def test_a_missing_op_is_named_with_its_line():
    def function(x):
        return torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255)

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(NotImplementedError, match=rf"torch.fake_quantize_per_tensor_affine.*programs.py:{line}"):
        pliant.compile(function)(torch.ones(2))
    with pytest.raises(NotImplementedError, match=r"torch\.Tensor\.q_scale"):
        pliant.compile(lambda x: x.q_scale())(torch.ones(2))


def test_errors_are_pytorchs():
    fast = pliant.compile(nn.Embedding(3, 2))
    fast(torch.tensor([1]))
    with pytest.raises(IndexError):
        fast(torch.tensor([3]))


class Reversing(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, grad):
        return -grad


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result + result if function is torch.sin else result


def with_a_hook(x):
    y = x.sin()
    y.register_hook(lambda grad: grad * 3)
    return y


def with_a_backward_pass(x):
    return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Reversing.apply(x).sin(),
        lambda x: torch.sin(x.as_subclass(Doubling)).as_subclass(torch.Tensor),
        with_a_hook,
        with_a_backward_pass,
        lambda x: torch.zeros(3).add_(x) * float(x.detach().numpy().sum()),
    ],
)
@pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
def test_what_only_pytorch_can_do_is_left_to_it(function):
    x = torch.randn(3, requires_grad=True)
    got, wanted = pliant.compile(function)(x), function(x)
    same((got, gradients(got, [x])), (wanted, gradients(wanted, [x])))


@pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
def test_transforms_and_other_tensors_run_as_python():
    fast, x = pliant.compile(lambda x: torch.sin(x)), torch.randn(3)
    fast(x)
    same(torch.func.jvp(fast, (x,), (torch.ones(3),))[1], x.cos())
    same(torch.vmap(fast)(x), x.sin())
    same(fast(x.to_sparse()).to_dense(), x.sin())
    same(fast(x.as_subclass(Doubling)).as_subclass(torch.Tensor), 2 * x.sin())
    assert fast(x.to("meta")).is_meta
    assert type(fast(x)) is torch.Tensor


@pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
def test_a_whole_training_step():
    def trained(wrap):
        torch.manual_seed(0)
        model = nn.Linear(3, 1)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        for rows in (2, 3, 4):
            step(torch.randn(rows, 3))
        return model.state_dict()

    same(trained(pliant.compile), trained(lambda step: step))


def test_the_backend_of_torch_compile():
    model, compiles = nn.Sequential(nn.Linear(3, 4), nn.GELU()), pliant.stats().compiles
    fast = torch.compile(model, backend="pliant", dynamic=True)
    for rows in (2, 7):
        x = torch.randn(rows, 3)
        same(*((output, gradients(output, model.parameters())) for output in (fast(x), model(x))))
    assert pliant.stats().compiles == compiles + 1


def test_an_associative_scan_is_one_loop():
    from torch._higher_order_ops.associative_scan import associative_scan

    def scanned(decay, x):
        return associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (decay, x), 1, combine_mode="generic")[
            1
        ]

    fast = pliant.compile(scanned)
    for length in (4, 1, 7):
        decay, x = torch.rand(2, length), torch.randn(2, length, requires_grad=True)
        states = [x[:, 0]]
        for position in range(1, length):
            states.append(states[-1] * decay[:, position] + x[:, position])
        same(*((each, gradients(each, [x])) for each in (fast(decay, x), torch.stack(states, 1))))
    assert fast.compile_count == 1


def test_a_view_of_an_argument_is_the_only_result():
    x = torch.arange(6.0).reshape(2, 3).requires_grad_()
    got = pliant.compile(lambda x: x.T[1:])(x)
    same((got, gradients(got, [x])), (x.T[1:], gradients(x.T[1:], [x])))


def test_a_view_of_another_dtype_has_its_gradient():
    z = torch.randn(3, dtype=torch.complex64, requires_grad=True)
    got = pliant.compile(lambda z: (z.real, z.imag))(z)
    same((got, gradients(got[0] * got[1], [z])), ((z.real, z.imag), gradients(z.real * z.imag, [z])))


def test_gradients_that_are_turned_on_inside():
    weight = torch.ones(2, requires_grad=True)
    fast = pliant.compile(torch.enable_grad()(lambda: (weight * weight).sum()))
    for value in (2, 3):
        with torch.no_grad():
            weight += 1
            total = fast()
        assert torch.autograd.grad(total, weight)[0].tolist() == [2 * value] * 2


def test_einops_and_text():
    einops, layer = pytest.importorskip("einops"), nn.Linear(2, 3)

    def function(x):
        return einops.rearrange(x, "b (h d) -> h b d", h=2), f"{x.shape} {layer.weight.shape} {x.device}"

    fast = pliant.compile(function)
    for x in (torch.randn(3, 4), torch.randn(2, 6)):
        (got, text), (wanted, expected) = fast(x), function(x)
        same(got, wanted)
        assert text == expected


def test_a_function_that_only_makes_tensors():
    fast = pliant.compile(lambda count: torch.arange(count) * 2)
    for count in (3, 5):
        same(fast(count), torch.arange(count) * 2)
    assert fast.compile_count == 1


@pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
def test_a_result_keeps_a_history_of_its_own_over_the_memory_of_an_argument():
    def shifted(x, shift):
        y = x.detach()
        y += shift
        return y

    x, shift = (torch.ones(2, requires_grad=True) for _ in range(2))
    pliant.compile(shifted)(x.clone(), shift).sum().backward()
    assert x.grad is None and shift.grad.tolist() == [1, 1]
