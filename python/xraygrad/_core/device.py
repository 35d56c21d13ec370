"""Starting Warp, and finding a device that it can use."""

import atexit
import contextlib
import ctypes
import functools
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator

import warp as wp

from xraygrad._util.errors import ContractError
from xraygrad._util.threads import ForkSafeLock
from xraygrad_kernels.runtime.warp_internals import mend_warp

#: Two threads that start Warp at once would get a runtime each, and tapes that miss their calls.
_starting = ForkSafeLock()
_WHEEL_NEEDS = (
    "Warp's PyPI wheel needs driver R580 (CUDA 13.0) and a Turing GPU (sm_75), or newer; "
    "for older ones, install a +cu12 wheel from https://github.com/NVIDIA/warp/releases"
)


def _use_temporary_cache() -> None:
    warnings.warn(
        f"{wp.config.kernel_cache_dir} cannot be written, so kernels are compiled anew in every "
        "run: set WARP_CACHE_PATH to a folder that can",
        stacklevel=2,
    )
    wp.config.kernel_cache_dir = folder = tempfile.mkdtemp(prefix="xraygrad-kernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)


@contextlib.contextmanager
def stderr_sent_to(descriptor: int) -> Iterator[None]:
    """Redirect the process's standard error, to which Warp's native library writes."""
    original = os.dup(2)
    try:
        os.dup2(descriptor, 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def _init() -> None:
    """Call ``wp.init``. A machine with no NVIDIA driver needs no warning that it has none."""
    with open(os.devnull, "wb") as null, stderr_sent_to(2 if _driver_version() else null.fileno()):
        wp.init()


@functools.cache
def start_warp() -> None:
    """Start Warp. If its usual cache cannot be written, it gets one for this process alone."""
    chosen = "WARP_CACHE_PATH" in os.environ
    with _starting:
        try:
            _init()
        except OSError as failure:
            if chosen or not str(wp.config.kernel_cache_dir).startswith(str(failure.filename)):
                raise
            _use_temporary_cache()
            _init()
        if not chosen and not os.access(str(wp.config.kernel_cache_dir), os.W_OK):
            _use_temporary_cache()
        mend_warp()


@functools.cache
def _driver_version() -> int:
    """Return the driver's CUDA version, such as 12040, or 0. Warp reports none before 12.0."""
    version = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _too_old(device: wp.Device) -> str | None:
    """Say why a CUDA 13 build of Warp cannot use this GPU or, given the CPU, the driver."""
    if device.is_cuda and device.arch < 75:
        found = f"{device.alias} is a {device.name} (sm_{device.arch})"
    elif device.is_cpu and 0 < (version := _driver_version()) < 13000:
        found = f"the NVIDIA driver supports only CUDA {version // 1000}.{version % 1000 // 10}"
    else:
        return None
    is_cuda_13 = (wp.get_cuda_toolkit_version() or (0, 0)) >= (13, 0)
    return f"{found}, and {_WHEEL_NEEDS}" if is_cuda_13 else None


def resolve_device(device: wp.DeviceLike) -> wp.Device:
    """Return Warp's device of that name, or raise an error that says why it cannot be used.

    None means Warp's current device or, with a warning, the CPU if the GPU is too old.
    """
    start_warp()
    if isinstance(device, str) and device.startswith("cuda") and not wp.is_cuda_available():
        cause = _too_old(wp.get_device("cpu")) or "no CUDA device is available: use 'cpu'"
        raise ContractError(f"device {device!r} was asked for, but {cause}")
    try:
        found = wp.get_device(device)
    except (ValueError, RuntimeError, IndexError):
        known = ", ".join(str(d) for d in wp.get_devices())
        raise ContractError(f"there is no device {device!r}; this machine has {known}") from None
    if (device is None or found.is_cuda) and (reason := _too_old(found)):
        if device is not None:
            raise ContractError(reason)
        warnings.warn(f"Using the CPU: {reason}", stacklevel=2)
        return wp.get_device("cpu")
    return found
