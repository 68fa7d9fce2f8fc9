"""Training workloads beyond plain attention, written once for any module `T` with PyTorch's interface.

Each returns (step, batches), as those of `torch_like.py` do. Every engine runs the form that suits it best.
"""

import functools
import math

import numpy as np

from workloads.torch_like import tensors, trainer


def attention(kind, T, engine, rng, width, lengths=None):
    """One block of hand-written attention on histories with a long tail of lengths."""
    nn, F = T.nn, T.nn.functional
    heads, limit, window = 4, 1024, 64
    model = nn.Module()
    model.items, model.norm_in, model.norm_out = nn.Embedding(1000, width), nn.LayerNorm(width), nn.LayerNorm(width)
    model.project, model.out = nn.Linear(width, 4 * width), nn.Linear(width, width)
    model.by_place, model.by_time = nn.Parameter(T.empty(limit, 1)), nn.Parameter(T.empty(64, 1))
    slopes = 2.0 ** (-8.0 * T.arange(1, heads + 1) / heads)

    def attend(q, k, v, times):
        if kind == "causal":
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        place = T.arange(q.shape[2], device=q.device)
        distance = place[:, None] - place
        allowed = (distance >= 0) & (distance < window) if kind == "window" else distance >= 0
        if engine == "torch-fused":
            bias = (-slopes[None, :, None, None] * distance).masked_fill(~allowed, -math.inf)
            return F.scaled_dot_product_attention(q, k, v, attn_mask=allowed if kind == "window" else bias)
        scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
        if kind == "hstu":
            gap = (times[:, :, None] - times[:, None, :]).abs().clamp(min=1)
            bucket = (gap.float().log() / 0.301).long().clamp(max=63)
            bias = model.by_place[:, 0][distance.clamp(0, limit - 1)] + model.by_time[:, 0][bucket]
            return (F.silu(scores + bias[:, None]) / limit * allowed) @ v
        if kind == "alibi":
            scores = scores - slopes[:, None, None] * distance
        return scores.masked_fill(~allowed, -math.inf).softmax(-1) @ v

    def mix(qkv, times):
        q, k, v = (part.unflatten(-1, (heads, width // heads)).transpose(1, 2) for part in qkv.chunk(3, -1))
        return attend(q, k, v, times).transpose(1, 2).flatten(2)

    def loss_of(ids, times, counts, target, grid=None, picks=None):
        x = model.items(ids)
        gate, qkv = F.silu(model.project(model.norm_in(x))).split([width, 3 * width], -1)
        if engine.startswith("pliant"):
            mixed = mix(T.jagged.from_lengths(qkv, counts), T.jagged.from_lengths(times, counts)).values()
        elif engine == "torch-compile":
            # Padding follows the real positions, so the causal mask hides it.
            mixed = mix(qkv[grid], times[grid]).flatten(0, 1)[picks]
        else:
            rows = zip(qkv.split(counts.tolist()), times.split(counts.tolist()))
            mixed = T.cat([mix(row[None], when[None])[0] for row, when in rows])
        return F.mse_loss(x + model.out(model.norm_out(mixed) * gate), target)

    batches = []
    for counts in lengths or [rng.lognormal(np.log(150), 0.9, rows).clip(1, limit) for rows in (16, 9, 24, 12)]:
        counts = np.array(counts, np.int64)
        n = counts.sum()
        target = rng.standard_normal((n, width), np.float32)
        batches.append((rng.integers(1000, size=n), rng.integers(1, 5000, n).cumsum(), counts, target))
        if engine == "torch-compile":
            places = np.arange(counts.max())
            grid = np.minimum((counts.cumsum() - counts)[:, None] + places, n - 1)
            batches[-1] += grid, np.flatnonzero(places < counts[:, None])
    return trainer(T, engine, model, T.optim.SGD(model.parameters(), lr=0.1), loss_of), tensors(T, batches)


hstu, window, alibi, causal = (functools.partial(attention, kind) for kind in ("hstu", "window", "alibi", "causal"))


def experts(T, engine, rng, width):
    """A mixture of 64 SwiGLU experts with top-2 routing and no capacity padding."""
    nn, F, count = T.nn, T.nn.functional, 64
    model = nn.Module()
    model.router = nn.Linear(width, count, bias=False)
    model.up, model.down = (
        nn.Parameter(T.empty(count, 4 * width, width)),
        nn.Parameter(T.empty(count, width, 2 * width)),
    )

    def swiglu(h):
        gate, value = h.chunk(2, -1)
        return F.silu(gate) * value

    def loss_of(x, target):
        weight, choice = model.router(x).softmax(-1).topk(2, -1)
        order, counts = choice.flatten().argsort(stable=True), T.bincount(choice.flatten(), minlength=count)
        rows = x[order // 2]
        if engine.startswith("pliant"):
            y = (swiglu(T.jagged.from_lengths(rows, counts) @ model.up.mT) @ model.down.mT).values()
        elif engine == "torch-fused":
            ends = counts.cumsum(0).int()
            y = F.grouped_mm(swiglu(F.grouped_mm(rows, model.up.mT, offs=ends)), model.down.mT, offs=ends)
        else:
            parts = zip(rows.split(counts.tolist()), model.up.unbind(), model.down.unbind())
            y = T.cat([F.linear(swiglu(F.linear(part, up)), down) for part, up, down in parts])
        share = (weight / weight.sum(-1, keepdim=True)).flatten()[order, None]
        return F.mse_loss(T.zeros_like(x).index_add(0, order // 2, y * share), target)

    batches = [tuple(rng.standard_normal((2, n, width), np.float32)) for n in rng.integers(256, 4096, 6)]
    return trainer(T, engine, model, T.optim.SGD(model.parameters(), lr=0.1), loss_of), tensors(T, batches)


def graphs(T, engine, rng, width):
    """A three-layer graph attention network on batches of graphs."""
    nn, F, heads = T.nn, T.nn.functional, 4

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(width, width, bias=False)
            self.source, self.target = (nn.Parameter(T.empty(heads, width // heads)) for _ in range(2))

        def forward(self, x, source, target):
            h = self.linear(x).view(x.shape[0], heads, -1)
            score = (h * self.source).sum(-1).index_select(0, source) + (h * self.target).sum(-1).index_select(
                0, target
            )
            score, blank = F.leaky_relu(score, 0.2), score.new_zeros(x.shape[0], heads)
            top = blank.scatter_reduce(0, target[:, None].expand_as(score), score.detach(), "amax", include_self=False)
            weight = (score - top.index_select(0, target)).exp()
            weight = weight / blank.index_add(0, target, weight).index_select(0, target)
            return T.zeros_like(h).index_add(0, target, weight[..., None] * h.index_select(0, source)).flatten(1)

    model = nn.Module()
    model.layers, model.head = nn.ModuleList(Layer() for _ in range(3)), nn.Linear(width, 10)

    def loss_of(x, source, target, graph, sizes, labels):
        for layer in model.layers:
            x = x + F.elu(layer(x, source, target))
        pooled = x.new_zeros(labels.shape[0], width).index_add(0, graph, x) / sizes[:, None]
        return F.cross_entropy(model.head(pooled), labels)

    batches = []
    for count in (32, 64, 5, 48):
        sizes = rng.integers(5, 80, count)
        edges = np.concatenate([rng.integers(n, size=(2, 8 * n)) + end - n for n, end in zip(sizes, sizes.cumsum())], 1)
        source, target = np.ascontiguousarray(edges[:, edges[1].argsort(kind="stable")])
        x = rng.standard_normal((sizes.sum(), width), np.float32)
        batches.append((x, source, target, np.arange(count).repeat(sizes), sizes, rng.integers(10, size=count)))
    return trainer(T, engine, model, T.optim.SGD(model.parameters(), lr=0.01), loss_of), tensors(T, batches)


def forces(T, engine, rng, width):
    """A force field in the manner of SchNet: a radius graph from `nonzero`, and a loss on a gradient."""
    nn, F, width, cutoff = T.nn, T.nn.functional, width // 2, 3.0
    centres = T.linspace(0, cutoff, 32)

    def act(x):
        return F.softplus(x) - math.log(2)

    class Interaction(nn.Module):
        def __init__(self):
            super().__init__()
            self.filter1 = nn.Linear(32, width)
            self.filter2, self.before, self.after, self.out = (nn.Linear(width, width) for _ in range(4))

        def forward(self, h, i, j, basis, envelope):
            message = self.before(h).index_select(0, j) * self.filter2(act(self.filter1(basis))) * envelope[:, None]
            return h + self.out(act(self.after(T.zeros_like(h).index_add(0, i, message))))

    model = nn.Module()
    model.embed, model.blocks = nn.Embedding(10, width), nn.ModuleList(Interaction() for _ in range(3))
    model.head1, model.head2 = nn.Linear(width, 32), nn.Linear(32, 1)

    def loss_of(kinds, places, molecule, energy, force):
        with T.no_grad():
            near = ((places[:, None] - places).square().sum(-1) < cutoff**2) & (molecule[:, None] == molecule)
            i, j = near.fill_diagonal_(False).nonzero(as_tuple=True)
        places = places.detach().requires_grad_()
        distance = (places.index_select(0, i) - places.index_select(0, j)).norm(dim=-1)
        basis, envelope = T.exp(-4 * (distance[:, None] - centres) ** 2), 0.5 * (T.cos(distance * math.pi / cutoff) + 1)
        h = model.embed(kinds)
        for block in model.blocks:
            h = block(h, i, j, basis, envelope)
        predicted = T.zeros_like(energy).index_add(0, molecule, model.head2(act(model.head1(h))).squeeze(-1))
        (slope,) = T.autograd.grad(predicted.sum(), places, create_graph=True)
        return 0.01 * F.mse_loss(predicted, energy) + F.mse_loss(-slope, force)

    batches = []
    for count in (16, 32, 3, 24):
        sizes = rng.integers(5, 40, count)
        places, force = rng.standard_normal((2, sizes.sum(), 3), np.float32)
        energy = rng.standard_normal(count, np.float32)
        batches.append(
            (rng.integers(10, size=sizes.sum()), 1.3 * places, np.arange(count).repeat(sizes), energy, force)
        )
    return trainer(T, engine, model, T.optim.SGD(model.parameters(), lr=0.001), loss_of), tensors(T, batches)
