"""What a scan's file says about the instrument, besides its frames, angles and distances."""

from typing import NamedTuple, Self


class Recorded(NamedTuple):
    """Positions count the file's own pixels, with their centres at integers."""

    #: The column on which the rotation axis falls. It serves if the views do not determine that.
    center: float | None = None
    #: The row that is level with a cone's source.
    center_row: float | None = None
    #: Whether the axis was moved off the detector's middle, so that a whole turn sweeps more.
    half_acquisition: bool = False
    #: Whether each frame is stored with its columns, or its rows, in reverse order.
    flipped_columns: bool = False
    flipped_rows: bool = False
    #: If the sample was moved sideways between views, a clause that says so and names the dataset.
    sideways_motion: str | None = None
    #: The beam's energy in keV.
    energy: float | None = None
    #: The distance from the sample to the detector, in millimetres.
    distance: float | None = None
    #: The magnification of a cone so narrow that it counts as a parallel beam.
    magnification: float = 1.0
    #: For each flat frame, the number of views that were taken before it.
    flat_positions: tuple[int, ...] | None = None

    def transposed(self) -> Self:
        """Return what still holds once rows and columns are swapped."""
        swapped = self._replace(
            flipped_columns=self.flipped_rows, flipped_rows=self.flipped_columns
        )
        return swapped._replace(center=None, center_row=None)
