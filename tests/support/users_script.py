"""What mypy must know of a user's calls. ``nox -s types`` checks this file, and nothing runs it.

An ignored error that does not occur is itself an error, so each of those lines is a test.
"""

from typing import Any, assert_type

import warp as wp

import xraygrad as xg
import xraygrad.jax as xj
import xraygrad.torch as xt

geometry = xg.ParallelBeam([0.0, 1.0], 8)
volume: "wp.array[Any, Any]" = wp.ones((1, 8, 8))

sinogram = assert_type(xg.project(volume, geometry), "wp.array[Any, Any]")
assert_type(xg.bce(sinogram, sinogram, reduction="sum"), "wp.array[Any, Any]")
assert_type(xg.transmit(sinogram, 1e4), xg.Transmission)
assert_type(xg.plan(xg.mse, sinogram, sinogram).run(), "wp.array[Any, Any]")

xg.project("volume.tif", geometry)  # type: ignore[arg-type]
xg.project(volume, geometry, poze=None)  # type: ignore[call-arg]
xg.bce(sinogram)  # type: ignore[call-arg]


def in_other_libraries(array: Any) -> None:
    xt.project(array, "parallel")  # type: ignore[arg-type]
    xt.mse(array, array, out=array)  # type: ignore[call-arg]
    xj.huber(array, array, reduction=None)  # type: ignore[arg-type]
