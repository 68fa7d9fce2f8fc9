"""A packed BiLSTM under a CRF, whose recursions are Python loops over time. The whole training step is compiled."""

import experiment
import numpy as np
import torch
import torch.nn as nn
import torch.optim as optim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

WORDS, TAGS, WIDTH = 20, 4, 6


class CRF(nn.Module):
    def __init__(self):
        super().__init__()
        self.opening, self.closing = nn.Parameter(torch.empty(TAGS)), nn.Parameter(torch.Tensor(TAGS))
        self.moves = nn.Parameter(torch.randn(TAGS, TAGS))
        for parameter in (self.opening, self.closing):
            nn.init.uniform_(parameter, -0.1, 0.1)
        self.moves.data[:, 0] = -10000

    def forward(self, emissions: torch.Tensor, tags: torch.LongTensor, mask: torch.BoolTensor) -> torch.Tensor:
        if emissions.shape[:2] != tags.shape or not mask[0].all():
            raise ValueError("every sequence needs at least one word, and a tag for each")
        time, batch = tags.shape
        weights = mask.type_as(emissions)
        gold = self.opening[tags[0]]
        gold += emissions[0, torch.arange(batch), tags[0]]
        paths = self.opening + emissions[0]
        for i in range(1, time):
            gold += (self.moves[tags[i - 1], tags[i]] + emissions[i, torch.arange(batch), tags[i]]) * weights[i]
            longer = torch.logsumexp(paths.unsqueeze(2) + self.moves + emissions[i].unsqueeze(1), dim=1)
            paths = torch.where(mask[i].unsqueeze(1), longer, paths)
        gold += self.closing[tags[mask.long().sum(dim=0) - 1, torch.arange(batch)]]
        paths += self.closing
        return (torch.logsumexp(paths, dim=1) - gold).mean()

    def decode(self, emissions):
        """The best tags of one sentence, a number at a time."""
        scores, trail = (self.opening + emissions[0]).view(1, -1), []
        for emission in emissions[1:]:
            arrivals = [scores + self.moves[:, tag] for tag in range(TAGS)]
            trail.append([torch.max(arrival, 1)[1].item() for arrival in arrivals])
            best = [arrival[0][source].view(1) for arrival, source in zip(arrivals, trail[-1])]
            scores = (torch.cat(best) + emission).view(1, -1)
        path = [(scores + self.closing).argmax().item()]
        for sources in reversed(trail):
            path.append(sources[path[-1]])
        return path[::-1]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH, padding_idx=0)
        self.lstm = nn.LSTM(WIDTH, WIDTH // 2, num_layers=1, bidirectional=True, batch_first=True)
        self.to_tags, self.crf = nn.Linear(WIDTH, TAGS), CRF()

    def forward(self, words):
        lengths = words.gt(0).sum(1)
        packed = pack_padded_sequence(self.embedding(words), lengths.cpu(), batch_first=True, enforce_sorted=False)
        padded, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.to_tags(padded).transpose(0, 1)


def main(args):
    torch.manual_seed(1)
    model = Tagger()
    experiment.share_first_weights(model, args.folder)
    optimizer = optim.SGD(model.parameters(), lr=0.2, weight_decay=1e-4)

    def step(words, tags):
        model.zero_grad()
        loss = model.crf(model(words), tags.t(), (words != 0).t())
        loss.backward()
        optimizer.step()
        return loss

    step = torch.compile(step) if args.compile else step
    random, losses = np.random.default_rng(0), []
    for lengths in ((3, 7, 5), (4, 2), (1, 9, 9, 6), (2, 3, 1)):
        sentences = [torch.tensor(random.integers(1, WORDS, length).tolist(), dtype=torch.long) for length in lengths]
        words = pad_sequence(sentences, batch_first=True)
        losses.append(step(words, words % (TAGS - 1) + 1).item())
    with torch.no_grad():
        path = model.crf.decode(model(torch.LongTensor([[5, 2, 7, 7, 1, 3]]))[:, 0])
    experiment.report(losses, path, [step])


if __name__ == "__main__":
    main(experiment.options())
