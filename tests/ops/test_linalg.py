"""What the op table cannot say about linear algebra and Fourier transforms."""

import numpy as np
import pytest

import pliant
from pliant import linalg
from pliant.testing import assert_close, check_op

SINGULAR = np.array([[[1.0, 2, 0], [0, 1, 0], [0, 0, 3]], [[1, 2, 3], [2, 4, 6], [0, 1, 1]]])


@pytest.mark.parametrize("run", [lambda f: f, pliant.compile])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (linalg.inv, r"matrix \(1,\) of the batch is singular"),
        (lambda a: linalg.solve(a, a), r"matrix \(1,\) of the batch is singular"),
        (lambda a: linalg.cholesky(a - 0.9), "not positive-definite"),
        (lambda a: linalg.cholesky(a * np.nan), "not positive-definite"),
        (lambda a: linalg.svdvals(a / 0), "NaN or infinity"),
    ],
)
def test_unfit_matrices_raise(run, function, message):
    with pytest.raises(linalg.LinAlgError, match=message):
        run(function)(pliant.tensor(SINGULAR))


@pytest.mark.parametrize("scale", [1, 1 + 2j])
def test_the_determinant_has_its_true_gradient_at_a_singular_matrix(scale):
    check_op(linalg.det, SINGULAR * scale, reference=np.linalg.det, order=1, modes=())


def test_the_pseudoinverse_of_singular_and_of_orthogonal_matrices():
    assert_close(linalg.pinv(pliant.tensor(SINGULAR)), np.linalg.pinv(SINGULAR))
    check_op(linalg.pinv, np.eye(3, 4), modes=())


def test_istft_inverts_stft_at_any_length_with_one_compile():
    @pliant.compile
    def round_trip(signal):
        window = pliant.hann_window(16)
        spectra = pliant.stft(signal, 16, window=window, return_complex=True)
        return pliant.istft(spectra, 16, window=window, length=signal.shape[-1])

    for signal in map(pliant.randn, (64, 9, 101)):
        assert_close(round_trip(signal), signal)
    assert round_trip.compile_count == 1
