"""Floating-point primitives that Warp's language lacks. All of them vectorise on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp

from xraygrad_kernels.runtime.build import Overloads, Real, per_backend

# The integer type, mantissa width and exponent bias of each format, and casts to and from it.
_CASTS = """
auto bits = [](T v) { I i; memcpy(&i, &v, sizeof(T)); return i; };
auto real = [](I i) { T v; memcpy(&v, &i, sizeof(T)); return v; };
auto pow2 = [&](int k) { return real(I(U(k + BIAS) << WIDTH)); };
(void)bits; (void)pow2;
"""
_SINGLE = "using I = wp::int32; using U = wp::uint32; constexpr int WIDTH = 23, BIAS = 127;"
_DOUBLE = "using I = wp::int64; using U = wp::uint64; constexpr int WIDTH = 52, BIAS = 1023;"
_generic = Overloads()
_bitwise = Overloads(_SINGLE + _CASTS, _DOUBLE + _CASTS)


@_generic.func_native("return fmaf(a, b, c);", "return fma(a, b, c);")
def fma(a: Real, b: Real, c: Real) -> Real:
    """a·b + c, rounded once."""


@_generic.func_native(
    per_backend(
        'T r; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(b)); return a * r;', "return a / b;"
    ),
    "return a / b;",
)
def quotient(a: Real, b: Real) -> Real:
    """a / b to 2 ULP, where b and 1/b are normal numbers; a fifth of a division's cost on CUDA."""


@_generic.func_native("return x < low ? low : x;")
def at_least(x: Real, low: Real) -> Real:
    """max(x, low) that keeps a NaN in x, which ``wp.max`` swallows."""


@_generic.func_native("return x > high ? high : x;")
def at_most(x: Real, high: Real) -> Real:
    """min(x, high) that keeps a NaN in x."""


@_bitwise.func_native("return pow2(k);")
def pow2(k: int, like: Real) -> Real:
    """2^k in the type of ``like``, for a k at which that is a normal number."""


@_bitwise.func_native("""
const int e = wp::int32(U(bits(x)) << 1 >> (WIDTH + 1)) - BIAS;
return e < BIAS - 1 ? e : BIAS - 1;
""")
def exponent(x: Real) -> int:
    """floor(log2 |x|), held to the range in which ``pow2(-exponent)`` is valid."""


@_bitwise.func_native(
    "return wp::int32(I(U(bits(a)) - U(bits(b)) + (U(1) << (WIDTH - 1))) >> WIDTH);"
)
def nearest_log2(a: Real, b: Real) -> int:
    """The j that brings a / (b·2^j) into [2/3, 3/2], for positive normal a and b."""


@_bitwise.func_native("""
k = k < 2 - 2 * BIAS ? 2 - 2 * BIAS : k;
k = k > 2 * BIAS ? 2 * BIAS : k;
return m * pow2(k >> 1) * pow2(k - (k >> 1));
""")
def ldexp(m: Real, k: int) -> Real:
    """m·2^k for any k, where m is far from both ends of its type's range."""


@_bitwise.func_native("return T(1.5) * pow2(WIDTH);")
def rounder(like: Real) -> Real:
    """The number whose addition rounds to an integer and leaves it in the low bits."""


@wp.func_native(per_backend("return __fadd_rd(x, 12582912.f);", "return floorf(x) + 12582912.f;"))
def floored(x: float) -> float:
    """floor(x) plus ``rounder``, for |x| below 2^22."""


@wp.func_native(
    per_backend("return __saturatef(1.f - fabsf(x));", "return wp::max(1.f - fabsf(x), 0.f);")
)
def hat(x: float) -> float:
    """max(1 - |x|, 0), the weight of linear interpolation."""


@_bitwise.func_native("return wp::int32(U(bits(x)) - U(bits(T(1.5) * pow2(WIDTH))));")
def rounded_integer(x: Real) -> int:
    """The integer that adding ``rounder`` left in x."""


@_bitwise.func_native("""
const U sign = U(bits(odd)) << (8 * sizeof(T) - 1);
return real(I((U(bits(k)) + BIAS) << WIDTH | sign));
""")
def signed_pow2(k: Real, odd: Real) -> Real:
    """±2^k, negative if ``odd`` is; both are integers as adding ``rounder`` leaves them."""


def constant(single: float, double: float | None = None) -> Any:
    """Make ``f(like)``, a constant in the type of its argument and to that type's precision."""

    @_generic.func_native(
        f"return T({single!r});", f"return T({single if double is None else double!r});"
    )
    def value(like: Real) -> Real: ...

    return value


def polynomial(single: Sequence[float], double: Sequence[float]) -> Any:
    """Make ``f(x)``, Horner's rule over each type's coefficients, constant term first."""

    def horner(coefficients: Sequence[float], fused: str) -> str:
        *lower, top = coefficients
        steps = "".join(f"p = {fused}(p, x, T({c!r}));\n" for c in reversed(lower))
        return f"T p = T({top!r});\n{steps}return p;"

    @_generic.func_native(horner(single, "fmaf"), horner(double, "fma"))
    def evaluate(x: Real) -> Real: ...

    return evaluate


def economised(series: list[float], span: tuple[float, float], single: int, double: int) -> Any:
    """A power series cut to so many terms for each type, with the error spread over a span."""
    exact = np.polynomial.Polynomial(series)
    spread = exact.convert(span, np.polynomial.Chebyshev)
    dropped = (spread - spread.truncate(n) for n in (single, double))
    kept = ((exact - tail.convert(kind=type(exact))).coef.tolist() for tail in dropped)
    return polynomial(*(terms[:n] for terms, n in zip(kept, (single, double), strict=True)))


@_generic.func_native("return T(INFINITY);")
def infinity(like: Real) -> Real:
    """Positive infinity."""


@_generic.func_native("return T(NAN);")
def not_a_number(like: Real) -> Real:
    """A quiet NaN."""
