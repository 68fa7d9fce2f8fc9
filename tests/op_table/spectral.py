"""Fourier transforms and windows. They refuse an empty signal, and PyTorch also refuses an empty batch."""

from op_table import COMPLEX, INTEGER, REAL, Op

LENGTHS = (6, 2, 3, 19)
ANY = COMPLEX + REAL + INTEGER + ("complex64",)


def transform(name, dtypes=ANY, sizes=(6, 1, 2, 19), **kwargs):
    return Op(f"fft.{name}", lambda make, n: (make(2, 3, n),), kwargs, dtypes=dtypes, sizes=sizes)


def window(name):
    def call(T, n):
        return getattr(T, name)(n), getattr(T, name)(n, periodic=False, dtype=T.float64)

    return Op(name, lambda make, n: (n,), call=call, dtypes=("float64",))


def stft(variant, dtypes=REAL, **kwargs):
    return Op(
        "stft",
        lambda make, n: (make(2, n), make(6, dtype="real")),
        call=lambda T, x, window: T.stft(x, 8, 3, 6, window, return_complex=True, **kwargs),
        variant=variant,
        dtypes=dtypes,
        sizes=(20, 8, 9, 33),
    )


def istft(variant, frequencies, **kwargs):
    return Op(
        "istft",
        lambda make, n: (make(2, frequencies, n), make(8, low=0.5, dtype="real")),
        call=lambda T, x, window: T.istft(x, 8, 3, window=window, **kwargs),
        variant=variant,
        dtypes=(*COMPLEX, "complex64"),
        sizes=(5, 2, 11),
    )


def signal_windows(T, n):
    options = {name: {} for name in ("bartlett", "blackman", "cosine", "hamming", "hann", "nuttall")}
    options |= {"exponential": {"tau": 3}, "gaussian": {"std": 2}, "kaiser": {"beta": 5}}
    options |= {"general_cosine": {"a": [0.4, 0.5, 0.1]}, "general_hamming": {"alpha": 0.6}}
    return [
        getattr(T.signal.windows, name)(n, sym=sym, dtype=T.float64, **options[name])
        for name in options
        for sym in (True, False)
    ]


OPS = [
    transform("fft"),
    transform("ifft", n=5, norm="ortho"),
    transform("fft2", s=(4, -1), norm="forward"),
    transform("ifft2"),
    transform("fftn", dim=(2, 0)),
    transform("ifftn", s=(2, 7)),
    transform("rfft", REAL + INTEGER),
    transform("rfft2", REAL, s=(2, 5), norm="ortho"),
    transform("rfftn", REAL, dim=(2, 1), norm="forward"),
    transform("irfft", sizes=LENGTHS),
    transform("irfft2", s=(3, 7), norm="ortho"),
    transform("irfftn", dim=(2, 1), norm="forward"),
    transform("hfft", n=7),
    transform("ihfft", REAL),
    transform("hfft2", s=(3, 7)),
    transform("hfftn", dim=(2, 1), norm="ortho"),
    transform("ihfft2", REAL),
    transform("ihfftn", REAL, norm="forward"),
    transform("fftshift", REAL + INTEGER, sizes=(6, 0, 1, 19)),
    transform("ifftshift", REAL + INTEGER, dim=-1),
    Op("fft.irfft", lambda make, n: (make(2, 5), n), variant="length", dtypes=COMPLEX, sizes=(6, 1, 9, 19)),
    Op("fft.fftfreq", lambda make, n: (n, 0.25), dtypes=("float32",)),
    Op("fft.rfftfreq", lambda make, n: (n,), dtypes=("float32",), sizes=(6, 1, 19)),
    window("hann_window"),
    window("hamming_window"),
    window("blackman_window"),
    window("bartlett_window"),
    window("kaiser_window"),
    Op("signal.windows.hann", lambda make, n: (n,), call=signal_windows, dtypes=("float64",)),
    stft("reflect"),
    stft("circular", COMPLEX, pad_mode="circular", normalized=True),
    stft("constant", pad_mode="constant", onesided=False),
    stft("replicate", pad_mode="replicate"),
    stft("uncentred", center=False),
    istft("real", 5),
    istft("length", 5, length=16, center=False, normalized=True),
    istft("complex", 8, onesided=False, return_complex=True),
]
