"""The floor under measured sigmas: a tenth of their median."""

from operator import itemgetter

import warp as wp

from xraygrad._core.arguments import FLOATS, Array, arithmetic_type, reduced_type, require_array
from xraygrad._core.call import operator
from xraygrad._core.elementwise.grid import HEADER
from xraygrad._core.recipe import CONDITIONED, Layout, Recipe, Step
from xraygrad._core.workspace import Workspace
from xraygrad_kernels.losses import median
from xraygrad_kernels.runtime.build import DType

#: Below this size, one block is done before the host could launch the passes of many.
_LONE_SIZE = 2**16


def _steps(sigma: Array, dtype: DType) -> list[Step]:
    device, size = wp.get_device(sigma.device), sigma.size
    state = {"state": HEADER.then(median.STATE_BYTES)}
    fields = state | {"values": "sigma", "size": size, "out": "out", "scale": 0.1}
    if size < _LONE_SIZE:
        items = median.SINGLE_BLOCK_THREADS if device.is_cuda else 1
        return [Step(median.single_block_kernel(sigma.dtype, dtype), items, fields, size, items)]
    # Every block adds a histogram to the common one, so few blocks do much each.
    if device.is_cuda:
        items = median.PASS_THREADS * min(size // 2048 + 1, 8 * device.sm_count)
    else:
        items = min(size // 2**16 + 1, 256)
    kernel = median.pass_kernel(sigma.dtype, dtype)
    passes = [
        Step(kernel, items, fields | {"known": known}, size, median.PASS_THREADS)
        for known in range(0, 64 if sigma.dtype is wp.float64 else 32, median.DIGIT_BITS)
    ]
    return [Step(median.clear_kernel(), median.STATE_BYTES // 4, state, 0), *passes]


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
    return Recipe(
        f"{sigma.dtype.__name__}/out",
        _steps(sigma, dtype),
        {"out": Layout((1,), dtype, total=True)},
        itemgetter("out"),
        scans=[],
        adjoint=lambda active: [],
        guarantee=CONDITIONED._replace(error_bound="the median is exact; its tenth, within 1 ULP"),
    )
