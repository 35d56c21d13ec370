"""The floor under measured sigmas: a tenth of their median."""

import warp as wp

from xraygrad._core.arguments import FLOATS, Array
from xraygrad._core.call import call
from xraygrad._core.definition import operator
from xraygrad._core.inputs import Input
from xraygrad._core.launch import KernelStep
from xraygrad._core.operator import Arguments, Gradients, Operator, Output
from xraygrad._core.steps import HEADER, Step
from xraygrad._core.workspace import Workspace
from xraygrad_kernels.losses import median

#: Below this size, one block is done before the host could launch the passes of many blocks.
_SINGLE_BLOCK_SIZE = 2**16


class SigmaFloor(Operator):
    """The median is found by radix selection, a few bits in each pass."""

    inputs = {"sigma": Input(domain=None)}
    float_types = FLOATS
    error_bound = "the median is exact; its tenth, within 1 ULP"

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        self.outputs = {"out": Output((1,), self.real, total=True)}

    def forward(self) -> list[Step]:
        size, dtypes = self.arrays["sigma"].size, (self.dtype, self.outputs["out"].dtype)
        state = {"state": HEADER.then(median.STATE_BYTES)}
        fields = state | {"values": "sigma", "size": size, "out": "out", "scale": 0.1}
        if size < _SINGLE_BLOCK_SIZE:
            items = median.SINGLE_BLOCK_THREADS if self.device.is_cuda else 1
            return [KernelStep(median.single_block_kernel(*dtypes), items, fields, size, items)]
        # Every block adds its histogram to the common one, so there are few blocks.
        if self.device.is_cuda:
            items = median.PASS_THREADS * min(size // 2048 + 1, 8 * self.device.sm_count)
        else:
            items = min(size // 2**16 + 1, 256)
        kernel = median.pass_kernel(*dtypes)
        passes = [
            KernelStep(kernel, items, fields | {"known": known}, size, median.PASS_THREADS)
            for known in range(0, 64 if self.dtype is wp.float64 else 32, median.DIGIT_BITS)
        ]
        return [KernelStep(median.clear_kernel(), median.STATE_BYTES // 4, state, 0), *passes]

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        return []  # No input is differentiable.


@operator(SigmaFloor)
def sigma_floor(
    sigma: Array,
    *,
    out: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Compute a tenth of the lower median of the finite sigmas, or 0 if there are none.

    This is the default floor of :func:`gaussian_xray_nll`. Where the sigmas are fixed, compute it
    once and pass it. It is a constant, with no gradient. See :doc:`/losses`.

    Args:
        sigma: Standard deviations, in any unit. float16, bfloat16, float32 or float64, of any
            shape.
        out: Receives the result. It is allocated if it is left out.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        One element in the sigmas' unit, which is float32, or float64 if ``sigma`` or ``out`` is.
    """
    return call(sigma_floor, locals())
