"""Parallel-beam CT from counts, built on the public operators. See :doc:`/reconstruction`."""

from xraygrad.ct._center import find_center
from xraygrad.ct._exchange import read_scan
from xraygrad.ct._fit import Reconstruction, reconstruct
from xraygrad.ct._output import save
from xraygrad.ct._phantom import simulate_scan
from xraygrad.ct._scan import Scan, ScanError

__all__ = [
    "Reconstruction",
    "Scan",
    "ScanError",
    "find_center",
    "read_scan",
    "reconstruct",
    "save",
    "simulate_scan",
]
