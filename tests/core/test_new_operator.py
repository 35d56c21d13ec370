"""An operator needs one host file and one kernel file, and gets everything else from the core."""

import ctypes
import importlib
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.signal
import warp as wp

import xraygrad as xg
from arrays import poisoned, put
from xraygrad._core.call import call
from xraygrad._core.definition import operator
from xraygrad._core.inputs import Input
from xraygrad._core.launch import KernelStep, Launches
from xraygrad._core.operator import Operator, Output

FOLDER = Path(__file__).parents[2] / "book/examples/new_operator"


@pytest.fixture
def lag(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("lag")


def test_the_books_operator_has_the_tape_plans_pytorch_and_jax(lag, capsys, cpu):
    runpy.run_path(str(FOLDER / "try_lag.py"))
    gradient = "[1.75 1.5  1.  ]"
    printed = [f"[8. 4. 2.] {gradient}", "[8. 4. 2.]", gradient, gradient]
    assert capsys.readouterr().out.splitlines()[-4:] == printed


def test_pytorch_and_jax_run_it_on_every_device(lag, device):
    import jax
    import torch

    import xraygrad.jax as xj
    import xraygrad.torch as xt

    x = torch.ones((3, 1, 1), device=wp.device_to_torch(device), requires_grad=True)
    xt.wrap(lag.detector_lag)(x, 0.5).sum().backward()
    ones = jax.device_put(np.ones((3, 1, 1), "f4"), wp.device_to_jax(device))
    gradient = jax.grad(lambda x: xj.wrap(lag.detector_lag)(x, 0.5).sum())(ones)
    assert x.grad.ravel().tolist() == gradient.ravel().tolist() == [1.75, 1.5, 1]


def test_it_is_a_recursive_filter_whose_vjp_is_its_adjoint(lag):
    x, seed = np.random.default_rng(0).normal(size=(2, 9, 20, 21))
    grad = poisoned(x.shape, np.float64)
    y = lag.detector_lag(put(x, "f8"), 0.3).numpy()
    lag.detector_lag_vjp(put(x, "f8"), 0.3, seed=put(seed, "f8"), out_grad_frames=grad)
    np.testing.assert_allclose(y, scipy.signal.lfilter([1], [1, -0.3], x, axis=0), atol=1e-14)
    assert np.vdot(y, seed) == pytest.approx(np.vdot(x, grad.numpy()), rel=1e-12)


def test_its_arguments_are_checked(lag):
    for arguments, message in (
        ((put([1]), 0.5), r"frames has shape \(1,\) and must have shape \(views, rows, columns\)"),
        ((put([[[1]]]), 1.0), r"decay=1.0 must be in \[0, 1\)"),
        ((put([[[1]]]), put([0.5])), "decay must be a number"),
        ((put([[[1, np.nan]]]), 0.5), r"frames\[0, 0, 1\]=nan must be finite"),
    ):
        with pytest.raises(xg.ContractError, match=message):
            lag.detector_lag(*arguments)


def test_a_misspelt_field_is_an_error(lag, device):
    step = KernelStep(lag.lag_kernel(wp.float32, False, False), 1, {"veiws": 3}, 1)
    with pytest.raises(TypeError, match=r"detector_lag has no field.*veiws"):
        Launches([step], device)


class NumpyFft(SimpleNamespace):
    """A step that calls a library."""

    def load(self, device):
        block = SimpleNamespace()

        def run(stream):
            source, target = (
                np.ctypeslib.as_array((ctypes.c_double * block.size).from_address(address))
                for address in (block.source, block.target)
            )
            target[:] = np.fft.fft(source).real

        return block, run


class CosineTransform(Operator):
    inputs = {"signal": Input("(samples,)", differentiable=True)}
    float_types = (wp.float64,)

    def __init__(self, arguments, workspace):
        super().__init__(arguments, workspace)
        self.outputs = {"out": Output(*self.arrays["signal"])}

    def _transform(self, source, target):
        return [
            NumpyFft(fields={"source": source, "target": target, "size": self.lengths["samples"]})
        ]

    def forward(self):
        return self._transform("signal", "out")

    def vjp(self, gradients, accumulate):
        return self._transform("seed", "out_grad_signal")


@operator(CosineTransform)
def cosine_transform(signal, *, out=None, workspace=None, stream=None, tape=None, validate=True):
    return call(cosine_transform, locals())


def test_a_step_may_call_a_library(cpu):
    signal, cosines = put([0, 1, 0, 0], "f8", grad=True), [1, 0, -1, 0]
    with wp.Tape() as tape:
        spectrum = cosine_transform(signal)
    tape.backward(grads={spectrum: put([0, 2, 0, 0], "f8")})
    np.testing.assert_allclose([spectrum.numpy(), signal.grad.numpy() / 2], [cosines] * 2)
    np.testing.assert_allclose(xg.plan(cosine_transform, signal).run().numpy(), cosines)
