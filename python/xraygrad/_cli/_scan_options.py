"""The flags that supply what a scan's files lack."""

import argparse
import logging
from typing import Any

SCAN = "an NXtomo, Data Exchange or MATLAB file, a TIFF folder or stack, or a quoted pattern with *"
_NAMES = (
    *("entry", "flat", "dark", "angles", "logged", "pixel_size"),
    *("source_to_axis", "source_to_detector", "center_row"),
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


def given(options: argparse.Namespace) -> dict[str, Any]:
    """Return the flags that were given, as keywords of ``open_scan``."""
    values = {name: getattr(options, name) for name in _NAMES}
    return {name: value for name, value in values.items() if value or isinstance(value, float)}


def open_scan(options: argparse.Namespace) -> Any:
    from xraygrad import ct

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # we report its failures ourselves
    return ct.open_scan(options.scan, **given(options))
