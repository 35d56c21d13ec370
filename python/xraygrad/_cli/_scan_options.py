"""The flags that supply what a scan's files lack."""

import argparse
from typing import Any

import xraygrad as xg

SCAN = (
    "an NXtomo, Data Exchange, MATLAB or .txrm file, a TIFF stack or sinogram, a scanner's folder, "
    "or TIFFs or PNGs in a folder or by a quoted pattern with *"
)


def add_scan_options(command: argparse.ArgumentParser) -> None:
    """Declare the flags."""
    add = command.add_argument_group("what the scan does not say").add_argument
    add("--entry", metavar="NAME", help="which NXtomo entry, if there are several")
    add("--flat", metavar="PATH", help="the flat fields, named like SCAN, or one number")
    add("--dark", metavar="PATH", help="the dark fields, named like SCAN, or one number")
    add(
        "--angles",
        metavar="FILE|A:B|A..B",
        help="a text or CSV list, or even steps in degrees: 0:180 stops a step short, 0..180 not",
    )
    add("--logged", action="store_true", help="the views are line integrals already")
    add(
        "--pixel-size",
        metavar="LENGTH",
        help="such as 0.65um or 0.1mm, or 'none': at the sample, or for a cone on the detector",
    )
    add("--source-to-axis", metavar="LENGTH", help="for a cone or fan beam; 'none' for parallel")
    add("--source-to-detector", metavar="LENGTH", help="for a cone or fan beam")
    add("--center-row", type=float, metavar="Y", help="the central ray's row (default: the middle)")
    add("--transpose", action="store_true", help="the rotation axis runs along the detector's rows")
    add("--mask", metavar="FILE", help="an image that is non-zero where a pixel is bad")


def keywords_for(function: Any, options: argparse.Namespace) -> dict[str, Any]:
    """Return the values of the flags that are named after a function's keywords."""
    return {name: getattr(options, name) for name in function.__kwdefaults__ if name in options}


def given(options: argparse.Namespace) -> dict[str, Any]:
    """Return the flags that were given, as keywords of ``open_scan``."""
    values = keywords_for(xg.ct.open_scan, options)
    return {name: value for name, value in values.items() if value or isinstance(value, float)}


def open_scan(options: argparse.Namespace) -> Any:
    return xg.ct.open_scan(options.scan, **given(options))
