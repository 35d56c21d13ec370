"""Floating-point primitives that Warp's language lacks. All of them vectorise on the CPU.

A parameter called ``like`` only selects float32 or float64; its value is not used.

Several functions round without a conversion instruction. Adding ``rounder`` (1.5·2^23 in float32)
to a small number pushes its fraction out of the mantissa. The sum, a *shifted integer*, has the
nearest integer in its low bits, and subtracting ``rounder`` again gives that integer as a float.
"""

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
    """Return a / b to 2 ULP, if b and 1/b are normal. On CUDA it costs a fifth of a division."""


@_generic.func_native("return x < low ? low : x;")
def at_least(x: Real, low: Real) -> Real:
    """Return max(x, low), or NaN if x is NaN, which ``wp.max`` would drop."""


@_generic.func_native("return x > high ? high : x;")
def at_most(x: Real, high: Real) -> Real:
    """Return min(x, high), or NaN if x is NaN."""


@_bitwise.func_native("return pow2(k);")
def pow2(k: int, like: Real) -> Real:
    """2^k in the type of ``like``, for a k at which that is a normal number."""


@_bitwise.func_native("""
const int e = wp::int32(U(bits(x)) << 1 >> (WIDTH + 1)) - BIAS;
return e < BIAS - 1 ? e : BIAS - 1;
""")
def exponent(x: Real) -> int:
    """Return floor(log2 |x|), clamped to the range in which ``pow2(-exponent)`` is valid."""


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
    """Return the constant whose addition turns a number into a shifted integer."""


@wp.func_native(per_backend("return __fadd_rd(x, 12582912.f);", "return floorf(x) + 12582912.f;"))
def floored(x: float) -> float:
    """Return floor(x) as a shifted integer, for |x| below 2^22."""


@wp.func_native(
    per_backend("return __saturatef(1.f - fabsf(x));", "return wp::max(1.f - fabsf(x), 0.f);")
)
def hat(x: float) -> float:
    """max(1 - |x|, 0), the weight of linear interpolation."""


@wp.func_native(
    per_backend("return __saturatef(x);", "x = x > 0.f ? x : 0.f; return x < 1.f ? x : 1.f;")
)
def saturated(x: float) -> float:
    """Clamp x to [0, 1], and take NaN to 0. On CUDA it is free after an addition or an fma."""


@_bitwise.func_native("return wp::int32(U(bits(x)) - U(bits(T(1.5) * pow2(WIDTH))));")
def rounded_integer(x: Real) -> int:
    """Convert a shifted integer to an int."""


@_bitwise.func_native("""
const U sign = U(bits(odd)) << (8 * sizeof(T) - 1);
return real(I((U(bits(k)) + BIAS) << WIDTH | sign));
""")
def signed_pow2(k: Real, odd: Real) -> Real:
    """Return (-1)^odd·2^k, where both arguments are shifted integers."""


def constant(single: float, double: float | None = None) -> Any:
    """Make ``f(like)``, which returns a constant. ``double`` is for float64, if it differs."""

    @_generic.func_native(
        f"return T({single!r});", f"return T({single if double is None else double!r});"
    )
    def value(like: Real) -> Real: ...

    return value


def polynomial(single: Sequence[float], double: Sequence[float]) -> Any:
    """Make ``f(x)`` by Horner's rule, from float32's and float64's coefficients, lowest first."""

    def horner(coefficients: Sequence[float], fused: str) -> str:
        *lower, top = coefficients
        statements = "".join(f"p = {fused}(p, x, T({c!r}));\n" for c in reversed(lower))
        return f"T p = T({top!r});\n{statements}return p;"

    @_generic.func_native(horner(single, "fmaf"), horner(double, "fma"))
    def evaluate(x: Real) -> Real: ...

    return evaluate


def economised(series: list[float], span: tuple[float, float], single: int, double: int) -> Any:
    """Make ``f(x)`` from a power series by Chebyshev economisation on the interval ``span``.

    ``single`` and ``double`` are the numbers of terms that float32 and float64 keep.
    """
    exact = np.polynomial.Polynomial(series)
    chebyshev = exact.convert(span, np.polynomial.Chebyshev)

    def shortened(terms: int) -> list[float]:
        dropped = (chebyshev - chebyshev.truncate(terms)).convert(kind=np.polynomial.Polynomial)
        return (exact - dropped).coef.tolist()[:terms]

    return polynomial(shortened(single), shortened(double))


@_generic.func_native("return T(INFINITY);")
def infinity(like: Real) -> Real:
    """Positive infinity."""


@_generic.func_native("return T(NAN);")
def not_a_number(like: Real) -> Real:
    """A quiet NaN."""
