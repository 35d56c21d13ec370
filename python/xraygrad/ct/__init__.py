"""CT reconstruction from photon counts. See :doc:`/reconstruction`."""

from xraygrad.ct._io.opening import open_scan, read_scan
from xraygrad.ct._io.output import save
from xraygrad.ct._io.scan_file import ScanFile
from xraygrad.ct._phantom import simulate_scan
from xraygrad.ct._preprocess.center import find_center
from xraygrad.ct._reconstruct import Reconstruction, reconstruct
from xraygrad.ct._reconstruct_to import reconstruct_to
from xraygrad.ct._scan import Cone, Scan, ScanError

__all__ = [
    "Cone",
    "Reconstruction",
    "Scan",
    "ScanError",
    "ScanFile",
    "find_center",
    "open_scan",
    "read_scan",
    "reconstruct",
    "reconstruct_to",
    "save",
    "simulate_scan",
]
