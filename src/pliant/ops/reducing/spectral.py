"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

from pliant.core.dtypes import DType, computation_dtype
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor, shape_of, size_of
from pliant.ops.pointwise.complex_parts import view_as_real
from pliant.ops.shaping.shapes import part, placed, resized
from pliant.primitives import fourier
from pliant.primitives.checks import ensure
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert
from pliant.primitives.indexing import scatter
from pliant.sizes import require, require_equal, require_shape, sym_min

__all__ = ["istft", "stft"]

# A sample whose windows have less energy than this cannot be recovered.
_LEAST_OVERLAP = 1e-11


def _framing(
    op: str, n_fft: int, hop_length: int | None, win_length: int | None, window: Tensor | None, dtype: DType
) -> tuple[int, int, Tensor]:
    """The frame length, the hop, and the window centred in a frame."""
    n_fft = size_of(n_fft)
    hop = n_fft // 4 if hop_length is None else size_of(hop_length)
    width = n_fft if win_length is None else size_of(win_length)
    require(hop > 0, op + ": expected hop_length > 0, but got {}", hop)
    require((width > 0) & (width <= n_fft), op + ": expected 0 < win_length <= n_fft, but got {} and {}", width, n_fft)
    if window is None:
        window = full(shape=(width,), value=1, dtype=dtype.to_real())
    template = op + ": the window has shape {}, but win_length makes that {}"
    require_shape(expect_tensor(op, window, "window").shape, (width,), template)
    return n_fft, hop, placed(window, 0, (n_fft - width) // 2, n_fft)


def _extended(signal: Tensor, margin: int, mode: str) -> Tensor:
    """The signal with `margin` more samples at each end."""
    size = signal.shape[-1]
    if mode == "constant":
        return placed(signal, signal.ndim - 1, margin, size + 2 * margin)
    limits = {"reflect": margin < size, "circular": margin <= size, "replicate": size > 0}
    if mode not in limits:
        raise NotImplementedError(f"stft: pad_mode must be 'constant' or one of {tuple(limits)}, not {mode!r}")
    template = "stft: {} samples are too few to pad by {} in mode {}; use a smaller n_fft, or pad_mode='constant'"
    require(limits[mode], template, size, margin, mode)
    positions = iota(length=size + 2 * margin) - margin
    if mode == "reflect":
        positions = size - 1 - (size - 1 - positions.abs()).abs()
    else:
        positions = positions % size if mode == "circular" else positions.clamp(0, size - 1)
    return signal.index_select(-1, positions)


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Tensor:
    """The spectra of overlapping frames of a signal, or of a batch of signals, as `(..., frequency, frame)`."""
    if expect_tensor("stft", input).ndim not in (1, 2) or not input.dtype.is_inexact:
        raise RuntimeError(f"stft: expected a 1-D or 2-D inexact tensor, not a {input.ndim}-D one of {input.dtype}")
    n_fft, hop, window = _framing("stft", n_fft, hop_length, win_length, window, input.dtype)
    is_complex = input.dtype.is_complex or window.dtype.is_complex
    if return_complex is None and not is_complex:
        raise RuntimeError("stft: a real input needs the argument return_complex; pass return_complex=True")
    if onesided and is_complex:
        raise RuntimeError("stft: the spectrum of a complex input or window is not symmetric; pass onesided=False")
    signal = convert(input, computation_dtype(input.dtype))
    signal = _extended(signal, n_fft // 2, pad_mode) if center else signal
    require(n_fft <= signal.shape[-1], "stft: n_fft is {}, but there are only {} samples", n_fft, signal.shape[-1])
    frames = signal.unfold(-1, n_fft, hop) * window
    params = {"axes": (input.ndim,), "power": 0.5 if normalized else 0}
    if is_complex or onesided is False:
        spectra = fourier.fft(convert(frames, frames.dtype.to_complex()), inverse=False, **params)
    else:
        spectra = fourier.rfft(frames, **params)
    spectra = spectra.transpose(-1, -2)
    return view_as_real(spectra) if return_complex is False else spectra


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """The sum of `(frame, sample, ...)` along one time axis, with each frame `hop` later than the one before."""
    count, n_fft, *batch = frames.shape
    times = iota(length=count).unsqueeze(1) * hop + iota(length=n_fft)
    zeros = full(shape=(n_fft + hop * (count - 1), *batch), value=0, dtype=frames.dtype)
    return scatter(zeros, frames, times, combiner="add")


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signal whose `stft` is closest to `input`. `length` trims it, or pads it with zeros."""
    if expect_tensor("istft", input).ndim not in (2, 3) or not input.dtype.is_complex:
        raise RuntimeError(f"istft: expected a 2-D or 3-D complex tensor, not a {input.ndim}-D one of {input.dtype}")
    n_fft, hop, window = _framing("istft", n_fft, hop_length, win_length, window, input.dtype)
    frequencies, count = input.shape[-2:]
    onesided = bool(frequencies != n_fft) if onesided is None else onesided
    expected = n_fft // 2 + 1 if onesided else n_fft
    require_equal(frequencies, expected, "istft: n_fft={} needs {} frequencies, not {}", n_fft, expected, frequencies)
    require(count > 0, "istft: the input of shape {} has no frames", tuple(input.shape))
    if (onesided and return_complex) or (window.dtype.is_complex and not return_complex):
        raise RuntimeError("istft: return_complex=True is needed for a complex window, and needs onesided=False")

    spectra = input.permute(list(range(input.ndim))[::-1])
    params = {"axes": (1,), "power": 0.5 if normalized else 1}
    if return_complex:
        frames = fourier.fft(spectra, inverse=True, **params)
    else:
        frames = fourier.irfft(resized(spectra, 1, n_fft // 2 + 1), length=n_fft, **params)
    window = window.reshape(n_fft, *[1] * (input.ndim - 2))
    signal = _overlapped(frames * window, hop)
    energy = _overlapped((window * window).expand(count, *window.shape), hop)

    start = n_fft // 2 if center else 0
    length = signal.shape[0] - 2 * start if length is None else shape_of("istft", [length])[0]
    kept = sym_min(length, signal.shape[0] - start)
    signal, energy = (part(x, 0, start, kept) for x in (signal, energy))
    ensure(energy.abs() >= _LEAST_OVERLAP, "istft: the windows leave a sample uncovered; use a smaller hop_length")
    return placed(signal / energy, 0, 0, length).transpose(0, -1)
