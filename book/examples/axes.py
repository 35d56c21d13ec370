"""Draw the axes of a scan, with a bead whose shadow comes from the projector itself."""

import numpy as np
import warp as wp
from matplotlib.figure import Figure

import xraygrad as xg

SIZE, COLUMNS, CENTER, ANGLE, TO_AXIS, TO_DETECTOR = 41, 90, 50.0, np.radians(30), 55.0, 95.0
along_row, along_beam = np.array([[np.cos(ANGLE), np.sin(ANGLE)], [-np.sin(ANGLE), np.cos(ANGLE)]])
source = -TO_AXIS * along_beam


def pixel(column):
    return source + TO_DETECTOR * along_beam + (column - CENTER) * along_row


volume = np.zeros((1, SIZE, SIZE), np.float32)
volume[0, 12, 30] = 1
bead = np.array([30 - SIZE // 2, SIZE // 2 - 12])  # Columns run along +x, and rows along -y.
distances = {"source_to_axis": TO_AXIS, "source_to_detector": TO_DETECTOR}
view = xg.project(wp.array(volume), xg.ConeBeam([ANGLE], 1, COLUMNS, center=CENTER, **distances))
shadow = np.average(np.arange(COLUMNS), weights=view.numpy().ravel())
drawn = CENTER + TO_DETECTOR * (bead @ along_row) / ((bead - source) @ along_beam)
print(f"The bead's shadow falls on column {shadow:.1f}, and the drawing has {drawn:.1f}")
assert abs(shadow - drawn) < 0.5

figure = Figure(figsize=(6.6, 6), layout="constrained")
axes = figure.subplots()
half = SIZE / 2
axes.fill([-half, half, half, -half], [-half, -half, half, half], color="0.92")
axes.plot(*np.transpose([pixel(0), pixel(COLUMNS - 1)]), "C0", lw=5)
axes.plot(*np.transpose([source, pixel(CENTER)]), "k--", lw=1)
axes.plot(*np.transpose([source, pixel(shadow)]), "C1", lw=1)
axes.plot(*np.transpose([source, bead]), "oC1")
for tip, name in (((34, 0), "x"), ((0, 34), "y")):
    axes.annotate(name, (0, 0), tip, arrowprops={"arrowstyle": "<-"}, ha="center", va="center")
arc = np.linspace(0, ANGLE, 20)
axes.plot(-14 * np.sin(arc), 14 * np.cos(arc), "k", lw=1)
for place, offset, text, side in (
    (source, (2, -2), "source", "left"),
    (bead, (2, 0), "volume[k, 12, 30]", "left"),
    ((-half, half), (-1, -2), "volume[k, 0, 0]", "right"),
    ((0, 14), (-4.5, 1.5), "t", "center"),
    (pixel(0), (0, -5), "column 0", "center"),
    (pixel(CENTER), (-2, 2), "column = center", "right"),
    (pixel(shadow), (-2, 2), f"column {shadow:.0f}", "right"),
    (pixel(COLUMNS - 1), (2, 0), "detector", "left"),
):
    axes.text(*np.add(place, offset), text, ha=side)
axes.plot(0.5 - half, half - 0.5, "sk", ms=4)
axes.set(title="One view at angle t, seen from +z", aspect="equal", xlim=(-72, 45))
axes.set_axis_off()
figure.savefig("axes.png", dpi=90)
