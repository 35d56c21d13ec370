"""Give deepinv's solvers a cone beam as their physics, and draw deepinv_physics.png."""

import deepinv
import numpy as np
import torch
import warp as wp
from matplotlib.figure import Figure

import xraygrad as xg
import xraygrad.torch as xt

device = wp.device_to_torch(wp.get_device())
torch.manual_seed(0)
truth = torch.as_tensor(xg.ct.simulate_scan(64, views=1, rows=1)[1], device=device)
truth = truth[None] / truth.max()  # (batch, channel, y, x)


# region book:example
class FanBeam(deepinv.physics.LinearPhysics):
    """From (batch, channel, y, x) to (batch, channel, view, column)."""

    def __init__(self, geometry, size, **keywords):
        super().__init__(**keywords)
        self.geometry, self.shape = geometry, (1, size, size)

    def A(self, x, **_):
        return xt.project(x.unsqueeze(-3), self.geometry).squeeze(-2)

    def A_adjoint(self, y, **_):
        return xt.backproject(y.unsqueeze(-2), self.geometry, shape=self.shape).squeeze(-3)


angles = np.linspace(0, 2 * np.pi, 25, endpoint=False)
fan = xg.ConeBeam(angles, 1, 80, source_to_axis=128, source_to_detector=256, pixel_size=2)
physics = FanBeam(fan, 64, noise_model=deepinv.physics.GaussianNoise(0.2), device=device)
mismatch = physics.adjointness_test(truth, num_samples=16)

sinogram = physics(truth)
solver = deepinv.optim.ADMM(
    data_fidelity=deepinv.optim.L2(),
    prior=deepinv.optim.TVPrior(n_it_max=40),
    lambda_reg=0.4,
    stepsize=0.1,
    max_iter=30,
)
regular = solver(sinogram, physics, init=(torch.zeros_like(truth), torch.zeros_like(truth)))
# endregion book:example


def error(image):
    return ((image - truth).norm() / truth.norm()).item()


plain = min((physics.A_dagger(sinogram, max_iter=n) for n in (5, 10, 20, 40, 80)), key=error)
print(f"the pair is adjoint to {mismatch:.0e}")
print(f"the error is {error(plain):.0%} by least squares, and {error(regular):.0%} by ADMM")
assert mismatch < 1e-5
assert error(regular) < 0.5 * error(plain)

images = {"Truth": truth, "25 views": sinogram, "A_dagger": plain, "ADMM with TVPrior": regular}
figure = Figure(figsize=(12, 3.2), layout="constrained")
for axes, (name, image) in zip(figure.subplots(1, 4), images.items(), strict=True):
    top = None if image is sinogram else 1
    axes.imshow(image[0, 0].cpu().numpy(), "gray", aspect="auto", vmin=0, vmax=top)
    axes.set(title=name, xticks=[], yticks=[])
figure.savefig("deepinv_physics.png", dpi=80)
