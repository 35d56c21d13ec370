"""The operator of detector lag, and its two public functions."""

from lag_kernel import lag_kernel

from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.inputs import Input
from xraygrad._core.launch import KernelStep
from xraygrad._core.operator import Operator, Output
from xraygrad_kernels.runtime.domains import interval
from xraygrad_kernels.runtime.status import Flag


# region book:operator
class DetectorLag(Operator):
    inputs = {
        "frames": Input("(views, rows, columns)", differentiable=True),
        "decay": Input(dtypes=(), number=True, domain=interval("[0, 1)")),
    }
    linear_in = "frames"

    def __init__(self, arguments, workspace):
        super().__init__(arguments, workspace)
        self.outputs = {"out": Output(self.arrays["frames"].shape, self.dtype, like="frames")}

    def forward(self):
        kernel = lag_kernel(self.dtype, adjoint=False, accumulate=False)
        return self._steps(kernel, source="frames", target="out")

    def vjp(self, gradients, accumulate):
        kernel = lag_kernel(self.dtype, adjoint=True, accumulate=accumulate)
        return self._steps(kernel, source="seed", target="out_grad_frames", flag=Flag.GRADIENT)

    def _steps(self, kernel, **fields):
        views, rows, columns = self.arrays["frames"].shape
        fields |= {"views": views, "decay": "decay"}
        return [KernelStep(kernel, rows * columns, fields, work=views * rows * columns)]
        # endregion book:operator


# region book:functions
@operator(DetectorLag)
def detector_lag(frames, decay, *, out=None, workspace=None, stream=None, tape=None, validate=True):
    """Add to each frame the fraction ``decay`` of what the detector showed before it."""
    return call(detector_lag, locals())


@vjp_of(detector_lag)
def detector_lag_vjp(
    frames, decay, *, seed=None, out_grad_frames=None, workspace=None, stream=None, validate=True
):
    """Compute the VJP of ``detector_lag``, the same sum from the last view to the first."""
    return call(detector_lag_vjp, locals())
    # endregion book:functions
