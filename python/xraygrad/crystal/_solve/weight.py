"""The weight of the X-ray target, which follows the geometry from cycle to cycle."""

import numpy as np

from xraygrad.crystal._restraints import Geometry

#: It starts at the square of the resolution in Å, held within this range. Coarser data have less
#: power to distort a bond, so they can bear more.
_FIRST_RANGE = (3.0, 12.0)
#: It stays between these multiples of its first value.
_RANGE = (0.1, 2.0)
#: It changes if the geometry's rms Z-score leaves this range, or the bonds' rms exceeds this in Å.
_LEAST_STRAIN, _MOST_STRAIN, _MOST_BOND_RMSD = 0.6, 1.0, 0.018


def _excess(geometry: Geometry) -> float:
    """Return how far the geometry is from ideal, as a multiple of what is allowed."""
    return max(geometry.strain / _MOST_STRAIN, geometry.bond_rmsd / _MOST_BOND_RMSD)


class AutomaticWeight:
    """The weight for data to a resolution in Å."""

    def __init__(self, resolution: float) -> None:
        self.value = self._first = float(np.clip(resolution**2, *_FIRST_RANGE))
        self._least, self._last_change = _RANGE[0] * self._first, 1.0

    def adjust(self, before: Geometry, after: Geometry) -> bool:
        """Follow what a cycle did to the geometry, and return whether the weight changed."""
        excess, relief = _excess(after), _excess(after) / max(_excess(before), 1e-9)
        # Strain that the data cause goes with about the cube root of the weight. If a lower weight
        # brought far less relief, the restraints contradict each other, and it is kept.
        if self._last_change < 1 and relief > self._last_change**0.1:
            self._least = self.value
        change = 1.0
        if excess > 1 and relief > 0.5:  # The strain of a start that is being repaired is no guide.
            change = float(np.clip(0.9 / excess**3, 0.4, 0.8))
        elif after.strain < _LEAST_STRAIN and excess < 0.8:
            change = float(np.clip((0.7 / max(after.strain, 0.1)) ** 3, 1.0, 2.0))
        last = self.value
        self.value = float(np.clip(last * change, self._least, _RANGE[1] * self._first))
        self._last_change = self.value / last
        return self.value != last
