"""The spectrum that models beam hardening."""

from typing import NamedTuple

import numpy as np

from xraygrad.ct._scan import Floats


class Spectrum(NamedTuple):
    """A beam of a few energies, each with its attenuation relative to the volume's."""

    weights: list[float]
    mu: list[float]

    def table(self) -> tuple[Floats, Floats]:
        """Return rising line integrals, and the path that gives each, for interpolation."""
        paths = np.sinh(np.linspace(-3, 7, 4001))
        return -np.logaddexp.reduce(np.log(self.weights) - np.outer(paths, self.mu), axis=1), paths
