"""Fast exp, log, division and logistic functions, good to 8 roundings over the whole range.

In float32 on CUDA they use the special-function unit wherever its *relative* error is small.
Elsewhere they are polynomials, which the CPU's compiler can vectorise.
"""

import warp as wp

from xraygrad_kernels.math.bits import (
    fma,
    infinity,
    ldexp,
    nearest_log2,
    not_a_number,
    polynomial,
    pow2,
    quotient,
    rounder,
)
from xraygrad_kernels.math.numerics import ln2, log_near_one, signed_exp2, split, split_exp
from xraygrad_kernels.runtime.build import Overloads, Real, on_cuda, per_backend

_generic = Overloads()
# (2·atanh z - 2z) / z³, for |z| ≤ 1/3.
_longer_atanh_series = polynomial(*([2 / n for n in range(3, end, 2)] for end in (15, 35)))


@_generic.func_native(per_backend("return true;", "return false;"), "return false;")
def _in_hardware(like: Real) -> bool:
    """Return whether the special-function unit serves this type on this back end."""


@_generic.func_native(per_backend("return __log2f(x);", "return x;"), "return x;")
def _hardware_log2(x: Real) -> Real:
    """Return log2 x with an absolute error of 2^-22, which is too much near x = 1."""


@_generic.func_native(
    per_backend(
        'T q; asm("div.full.f32 %0, %1, %2;" : "=f"(q) : "f"(a), "f"(b)); return q;',
        "return a / b;",
    ),
    "return a / b;",
)
def divide(a: Real, b: Real) -> Real:
    """a / b to 2 ULP."""


@wp.func
def exp(x: Real) -> Real:
    if on_cuda():
        return wp.exp(x)
    p, k = split_exp(x)
    return ldexp(type(x)(1) + p, k)


@_generic.func_native(
    per_backend(
        'T y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y;', "return x;"
    ),
    "return x;",
)
def _hardware_exp2(x: Real) -> Real: ...


@wp.func(inline=True)
def exp2(x: Real) -> Real:
    """2^x, or 0 where that is subnormal."""
    if _in_hardware(x):
        return _hardware_exp2(x)
    return signed_exp2(x, rounder(x))


@wp.func
def _software_log(x: Real) -> Real:
    zero = type(x)(0)
    one = type(x)(1)
    m, k = split(x)
    j = nearest_log2(m, one)
    value = fma(type(x)(j + k), ln2(x), log_near_one(m * pow2(-j, x) - one))
    value = wp.where(x == infinity(x), x, value)
    return wp.where(x > zero, value, wp.where(x == zero, -infinity(x), not_a_number(x)))


@wp.func
def log_far(x: Real) -> Real:
    """Return log x for x far from 1, which means outside (2/3, 3/2)."""
    if _in_hardware(x):
        return ln2(x) * _hardware_log2(x)
    return _software_log(x)


@wp.func
def log(x: Real) -> Real:
    if _in_hardware(x):
        f = x - type(x)(1)
        return wp.where(f > type(x)(-0.328125) and f < type(x)(0.5), log_near_one(f), log_far(x))
    return _software_log(x)


@wp.func
def log1p_small(x: Real) -> Real:
    """log(1 + x), for -1/2 ≤ x ≤ 1."""
    z = quotient(x, type(x)(2) + x)  # the result is 2·atanh z, and 2z = x - x·z
    return fma(z, fma(z * z, _longer_atanh_series(z * z), -x), x)


@_generic.func_native("return -fabsf(x);", "return -fabs(x);")
def _minus_abs(x: Real) -> Real: ...


@wp.func
def softplus_excess(x: Real) -> Real:
    """Return log(1 + e^-|x|), which is softplus(x) - max(x, 0)."""
    return log1p_small(exp(_minus_abs(x)))


@wp.func
def sigmoids(x: Real) -> tuple[Real, Real]:
    """Return 1 / (1 + e^-x) and one minus that, with no overflow or cancellation in either."""
    one = type(x)(1)
    small = exp(_minus_abs(x))
    greater = quotient(one, one + small)
    positive = x > type(x)(0)
    sigmoid = wp.where(positive, greater, small * greater)
    return sigmoid, wp.where(positive, small * greater, greater)
