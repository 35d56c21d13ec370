"""The device that a command runs on."""

import argparse
import os
from typing import Any

import xraygrad as xg


def add_device(command: argparse.ArgumentParser) -> None:
    """Declare the flag."""
    command.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def start(device: str | None) -> Any:
    """The device, with Warp's remarks on drivers sent to stdout: stderr is for failures."""
    import warp as wp

    from xraygrad._core.device import start_warp

    wp.config.log_level = wp.LOG_WARNING
    stderr = os.dup(2)
    try:
        os.dup2(1, 2)
        start_warp()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    return xg.default_workspace(device).device
