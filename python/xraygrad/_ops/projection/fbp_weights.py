"""The weights that make every line through a slice count once in filtered backprojection."""

import numpy as np

from xraygrad._ops.projection.geometry_values import Doubles

_TURN = 2 * np.pi


def _view_arcs(angles: Doubles, period: float) -> Doubles:
    """Return the arc that each view covers. Repeated views share theirs.

    A gap in the angles, such as a missing wedge, adds only a limited arc to the views beside it.
    """
    directions, which, repeats = np.unique(
        np.round(angles % period, 6) % np.round(period, 6), return_inverse=True, return_counts=True
    )
    gaps = np.diff(directions, append=directions[0] + period)
    if len(gaps) > 8:
        gaps = np.minimum(gaps, max(4 * np.quantile(gaps, 0.9), np.radians(10)))
    return ((gaps + np.roll(gaps, 1)) / 2 / repeats)[which]


def _arc_tapers(angles: Doubles, fan_angles: Doubles) -> tuple[Doubles, Doubles]:
    """Return how far inside a short scan's arc each ray lies, and how far its opposite does.

    Both fall smoothly to 0 at the ends of the arc, as in Parker's weights.
    """
    ordered = np.sort(angles % _TURN)
    start = ordered[np.argmax(np.diff(ordered, prepend=ordered[-1] - _TURN))]
    along = (angles[:, None] % _TURN - start) % _TURN
    margin = along.max() / len(along) / 2 + 1e-6
    half = along.max() / 2 + margin
    own, opposite = (
        np.maximum(half - np.abs((t + margin) % _TURN - half), 0) ** 2
        for t in (along, along + np.pi - 2 * fan_angles)
    )
    return own, opposite


def _detector_tapers(columns: int, center: float) -> tuple[Doubles, Doubles] | None:
    """Return how far inside the detector each column lies, and how far its mirror image does.

    Both fall smoothly to 0 at the detector's ends. An axis that is near the middle needs none.
    """
    near, far = sorted((center + 0.5, columns - 0.5 - center))
    if far - near < max(columns / 50, 4):
        return None
    taper = max(min(2 * near, far - near), 1)
    own, opposite = (
        np.sin(np.pi / 2 * np.clip(np.minimum(c + 0.5, columns - 0.5 - c) / taper, 0, 1)) ** 2
        for c in (np.arange(columns), 2 * center - np.arange(columns))
    )
    return own, opposite


def ray_weights(angles: Doubles, columns: int, center: float, convergence: float) -> Doubles:
    """Return each ray's weight in radians, as (views, columns).

    A ray shares its line with its *opposite*, which runs the other way in another view.

    Args:
        convergence: The angle that a pixel beside the axis spans at the source; 0 if parallel.
    """
    if not len(angles):
        return np.zeros((0, columns))
    arcs = _view_arcs(angles, _TURN)
    is_whole_turn = arcs.sum() >= 0.995 * _TURN
    tapers = _detector_tapers(columns, center)
    if not convergence and not (is_whole_turn and tapers and len(angles) > 16):
        return np.outer(_view_arcs(angles, np.pi), np.ones(columns))
    own, opposite = tapers or (np.ones(columns), np.ones(columns))
    if not is_whole_turn:
        fan_angles = np.arctan((np.arange(columns) - center) * convergence)
        along_arc, opposite_along_arc = _arc_tapers(angles, fan_angles)
        own, opposite = own * along_arc, opposite * opposite_along_arc
    return arcs[:, None] * own / np.maximum(own + opposite, 1e-30)
