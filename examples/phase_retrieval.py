"""Phase retrieval: recover a wavefront from images that record only its intensity.

The parameters are real, the fields are complex, and the loss is real again. Autograd needs no help with that.
"""

import math

import pliant


def images(phase: pliant.Tensor, masks: pliant.Tensor) -> pliant.Tensor:
    """The far-field amplitude of a wave with this phase, seen through each of the masks."""
    field = pliant.polar(pliant.ones_like(phase), phase)
    return pliant.fft.fft2(masks * field, norm="ortho").abs()


def main(size: int = 32, steps: int = 150) -> float:
    """Fit the phase, and return the largest error in radians."""
    pliant.manual_seed(0)
    axis = pliant.linspace(-1, 1, size)
    truth = 1.5 * (axis[:, None] ** 2 - axis**2) + 0.5 * (3 * axis).sin()
    masks = (2j * math.pi * pliant.rand(6, size, size)).exp()
    measured = images(truth, masks)

    phase = pliant.zeros(size, size, requires_grad=True)
    optimizer = pliant.optim.Adam([phase], lr=0.1)

    @pliant.compile
    def step(masks: pliant.Tensor, measured: pliant.Tensor) -> pliant.Tensor:
        optimizer.zero_grad()
        loss = (images(phase, masks) - measured).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    for index in range(steps):
        loss = step(masks, measured)
        if index % 30 == 0:
            print(f"step {index:3}: loss {loss.item():.2e}")

    # A constant added to the phase changes no image, so take it out before comparing.
    residual = (1j * (phase.detach() - truth)).exp()
    error = (residual / residual.mean()).angle().abs().max().item()
    print(f"largest phase error: {error:.4f} rad, after {step.compile_count} compile")
    return error


if __name__ == "__main__":
    main()
