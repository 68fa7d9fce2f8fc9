"""The `_foreach_*` ops."""

from op_table import Op

UNARY = (
    "abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 neg reciprocal round "
    "rsqrt sigmoid sign sin sinh sqrt tan tanh trunc"
)
BINARY = "add sub mul div pow maximum minimum clamp_max clamp_min"


def lists(make, n):
    return [[make(n + 1, 3), make(2)] for _ in range(3)]


def calls(T, xs, ys, zs):
    """Each op's name and the arguments after its first list."""
    yield from ((name, (), {}) for name in UNARY.split())
    yield from ((name, (other,), {}) for name in BINARY.split() for other in (ys, [0.3, 2]))
    yield "add", (ys,), {"alpha": 2}
    yield "mul", (ys[1][0],), {}
    yield "addcmul", (ys, zs, 0.5), {}
    yield "addcdiv", (ys, zs, T.tensor([2.0, 3.0])), {}
    yield "lerp", (ys, 0.25), {}
    yield "lerp", (ys, zs), {}


def in_both_forms(T, xs, ys, zs):
    results = []
    for name, args, kwargs in calls(T, xs, ys, zs):
        results.append(T._foreach_clone(xs))
        getattr(T, f"_foreach_{name}_")(results[-1], *args, **kwargs)
        results.append(getattr(T, f"_foreach_{name}")(xs, *args, **kwargs))
    return results


def others(T, xs, ys, zs):
    copied, cleared = T._foreach_clone(xs), T._foreach_clone(xs)
    T._foreach_copy_(copied, ys)
    T._foreach_zero_(cleared)
    norms = T._foreach_norm(xs), T._foreach_norm(xs, 1), T._foreach_powsum(xs, 3), T._foreach_max(xs)
    return copied, cleared, norms, T._foreach_pow(2.0, xs), T._foreach_mm(xs[:1], [ys[0].T])


OPS = [
    Op("_foreach_add", lists, call=in_both_forms, domain=(0.1, 0.9), order=0, dtypes=("float32",), sizes=(4, 0)),
    Op("_foreach_norm", lists, call=others, order=0),
    Op("_foreach_lerp", lists),
]
