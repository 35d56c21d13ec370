"""The device that a command runs on."""

import argparse
import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import warp as wp


def add_device(command: argparse.ArgumentParser) -> None:
    """Declare the ``--device`` flag."""
    command.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def start(device: str | None) -> "wp.Device":
    """Start Warp and return the device. Remarks go to stdout, because stderr is for failures."""
    import warp as wp

    from xraygrad._core.device import resolve_device, stderr_sent_to

    wp.config.log_level = wp.LOG_ERROR  # resolve_device tells of an old driver in one line
    try:
        with stderr_sent_to(1), warnings.catch_warnings(record=True) as remarks:
            found = resolve_device(device)
    finally:
        wp.config.log_level = wp.LOG_WARNING
    for remark in remarks:
        print(remark.message)
    return found
