"""A folder of TIFFs, reconstructed in slabs into an HDF5 file."""

from pathlib import Path

import h5py
import numpy as np
import tifffile

from xraygrad import ct

simulated, truth = ct.simulate_scan(48, views=45, rows=6)
Path("scan").mkdir()
for number, view in enumerate(simulated.counts):
    tifffile.imwrite(f"scan/view_{number}.tif", view.astype(np.uint16))
tifffile.imwrite("scan/flat.tif", simulated.flat)
tifffile.imwrite("scan/dark.tif", simulated.dark)

# region book:example
scan = ct.open_scan("scan", angles="0:180", pixel_size="20um")
print(scan)  # what `xraygrad info` prints
report = ct.reconstruct_to("volume.h5", scan, slab=3)
print(f"{report['shape']} voxels in {report['unit']}, axis at column {report['center']:.2f}")
# endregion book:example

with h5py.File("volume.h5") as file:
    assert np.linalg.norm(0.02 * file["volume"][()] - truth) < 0.15 * np.linalg.norm(truth)
