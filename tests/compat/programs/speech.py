"""A CTC speech model: a strided convolution, a packed bidirectional GRU, a data loader, and greedy decoding."""

import itertools

import experiment
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.utils.data as data

BANDS, WIDTH, LETTERS = 6, 8, 5


class Recordings(data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        random = np.random.default_rng(index)
        frames = random.normal(size=(random.integers(12, 30), BANDS))
        return torch.FloatTensor(frames), random.integers(1, LETTERS, size=random.integers(1, 4)).tolist()


def collate(samples):
    samples = sorted(samples, key=lambda sample: sample[0].size(0), reverse=True)
    sounds = nn.utils.rnn.pad_sequence([sound for sound, _ in samples], batch_first=True).unsqueeze(1).transpose(2, 3)
    sizes, text_sizes = torch.IntTensor(len(samples)), torch.IntTensor(len(samples))
    for row, (sound, text) in enumerate(samples):
        sizes[row], text_sizes[row] = len(sound), len(text)
    return sounds, sizes, torch.IntTensor([letter for _, text in samples for letter in text]), text_sizes


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        convolution = nn.Conv2d(1, 2, kernel_size=(3, 5), stride=(2, 2), padding=(1, 2), bias=False)
        self.front = nn.Sequential(convolution, nn.BatchNorm2d(2), nn.Hardtanh(0, 20, inplace=True))
        self.rnn = nn.GRU(input_size=BANDS, hidden_size=WIDTH, bidirectional=True, bias=True)
        self.back = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, LETTERS, bias=False))

    def forward(self, sounds, sizes):
        sizes = sizes.cpu().int()
        for layer in self.front.modules():
            if type(layer) is nn.modules.conv.Conv2d:
                sizes = (sizes + 2 * layer.padding[1] - layer.kernel_size[1]) // layer.stride[1] + 1
        x = self.front(sounds)
        is_silent = torch.BoolTensor(x.size()).fill_(0)
        is_silent |= torch.arange(x.size(3)) >= sizes.view(-1, 1, 1, 1)
        x = x.masked_fill(is_silent.cuda() if x.is_cuda else is_silent, 0)
        batch, channels, bands, time = x.size()
        x = x.view(batch, channels * bands, time).permute(2, 0, 1).contiguous()
        x, _ = nn.utils.rnn.pad_packed_sequence(self.rnn(nn.utils.rnn.pack_padded_sequence(x, sizes))[0])
        time, batch = x.size(0), x.size(1)
        x = x.view(time, batch, 2, -1).sum(2).view(time * batch, -1)
        return F.log_softmax(self.back(x).view(time, batch, -1), dim=2), sizes


def main(args):
    torch.manual_seed(1)
    torch.backends.cudnn.benchmark = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    loader = data.DataLoader(dataset=Recordings(), batch_size=3, shuffle=False, collate_fn=collate, num_workers=0)
    model, criterion = Listener().to(device), nn.CTCLoss(blank=0, zero_infinity=True).to(device)
    experiment.share_first_weights(model, args.folder)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, steps_per_epoch=len(loader), epochs=2)

    def loss_of(sounds, sizes, texts, text_sizes):
        log_probs, sizes = model(sounds, sizes)
        return criterion(log_probs, texts, sizes, text_sizes)

    loss_of = torch.compile(loss_of) if args.compile else loss_of
    losses = []
    for batch in loader:
        optimizer.zero_grad()
        loss = loss_of(*(part.to(device) for part in batch))
        assert not torch.isnan(loss).any()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters=model.parameters(), max_norm=400)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())

    model.eval()
    with torch.set_grad_enabled(False):
        log_probs, sizes = model(*next(iter(loader))[:2])
    rows = (row[:size].tolist() for row, size in zip(torch.argmax(log_probs.transpose(0, 1), dim=2), sizes))
    experiment.report(losses, [[letter for letter, _ in itertools.groupby(row) if letter] for row in rows], [loss_of])


if __name__ == "__main__":
    main(experiment.options())
