"""Kernels that follow a changing flat field, find zingers, and mask readings.

``readings`` has the terms and the shapes.
"""

import warp as wp

from xraygrad_kernels.ct.readings import Frame, PerView, Stack

wp.set_module_options({"enable_backward": False})

#: A zinger exceeds its neighbours by this many standard deviations of the noise.
_ZINGER_SIGMAS = 6.0


@wp.kernel
def follow_flats(counts: Stack, beam: Frame, dark: Frame, beams: Stack, places: PerView) -> None:
    """Rescale each reading to ``beam``, from the beam at its view's place among ``beams``."""
    view, row, column = wp.tid()
    before = wp.min(int(places[view]), beams.shape[0] - 2)
    along = places[view] - float(before)
    own = wp.lerp(beams[before, row, column], beams[before + 1, row, column], along)
    signal = (counts[view, row, column] - dark[row, column]) * beam[row, column] / own
    usable = own > 0.0 and not wp.isnan(signal)
    counts[view, row, column] = wp.where(usable, wp.max(dark[row, column] + signal, 0.0), wp.nan)


@wp.func
def _transmission(
    counts: Stack, beam: Frame, dark: Frame, exposure: PerView, view: int, row: int, column: int
) -> float:
    k = wp.clamp(column, 0, counts.shape[2] - 1)
    return (counts[view, row, k] - dark[row, k]) / (beam[row, k] * exposure[view])


@wp.kernel
def find_zingers(
    counts: Stack,
    beam: Frame,
    dark: Frame,
    exposure: PerView,
    dispersion: float,
    reach: int,
    found: wp.array3d[bool],
) -> None:
    """Mark the readings that are far brighter than those around them in the adjacent views.

    A real feature moves by up to ``reach`` columns from one view to the next.
    """
    view, row, column = wp.tid()
    found[view, row, column] = False
    # The square root of a count has a standard deviation of half that of the dispersion.
    root = wp.sqrt(counts[view, row, column]) - _ZINGER_SIGMAS * wp.sqrt(dispersion) / 2.0
    least = (root * wp.abs(root) - dark[row, column]) / (beam[row, column] * exposure[view])
    adjacent = wp.vec2i(
        wp.where(view > 0, view - 1, 2), wp.where(view + 1 < counts.shape[0], view + 1, view - 2)
    )
    if not (
        least > _transmission(counts, beam, dark, exposure, adjacent[0], row, column)
        or least > _transmission(counts, beam, dark, exposure, adjacent[1], row, column)
    ):
        return
    # The brightest neighbour may be a zinger too, so the second brightest is the one to beat.
    brightest, second, flank = float(-wp.inf), float(-wp.inf), float(-wp.inf)
    darkest = float(wp.inf)
    for side in range(2):
        for k in range(-reach - 1, reach + 2):
            value = _transmission(counts, beam, dark, exposure, adjacent[side], row, column + k)
            if wp.isnan(value):
                continue
            darkest = wp.min(value, darkest)
            if wp.abs(k) > reach:
                flank = wp.max(value, flank)
            elif value > second:
                second, brightest = wp.min(value, brightest), wp.max(value, brightest)
    # A thin bright line is twice as high when it falls on one pixel as when two share it, and the
    # gap between two crossing edges is brighter for a moment.
    allowance = wp.max(second - wp.max(flank, darkest), (second - darkest) / 4.0)
    found[view, row, column] = wp.isfinite(second) and least > second + allowance


@wp.kernel
def mask_marked(counts: Stack, marked: wp.array3d[bool], masked: wp.array2d[int]) -> None:
    """Mask the marked readings, and count each pixel's. The views share the frames of marks."""
    row, column = wp.tid()
    number = int(0)
    for view in range(counts.shape[0]):
        if marked[view * marked.shape[0] // counts.shape[0], row, column]:
            counts[view, row, column] = wp.nan
            number += 1
    masked[row, column] = number
