"""The interface that the reader of every format implements."""

import abc
import contextlib
from pathlib import Path

from xraygrad.ct._io.formats.frames import Frames
from xraygrad.ct._recorded import Recorded
from xraygrad.ct._scan import Floats, ScanError


class Missing(ScanError):
    """The file lacks a part that the caller could supply. The message says where it was sought."""


class ScanReader(abc.ABC):
    """Reads one scan. A part is looked for only if the caller has not supplied it."""

    #: The format's name, as users know it.
    format: str
    counts: Frames
    #: Whether the format holds line integrals.
    logged = False

    def __init__(self) -> None:
        self.notes: list[str] = []
        #: The files that were read for something other than frames, such as the angles.
        self.files: set[Path] = set()

    def field(self, kind: str) -> Frames:
        """Return the scan's own ``"flat"`` or ``"dark"`` frames."""
        raise Missing(f"this format has no {kind} field")

    @abc.abstractmethod
    def angles(self) -> Floats:
        """Return the angle in radians of each frame of ``counts``."""

    @abc.abstractmethod
    def pixel_size(self) -> float | None:
        """Return a pixel's width at the sample in millimetres, if it is recorded."""

    @property
    def size_at_sample(self) -> float | None:
        """The pixel size that the file gives at the sample, if it gives one there."""
        return None

    def distances(self) -> tuple[float | None, float | None]:
        """Return the source's distances to the axis and the detector in millimetres, if known."""
        return None, None

    def pitch(self, magnification: float) -> float | None:
        """Return a pixel's width on the detector, for a cone beam."""
        return self.pixel_size()

    def recorded(self) -> Recorded:
        """Return what else the file says about the instrument."""
        return Recorded()

    def adapt(self, field: Frames) -> Frames:
        """Return a flat or dark field that the caller names, as this scan's frames are read."""
        return field

    def as_field(self, kind: str) -> Frames:
        """Return the frames to use as another scan's ``"flat"`` or ``"dark"``."""
        with contextlib.suppress(Missing):
            return self.field(kind)
        return self.counts

    def leave_out(self, files: set[Path]) -> None:  # noqa: B027 - only folders mix their parts
        """Choose ``counts``, leaving out the files that the caller named as flats or darks."""

    def require_even_steps(self) -> None:  # noqa: B027 - few formats can tell
        """Refuse a range of angles if frames are known to be missing from the sequence."""
