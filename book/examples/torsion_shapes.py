"""Draw both torsion potentials and their slopes, as the operators compute them."""

import numpy as np
import warp as wp
from matplotlib.figure import Figure

import xraygrad as xg

degrees = np.linspace(-90, 270, 1440)
turn = np.radians(degrees)
atoms = np.tile([[1.0, 0, 0], [0, 0, 0], [0, 0, 1], [0, 0, 1]], (turn.size, 1, 1))
atoms[:, 3, :2] = np.c_[np.cos(turn), np.sin(turn)]
xyz = wp.array(atoms.reshape(-1, 3))
topology = xg.Topology(np.arange(len(xyz)).reshape(-1, 4), len(xyz))

CURVES = {
    xg.omega_nll: {"σ = 20°, proline": (20.0, True), "σ = 20°, other residues": (20.0, False)},
    xg.torsion_nll: {"σ = 15°, period 3": (60.0, 15.0, 3), "σ = 30°, period 1": (60.0, 30.0, 1)},
}
figure = Figure(figsize=(10, 5.5), layout="constrained")
for (top, bottom), (op, curves) in zip(
    figure.subplots(2, 2, sharex=True).T, CURVES.items(), strict=True
):
    for label, parameters in curves.items():
        grad = wp.empty_like(xyz)
        value = op(xyz, topology, *parameters, reduction="none", out_grad_xyz=grad).numpy()
        slope = -grad.numpy()[::4, 1]  # moving the first atom along y turns the angle back
        assert np.median(np.abs(np.gradient(value, turn) - slope)) < 1e-3
        top.plot(degrees, value, label=label)
        bottom.plot(degrees, slope)
    top.set(title=op.__name__, ylabel="value")
    top.set_ylim(top=1.25 * top.get_ylim()[1])
    top.legend(loc="upper center", ncols=2)
    bottom.set(
        xlabel="dihedral angle, degrees", ylabel="slope per radian", xticks=range(-60, 271, 60)
    )
    bottom.axhline(0, color="0.8", linewidth=1, zorder=0)
figure.savefig("torsions.png", dpi=90)
print("wrote torsions.png")
