"""Writing small scans in each format."""

import h5py
import numpy as np
import tifffile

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


def write_nxtomo(path, scan, entry="entry", **storage):
    """Darks, half of the flats, the views, a frame to ignore, and the other flats."""
    flats = np.array_split(scan["data_white"], 2)
    parts = [scan["data_dark"], flats[0], scan["data"], scan["data"][:1] * 0, flats[1]]
    keys = np.repeat([2, 1, 0, 3, 1], [len(part) for part in parts])
    angles = np.zeros(len(keys))
    angles[keys == 0] = scan["theta"]
    with h5py.File(path, "a") as file:
        detector = file.create_group(f"{entry}/instrument/detector")
        detector.create_dataset("data", data=np.concatenate(parts), **storage)
        detector["image_key"] = keys
        file[f"{entry}/sample/rotation_angle"] = angles
        file[f"{entry}/sample/rotation_angle"].attrs["units"] = "degree"
    return path


def write_tiffs(folder, scan, names=("proj_{}.tif", "flat_{}.tif", "dark_{}.tif"), **storage):
    """A file for each frame, or one stack where the name has no place for a number."""
    for name, key in zip(names, ("data", "data_white", "data_dark"), strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for number, image in enumerate(scan[key] if "{" in name else [scan[key]]):
            tifffile.imwrite(
                folder / name.format(number), image, photometric="minisblack", **storage
            )
    np.savetxt(folder / "angles.txt", scan["theta"])
    return folder


def assert_holds(opened, scan):
    """An opened scan has these contents, wherever its rows are cut."""
    np.testing.assert_allclose(opened.angles, np.radians(scan["theta"]), atol=1e-12)
    for rows in (slice(None), slice(1, 2)):
        read = opened.read(rows)
        assert np.array_equal(read.counts, scan["data"][:, rows])
        for field, key in ((read.flat, "data_white"), (read.dark, "data_dark")):
            np.testing.assert_allclose(field, scan[key][:, rows].mean(0, np.float64), rtol=1e-7)
