"""The device that a command runs on."""

import argparse
import os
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

    from xraygrad._core.device import resolve_device

    wp.config.log_level = wp.LOG_ERROR  # resolve_device tells of an old driver in one line
    stderr = os.dup(2)
    try:
        os.dup2(1, 2)
        with warnings.catch_warnings(record=True) as remarks:
            found = resolve_device(device)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        wp.config.log_level = wp.LOG_WARNING
    for remark in remarks:
        print(remark.message)
    return found
