"""Independent answers: mpmath for formulas, and plain NumPy in float64 for whole arrays."""

import ml_dtypes
import mpmath as mp
import numpy as np

mp.mp.dps = 120


def exact(function, *arrays):
    """``function`` of each element of the broadcast arrays, as a flat list of mpmath numbers."""
    columns = (a.ravel().tolist() for a in np.broadcast_arrays(*arrays))
    return [function(*map(mp.mpf, row)) for row in zip(*columns, strict=True)]


def _spacing(value, info):
    """The distance between floats around an exact value."""
    exponent = mp.frexp(value)[1] if value and mp.isfinite(value) else info.minexp
    return mp.ldexp(1, max(exponent, info.minexp + 1) - 1 - info.nmant)


def _assert_close(got, expected, allowed, what):
    largest = mp.mpf(float(ml_dtypes.finfo(got.dtype).max))
    for k, (g, e, slack) in enumerate(
        zip(got.astype("f8").ravel().tolist(), expected, allowed, strict=True)
    ):
        overflows = np.isinf(g) and mp.sign(g) * e + slack >= largest
        assert overflows or g == e or abs(g - e) <= slack, (
            f"{what}[{k}] is {g!r}, not {mp.nstr(e, 17)} ± {mp.nstr(slack, 3)}"
        )


def assert_ulps(got, expected, ulps, what="result"):
    """Within ``ulps`` of the exact values, and within 1 where those are subnormal."""
    info = ml_dtypes.finfo(got.dtype)
    allowed = [_spacing(e, info) * (1 if abs(e) < float(info.tiny) else ulps) for e in expected]
    _assert_close(got, expected, allowed, what)


def conditioned(function, arrays, arithmetic):
    """Exact values, and the promised bound on each: 32·u·(|f| + Σ|xᵢ·∂f/∂xᵢ|)."""
    step, u = mp.mpf(10) ** -45, float(np.finfo(arithmetic).eps) / 2

    def bound(*x):
        f = function(*x)
        if not mp.isfinite(f):
            return f, 0
        moved = (function(*x[:k], v * (1 - step), *x[k + 1 :]) for k, v in enumerate(x))
        return f, 32 * u * (abs(f) + sum(abs(m - f) for m in moved) / step)

    return zip(*exact(bound, *arrays), strict=True)


def assert_conditioned(got, function, arrays, what="result"):
    """Within the promised bound, plus the rounding to the stored type.

    If ``got`` has fewer elements than the arrays, it is their sum over the leading axes.
    """
    info = ml_dtypes.finfo(got.dtype)
    values, bounds = (
        np.array(column, dtype=object).reshape(-1, got.size)
        for column in conditioned(function, arrays, np.promote_types(got.dtype, "f4"))
    )
    rounding = [sum(_spacing(v, info) for v in terms) for terms in values.T]
    _assert_close(got, values.sum(axis=0), bounds.sum(axis=0) + rounding, what)


def half_deviance(L, y, n0, exposure=1, background=0):
    rate = exposure * n0 * mp.exp(-L) + background
    if y == 0:
        return rate
    return rate - y + y * mp.log(y / rate) if rate else mp.inf


def half_deviance_derivatives(L, y, n0, exposure=1, background=0):
    """The derivatives in L, n0, exposure and background."""
    T = mp.exp(-L)
    slope = 1 - y / (exposure * n0 * T + background) if y else mp.mpf(1)
    return -exposure * n0 * T * slope, exposure * T * slope, n0 * T * slope, slope


def sum_to(values, shape):
    """The gradient of broadcasting ``shape`` over the trailing axes of ``values``."""
    size = int(np.prod(shape))
    return values.reshape(values.size // max(size, 1), size).sum(axis=0).reshape(shape)


def joseph_matrix(angles, columns, ny, nx, center, pitch=1.0, dy=1.0, dx=1.0):
    """The dense (views·columns, ny·nx) projector, from the ray's equation x·cos + y·sin = u."""
    x = (np.arange(nx) - (nx - 1) / 2)[None, :] * dx
    y = ((ny - 1) / 2 - np.arange(ny))[:, None] * dy
    rows = []
    for t in angles:
        shadow = max(abs(np.cos(t)) * dx, abs(np.sin(t)) * dy)
        for u in (np.arange(columns) - center) * pitch:
            miss = np.abs(x * np.cos(t) + y * np.sin(t) - u) / shadow
            rows.append((np.maximum(1 - miss, 0) * dx * dy / shadow).ravel())
    return np.array(rows)


def total_variation(volume, smoothing):
    volume = np.asarray(volume, np.float64)
    steps = (np.diff(volume, axis=k, append=volume.take([-1], axis=k)) for k in range(3))
    return (np.sqrt(sum(step**2 for step in steps) + smoothing**2) - smoothing).sum()


def finite_differences(function, x, step=1e-6):
    x = np.asarray(x, np.float64)
    nudges = step * np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([(function(x + h) - function(x - h)) / (2 * step) for h in nudges], x.shape)
