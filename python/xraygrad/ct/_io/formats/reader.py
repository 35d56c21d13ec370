"""What every format tells about a scan."""

import abc
import contextlib
from pathlib import Path

from xraygrad.ct._io.formats.frames import Frames
from xraygrad.ct._scan import Floats, ScanError


class Missing(ScanError):
    """The file lacks a part that the caller could supply. The message says where it was sought."""


class ScanReader(abc.ABC):
    """One scan in a file or folder. A part is looked for only if the caller has not supplied it."""

    #: The format's name, as users know it.
    format: str
    counts: Frames
    #: Whether the format holds line integrals.
    logged = False

    def __init__(self) -> None:
        self.notes: list[str] = []
        #: The files that were read for something other than frames, such as the angles.
        self.files: set[Path] = set()

    @abc.abstractmethod
    def flat(self) -> Frames: ...

    @abc.abstractmethod
    def dark(self) -> Frames: ...

    @abc.abstractmethod
    def angles(self) -> Floats:
        """Radians, one for each frame of ``counts``."""

    @abc.abstractmethod
    def pixel_size(self) -> float | None:
        """A pixel's width at the sample in millimetres, if it is recorded."""

    def distances(self) -> tuple[float | None, float | None]:
        """From the source to the axis and to the detector, in millimetres, if they are recorded."""
        return None, None

    def pitch(self, magnification: float) -> float | None:
        """A pixel's width on the detector, for a cone beam."""
        return self.pixel_size()

    def as_field(self, kind: str) -> Frames:
        """The frames that serve as another scan's ``"flat"`` or ``"dark"``."""
        with contextlib.suppress(Missing):
            return self.flat() if kind == "flat" else self.dark()
        return self.counts

    def leave_out(self, files: set[Path]) -> None:  # noqa: B027 - only folders mix their parts
        """Settle ``counts``, given the files that serve as something else."""

    def require_even_steps(self) -> None:  # noqa: B027 - few formats can tell
        """Refuse frames that are known not to be one unbroken sequence."""
