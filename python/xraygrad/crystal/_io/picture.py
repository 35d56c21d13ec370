"""The picture of a refinement: its scores by cycle, and its final fit by resolution."""

from pathlib import Path
from typing import Any

import numpy as np

from xraygrad.crystal._io.scores import Shell

INCHES = (13, 4)
_LEGEND: dict[str, Any] = {"fontsize": "small", "columnspacing": 0.8, "handlelength": 1}


def draw(cycles: list[dict[str, Any]], shells: list[Shell], path: Path) -> None:
    """Draw the report's ``cycles`` and ``shells`` in a PNG file."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=INCHES, layout="constrained")
    fit, bonds, final = figure.subplots(1, 3)
    merit, angles = fit.twinx(), bonds.twinx()
    for axes, key, label, colour, form in (
        (fit, "r_work", "R", "C0", ".3f"),
        (fit, "r_free", "R-free", "C1", ".3f"),
        (merit, "mean_fom", "mean FOM", "C7", ".2f"),
        (bonds, "bond_rmsd", "bonds, Å", "C2", ".3f"),
        (angles, "angle_rmsd", "angles, °", "C4", ".2f"),
    ):
        values = np.array([cycle[key] for cycle in cycles], float)
        last = "none" if np.isnan(values[-1]) else format(values[-1], form)
        axes.plot(values, "o-", color=colour, markersize=4, label=f"{label}: {last}")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if axes is not fit:
            axes.set_ylabel(label, color=colour)
            axes.set_ylim(0, 1.25 * np.nanmax([*values, 0]) or 1)
    fit.set(title="Fit to the data", xlabel="cycle")
    bonds.set(title="Rms deviation from ideal geometry", xlabel="cycle")
    bottom, top = fit.get_ylim()
    fit.set_ylim(bottom, top + 0.2 * (top - bottom))  # which leaves room for the legend
    for left, right in ((fit, merit), (bonds, angles)):
        right.legend(handles=[*left.lines, *right.lines], loc="upper center", ncols=3, **_LEGEND)

    # The axis is linear in 1/d², and a shell is drawn at the middle of its volume.
    centres = np.array([(shell.d_max**-3 + shell.d_min**-3) / 2 for shell in shells]) ** (2 / 3)
    for key, label in (("r_work", "R"), ("r_free", "R-free")):
        values = np.array([getattr(shell, key) for shell in shells], float)
        known = np.isfinite(values)
        final.plot(centres[known], values[known], "o-", markersize=4, label=label)
    ticks = np.linspace(centres[0], centres[-1], min(5, len(centres)))
    final.set_xticks(ticks, [f"{tick**-0.5:.2f}" for tick in ticks])
    final.set(title="Final fit by resolution", xlabel="resolution, Å")
    final.legend(**_LEGEND)
    figure.savefig(path, dpi=100)
