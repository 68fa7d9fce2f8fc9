"""Arithmetic, logic and functions that work element by element. Ops with one signature share a record."""

import numpy as np

from op_table import BOOLEAN, COMPLEX, HALF, INTEGER, REAL, Op


def one(make, n):
    return (make(n, 3),)


def two(make, n):
    return make(n, 3), make(3)


def three(make, n):
    return make(n, 3), make(n, 1), make(3)


def with_specials(make, n):
    x = make(n, 4, grad=False)
    x[:, 1:] = [np.nan, np.inf, -np.inf]
    return (x,)


def each(names, inputs, module=None, **options):
    """One record, and so one compile, for the ops in `names`, which are in the package or in one of its modules."""
    first, *others = names = names.split()
    return Op(
        f"{module}.{first}" if module else first,
        inputs,
        call=lambda T, *xs: [getattr(getattr(T, module) if module else T, name)(*xs) for name in names],
        variant="+".join(others),
        **options,
    )


ALL = REAL + COMPLEX + INTEGER

OPS = [
    each("neg abs square sgn positive clone", one, dtypes=ALL + HALF),
    each("sign floor ceil trunc round", one, dtypes=REAL + INTEGER + HALF),
    each("frac deg2rad rad2deg erf erfc", one),
    each("exp exp2 expm1 sigmoid", one, dtypes=ALL + HALF),
    each("sqrt rsqrt reciprocal log log2 log10 log1p", one, dtypes=ALL + HALF, domain=(0.1, 3)),
    each("sin cos tan sinh cosh tanh", one, dtypes=ALL, domain=(-1.2, 1.2)),
    each("asin acos atan asinh atanh", one, dtypes=REAL + COMPLEX, domain=(-0.9, 0.9)),
    Op("acosh", one, dtypes=ALL, domain=(1.1, 3)),
    each("lgamma digamma erfinv logit", one, domain=(0.1, 0.9)),
    Op("logit", one, {"eps": 0.2}, domain=(0, 1)),
    Op("round", one, {"decimals": 1}),
    each("add sub rsub mul", two, dtypes=ALL + HALF),
    Op("add", two, call=lambda T, x, y: (T.add(x, y, alpha=2), x.sub(y, alpha=3), 2 - x, 3 * x, 1 + x), dtypes=ALL),
    each("div true_divide pow", two, dtypes=ALL, domain=(1, 3)),
    Op("pow", one, call=lambda T, x: (x**2, x**3, x**0.5, x**-2.0, x**1.7, 2**x), dtypes=ALL, domain=(1, 3)),
    each("remainder fmod", lambda make, n: (make(n, 3, low=-9, high=9), make(3)), dtypes=REAL + INTEGER, domain=(1, 3)),
    Op(
        "floor_divide",
        lambda make, n: (make(n, 3, low=-9, high=9), make(3, low=1, high=3)),
        call=lambda T, x, y: (
            x // y,
            x.floor_divide(-y),
            T.div(x, y, rounding_mode="trunc"),
            x.div(-y, rounding_mode="floor"),
        ),
        dtypes=REAL + INTEGER,
        order=0,
    ),
    each("maximum minimum fmax fmin copysign atan2", two, dtypes=REAL + INTEGER),
    each("hypot logaddexp logaddexp2 xlogy", two, domain=(0.1, 3)),
    Op("logaddexp", two, dtypes=COMPLEX),
    each("addcmul addcdiv lerp", three, dtypes=REAL + COMPLEX, domain=(0.2, 1)),
    Op(
        "addcmul",
        lambda make, n: (*three(make, n), n / 20),
        call=lambda T, x, y, z, value: (x.addcmul(y, z, value=value), x.lerp(y, value)),
    ),
    Op("clamp", three, dtypes=REAL + INTEGER),
    Op("clamp", one, call=lambda T, x: (x.clamp(-1, 1), x.clamp(max=0.5)), dtypes=REAL + INTEGER),
    each("clamp_min clamp_max", two, dtypes=REAL + INTEGER),
    each("eq ne lt le gt ge logical_and logical_or logical_xor isclose", two, dtypes=INTEGER + REAL + BOOLEAN),
    each("allclose equal", lambda make, n: (make(n, 3), make(n, 3)), dtypes=INTEGER + REAL),
    each("bitwise_and bitwise_or bitwise_xor", two, dtypes=INTEGER + BOOLEAN),
    each("bitwise_left_shift bitwise_right_shift", two, dtypes=INTEGER, domain=(0, 70)),
    each("bitwise_not logical_not", one, dtypes=INTEGER + BOOLEAN),
    each("isnan isinf isfinite nan_to_num", with_specials, dtypes=REAL + COMPLEX + HALF, order=0),
    each("isposinf isneginf", with_specials),
    Op("signbit", one, dtypes=REAL + INTEGER),
    Op("where", lambda make, n: (make.mask(n, 3), make(n, 1), make(3)), dtypes=ALL + BOOLEAN),
    Op("__radd__", one, call=lambda T, x: (2 + x, 2 - x, 2 * x, 2**x)),
    Op("__rmatmul__", lambda make, n: (make(3, 2), make(n, 3))),
    Op("masked_fill", lambda make, n: (make(n, 3), make.mask(3), 2), dtypes=ALL),
    Op("float", one, call=lambda T, x: (x.float(), x.double(), x.half(), x.long(), x.int(), x.bool()), order=0),
]
