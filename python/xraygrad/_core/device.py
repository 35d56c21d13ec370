"""Starting Warp, finding a device, and saying when it is full."""

import atexit
import functools
import os
import shutil
import tempfile
import threading
import warnings

import warp as wp

from xraygrad._util.errors import ContractError

#: Two threads that start Warp at once get a runtime each, and tapes that miss their calls.
_starting = threading.Lock()


def _use_a_passing_cache(unwritable: str | None) -> None:
    wp.config.kernel_cache_dir = folder = tempfile.mkdtemp(prefix="xraygrad-kernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    warnings.warn(
        f"{unwritable} cannot be written, so kernels are compiled anew in every run: "
        "set WARP_CACHE_PATH to a folder that can",
        stacklevel=2,
    )


@functools.cache
def start_warp() -> None:
    """Start Warp. If its usual cache cannot be written, it gets one for this process alone."""
    chosen = "WARP_CACHE_PATH" in os.environ
    with _starting:
        try:
            wp.init()
        except OSError as failure:
            if chosen or not str(wp.config.kernel_cache_dir).startswith(str(failure.filename)):
                raise
            _use_a_passing_cache(wp.config.kernel_cache_dir)
            wp.init()
        if not chosen and not os.access(str(wp.config.kernel_cache_dir), os.W_OK):
            _use_a_passing_cache(wp.config.kernel_cache_dir)


def resolve_device(device: wp.DeviceLike) -> wp.Device:
    """Warp's device of that name, or an error that says why there is none."""
    start_warp()
    if isinstance(device, str) and device.startswith("cuda") and not wp.is_cuda_available():
        raise ContractError(
            f"device {device!r} was asked for, but no CUDA device is available: use 'cpu'"
        )
    try:
        return wp.get_device(device)
    except (ValueError, RuntimeError, IndexError):
        known = ", ".join(str(d) for d in wp.get_devices())
        raise ContractError(f"there is no device {device!r}; this machine has {known}") from None
