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


@pytest.mark.parametrize("run", [lambda f: f, pliant.compile])
def test_the_ex_forms_report_what_the_plain_ones_raise(run):
    matrices = pliant.tensor(SINGULAR)
    reports = run(lambda a: (linalg.inv_ex(a).info, linalg.lu_factor_ex(a).info, linalg.cholesky_ex(a).info))(matrices)
    assert [info.tolist() for info in reports] == [[0, 3], [0, 3], [0, 2]]
    assert run(lambda a: linalg.cond(a, 1))(matrices).tolist() == [9, np.inf]
    for op in (linalg.lu_factor, lambda a: linalg.cholesky_ex(a, check_errors=True)):
        with pytest.raises(linalg.LinAlgError):
            run(op)(matrices)


@pytest.mark.parametrize("run", [lambda f: f, pliant.compile])
@pytest.mark.parametrize("pivot", [0, 4, -3])
@pytest.mark.parametrize("solve", [linalg.lu_solve, linalg.ldl_solve])
def test_pivots_out_of_range_raise(run, pivot, solve):
    with pytest.raises(RuntimeError, match=f"the pivot {pivot}"):
        run(solve)(pliant.eye(3), pliant.tensor([1, 2, pivot], dtype=pliant.int32), pliant.ones(3, 1))


def test_a_complete_basis_has_the_derivative_of_the_reduced_one():
    tall = np.random.default_rng(0).standard_normal((5, 2))
    check_op(lambda a: (linalg.qr(a, "complete").Q[:, :2], linalg.qr(a, "complete").R), (tall,), order=2, modes=())


def test_the_exponential_of_a_matrix_that_is_not_finite():
    result = linalg.matrix_exp(pliant.tensor([[[np.inf, 1], [0, 1]], [[0, 1], [0, 0]]]))
    assert result[0].isnan().all() and result[1].tolist() == [[1, 1], [0, 1]]
