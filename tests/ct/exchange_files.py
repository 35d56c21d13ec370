"""Writing small Data Exchange files."""

import h5py
import numpy as np

from xraygrad import ct


def contents():
    scan, _ = ct.simulate_scan(32, views=24, rows=3)
    return {
        "data": scan.counts.astype(np.uint16),
        "data_white": np.stack([scan.flat] * 2),
        "data_dark": np.stack([scan.dark] * 2),
        "theta": np.degrees(scan.angles),
    }


def write(path, attributes=None, **changes):
    """A scan with some datasets replaced, or left out where they are None."""
    with h5py.File(path, "w") as file:
        for name, values in (contents() | changes).items():
            if values is not None:
                file[f"exchange/{name}"] = values
                file[f"exchange/{name}"].attrs.update((attributes or {}).get(name, {}))
    return path
