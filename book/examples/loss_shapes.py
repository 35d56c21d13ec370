"""Draw each loss and its slope, as the operators compute them, into losses.png."""

import numpy as np
import warp as wp
from matplotlib.figure import Figure

import xraygrad as xg

LINE, UNIT = np.linspace(-4, 4, 400), np.linspace(0.01, 0.99, 400)
# The loss, where its varying argument runs, the fixed inputs, and options.
PANELS = [
    (xg.mse, LINE, {"target": 0}, {}),
    (xg.l1, LINE, {"target": 0}, {}),
    (xg.huber, LINE, {"target": 0}, {"delta": 2}),
    (xg.smooth_l1, LINE, {"target": 0}, {"beta": 2}),
    (xg.gaussian_nll, LINE, {"target": 0, "var": 2}, {}),
    (xg.gaussian_xray_nll, LINE + 4, {"f_obs": 3, "sigma": 2}, {}),
    (xg.poisson_nll, LINE / 2, {"target": 2}, {}),
    (xg.poisson_nll, LINE + 4.3, {"target": 2}, {"log_input": False}),
    (xg.bce, UNIT * 0.8 + 0.1, {"target": 0.7}, {}),
    (xg.bce_with_logits, LINE, {"target": 0.7}, {}),
    (xg.soft_margin, LINE, {"target": 1}, {}),
    (xg.kl_div, LINE / 2 - 2, {"target": 0.5}, {}),
]

figure = Figure(figsize=(11, 7.5), layout="constrained")
for axes, (loss, x, fixed, options) in zip(figure.subplots(3, 4).flat, PANELS, strict=True):
    varying = "f_calc" if loss is xg.gaussian_xray_nll else "input"
    arrays = {name: wp.full(x.size, level, dtype=wp.float64) for name, level in fixed.items()}
    arrays[varying], slope = wp.array(x), wp.empty(x.size, dtype=wp.float64)
    value = loss(**arrays, reduction="none", **{f"out_grad_{varying}": slope}, **options).numpy()
    assert np.median(np.abs(np.gradient(value, x) - slope.numpy())) < 1e-3
    axes.axhline(0, color="0.8", linewidth=1)
    axes.plot(x, value, label="value")
    axes.plot(x, slope.numpy(), "--", label="slope")
    settings = ", ".join(f"{name}={level}" for name, level in (fixed | options).items())
    axes.set(title=f"{loss.__name__}\n{settings}", xlabel=varying)
figure.axes[0].legend()
figure.savefig("losses.png", dpi=90)
print("wrote losses.png")
