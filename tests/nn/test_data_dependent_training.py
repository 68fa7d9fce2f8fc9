"""Training on as many points as the data gives, beside PyTorch."""

import numpy as np
import torch
from capture.test_data_dependent import mask_with

import pliant


def classifier(T):
    model = T.nn.Sequential(T.nn.Linear(2, 10), T.nn.ReLU(), T.nn.Linear(10, 1), T.nn.Sigmoid())
    generator = np.random.default_rng(0)
    with T.no_grad():
        for parameter in model.parameters():
            parameter.copy_(T.from_numpy(generator.uniform(-0.5, 0.5, tuple(parameter.shape)).astype(np.float32)))
    optimizer = T.optim.SGD(model.parameters(), lr=0.1)

    def step(mask, labels):
        optimizer.zero_grad()
        points = mask.nonzero().float()
        loss = T.nn.BCELoss()(model(points).squeeze(1), labels[: points.shape[0]])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, step


def test_a_classifier_of_nonzero_positions_trains_with_one_compile():
    (model, step), (peer, peer_step) = classifier(pliant), classifier(torch)
    compiled, labels = pliant.compile(step), (np.arange(20) % 3 == 0).astype(np.float32)
    for count in (10, 0, 1, 2, 20, 0, 7):
        mask = mask_with(count, (10, 2))
        loss, expected = (
            compiled(mask, pliant.tensor(labels)),
            peer_step(torch.tensor(mask.numpy()), torch.tensor(labels)),
        )
        np.testing.assert_allclose(loss.item(), expected.item(), rtol=1e-5)
        for ours, theirs in zip(model.parameters(), peer.parameters(), strict=True):
            np.testing.assert_allclose(ours.detach().numpy(), theirs.detach().numpy(), rtol=1e-5, atol=1e-6)
    assert compiled.compile_count == 1
