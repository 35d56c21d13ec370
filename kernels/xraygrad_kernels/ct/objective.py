"""Kernels for the parts of a reconstruction's objective that no operator gives.

``readings`` has the terms and the shapes.
"""

import warp as wp

from xraygrad_kernels.ct.readings import Frame, Stack

wp.set_module_options({"enable_backward": False})

#: The gains' second prior is on sums of neighbours, under tents that are this many pixels apart.
NEIGHBOURS = 16


@wp.kernel
def split_mask(counts: Stack, readings: Stack, mask: wp.array3d[bool]) -> None:
    """Copy some views' counts into the two contiguous arrays that the likelihood takes."""
    view, row, column = wp.tid()
    readings[view, row, column] = counts[view, row, column]
    mask[view, row, column] = not wp.isnan(counts[view, row, column])


@wp.kernel
def likelihood_curvature(counts: Stack, dark: Frame, factor: float, curvature: Stack) -> None:
    """Compute the likelihood's second derivative in the line integral, at a perfect fit."""
    view, row, column = wp.tid()
    count = counts[view, row, column]
    signal = count - dark[row, column]
    curvature[view, row, column] = wp.where(signal > 0.0, factor * signal * (signal / count), 0.0)


@wp.kernel
def gain_prior(
    change: Frame,
    start: Frame,
    held: wp.array2d[bool],
    stiffness: float,
    delta: float,
    local: float,
    gradient: Frame,
    terms: Frame,
) -> None:
    """Compute each pixel's term and gradient in the prior that ``GainPrior`` describes."""
    row, column = wp.tid()
    width, spacing = start.shape[1], float(NEIGHBOURS)
    first_peak = float(width - 1 - (width // NEIGHBOURS + 1) * NEIGHBOURS) / 2.0
    below = first_peak + spacing * wp.floor((float(column) - first_peak) / spacing)
    pull = float(0.0)
    for side in range(2):
        peak, total = below + spacing * float(side), float(0.0)
        for k in range(
            wp.max(int(peak) - NEIGHBOURS, 0), wp.min(int(peak) + NEIGHBOURS + 1, width)
        ):
            total += wp.max(1.0 - wp.abs(float(k) - peak) / spacing, 0.0) * (
                start[row, k] + change[row, k]
            )
        pull += (1.0 - wp.abs(float(column) - peak) / spacing) * total * local / spacing
    own = start[row, column] + change[row, column]
    clipped = wp.clamp(own, -delta, delta)
    excess = change[row, column] - wp.clamp(change[row, column], -delta, delta)
    hold = wp.where(held[row, column], local * change[row, column], 0.0)
    gradient[row, column] = stiffness * (clipped + excess) + pull + hold
    losses = clipped * (own - clipped / 2.0) + excess * excess / 2.0
    terms[row, column] = stiffness * losses + (pull * own + hold * change[row, column]) / 2.0
