"""Reconstruct a noisy short scan with each of fbp's windows, into filtered.png."""

# region book:example
import numpy as np
import warp as wp
from matplotlib.figure import Figure

import xraygrad as xg

truth = xg.ct.simulate_scan(128, views=1, rows=1)[1]
angles = np.radians(np.arange(220))  # half a turn, and the fan's 36°
fan = xg.ConeBeam(angles, 1, 140, source_to_axis=220, source_to_detector=440, pixel_size=2)
depth = xg.project(wp.array(truth), fan).numpy()
counts = np.random.default_rng(0).poisson(3e3 * np.exp(-depth))

measured = wp.array(-np.log(counts / 3e3), dtype=float)
slices = {
    window: xg.fbp(measured, fan, shape=(1, 128, 128), window=window).numpy()[0]
    for window in ("hann", "shepp-logan", "ramp")
}
# endregion book:example

inside = truth[0] > 0
levels = [image[inside].mean() / truth[0][inside].mean() for image in slices.values()]
print("the mean attenuation is {:.1%}, {:.1%} and {:.1%} of the truth".format(*levels))
assert np.allclose(levels, 1, atol=0.05)

figure = Figure(figsize=(12, 3.2), layout="constrained")
images = {"The truth": truth[0]} | {f'window="{name}"': image for name, image in slices.items()}
for axes, (name, image) in zip(figure.subplots(1, 4), images.items(), strict=True):
    axes.imshow(image, "gray", vmin=0, vmax=truth.max())
    axes.set(title=name, xticks=[], yticks=[])
figure.savefig("filtered.png", dpi=80)
