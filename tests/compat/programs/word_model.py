"""A word language model, as an LSTM and as a transformer: truncated backpropagation, SGD by hand, a saved model."""

import math
import os

import experiment
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.autograd import Variable

WORDS, WIDTH, SPAN = 19, 8, 6


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.drop = nn.Dropout(0.0)
        self.encoder, self.decoder = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.rnn = getattr(nn, kind)(WIDTH, WIDTH, 2)
        self.decoder.weight = self.encoder.weight
        self.encoder.weight.data.uniform_(-0.5, 0.5)
        self.decoder.bias.data.fill_(0)

    def first_state(self, batch):
        weight = next(self.parameters())
        return weight.new_zeros(2, batch, WIDTH), Variable(weight.data.new(2, batch, WIDTH).zero_())

    def forward(self, words, state):
        output, state = self.rnn(self.drop(self.encoder(words)), state)
        return F.log_softmax(self.decoder(output).view(-1, WORDS), dim=1), state


class Attending(nn.Transformer):
    def __init__(self):
        super().__init__(d_model=WIDTH, nhead=2, dim_feedforward=12, num_encoder_layers=1, dropout=0.0)
        self.embedding, self.decoder = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.mask = None
        angles = torch.arange(0, 50, dtype=torch.float).unsqueeze(1) * torch.exp(-torch.arange(0, WIDTH, 2).float())
        waves = torch.zeros(50, WIDTH)
        waves[:, 0::2], waves[:, 1::2] = torch.sin(angles), torch.cos(angles)
        self.register_buffer("waves", waves.unsqueeze(0).transpose(0, 1))

    def first_state(self, batch):
        return ()

    def forward(self, words, state):
        time = words.size(0)
        self.mask = torch.log(torch.tril(torch.ones(time, time))).to(words.device)
        x = self.embedding(words) * math.sqrt(WIDTH) + self.waves[:time, :]
        return F.log_softmax(self.decoder(self.encoder(x, mask=self.mask)), dim=-1).view(-1, WORDS), state


def detached(state):
    return state.detach() if isinstance(state, torch.Tensor) else tuple(detached(part) for part in state)


def train(model, forward, columns):
    criterion, losses = nn.NLLLoss(), []
    model.train()
    state = model.first_state(columns.size(1))
    for start in range(0, columns.size(0) - 1, SPAN):
        length = min(SPAN, len(columns) - 1 - start)
        model.zero_grad()
        output, state = forward(columns[start : start + length], detached(state))
        loss = criterion(output, columns[start + 1 : start + 1 + length].view(-1))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for p in model.parameters():
            p.data.add_(p.grad, alpha=-2.0)
        losses.append(loss.item())
    return losses


def saved_and_loaded(model, path):
    with open(path, "wb") as file:
        torch.save(model, file)
    layers = torch.nn.modules
    classes = [Recurrent, layers.dropout.Dropout, layers.linear.Linear, layers.rnn.LSTM, layers.sparse.Embedding]
    classes += [Attending, F.relu, layers.activation.MultiheadAttention, layers.container.ModuleList]
    classes += [layers.linear.NonDynamicallyQuantizableLinear, layers.normalization.LayerNorm]
    classes += [layers.transformer.TransformerEncoder, layers.transformer.TransformerEncoderLayer]
    with open(path, "rb") as file, torch.serialization.safe_globals(classes):
        return torch.load(file)


def generate(model, device):
    model.eval()
    word, state, words = torch.ones(1, 1, dtype=torch.long).to(device), model.first_state(1), []
    with torch.no_grad():
        for _ in range(5):
            output, state = model(word, state)
            # At this temperature the draw is the most likely word.
            chosen = torch.multinomial((output - output.max()).squeeze().div(1e-5).exp().cpu(), 1)[0]
            word.fill_(chosen)
            words.append(list(range(WORDS))[chosen])
    return words


def main(args):
    torch.manual_seed(1)
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")
    corpus = torch.LongTensor(70)
    for place in range(len(corpus)):
        corpus[place] = place * place % WORDS
    corpus = torch.cat([corpus, torch.tensor([3, 1, 4]).type(torch.int64)])
    columns = corpus.narrow(0, 0, corpus.size(0) // 3 * 3).view(3, -1).t().contiguous().to(device)

    models = nn.ModuleList([Recurrent("LSTM"), Attending()]).to(device)
    experiment.share_first_weights(models, args.folder)
    forwards = [torch.compile(model) if args.compile else model for model in models]
    losses = [loss for model, forward in zip(models, forwards) for loss in train(model, forward, columns)]
    recurrent, attending = (saved_and_loaded(model, os.path.join(args.folder, "model.pt")) for model in models)
    recurrent.rnn.flatten_parameters()
    assert recurrent.decoder.weight is recurrent.encoder.weight
    experiment.report(losses, generate(recurrent, device) + generate(attending, device), forwards)


if __name__ == "__main__":
    main(experiment.options())
