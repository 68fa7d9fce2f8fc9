"""Products whose right operand is a formula: weights that are stored narrow, and heads that are repeated."""

import re

import numpy as np
import pytest
from backend.native import TARGETS, fenced
from compiler.test_programs import build, only, run

import pliant
from pliant.compiler import kernel_ir as ir
from pliant.compiler.contraction import Contraction
from pliant.nn import functional as F


def nibbles(packed):
    halves = (packed.int().unflatten(-1, (-1, 1, 16)) << (28 - 4 * pliant.arange(2).int()[:, None])) >> 28
    return halves.flatten(-3).float()


# The stored shape for N columns and a depth of K, and the [K, N] operand that is made of it.
FORMS = {
    "int8 rows": (lambda n, k: (n, k), lambda w: w.float().T),
    "bfloat16 rows": (lambda n, k: (n, k), lambda w: w.float().T),
    "int8 columns": (lambda n, k: (k, n), lambda w: w.float()),
    "int4": (lambda n, k: (n, k // 2), lambda w: nibbles(w).T),
}


@pytest.mark.parametrize(
    ("form", "target", "columns", "depth"),
    [
        ("int8 rows", "avx2", 131, 4500),
        ("int8 rows", "neon", 1, 7),
        ("bfloat16 rows", "avx512", 70, 577),
        ("int8 columns", "avx512", 131, 700),
        ("int4", "avx2", 37, 608),
        ("int4", "avx512", 300, 1024),
    ],
)
def test_a_narrow_weight_is_never_widened_in_memory(form, target, columns, depth):
    shape, widen = FORMS[form]
    random = np.random.default_rng(0)
    stored = random.integers(-128, 128, shape(columns, depth), np.int8)
    if form == "bfloat16 rows":
        stored = stored.astype(pliant.bfloat16.numpy)

    def rows(count):
        # Small integers make every sum exact.
        return fenced(random.integers(-2, 3, (count, depth)).astype(np.float32))

    program = build(lambda x, w: [(x @ widen(w.view(stored.shape))).relu()], rows(2), stored, target=TARGETS[target])
    for count in (0, 1, 2, 7, 16, 100):
        steps = run(program, rows(count), fenced(stored))
    assert len(only(steps, Contraction)) == 1
    assert not any(buffer.length == columns * depth for step in only(steps, ir.Acquire) for buffer in step.buffers)


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("dtype", [pliant.float32, pliant.bfloat16])
def test_shared_heads_are_read_from_the_cache_where_it_lies(queries, dtype):
    def attend(q, cache, length):
        seen = cache.view(2, 1, 3, 500, 16)[:, :, :, :length].float()
        return F.scaled_dot_product_attention(q.view(1, 9, queries, 16), *seen, enable_gqa=True)

    compiled, q, cache = pliant.compile(attend), pliant.randn(9 * queries * 16), pliant.randn(48_000).to(dtype)
    for length in (7, 0, 1, 333):
        repeated = cache.view(2, 1, 3, 500, 16)[:, :, :, :length].double().repeat_interleave(3, 2)
        expected = (q.view(1, 9, queries, 16).double() @ repeated[0].mT / 4).softmax(-1) @ repeated[1]
        pliant.testing.assert_close(compiled(q, cache, length), expected.float())
    acquired = re.findall(r"float32\[[^]]*]", str(compiled.explain(q, cache, 7)).partition("acquire")[2])
    assert acquired and not any("500" in shape and "16" in shape for shape in acquired), acquired
