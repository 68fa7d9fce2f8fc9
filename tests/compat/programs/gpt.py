"""A small GPT: tied weights, accumulated gradients, a learning rate set by hand, a resumed run, and sampling."""

import inspect
import math
import os
from contextlib import nullcontext
from dataclasses import asdict, dataclass

import experiment
import numpy as np
import torch
import torch.distributed as dist
import torch.nn as nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel


@dataclass
class Settings:
    context: int = 12
    vocabulary: int = 23
    heads: int = 2
    width: int = 16
    dropout: float = 0.0


class Block(nn.Module):
    """Its attention is PyTorch's fused one, or else is written out with a mask."""

    def __init__(self, settings, is_fused):
        super().__init__()
        width = self.width = settings.width
        self.heads, self.dropout = settings.heads, settings.dropout
        self.is_fused = is_fused and hasattr(torch.nn.functional, "scaled_dot_product_attention")
        self.gain = nn.Parameter(torch.ones(width))
        self.mix, self.attention_out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU())
        self.mlp_out = nn.Linear(4 * width, width)
        self.register_buffer("past", torch.tril(torch.ones(settings.context, settings.context))[None, None])

    def forward(self, x):
        batch, time, width = x.size()
        parts = self.mix(F.layer_norm(x, self.gain.shape, self.gain, None, 1e-5)).split(self.width, dim=2)
        q, k, v = (part.view(batch, time, self.heads, width // self.heads).transpose(1, 2) for part in parts)
        if self.is_fused:
            dropout = self.dropout if self.training else 0
            mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=dropout, is_causal=True)
        else:
            scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
            mixed = F.softmax(scores.masked_fill(self.past[:, :, :time, :time] == 0, float("-inf")), dim=-1) @ v
        x = x + self.attention_out(mixed.transpose(1, 2).contiguous().view(batch, time, width))
        return x + self.mlp_out(self.mlp(x))


class GPT(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings = settings
        self.body = nn.ModuleDict(
            {
                "tokens": nn.Embedding(settings.vocabulary, settings.width),
                "places": nn.Embedding(settings.context, settings.width),
                "drop": nn.Dropout(settings.dropout),
                "blocks": nn.ModuleList([Block(settings, is_fused) for is_fused in (True, False)]),
            }
        )
        self.head = nn.Linear(settings.width, settings.vocabulary, bias=False)
        self.body.tokens.weight = self.head.weight
        self.apply(self.initialize)

    def initialize(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            torch.nn.init.normal_(module.weight, mean=0.0, std=0.2)

    def forward(self, tokens, targets=None):
        time = tokens.size(1)
        assert time <= self.settings.context, f"{time} tokens do not fit"
        places = torch.arange(0, time, dtype=torch.long, device=tokens.device)
        x = self.body.drop(self.body.tokens(tokens) + self.body.places(places))
        for block in self.body.blocks:
            x = block(x)
        if targets is None:
            return self.head(x[:, [-1], :]), None
        logits = self.head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)

    @torch.no_grad()
    def continued(self, tokens, count, top):
        for _ in range(count):
            logits = self(tokens[:, -self.settings.context :])[0][:, -1, :] / 0.8
            best, _ = torch.topk(logits, min(top, logits.size(-1)))
            logits[logits < best[:, [-1]]] = -float("Inf")
            tokens = torch.cat((tokens, torch.multinomial(F.softmax(logits, dim=-1), num_samples=1)), dim=1)
        return tokens


def optimizer_for(model):
    assert "fused" in inspect.signature(torch.optim.AdamW).parameters
    matrices = [p for p in model.parameters() if p.requires_grad and p.dim() >= 2]
    vectors = [p for p in model.parameters() if p.requires_grad and p.dim() < 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95))


def main(args):
    torch.manual_seed(1)
    torch.cuda.manual_seed(1)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    precision = nullcontext() if device == "cuda" else torch.amp.autocast(device, dtype=torch.bfloat16, enabled=False)
    scaler = torch.amp.GradScaler(enabled=False)
    random = np.random.default_rng(0)
    text = (np.arange(400) ** 2 % 23).astype(np.uint16)

    plain = GPT(Settings()).to(device)
    experiment.share_first_weights(plain, args.folder)
    optimizer = optimizer_for(plain)
    model = torch.compile(plain, dynamic=True) if args.compile else plain
    if dist.is_available() and dist.is_initialized():
        model = DistributedDataParallel(model)

    losses = []
    for iteration, time in enumerate((12, 7, 3, 10)):
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 * math.cos(iteration / 4)
        for _ in range(2):
            starts = torch.from_numpy(random.integers(len(text) - 13, size=2 + iteration))
            rows = [torch.from_numpy(text[i : i + time + 1].astype(np.int64)) for i in starts]
            x, y = torch.stack([row[:-1] for row in rows]), torch.stack([row[1:] for row in rows])
            with precision:
                _, loss = model(x.to(device), y.to(device, non_blocking=True))
            scaler.scale(loss / 2).backward()
            losses.append(loss.item())
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
        if iteration == 1:
            path = os.path.join(args.folder, "resume.pt")
            state = {"model": plain.state_dict(), "optimizer": optimizer.state_dict(), "loss": loss.detach()}
            torch.save({**state, "settings": asdict(plain.settings)}, path)
            saved = torch.load(path, map_location=device)
            plain.load_state_dict(saved["model"])
            optimizer = optimizer_for(plain)
            optimizer.load_state_dict(saved["optimizer"])
            assert f"{saved['loss']:.4f}" == f"{losses[-1]:.4f}"

    plain.eval()
    prompt = torch.tensor([1, 4, 9], dtype=torch.long, device=device)[None, ...]
    experiment.report(losses, plain.continued(prompt, 12, top=1)[0].tolist(), [model])


if __name__ == "__main__":
    main(experiment.options())
