"""Draw where the plain formulas fail in float32, and the likelihood, into transmission.png."""

import numpy as np
import warp as wp
from matplotlib.figure import Figure

import xraygrad as xg

thick, thin = np.linspace(80, 130, 200, dtype="f4"), np.geomspace(1e-9, 1e-5, 200, dtype="f4")
counts = xg.transmit(wp.array(thick), 1e30).counts.numpy()
removed = xg.transmit(wp.array(thin), out_removed=wp.empty(200)).removed.numpy()
worst = np.abs(counts / (1e30 * np.exp(-thick.astype("f8"))) - 1).max()
print(f"counts behind a thick object are within {worst:.0e}")
assert worst < 1e-6

figure = Figure(figsize=(12, 3.2), layout="constrained")
left, middle, right = figure.subplots(1, 3)
for axes, L, ours, plain, title in (
    (left, thick, counts, np.float32(1e30) * np.exp(-thick), "Counts behind a thick object"),
    (middle, thin, removed, 1 - np.exp(-thin), "The share that a thin one removes"),
):
    axes.semilogy(L, ours, label="transmit")
    axes.semilogy(L, plain, "--", label="the formula in float32")
    axes.set(title=title, xlabel="L", xscale="log" if L is thin else "linear")
left.legend()
L = np.linspace(1.5, 8, 200)
for y in (0, 2, 10):
    seen = wp.full(200, y, dtype=wp.float64)
    misfit = xg.transmission_nll(wp.array(L), seen, 100.0, reduction="none")
    right.plot(L, misfit.numpy(), label=f"{y} counts of 100")
right.set(title="transmission_nll", xlabel="L", ylim=(0, 12))
right.legend()
figure.savefig("transmission.png", dpi=80)
