"""The training workloads, written once for any module `T` with PyTorch's interface.

Each returns (step, batches): `step(*batch)` trains on one batch and returns its loss.
"""

from workloads import data


def trainer(T, engine, model, optimizer, loss_of):
    model.load_state_dict({k: T.from_numpy(data.weight(k, tuple(v.shape))) for k, v in model.state_dict().items()})
    if engine.startswith("torch-compile"):
        T._dynamo.config.capture_dynamic_output_shape_ops = True
        loss_of = T.compile(loss_of, dynamic=True)

    def step(*batch):
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return T.compile(step) if engine == "pliant" else step


def fastest_options(T):
    return {"fused": True} if T.__name__ == "torch" else {}


def tensors(T, batches):
    return [tuple(map(T.from_numpy, batch)) for batch in batches]


def masked(T, engine, rng, width):
    """A small classifier on the rows that a mask keeps."""
    nn = T.nn
    model = nn.Sequential(
        nn.Linear(width // 2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
    )
    optimizer = T.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, **fastest_options(T))

    def loss_of(x, y, keep):
        return nn.functional.binary_cross_entropy_with_logits(model(x[keep]).squeeze(-1), y[keep])

    return trainer(T, engine, model, optimizer, loss_of), tensors(T, data.masked_batches(rng, width))


def optics(T, engine, rng, width):
    """Real phase masks and real mixing weights that act on a complex field."""
    nn = T.nn
    model = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
    optimizer = T.optim.Adam(model.parameters(), lr=1e-3, **fastest_options(T))

    def loss_of(z, target):
        for layer in model:
            z = (z * T.exp(1j * layer.bias)) @ (layer.weight + 0j)
            z = z * T.exp(0.1j * z.abs() ** 2) * T.tanh(z.abs())
        return ((z.abs() ** 2 - target) ** 2).mean()

    return trainer(T, engine, model, optimizer, loss_of), tensors(T, data.signal_batches(rng, width))


def encoder(T, engine, rng, width, layers=2):
    """A transformer that classifies paragraphs: jagged in Pliant, and padded or packed by hand in PyTorch."""
    nn, F = T.nn, T.nn.functional

    def attention(q, k, v, mask=None):
        q, k, v = (t.unflatten(-1, (data.HEADS, width // data.HEADS)).transpose(1, 2) for t in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(-2)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x, attend):
            x = x + self.out(attend(*self.qkv(self.norm1(x)).chunk(3, -1)))
            return x + self.down(F.gelu(self.up(self.norm2(x))))

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.token, self.place = nn.Embedding(data.VOCAB, width), nn.Embedding(data.MAX_LEN, width)
            self.blocks, self.head = nn.ModuleList(Block() for _ in range(layers)), nn.Linear(width, data.CLASSES)

        def forward(self, ids, places, attend):
            x = self.token(ids) + self.place(places)
            for block in self.blocks:
                x = block(x, attend)
            return x

    model = Encoder()
    optimizer = T.optim.AdamW(model.parameters(), lr=1e-3, **fastest_options(T))

    def jagged_loss(ids, places, offsets, labels):
        wrap = T.jagged.from_offsets
        x = model(wrap(ids, offsets), wrap(places, offsets), attention)
        return F.cross_entropy(model.head(x.mean(1)), labels)

    def packed_loss(ids, places, offsets, labels):
        """The expert's way: no padding, and attention row by row."""
        lengths = offsets.diff().tolist()

        def attend(*qkv):
            return T.cat([attention(*row) for row in zip(*(t[None].split(lengths, 1) for t in qkv))], 1)[0]

        pooled = T.segment_reduce(model(ids, places, attend), "mean", offsets=offsets)
        return F.cross_entropy(model.head(pooled), labels)

    def padded_loss(ids, places, mask, labels):
        x = model(ids, places, lambda q, k, v: attention(q, k, v, mask[:, None, None]))
        return F.cross_entropy(model.head((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)), labels)

    batches = data.text_batches(rng, width)
    loss_of = packed_loss if engine == "torch-packed" else jagged_loss
    if engine in ("torch", "torch-compile"):
        loss_of = padded_loss
        batches = [(*data.padded(*batch), labels) for *batch, labels in batches]
    return trainer(T, engine, model, optimizer, loss_of), tensors(T, batches)
