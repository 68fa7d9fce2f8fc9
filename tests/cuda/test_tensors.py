"""Tensors on the GPU: where results are, what may be mixed, views, writes, and the ways in and out."""

import copy
import gc
import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pliant
from pliant import nn
from pliant.nn import functional as F
from pliant.testing import assert_close, simulated_gpu


def test_the_gpu_is_off_unless_it_is_asked_for():
    script = """if True:
        import pliant
        assert not pliant.cuda.is_available() and pliant.cuda.device_count() == 0
        try:
            pliant.ones(1).cuda()
        except RuntimeError as error:
            assert "PLIANT_CUDA=1" in str(error)
        else:
            raise AssertionError
        with pliant.testing.simulated_gpu():
            assert pliant.cuda.is_available()
        assert not pliant.cuda.is_available()
    """
    environment = {name: value for name, value in os.environ.items() if name != "PLIANT_CUDA"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


@pytest.mark.parametrize("jit", [lambda f: f, pliant.compile], ids=["eager", "compiled"])
def test_each_result_is_on_its_device(jit):
    def devices(x):
        with pliant.device("cuda"):
            made = [pliant.zeros(()), pliant.arange(300), pliant.tensor([1.0]), pliant.randn(3), x.cpu().flip(0).cuda()]
            stayed = [pliant.zeros(2, device="cpu"), x.cpu().tril(), pliant.ones_like(x.cpu()), x.new_ones(2).cpu()]
        made += [x.tril(), x.new_zeros(2), x * pliant.tensor(2.0), x[pliant.tensor([0])], x[:0].sum(), F.dropout(x)]
        stayed += [pliant.ones(2) * x.sum().item(), pliant.zeros_like(x, device="cpu"), pliant.ones(2, 2).copy_(x)]
        made.append(pliant.zeros(2, device="cuda").copy_(pliant.ones(2)))
        return made, stayed, [each.is_cuda for each in made + stayed]

    made, stayed, seen_inside = jit(devices)(pliant.ones(2, 2, device="cuda"))
    assert [str(x.device) for x in made + stayed] == ["cuda:0"] * len(made) + ["cpu"] * len(stayed)
    assert seen_inside == [x.is_cuda for x in made + stayed]


@pytest.mark.parametrize("jit", [lambda f: f, pliant.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "mix",
    [
        lambda x, y: x + y,
        lambda x, y: y @ x,
        lambda x, y: y[x > 0],
        lambda x, y: y.__setitem__(x.long(), 0.0),
        lambda x, y: pliant.cat([x, y]),
        lambda x, y: x.clone().mul_(y),
        lambda x, y: F.mse_loss(x, y),
        lambda x, y: F.embedding(x.long(), y),
        lambda x, y, layer=nn.Linear(2, 2): layer(x),  # noqa: B008
    ],
)
def test_mixing_devices_raises(mix, jit):
    with pytest.raises(RuntimeError, match="same device"):
        jit(mix)(pliant.ones(2, 2, device="cuda"), pliant.ones(2, 2))


def test_bad_devices_and_conversions_say_what_to_do():
    x = pliant.ones(2, device="cuda")
    with pytest.raises(TypeError, match=r"cpu\(\)"):
        np.asarray(x)
    with pytest.raises(RuntimeError, match="one GPU"):
        x.to("cuda:1")
    with pytest.raises(pliant.cuda.OutOfMemoryError, match="smaller sizes"):
        pliant.zeros(2**50, device="cuda")
    assert repr(x) == "tensor([1., 1.], device='cuda:0')"
    assert x.numpy(force=True).tolist() == x.tolist() == [1, 1]


def test_gradients_go_to_the_device_of_their_tensor():
    host, scale = pliant.randn(300, requires_grad=True), pliant.tensor(2.0, requires_grad=True)
    device = pliant.randn(300, device="cuda", requires_grad=True)
    ((host.cuda() * device * scale)[1:].sum().cpu() + device[0].cpu()).backward()
    assert (host.grad.is_cuda, scale.grad.is_cuda, device.grad.is_cuda) == (False, False, True)
    assert_close(host.grad[1:], 2 * device.detach().cpu()[1:])
    assert_close(device.grad.cpu(), pliant.cat([pliant.ones(1), 2 * host.detach()[1:]]))


VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x.unsqueeze(0),
    lambda x: x.reshape(-1),
    lambda x: x.unsqueeze(-1).expand(*x.shape, 2)[..., 1],
    lambda x: x.diagonal() if x.ndim > 1 else x,
    lambda x: pliant.view_as_real(x) if x.is_complex() else x.flip(0),
    lambda x: x.view(pliant.int32).view(x.dtype) if x.dtype is pliant.float32 else x,
]


@settings(max_examples=40)
@given(st.lists(st.integers(0, len(VIEWS) - 1), max_size=4), st.sampled_from([pliant.float32, pliant.complex64]))
def test_views_share_memory_as_on_the_cpu(steps, dtype):
    def written(device):
        base = view = pliant.arange(24, device=device).reshape(2, 3, 4).to(dtype)
        for step in steps:
            view = VIEWS[step](view)
        before = view.cpu().clone()
        view.add_(100)
        layout = [step for size, step in zip(view.shape, view.stride()) if size > 1 and view.numel()]
        return before, base.cpu(), layout, view.is_contiguous()

    assert_close(written("cuda"), written("cpu"), rtol=0, atol=0)


def test_a_copy_between_overlapping_views_reads_before_it_writes():
    x = pliant.arange(600, device="cuda")
    x[1:] = x[:-1]
    assert x.tolist() == [0, *range(599)]


def test_a_seed_gives_the_same_draws_on_both_devices():
    def draws(device):
        pliant.manual_seed(3)
        return pliant.rand(1000, device=device).cpu(), F.dropout(pliant.ones(1000, device=device)).cpu()

    assert_close(draws("cuda"), draws("cpu"), rtol=0, atol=0)


def test_copies_pickles_and_files_keep_the_elements():
    x = pliant.randn(3, 4, device="cuda")
    whole, part = copy.deepcopy([x, x[1]])
    whole.add_(1)
    assert_close(part, x[1] + 1)
    assert_close(pickle.loads(pickle.dumps(x)), x)
    file = io.BytesIO()
    pliant.save({"x": x.T}, file)
    assert_close(pliant.load(io.BytesIO(file.getvalue()))["x"], x.T.cpu())
    assert pliant.load(io.BytesIO(file.getvalue()), map_location="cuda")["x"].is_cuda


@pytest.mark.parametrize("dtype", [pliant.float32, pliant.bfloat16, pliant.bool, pliant.complex64])
def test_dlpack_shares_the_gpus_memory(dtype):
    gc.collect()
    before = pliant.cuda.memory_allocated()
    x = pliant.ones(3, 4, dtype=dtype, device="cuda")
    with simulated_gpu() as report:
        shared = pliant.from_dlpack(x.T[1:])
    assert (report.launches, report.uploads, report.reads_back) == ([], 0, 0)
    assert (shared.is_cuda, shared.dtype, shared.stride()) == (True, dtype, (1, 4))
    shared.zero_()
    assert x.cpu().bool().tolist() == [[True, False, False, False]] * 3
    del x
    assert not shared.cpu().bool().any()
    del shared
    gc.collect()
    assert pliant.cuda.memory_allocated() == before


def test_lazy_mode_runs_ops_on_the_gpu_at_once():
    x = pliant.randn(5, 3)
    with pliant.lazy():
        y = (x[x > 0] * 2).cuda().exp()
        y[0] = (x + 1).sum()
        z = y.cpu() + 1
    expected = (x[x > 0] * 2).exp()
    expected[0] = (x + 1).sum()
    assert_close(z, expected + 1)


@pytest.mark.parametrize("jit", [lambda f: f, pliant.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Conv1d(3, 4, 2, padding=1), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2)),
        lambda: nn.GRU(4, 2),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1, batch_first=True),
    ],
    ids=["convolution", "recurrent", "transformer"],
)
def test_a_module_that_is_moved_trains_as_on_the_cpu(make, jit):
    def trained(device):
        pliant.manual_seed(0)
        model, x = make(), pliant.randn(2, 3, 4).to(device)
        optimizer = pliant.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        model.to(device)

        @jit
        def step(x):
            optimizer.zero_grad()
            model(x)[0].square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        step(x)
        step(x)
        assert all(value.device.type == device for value in model.state_dict().values())
        return model.cpu().state_dict()

    assert_close(trained("cuda"), trained("cpu"), rtol=1e-4, atol=1e-5)


def test_autocast_and_the_scaler_serve_the_gpu():
    layer, x = nn.Linear(4, 2).cuda(), pliant.randn(3, 4, device="cuda")
    optimizer, scaler = pliant.optim.SGD(layer.parameters(), lr=1), pliant.amp.GradScaler(init_scale=8)
    before = layer.bias.detach().clone()
    with pliant.autocast("cuda"):
        y = layer(x)
    scaler.scale(y.float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert y.dtype is pliant.float16
    assert_close(layer.bias.detach(), before - 3)


def test_transforms_checks_and_saved_programs_take_tensors_on_the_gpu():
    def wave(x):
        return (x * pliant.arange(3, device=x.device)).sin().sum(-1)

    x = pliant.randn(2, 3, dtype=pliant.float64, device="cuda")
    slopes = (x * pliant.arange(3).cuda()).cos() * pliant.arange(3).cuda()
    assert pliant.autograd.gradcheck(wave, x.clone().requires_grad_(), check_forward_ad=True)
    assert_close(pliant.func.vmap(pliant.func.grad(wave))(x), slopes)
    assert_close(pliant.func.jvp(wave, (x,), (pliant.ones_like(x),))[1], slopes.sum(-1))
    file = io.BytesIO()
    pliant.jit.save(pliant.jit.trace(wave, (x,)), file)
    assert_close(pliant.jit.load(io.BytesIO(file.getvalue()))(x[:1]), wave(x[:1]))


def test_jagged_and_sparse_tensors_move_whole():
    keep = pliant.compile(lambda rows: rows[rows > 0])
    rows = pliant.jagged.from_list([[1.0, -1.0, 2.0], [], [3.0]])
    kept = keep(rows.cuda())
    assert all(x.is_cuda for x in (kept, kept.offsets(), kept.lengths(), pliant.jagged.positions(kept)))
    assert_close(kept.cpu().to_padded(), keep(rows).to_padded())
    matrix = pliant.tensor([[0.0, 2.0], [3.0, 0.0]])
    moved = matrix.to_sparse().cuda()
    assert_close(moved @ matrix.cuda(), (matrix @ matrix).cuda())
    assert_close(moved.cpu().to_dense(), matrix)
