"""Programs of `torch.func`, run in both libraries. Compiled, each takes one program for all sizes."""

import os

import numpy as np
import pytest
import torch

import pliant

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:`torch.jit.script`")


def real(T, *shape, seed=0):
    return T.tensor(np.random.default_rng([seed, *shape]).standard_normal(shape))


def seeded(T, module):
    for seed, parameter in enumerate(module.double().parameters(), 1):
        parameter.data.copy_(0.4 * real(T, *parameter.shape, seed=seed))
    return module


def flattened(value):
    if isinstance(value, tuple | list | dict):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in flattened(item)]
    return [(value.detach().numpy().copy(), value.requires_grad)]


def energy(x):
    return (x.sin().cumsum(0) * x).square().sum()


def bend(x):
    return x.tanh().flip(0) * x.sum()


def per_sample(T, model, shape):
    model = seeded(T, model)
    weights = {name: value.detach() for name, value in model.named_parameters()}

    def loss(weights, x):
        result = T.func.functional_call(model, weights, (x.reshape(1, *shape),))
        return (result[0] if isinstance(result, tuple) else result).sin().sum()

    widen = real(T, 3, int(np.prod(shape)))
    return lambda x: T.vmap(T.func.grad(loss), (None, 0))(weights, x @ widen)


def convolutional(T):
    nn = T.nn
    layers = nn.Conv2d(2, 4, 3, groups=2), nn.MaxPool2d(2), nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 2, 2)
    return per_sample(T, nn.Sequential(*layers, nn.Flatten(), nn.Linear(18, 1)), (2, 6, 6))


def ensemble(T):
    def make():
        return T.nn.Sequential(T.nn.Conv1d(1, 2, 2), T.nn.BatchNorm1d(2), T.nn.Flatten(), T.nn.Linear(4, 2))

    models = [seeded(T, make()) for _ in range(3)]
    parameters, buffers = T.func.stack_module_state(models)
    parameters["0.weight"].data.add_(real(T, 3, 2, 1, 2))

    def run(x):
        results = T.vmap(lambda *state: T.func.functional_call(models[0], state, x[:, None]))(parameters, buffers)
        return results, {name: value.clone() for name, value in buffers.items()}

    return run


def meta_learning(T):
    weight = real(T, 3).requires_grad_()

    def adapted(row):
        step = T.func.grad(lambda w: (w * row).sin().sum())(weight)
        return ((weight - 0.1 * step) * row).square().sum()

    return lambda x: T.autograd.grad(T.vmap(adapted)(x).sum(), weight)


def rows_of_a_tape(T):
    def run(x):
        x = x.detach().requires_grad_()
        y = bend(x[:, 0])
        return T.vmap(lambda v: T.autograd.grad(y, x, v, retain_graph=True))(T.eye(x.shape[0], dtype=x.dtype))

    return run


def writes(T):
    def shift(row):
        row[1:].mul_(2)
        return row[0]

    def run(x):
        x = x.clone()
        return T.vmap(shift)(x), x

    return run


def custom(T):
    class Clipped(T.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x, scale):
            return x * scale

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            x, scale = ctx.saved_tensors
            return grad.clamp(-0.5, 0.5) * scale, (grad * x).sum()

    def total(x, scale):
        return T.vmap(Clipped.apply, (0, None))(x, scale).square().sum()

    return lambda x: (
        T.func.grad(total, (0, 1))(x, x[0, 0]),
        T.vmap(T.func.grad(lambda row: Clipped.apply(row, row[0]).square().sum()))(x),
    )


def pair(T):
    def function(given, scale):
        return {"sum": given["a"].sum() * scale, "rest": (given["a"] * given["b"][0]).sin()}, scale * 2

    def run(x):
        arguments = {"a": x[:, 0], "b": x[0]}, x[0, 0]
        return [transform(function, (0, 1), has_aux=True)(*arguments) for transform in (T.func.jacrev, T.func.jacfwd)]

    return run


def paused(T):
    def function(x):
        with T.no_grad():
            scale = T.zeros_like(x)
            scale[0] = x[0].exp()
        return x.sin() * scale

    return function


def overwritten(x):
    y = x.exp()
    for position in (1, 2):
        y[position] = y[position - 1] * y[position].sin()
    return y.add_(1)


def dual_tensors(T):
    model, forward_ad = seeded(T, T.nn.Linear(3, 2)), T.autograd.forward_ad

    def run(x):
        with T.no_grad(), forward_ad.dual_level():
            first = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())).tanh())
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x.detach().requires_grad_(), x.cos())
            loss = model(dual).sin().sum()
            product = forward_ad.unpack_dual(T.autograd.grad(loss, dual, retain_graph=True)[0]).tangent
            primal, tangent = forward_ad.unpack_dual(loss)
            assert forward_ad.unpack_dual(primal).tangent is forward_ad.unpack_dual(x).tangent is None
            with T.no_grad():
                second = forward_ad.unpack_dual(bend(forward_ad.make_dual(x, x)))
        return first, second, product.detach(), T.autograd.grad(tangent, model.weight)

    return run


def own_tangents(T):
    class Scaled(T.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x, scale):
            return (x * scale).exp()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_forward(output)
            ctx.scale = inputs[1]

        @staticmethod
        def jvp(ctx, tangent, _):
            return tangent * ctx.saved_tensors[0] * (ctx.scale + 1)

    return lambda x: (T.func.jacfwd(Scaled.apply)(x[0], 2.0), T.func.jvp(lambda y: Scaled.apply(y, 0.5), (x,), (x,)))


# Each makes a function of a matrix with any number of rows.
PROGRAMS = {
    "dims": lambda T: lambda x: T.vmap(lambda a, b: {"y": a[:, None] * b["w"]}, (1, {"w": None}), -1)(x, {"w": x[0]}),
    "nested": lambda T: lambda x: T.vmap(T.vmap(T.dot, (0, None)), (None, 0))(x, x.cos()),
    "shared_result": lambda T: lambda x: T.vmap(lambda row: (x.sum(0), x[0]), out_dims=(0, None))(x),
    "index": lambda T: (
        lambda x: T.vmap(lambda row: row.gather(0, row.argmax()[None]) + x[0].index_select(0, row.argmin()[None]))(x)
    ),
    "chunks": lambda T: lambda x: (T.vmap(bend, out_dims=1, chunk_size=2)(x), T.func.jacrev(bend, chunk_size=2)(x[0])),
    "grad_of_grad": lambda T: T.func.grad(lambda x: T.func.grad(energy)(x).sin().sum()),
    "closure": lambda T: T.func.grad(lambda x: (x * T.func.grad(lambda y: (x * y).sum())(x)).sum()),
    "value_and_aux": lambda T: T.func.grad_and_value(lambda x: (energy(x), {"twice": 2 * x}), has_aux=True),
    "vjp": lambda T: lambda x: (T.func.vjp(bend, x)[0], T.vmap(T.func.vjp(bend, x[0])[1])(x)),
    "jvp_of_jvp": lambda T: lambda x: T.func.jvp(lambda y: T.func.jvp(bend, (y,), (y * x,))[1], (x,), (x.cos(),)),
    "jvp_of_vmap": lambda T: lambda x: T.func.jvp(T.vmap(bend), (x,), (x.cos(),)),
    "vmap_of_jvp": lambda T: lambda x: T.vmap(lambda v: T.func.jvp(T.func.grad(energy), (x[0],), (v,)))(x),
    "hessians": lambda T: (
        lambda x: [
            outer(inner(energy))(x[:, 0])
            for outer in (T.func.jacrev, T.func.jacfwd)
            for inner in (T.func.jacrev, T.func.jacfwd)
        ]
    ),
    "mapped_hessian": lambda T: T.vmap(T.func.hessian(energy)),
    "third_order": lambda T: lambda x: T.func.jacfwd(T.func.hessian(energy))(x[:, 0]),
    "trees": pair,
    "meta_learning": meta_learning,
    "rows_of_a_tape": rows_of_a_tape,
    "writes": writes,
    "custom": custom,
    "ensemble": ensemble,
    "convolutional": convolutional,
    "dual_tensors": dual_tensors,
    "own_tangents": own_tangents,
    "tangents_without_grad": lambda T: (
        lambda x: [T.func.jvp(function(T), (x,), (x.cos(),)) for function in (paused, lambda T: T.vmap(paused(T)))]
    ),
    "gradients_without_grad": lambda T: T.func.grad(
        lambda x: sum(T.func.jvp(T.vmap(paused(T)), (x,), (x.cos(),)) + T.func.jvp(paused(T), (x,), (x,))).sum()
    ),
    "overwritten": lambda T: lambda x: T.func.jacfwd(overwritten)(x[0]),
    "attention": lambda T: per_sample(T, T.nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), (3, 4)),
}
COMPILED = ("jvp_of_vmap", "mapped_hessian", "meta_learning", "ensemble", "custom")


def check(name, wrap):
    theirs, ours = PROGRAMS[name](torch), wrap(PROGRAMS[name](pliant))
    for rows in (4, 3, 1):
        wanted, got = flattened(theirs(real(torch, rows, 3))), flattened(ours(real(pliant, rows, 3)))
        assert [has_history for _, has_history in got] == [has_history for _, has_history in wanted]
        for (own, _), (other, _) in zip(got, wanted):
            np.testing.assert_allclose(own, other, rtol=1e-8, atol=1e-9, strict=True)
    return ours


@pytest.mark.parametrize("name", PROGRAMS)
def test_eager(name):
    check(name, lambda function: function)


@pytest.mark.parametrize("name", PROGRAMS if os.environ.get("ALL_OPS") else COMPILED)
def test_compiles_once(name):
    assert check(name, pliant.compile).compile_count == 1
