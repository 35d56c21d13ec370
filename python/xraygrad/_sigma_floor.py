"""The floor under measured sigmas: a tenth of their median."""

from operator import itemgetter

import warp as wp

from xraygrad._arguments import FLOATS, Array, arithmetic_type, reduced_type, require_array
from xraygrad._call import operator
from xraygrad._grid import HEADER
from xraygrad._recipe import CONDITIONED, Layout, Recipe, Step
from xraygrad._workspace import Workspace
from xraygrad_kernels.median import DIGIT_BITS, STATE_BYTES, clear_kernel, pass_kernel


@operator()
def sigma_floor(
    sigma: Array,
    *,
    out: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Recipe[Array]:
    """0.1 × the lower median of the finite values in ``sigma``, or 0 if there are none.

    This is the default floor of :func:`gaussian_xray_nll`: where the sigmas are fixed, compute it
    once and pass it. The result has one element, and is a constant with no gradient.
    See :doc:`/losses`.
    """
    real = arithmetic_type(require_array("sigma", sigma, FLOATS).dtype)
    dtype = reduced_type("out", out, real)
    # Every block adds a histogram to the common one, so few blocks do much each.
    if (device := wp.get_device(sigma.device)).is_cuda:
        items = 256 * min(sigma.size // 2048 + 1, 8 * device.sm_count)
    else:
        items = min(sigma.size // 2**16 + 1, 256)
    state = {"state": HEADER.then(STATE_BYTES)}
    fields = state | {"values": "sigma", "size": sigma.size, "out": "out", "scale": 0.1}
    passes = [
        Step(pass_kernel(sigma.dtype, dtype), items, fields | {"known": known}, sigma.size)
        for known in range(0, 64 if real is wp.float64 else 32, DIGIT_BITS)
    ]
    return Recipe(
        f"{sigma.dtype.__name__}/out",
        [Step(clear_kernel(), STATE_BYTES // 4, state, 0), *passes],
        {"out": Layout((1,), dtype, total=True)},
        itemgetter("out"),
        scans=[],
        adjoint=lambda active: [],
        guarantee=CONDITIONED._replace(error_bound="the median is exact; its tenth, within 1 ULP"),
    )
