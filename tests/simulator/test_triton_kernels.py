"""Another compiler's PTX, which is known to be right on hardware, must be right here."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from simulator.launching import Unset, launch

FOLDER = Path(__file__).parent / "triton"


@pytest.mark.parametrize(
    ("name", "dtype", "total"),
    [
        ("float16", np.float16, np.float32),
        ("bfloat16_transposed", ml_dtypes.bfloat16, np.float32),
        ("float32", np.float32, np.float32),
        ("float64", np.float64, np.float64),
    ],
)
def test_products_on_tensor_cores(name, dtype, total, report):
    rng = np.random.default_rng(0)
    left, right = rng.integers(-99, 99, (32, 32)), rng.integers(-99, 99, (32, 16))
    stored = [(x.T if "transposed" in name else x).astype(dtype) for x in (left, right)]
    ptx = (FOLDER / f"{name}.ptx").read_text()
    *_, result = launch(ptx, "product", [*stored, Unset((32, 16), total), None, None], threads=64, shared_bytes=16384)
    assert "mma.sync" in ptx
    np.testing.assert_array_equal(result, left @ right)
    traffic = report.launches[-1].traffic
    assert traffic.sectors == traffic.needed_sectors == sum(x.nbytes for x in (*stored, result)) // 32


def test_reductions_and_scans_by_shuffles():
    rows = np.random.default_rng(0).standard_normal((5, 77), np.float32)
    arguments = [rows, Unset(rows.shape, np.float32), Unset(rows.shape, np.float32), 77, None, None]
    ptx = (FOLDER / "softmax_and_scan.ptx").read_text()
    _, shares, sums = launch(ptx, "softmax_and_scan", arguments, blocks=5, threads=64, shared_bytes=64)
    np.testing.assert_allclose(shares, np.exp(rows) / np.exp(rows).sum(1, keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(sums, rows.cumsum(1), atol=1e-5)
