"""Fit a pose and a cone's geometry by Levenberg-Marquardt, and draw pose_and_geometry.png."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import warp as wp
from matplotlib.figure import Figure

import xraygrad as xg
import xraygrad.jax as xj

device = wp.device_to_jax(wp.get_device())
rng = np.random.default_rng(0)
points = np.stack(np.meshgrid(*[np.linspace(-1, 1, 32)] * 3, indexing="ij"), axis=-1)
BALLS = [(0.01, (0, 0, 0), 0.8)]  # attenuation per mm, centre, radius
BALLS += [(0.04, centre, 0.15) for centre in rng.uniform(-0.55, 0.55, (10, 3))]
body = sum(
    mu * np.clip(0.5 + 8 * (radius - np.linalg.norm(points - centre, axis=-1)), 0, 1)
    for mu, centre, radius in BALLS
)
volume = jnp.array(body, jnp.float32, device=device)

# region book:example
N0 = 1e4
angles = np.linspace(0, 2 * np.pi, 4, endpoint=False)
geometry = xg.ConeBeam(
    angles, 48, 48, source_to_axis=300, source_to_detector=600, pixel_size=5, voxel_size=3
)


def expected_counts(values):
    return N0 * jnp.exp(-xj.project(volume, geometry, **values))


def residuals(values, counts):
    """The square root of a count has a standard deviation of ½."""
    return 2 * (jnp.sqrt(expected_counts(values)) - jnp.sqrt(counts))


def fit(counts, start):
    solver = optimistix.LevenbergMarquardt(rtol=1e-4, atol=1e-3)
    return optimistix.least_squares(residuals, solver, start, args=counts).value


start = {"pose": jnp.zeros(6), "center": 23.5, "source_to_detector": 600.0}
# endregion book:example
truth = {
    "pose": jnp.array([0.06, -0.08, 0.1, 3.0, -2.0, 4.0]),
    "center": 25.2,
    "source_to_detector": 630.0,
}
counts = jnp.array(rng.poisson(expected_counts(truth)), jnp.float32, device=device)
found = fit(counts, start)

off = jax.tree.map(lambda a, b: np.abs(a - b), found, truth)
degrees, millimetres = np.linalg.norm(off["pose"].reshape(2, 3), axis=1) * [180 / np.pi, 1]
misfits = [residuals(values, counts) for values in (start, found)]
print(
    f"the pose is off by {degrees:.3f}° and {millimetres:.3f} mm, the centre by "
    f"{off['center']:.4f} pixels, and the detector by {off['source_to_detector']:.2f} mm"
)
assert degrees < 0.15
assert millimetres < 0.05
assert off["center"] < 0.01
assert off["source_to_detector"] < 0.4
assert abs(misfits[1].std() - 1) < 0.05  # only noise is left

figure = Figure(figsize=(10, 2.9), layout="constrained")
measured, before, after = figure.subplots(1, 3)
figure.colorbar(measured.imshow(counts[0], "gray", origin="lower"))
measured.set(title="Counts at 0°", xticks=[], yticks=[])
for axes, misfit, name, limit in (before, misfits[0], "start", 50), (after, misfits[1], "end", 5):
    shown = axes.imshow(misfit[0], "RdBu_r", vmin=-limit, vmax=limit, origin="lower")
    axes.set(title=f"Misfit at the {name}", xticks=[], yticks=[])
    figure.colorbar(shown, label="standard deviations")
figure.savefig("pose_and_geometry.png", dpi=80)
