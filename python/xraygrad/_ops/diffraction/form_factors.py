"""Form factors as sums of Gaussians, which are stored as a row of electrons above a row of B."""

from typing import Any

import numpy as np
import numpy.typing as npt

#: The largest error of a shortened sum, relative to the form factor of a typical atom.
_TOLERANCE = 1e-4
_SAMPLES = 96


def form_factor(gaussians: npt.NDArray[Any], squares: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Return Σ electrons·exp(-B·s²) at each s² = (sin θ / λ)²."""
    electrons, b = gaussians
    return electrons @ np.exp(-np.outer(b, squares))


def _shortest_sum(
    gaussians: npt.NDArray[Any], squares: npt.NDArray[Any], typical: npt.NDArray[Any]
) -> npt.NDArray[Any]:
    """Fit ever more Gaussians at evenly spaced s², until they are close enough.

    The B come from the matrix pencil method: shifting a sum of exponentials by one sample
    multiplies each by a number, and those numbers are the eigenvalues of the shift.
    """
    values = form_factor(gaussians, squares)
    scale = np.maximum(np.abs(values), typical)
    windows = np.lib.stride_tricks.sliding_window_view(values, len(values) // 2)
    modes = np.linalg.svd(windows, full_matrices=False)[2].T
    for count in range(1, gaussians.shape[1]):
        shift = np.linalg.lstsq(modes[:-1, :count], modes[1:, :count], rcond=None)[0]
        ratios = np.linalg.eigvals(shift)
        if np.iscomplexobj(ratios) or ratios.min() <= 0:
            continue
        b = -np.log(ratios) / squares[1]
        design = np.exp(-np.outer(squares, b)) / scale[:, None]
        electrons = np.linalg.lstsq(design, values / scale, rcond=None)[0]
        error = np.abs(design @ electrons - values / scale).max()
        # A Gaussian that rose steeply with resolution would need every atom to be blurred more.
        if error <= _TOLERANCE and b.min() * squares[-1] > -0.5:
            return np.array([electrons, b])
    return gaussians


def fewest_gaussians(
    tables: npt.NDArray[Any], kinds: npt.NDArray[Any], largest_square: float
) -> list[npt.NDArray[Any]]:
    """Return each element's form factor, up to a resolution, as few Gaussians in order of B.

    Two do at 2 Å and three at 1 Å, where the tables have five.
    """
    squares = np.linspace(0, largest_square, _SAMPLES)
    shares = np.bincount(kinds, minlength=len(tables)) / len(kinds)
    typical = np.sqrt(shares @ np.array([form_factor(table, squares) for table in tables]) ** 2)
    sums = [_shortest_sum(table, squares, typical) for table in tables]
    return [gaussians[:, np.argsort(gaussians[1])] for gaussians in sums]
