"""What all slabs share: the estimates that the survey makes for the whole scan."""

import dataclasses
from typing import Any

import numpy as np

from xraygrad.ct._preprocess.field_of_view import FieldOfView
from xraygrad.ct._preprocess.resampling import Resampling
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Indices
from xraygrad.ct._solve.prior import Prior
from xraygrad.ct._solve.spectrum import Spectrum


def gain_spread(gain_error: float, prior: Prior) -> float:
    """Return the spread of the pixels' gains, or the least that the noise would let one measure."""
    return max(gain_error, 1 / prior.weight)


@dataclasses.dataclass(frozen=True)
class Survey:
    """The estimates, as plain numbers that JSON stores exactly.

    The defaults are what a run that was stored without these fields did.
    """

    #: The centre of rotation, in binned columns.
    center: float
    #: The beam in each view, relative to the flat field; 0 for a blank view.
    exposure: list[float]
    #: The spread of the pixels' gains about the flat field's.
    gain_error: float
    prior: Prior
    #: The transmission that a reading at or below the dark level counts as.
    least: float
    notes: list[str]
    field: FieldOfView
    #: Each view's angle in radians, if the angles were fitted. They run as the recorded ones do.
    angles: list[float] | None = None
    spectrum: Spectrum | None = None
    #: Whether readings far above the open beam are masked.
    masks_outliers: bool = True
    #: The prior of the counts as measured, if zingers, stripes and changing flats are corrected.
    fault_prior: Prior | None = None
    #: The axis's lean in radians, positive if its column grows with the row.
    tilt: float = 0.0
    #: How far each view has moved along the rows, in binned columns, if that was fitted.
    shifts: list[float] | None = None
    #: Whether a cone turned against its recorded angles.
    is_reversed: bool = False
    #: Whether the frames' columns, or their rows, are stored in reverse order.
    flipped_columns: bool = False
    flipped_rows: bool = False
    #: Whether the object seems to turn about an axis that runs along the rows.
    looks_transposed: bool = False
    #: How far the views seem to shift, in binned columns (root mean square), beyond ``shifts``.
    jitter: float = 0.0
    #: The checksum of one row of every frame, by which a resumed run knows its scan.
    checksum: int | None = None

    @property
    def gain_spread(self) -> float:
        return gain_spread(self.gain_error, self.prior)

    def resampling(self, phase_length: float | None, views: Indices | slice) -> Resampling:
        """Return what is to be undone in these views."""
        shifts = None if self.shifts is None else np.array(self.shifts)[views]
        return Resampling(self.tilt, shifts, phase_length)

    def views_to_fit(self, rays: ScanRays) -> tuple[Indices, ScanRays]:
        """Return the views that are not blank, in order of angle, and their calibrated rays.

        Flipped columns show the mirror image of the object, which turns the other way.
        """
        angles = rays.angles if self.angles is None else np.array(self.angles)
        if self.is_reversed != self.flipped_columns:
            angles = -angles
        lit = np.flatnonzero(self.exposure)
        views = lit[np.argsort(angles[lit], kind="stable")]
        return views, rays._replace(angles=angles[views], center=self.center)

    @classmethod
    def from_json(cls, fields: dict[str, Any], size: int) -> "Survey":
        """Load the estimates of a run whose slices have this many voxels a side."""
        fields = {"field": (size, size)} | fields
        stored = cls(**fields)
        return dataclasses.replace(
            stored,
            prior=Prior(*stored.prior),
            field=FieldOfView(*stored.field),
            spectrum=stored.spectrum and Spectrum(*stored.spectrum),
            fault_prior=stored.fault_prior and Prior(*stored.fault_prior),
        )
