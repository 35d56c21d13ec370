"""MATLAB files in the layout of the University of Helsinki's open CT data."""

from pathlib import Path
from typing import Any

import numpy as np

from xraygrad.ct._io.formats.frames import Held, decoding
from xraygrad.ct._io.formats.matlab_structure import require_sound_structure
from xraygrad.ct._io.formats.reader import Missing, ScanReader
from xraygrad.ct._io.formats.units import millimetres, radians
from xraygrad.ct._scan import Floats, ScanError, check_angles


def is_matlab(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10) == b"MATLAB 5.0"


class Matlab(ScanReader):
    logged = True

    def __init__(self, path: Path, entry: str | None) -> None:
        from scipy.io import matlab

        super().__init__()
        with decoding():
            require_sound_structure(path.read_bytes())
            variables = matlab.loadmat(path, simplify_cells=True)
        found = [k for k, v in variables.items() if isinstance(v, dict) and "sinogram" in v]
        if not found:
            raise ScanError("there is no struct with a sinogram, as in the Helsinki CT data")
        if len(chosen := [name for name in found if entry in (None, name)]) != 1:
            raise ScanError(f"choose one of its structs with --entry: {', '.join(found)}")
        self.format, self._name = f"MATLAB, struct {chosen[0]}", chosen[0]
        scan = variables[self._name]
        sinogram, parameters = np.asarray(scan["sinogram"]), scan.get("parameters")
        name = f"{self._name}.sinogram"
        if sinogram.ndim != 2 or not sinogram.size:
            raise ScanError(f"{name} has shape {sinogram.shape}, not (views, columns)")
        self.counts = Held(name, sinogram[:, None])
        self._parameters: dict[str, Any] = parameters if isinstance(parameters, dict) else {}

    def angles(self) -> Floats:
        name = f"{self._name}.parameters.angles"
        if "angles" not in self._parameters:
            raise Missing(f"there is no {name}")
        degrees = check_angles(self._parameters["angles"], self.counts.shape[0])
        return radians(degrees, "degrees", name, self.notes)

    def _length(self, name: str) -> float | None:
        value, unit = self._parameters.get(name), str(self._parameters.get("distanceUnit", "mm"))
        return millimetres(value, unit) if isinstance(value, int | float) else None

    def pixel_size(self) -> float | None:
        binned = "pixelSizePost" in self._parameters or "binningPost" in self._parameters
        return self._length("pixelSizePost" if binned else "pixelSize")

    def distances(self) -> tuple[float | None, float | None]:
        return self._length("distanceSourceOrigin"), self._length("distanceSourceDetector")
