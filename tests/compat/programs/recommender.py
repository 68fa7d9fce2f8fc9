"""A self-attentive sequential recommender, whose batches are NumPy arrays until the model converts them."""

import contextlib

import experiment
import numpy as np
import torch

ITEMS, WIDTH, LONGEST = 30, 8, 9


class Recommender(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.dev = device
        self.items = torch.nn.Embedding(ITEMS + 1, WIDTH, padding_idx=0)
        self.places = torch.nn.Embedding(LONGEST + 1, WIDTH, padding_idx=0)
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(WIDTH, eps=1e-8) for _ in range(2))
        self.attention = torch.nn.MultiheadAttention(WIDTH, 2, 0.0)
        pointwise = [torch.nn.Conv1d(WIDTH, WIDTH, kernel_size=1) for _ in range(2)]
        self.mlp = torch.nn.Sequential(pointwise[0], torch.nn.Dropout(p=0.0), torch.nn.ReLU(), pointwise[1])

    def encode(self, history):
        x = self.items(torch.LongTensor(history).to(self.dev))
        x *= self.items.embedding_dim**0.5
        places = np.tile(np.arange(1, history.shape[1] + 1), [history.shape[0], 1]) * (history != 0)
        x += self.places(torch.LongTensor(places).to(self.dev))
        is_present = ~torch.BoolTensor(history == 0).to(self.dev).unsqueeze(-1)
        x *= is_present
        return x, is_present

    def forward(self, x, is_present):
        time = x.shape[1]
        future = ~torch.tril(torch.ones((time, time), dtype=torch.bool, device=self.dev))
        x = torch.transpose(x, 0, 1)
        queries = self.norms[0](x)
        x = torch.transpose(queries + self.attention(queries, x, x, attn_mask=future)[0], 0, 1)
        change = self.mlp(x.transpose(-1, -2)).transpose(-1, -2)
        change += x
        return self.norms[1](change * is_present)


def batch_of(random, users, time):
    walks = (random.integers(ITEMS, size=(users, 1)) + 3 * np.arange(time + 1)) % ITEMS + 1
    is_real = np.arange(time) >= random.integers(time, size=(users, 1))
    others = random.integers(1, ITEMS + 1, size=(users, time))
    return [(part * is_real).astype(np.int32) for part in (walks[:, :-1], walks[:, 1:], others)]


def main(args):
    torch.manual_seed(1)
    model = Recommender("cpu").to("cpu")
    for _, parameter in model.named_parameters():
        with contextlib.suppress(ValueError):
            torch.nn.init.xavier_normal_(parameter.data)
    model.places.weight.data[0, :] = 0
    model.items.weight.data[0, :] = 0
    experiment.share_first_weights(model, args.folder)
    forward = torch.compile(model) if args.compile else model
    criterion = torch.nn.BCEWithLogitsLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.9, 0.98))
    random, losses = np.random.default_rng(0), []

    for users, time in ((4, 9), (6, 5), (3, 2), (5, 8)):
        history, liked, others = batch_of(random, users, time)
        features = forward(*model.encode(history))
        high, low = ((features * model.items(torch.LongTensor(items))).sum(dim=-1) for items in (liked, others))
        present = np.where(liked != 0)
        optimizer.zero_grad()
        loss = criterion(high[present], torch.ones(high.shape, device="cpu")[present])
        loss += criterion(low[present], torch.zeros(low.shape, device="cpu")[present])
        for parameter in model.items.parameters():
            loss += 0.01 * torch.norm(parameter)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    model.eval()
    with torch.inference_mode():
        last = model(*model.encode(batch_of(random, 1, 6)[0]))[:, -1, :]
        scores = -model.items(torch.LongTensor(np.arange(1, 11))).matmul(last.unsqueeze(-1)).squeeze(-1)
    experiment.report(losses, scores[0].argsort().argsort().tolist(), [forward])


if __name__ == "__main__":
    main(experiment.options())
