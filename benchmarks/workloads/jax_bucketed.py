"""The training workloads as a JAX user writes them: sizes rounded up to a few buckets, and masks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from workloads import data


def grow(a, n):
    return np.concatenate([a, np.ones((n - len(a), *a.shape[1:]), a.dtype)])


def layer_shapes(name, outputs, inputs=None):
    return {f"{name}.weight": (outputs, inputs) if inputs else (outputs,), f"{name}.bias": (outputs,)}


def linear(p, name, x):
    return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]


def trainer(shapes, optimizer, loss_of, batches):
    params = {k: jnp.asarray(data.weight(k, s)) for k, s in shapes.items()}
    state = [params, optimizer.init(params)]

    @jax.jit(donate_argnums=(0, 1))
    def update(params, moments, *batch):
        loss, grads = jax.value_and_grad(loss_of)(params, *batch)
        change, moments = optimizer.update(grads, moments, params)
        return loss, optax.apply_updates(params, change), moments

    def step(*batch):
        loss, *state[:] = update(*state, *batch)
        return loss

    return step, [tuple(map(jnp.asarray, batch)) for batch in batches]


def masked(rng, width):
    """Rows are selected and padded before the clock starts, which favours JAX."""
    shapes = layer_shapes(0, width, width // 2) | layer_shapes(2, width, width) | layer_shapes(4, 1, width)

    def loss_of(p, x, y, real):
        logits = linear(p, 4, jax.nn.relu(linear(p, 2, jax.nn.relu(linear(p, 0, x)))))[:, 0]
        return (optax.sigmoid_binary_cross_entropy(logits, y) * real).sum() / real.sum()

    batches = []
    for x, y, keep in data.masked_batches(rng, width):
        n = data.rounded_up(keep.sum(), 64)
        batches.append((grow(x[keep], n), grow(y[keep], n), np.arange(n) < keep.sum()))
    return trainer(shapes, optax.sgd(0.01, 0.9), loss_of, batches)


def optics(rng, width):
    shapes = {k: s for i in range(3) for k, s in layer_shapes(i, width, width).items()}

    def loss_of(p, z, target, real):
        for i in range(3):
            z = (z * jnp.exp(1j * p[f"{i}.bias"])) @ (p[f"{i}.weight"] + 0j)
            z = z * jnp.exp(0.1j * jnp.abs(z) ** 2) * jnp.tanh(jnp.abs(z))
        return (((jnp.abs(z) ** 2 - target) ** 2).mean(1) * real).sum() / real.sum()

    batches = []
    for z, target in data.signal_batches(rng, width):
        n = data.rounded_up(len(z), 128)
        batches.append((grow(z, n), grow(target, n), np.arange(n) < len(z)))
    return trainer(shapes, optax.adam(1e-3), loss_of, batches)


def encoder(rng, width):
    shapes = {"token.weight": (data.VOCAB, width), "place.weight": (data.MAX_LEN, width)}
    shapes |= layer_shapes("head", data.CLASSES, width)
    for b in ("blocks.0", "blocks.1"):
        shapes |= layer_shapes(f"{b}.norm1", width) | layer_shapes(f"{b}.norm2", width)
        shapes |= layer_shapes(f"{b}.qkv", 3 * width, width) | layer_shapes(f"{b}.out", width, width)
        shapes |= layer_shapes(f"{b}.up", 4 * width, width) | layer_shapes(f"{b}.down", width, 4 * width)

    def norm(p, name, x):
        return jax.nn.standardize(x, epsilon=1e-5) * p[f"{name}.weight"] + p[f"{name}.bias"]

    def loss_of(p, ids, places, mask, labels):
        x = p["token.weight"][ids] + p["place.weight"][places]
        for b in ("blocks.0", "blocks.1"):
            qkv = jnp.split(linear(p, f"{b}.qkv", norm(p, f"{b}.norm1", x)), 3, -1)
            q, k, v = (t.reshape(*t.shape[:2], data.HEADS, -1) for t in qkv)
            x += linear(p, f"{b}.out", jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None]).reshape(x.shape))
            x += linear(p, f"{b}.down", jax.nn.gelu(linear(p, f"{b}.up", norm(p, f"{b}.norm2", x)), False))
        logits = linear(p, "head", (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    batches = [(*data.padded(*batch, 32), labels) for *batch, labels in data.text_batches(rng, width)]
    return trainer(shapes, optax.adamw(1e-3, weight_decay=0.01), loss_of, batches)
