"""The walk over the grid points near one Gaussian, which adds it to a grid or sums against one.

A grid is periodic, with the axes (z, y, x), and lengths are in grid steps. A *patch* is 8 points
along x by a few planes along z. Its points are the lanes of a vector on the CPU, and the threads of
a warp on CUDA. Each patch that the Gaussian reaches moves up and down y from the Gaussian's ridge.
Along y, the ratio of one value to the next changes by a constant factor, so a step costs two
multiplications and no exponential.

Derivatives need the Gaussian times a quadratic in the distance from its centre. The ten *terms* of
that are 1, z, y, x, z², y², x², zy, zx and yx.
"""

import math
from functools import cache
from typing import Any, Literal

import warp as wp

from xraygrad_kernels.math.numerics import expm1, ln2
from xraygrad_kernels.runtime.build import DType, per_backend, struct
from xraygrad_kernels.runtime.memory import ctype

#: The points of a patch along x, and its planes by whether it runs on CUDA.
COLUMNS, PLANES = 8, {False: 2, True: 4}
#: A Gaussian is followed until it has fallen by at least this many powers of two.
REACH = 18
#: A patch also covers points further out. Those that have fallen this far are left out.
_NEGLIGIBLE = REACH + 2
#: No Gaussian may fall faster than exp(-STEEPEST·steps²), or a patch's corners could underflow.
STEEPEST = 0.5
#: What a walk does: it adds the Gaussian, adds it with narrower ones of the same shape, adds it
#: times a quadratic, or sums each term's product with the Gaussian and the grid.
Task = Literal["add", "add_several", "add_quadratic", "sum"]
Terms = wp.types.vector(10, wp.float64)

# Each back end defines V, one value for each point of a patch, and the operations on it. `here` is
# the Gaussian's value, and a CUDA thread skips the point if that is negligible. On CUDA the grid
# that is added to holds 64-bit integers.
_CUDA_LANES = f"""
using V = T;
const int lane = threadIdx.x % 32, own = lane / 8 * plane + lane % 8;
const V lane_z = lane / 8, lane_x = lane % 8;
auto mul_add = [](V a, V b, V c) {{ return fma(a, b, c); }};
auto power = [](V e) {{ return exp2(e); }};
auto counts = [](V here) {{ return here > T({2.0**-_NEGLIGIBLE}); }};
auto load = [&](int at, V here) {{ return counts(here) ? __ldg((T*)grid + (at + own)) : T(0); }};
auto add_to_grid = [&](int at, V here, V weight) {{
    auto* sum = (unsigned long long*)grid + (at + own);
    __builtin_assume(__isGlobal(sum));
    if (counts(here)) atomicAdd(sum, (unsigned long long)llrint(here * weight));
}};
"""
_CPU_LANES = """
typedef T V __attribute__((ext_vector_type(16), aligned(sizeof(T))));
typedef T Row __attribute__((ext_vector_type(8), aligned(sizeof(T))));
typedef I Bits __attribute__((ext_vector_type(16)));
const V lane_z = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
const V lane_x = {0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7};
auto mul_add = [](V a, V b, V c) { return __builtin_elementwise_fma(a, b, c); };
auto power = [&](V e) {
    const T rounder = T(3) * T(I(1) << (WIDTH - 1));
    const V shifted = e + rounder, rest = e - (shifted - rounder);
    V p = EXP2[0];
    #pragma unroll
    for (int k = 1; k < sizeof(EXP2) / sizeof(T); ++k) p = mul_add(p, rest, EXP2[k]);
    return (V)((Bits)p + ((Bits)shifted << WIDTH));
};
auto load = [&](int at, V here) {
    V v;
    v.lo = *(Row*)((T*)grid + at), v.hi = *(Row*)((T*)grid + at + plane);
    return v;
};
auto add_to_grid = [&](int at, V here, V weight) {
    const V v = mul_add(here, weight, load(at, here));
    *(Row*)((T*)grid + at) = v.lo, *(Row*)((T*)grid + at + plane) = v.hi;
};
"""
# The walk of one patch. `down` and `up` are the Gaussian in the rows `below` and `above`.
_PATCH_WALK = """
const V z = lane_z + offset.c[0], x = lane_x + offset.c[2];
const V aside = mul_add(z, -g.x_by_z, x);
const V along = mul_add(x, -g.y_by_x, mul_add(z, -g.y_by_z, offset.c[1]));
const V across = mul_add(z * g.fall.c[0], z, aside * g.fall.c[2] * aside);
const V first_ratio = power(mul_add(along, -2 * g.fall.c[1], -g.fall.c[1]));
V down = power(mul_add(along * -g.fall.c[1], along, -across));
down = across < T({negligible}) ? down : V(0);
V up = down * first_ratio;
V down_ratio = (1 + g.shrink) / first_ratio, up_ratio = mul_add(first_ratio, g.shrink, first_ratio);
const T y = offset.c[1] + T(0.5);
V out = T(0.5);  // The two rows of a step are at y - out and y + out.
const int last = corner + plane - row;
int below = corner + start * row, above = below;
{before}
#pragma unroll {unroll}
for (int step = 0; step < steps; ++step) {{
    above = above == last ? corner : above + row;
    {step}
    out += 1;
    below = below == corner ? last : below - row;
    down *= down_ratio, down_ratio = mul_add(down_ratio, g.shrink, down_ratio);
    up *= up_ratio, up_ratio = mul_add(up_ratio, g.shrink, up_ratio);
}}
{after}
"""
_TASKS = {
    "add": {
        "before": "const V weight = terms.c[0];",
        "step": "add_to_grid(below, down, weight), add_to_grid(above, up, weight);",
        "after": "",
    },
    # The terms are the Gaussian's weight, and then four pairs: a narrower Gaussian's weight, and by
    # what fraction its exponent is the greater. One atomic addition then serves them all.
    "add_several": {
        "before": """
            auto weight_at = [&](V distance) {
                const V exponent = mul_add(distance * -g.fall.c[1], distance, -across);
                V weight = terms.c[0];
                #pragma unroll
                for (int k = 1; k < 9; k += 2)
                    if (terms.c[k] != 0) weight += terms.c[k] * power(exponent * terms.c[k + 1]);
                return weight;
            };
        """,
        "step": """
            add_to_grid(below, down, weight_at(along + T(0.5) - out));
            add_to_grid(above, up, weight_at(along + T(0.5) + out));
        """,
        "after": "",
    },
    "add_quadratic": {
        "before": """
            const T* c = terms.c;
            const V slope = c[2] + c[7] * z + c[9] * x + 2 * c[5] * y;
            const V level = c[0] + z * (c[1] + c[4] * z + c[8] * x) + x * (c[3] + c[6] * x)
                + y * (slope - c[5] * y);
        """,
        "step": """
            const V even = mul_add(c[5] * out, out, level);
            add_to_grid(below, down, mul_add(slope, -out, even));
            add_to_grid(above, up, mul_add(slope, out, even));
        """,
        "after": "",
    },
    "sum": {
        "before": "V by_1 = 0, by_out = 0, by_out2 = 0;",
        "step": """
            const V upper = up * load(above, up), lower = load(below, down);
            const V even = mul_add(down, lower, upper), odd = mul_add(-down, lower, upper);
            by_1 += even;
            by_out = mul_add(odd, out, by_out), by_out2 = mul_add(even, out * out, by_out2);
        """,
        "after": """
            V* sums = (V*)terms.c;
            const V by_z = by_1 * z, by_y = mul_add(by_1, y, by_out), by_x = by_1 * x;
            sums[0] += by_1, sums[1] += by_z, sums[2] += by_y, sums[3] += by_x;
            sums[4] = mul_add(by_z, z, sums[4]), sums[6] = mul_add(by_x, x, sums[6]);
            sums[5] += mul_add(by_y + by_out, y, by_out2);
            sums[7] = mul_add(by_y, z, sums[7]), sums[8] = mul_add(by_z, x, sums[8]);
            sums[9] = mul_add(by_y, x, sums[9]);
        """,
    },
}


def _number_format(real: DType) -> str:
    """Return C++ that names the float type, its bits, and the Taylor series of 2^x for |x| ≤ ½."""
    integer, width, degree = ("int32", 23, 6) if real is wp.float32 else ("int64", 52, 12)
    series = ", ".join(repr(math.log(2) ** k / math.factorial(k)) for k in range(degree, -1, -1))
    return f"using T = wp::{real.__name__};" + per_backend(
        "",
        f"using I = wp::{integer}; constexpr int WIDTH = {width};"
        f"constexpr T EXP2[] = {{{series}}};",
    )


@wp.func
def _wrapped(index: int, size: int) -> int:
    """Return index mod size. It is seldom far out, so this costs less than a division."""
    inside = index + wp.where(index < 0, size, 0) - wp.where(index >= size, size, 0)
    if wp.uint32(inside) >= wp.uint32(size):
        return (index % size + size) % size
    return inside


@cache
def walker(real: DType, cuda: bool, task: Task) -> Any:
    """Make ``walk(grid, shape, centre, covariance, terms, share, shares)``.

    The Gaussian is exp(-½·dᵀ·covariance⁻¹·d) at a distance d from the centre. ``terms`` holds the
    coefficients by which it is added. A sum returns those of this thread's points.

    On the CPU, only each ``shares``-th layer of patches is visited. So threads can share a grid,
    and each point still receives the Gaussians in one order.
    """
    planes, lanes = PLANES[cuda], 1 if cuda or task != "sum" else PLANES[False] * COLUMNS
    Vector, Held = wp.types.vector(3, real), wp.types.vector(10 * lanes, real)
    # -log2 of the Gaussian is fall·(z², (y - y_by_z·z - y_by_x·x)², (x - x_by_z·z)²). From one step
    # along y to the next, the ratio of its values is multiplied by 1 + shrink.
    Shape = struct(
        "Shape", {"fall": Vector} | dict.fromkeys(("x_by_z", "y_by_z", "y_by_x", "shrink"), real)
    )
    source = _PATCH_WALK.format(negligible=_NEGLIGIBLE, unroll=4 if cuda else 1, **_TASKS[task])

    @wp.func_native(_number_format(real) + per_backend(_CUDA_LANES, _CPU_LANES) + source)
    def walk_patch(
        grid: wp.uint64,
        plane: int,
        row: int,
        corner: int,
        start: int,
        steps: int,
        offset: Vector,
        g: Shape,
        terms: wp.ref[Held],
    ) -> None:
        """Move a patch ``steps`` rows each way, from between the rows ``start`` and ``start + 1``.

        ``plane`` and ``row`` are the grid's strides, and ``corner`` is the index of the patch's
        first point at y = 0. At ``start``, that point is ``offset`` from the centre.
        """

    @wp.func_native(f"""
        {ctype(Terms)} totals;
        for (int k = 0; k < 10; ++k) {{
            wp::{real.__name__}* lane = held.c + k * {lanes};
            for (int half = {lanes} / 2; half; half /= 2)
                for (int j = 0; j < half; ++j) lane[j] += lane[j + half];
            totals.c[k] = lane[0];
        }}
        return totals;
    """)
    def sum_lanes(held: wp.ref[Held]) -> Terms: ...

    @wp.func
    def shape_of(covariance: wp.mat33d) -> Shape:
        """Factor the Gaussian into one in z, one in x given z, and one in y given z and x."""
        c = covariance
        x_by_z = c[0, 2] / c[0, 0]
        variance_x, with_x = c[2, 2] - x_by_z * c[0, 2], c[1, 2] - x_by_z * c[0, 1]
        y_by_x = with_x / variance_x
        y_by_z = (c[0, 1] - y_by_x * c[0, 2]) / c[0, 0]
        variance_y = c[1, 1] - y_by_z * c[0, 1] - y_by_x * c[1, 2]
        variances = Vector(real(c[0, 0]), real(variance_y), real(variance_x))
        g = Shape()
        g.fall = wp.cw_div(Vector(real(0.5) / ln2(real(0))), variances)
        g.x_by_z = real(x_by_z)
        g.y_by_z = real(y_by_z)
        g.y_by_x = real(y_by_x)
        g.shrink = expm1(real(-1) / variances[1])
        return g

    @wp.func
    def walk(
        grid: wp.uint64,
        shape: wp.vec3i,
        centre: wp.vec3d,
        covariance: wp.mat33d,
        terms: Terms,
        share: int,
        shares: int,
    ) -> Terms:
        g, held = shape_of(covariance), Held()
        if wp.static(task != "sum"):
            for k in range(10):
                held[k] = real(terms[k])
        origin = wp.vec3i(int(centre[0]), int(centre[1]), int(centre[2]))
        beyond = Vector(centre - wp.vec3d(origin))
        widths = wp.cw_div(Vector(real(1)), g.fall)
        zero, half_z, half_x = real(0), real(planes - 1) / real(2), real(COLUMNS - 1) / real(2)
        # How far the ridges move between the middle of a patch and its corners.
        x_slack = half_z * wp.abs(g.x_by_z)
        y_slack = half_z * wp.abs(g.y_by_z) + half_x * wp.abs(g.y_by_x)
        plane, row = shape[1] * shape[2], shape[2]
        z_reach = wp.sqrt(real(REACH) * widths[0])
        at_z = (origin[0] + int(wp.ceil(beyond[0] - z_reach))) & -planes
        last_z = origin[0] + int(wp.floor(beyond[0] + z_reach))
        while at_z <= last_z:
            layer, z = _wrapped(at_z, shape[0]), real(at_z - origin[0]) - beyond[0]
            at_z += planes
            if shares > 1 and layer // planes % shares != share:
                continue
            gap_z = wp.max(wp.abs(z + half_z) - half_z, zero)
            left = wp.max(real(REACH) - g.fall[0] * gap_z * gap_z, zero)
            ridge_x, x_reach = g.x_by_z * (z + half_z), wp.sqrt(left * widths[2]) + x_slack
            steps = int(wp.sqrt(left * widths[1]) + y_slack + real(0.75))
            at_x = (origin[2] + int(wp.ceil(beyond[2] + ridge_x - x_reach))) & -COLUMNS
            last_x = origin[2] + int(wp.floor(beyond[2] + ridge_x + x_reach))
            while at_x <= last_x:
                x = real(at_x - origin[2]) - beyond[2]
                start = wp.floor(beyond[1] + g.y_by_z * (z + half_z) + g.y_by_x * (x + half_x))
                corner = layer * plane + _wrapped(at_x, row)
                at_y = _wrapped(origin[1] + int(start), shape[1])
                offset = Vector(z, start - beyond[1], x)
                walk_patch(grid, plane, row, corner, at_y, steps, offset, g, held)
                at_x += COLUMNS
        return sum_lanes(held)

    return walk
