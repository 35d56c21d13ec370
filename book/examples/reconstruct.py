"""What ``xraygrad reconstruct`` does, from Python."""

# region book:example
import numpy as np

from xraygrad import ct

scan, truth = ct.simulate_scan(96, rows=1)  # or: scan = ct.read_scan("scan.h5")
result = ct.reconstruct(scan)
ct.save(result, "phantom.tif")

error = np.linalg.norm(result.volume - truth) / np.linalg.norm(truth)
print(f"axis at column {result.center:.2f}, error {error:.1%}")
assert error < 0.07
# endregion book:example
