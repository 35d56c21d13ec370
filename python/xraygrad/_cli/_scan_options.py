"""The flags that say what a scan's files do not."""

import argparse
import logging
from typing import Any

SCAN = "an NXtomo or Data Exchange file, a TIFF folder or stack, or a quoted pattern with *"
_NAMES = ("entry", "flat", "dark", "angles", "logged", "pixel_size")


def add_scan_options(command: argparse.ArgumentParser) -> None:
    """Declare the flags."""
    add = command.add_argument_group("what the scan does not say").add_argument
    add("--entry", metavar="NAME", help="which NXtomo entry, if there are several")
    add("--flat", metavar="PATH", help="the flat fields, named like SCAN, or one number")
    add("--dark", metavar="PATH", help="the dark fields, likewise")
    add(
        "--angles",
        metavar="FILE|A:B|A..B",
        help="a text or CSV list, or even steps in degrees: 0:180 stops a step short, 0..180 not",
    )
    add("--logged", action="store_true", help="the views are line integrals already")
    add("--pixel-size", metavar="LENGTH", help="at the sample, such as 0.65um or 0.1mm, or 'none'")


def given(options: argparse.Namespace) -> dict[str, Any]:
    """Those that were used."""
    return {name: value for name in _NAMES if (value := getattr(options, name))}


def open_scan(options: argparse.Namespace) -> Any:
    from xraygrad import ct

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # what matters becomes our error
    return ct.open_scan(options.scan, **given(options))
