"""What a Data Exchange file records beside its frames."""

import h5py
import numpy as np
import pytest

from scan_files import assert_holds, contents, write
from xraygrad import ct

SCAN = contents()
FRAME = SCAN["data"].shape[1:]
ZEROS = np.zeros((1, *FRAME), np.uint16)
DARKS, FLATS = (f"process/acquisition/{kind}_fields/" for kind in ("dark", "flat"))
INSTRUMENT = "measurement/instrument/"


@pytest.fixture
def scan_with(tmp_path):
    """Write a scan with further datasets, each given as its values or as (values, unit)."""

    def make(datasets, **changes):
        with h5py.File(path := write(tmp_path / "scan.h5", **changes), "a") as file:
            for name, values in datasets.items():
                file[name], *unit = values if isinstance(values, tuple) else [values]
                if unit:
                    file[name].attrs["units"] = unit[0]
        return path

    return make


@pytest.mark.parametrize("frames", [None, ZEROS], ids=["no dataset", "one frame of zeros"])
@pytest.mark.parametrize(
    ("kind", "dataset", "level"), [("dark", "data_dark", 37), ("flat", "data_white", 9100)]
)
def test_a_recorded_level_stands_in_for_frames_never_taken(scan_with, frames, kind, dataset, level):
    name = f"process/acquisition/{kind}_fields/{kind}_field_value"
    scan = ct.read_scan(scan_with({name: [float(level)]}, **{dataset: frames}))
    assert np.unique(getattr(scan, kind)) == level
    assert f"no {kind} was taken: the {kind} field is from {name}" in scan.notes


@pytest.mark.parametrize(
    ("frames", "level", "expected"),
    [(ZEROS + 12, 37, 12), (np.repeat(ZEROS, 3, 0), 37, 0), (None, "n/a", 0), (ZEROS, np.nan, 0)],
)
def test_a_level_yields_to_real_darks_and_may_be_malformed(scan_with, frames, level, expected):
    path = scan_with({f"{DARKS}dark_field_value": level}, data_dark=frames)
    assert np.unique(ct.read_scan(path).dark) == expected
    assert np.unique(ct.open_scan(path, dark=5).read().dark) == 5


def test_entry_chooses_among_exchange_groups(scan_with):
    second = SCAN | {"data": SCAN["data"][::-1], "theta": SCAN["theta"] + 7}
    sizes = {
        f"measurement{n}/instrument/detector/actual_pixel_size_x": (size, "um")
        for n, size in (("", 2), ("_2", 3))
    }
    path = scan_with({f"exchange_2/{name}": values for name, values in second.items()} | sizes)
    for entry, scan, size in ((None, SCAN, 2), ("exchange", SCAN, 2), ("/exchange_2/", second, 3)):
        assert_holds(opened := ct.open_scan(path, entry=entry), scan)
        assert opened.pixel_size == size / 1000
    with pytest.raises(ct.ScanError, match=r"no scan in tomo; .* --entry: exchange, exchange_2$"):
        ct.open_scan(path, entry="tomo")
    with h5py.File(path, "a") as file:
        del file["exchange"]
    assert_holds(ct.open_scan(path), second)


@pytest.mark.parametrize(
    ("name", "size"), [("pixel_size_x", 0.0025), ("actual_pixel_size_x", 0.075)]
)
def test_a_narrow_cone_is_demagnified_once(scan_with, name, size):
    lengths = {"source/distance": -400, "detector/distance": 11600, f"detector/{name}": 0.075}
    opened = ct.open_scan(scan_with({INSTRUMENT + k: (v, "mm") for k, v in lengths.items()}))
    assert (opened.cone, opened.pixel_size) == (None, size)


@pytest.mark.parametrize("name", ["actual_pixel_size_{}", "{}_pixel_size", "pixel_size_{}"])
def test_oblong_pixels_are_refused_unless_a_size_is_given(scan_with, name):
    x, y = (f"{INSTRUMENT}detector/{name.format(axis)}" for axis in "xy")
    assert ct.open_scan(scan_with({x: (2.2, "um"), y: (2.2e-6, "m")})).pixel_size == 0.0022
    path = scan_with({x: (2.2, "um"), y: (3.3, "um")})
    with pytest.raises(ct.ScanError, match=f"not square .*{y} is 3.3 um.*--pixel-size"):
        ct.open_scan(path)
    assert ct.open_scan(path, pixel_size="2um").pixel_size == 0.002


@pytest.mark.parametrize(
    ("datasets", "energy", "distance"),
    [
        ({"monochromator/energy": (27500, "eV"), "sample/detector_distance": (9, "cm")}, 27.5, 90),
        ({"monochromator/energy": (3.204353e-15, "J"), "detector/distance": (0.2, "m")}, 20, 200),
        ({"source/energy": (7, "GeV"), "detector/distance": "far"}, None, None),
        ({"monochromator/energy": 25, "detector/distance": (np.nan, "m")}, None, None),
    ],
)
def test_the_energy_and_the_distance(scan_with, datasets, energy, distance):
    recorded = ct.open_scan(scan_with({INSTRUMENT + k: v for k, v in datasets.items()}))._recorded
    assert (recorded.energy, recorded.distance) == pytest.approx((energy, distance))


def taken(*runs):
    names = [f"/exchange/data{ending}" for ending, count in runs for _ in range(count)]
    return {"defaults/HDF5FrameLocation": np.array(names, "S256")}


MODE = f"{FLATS}flat_field_mode"


@pytest.mark.parametrize(
    ("datasets", "positions"),
    [
        ({}, None),
        (taken(("_dark", 2), ("_white", 1), ("", 10), ("_white", 3), ("", 14)), (0, 10, 10, 10)),
        (taken(("_white", 3), ("", 24), ("_white", 1)) | {MODE: [b"Both"]}, (0, 0, 0, 24)),
        (taken(("_white", 4), ("", 5)), None),
        ({MODE: [b"Both"], f"{FLATS}num_flat_fields": [2]}, (0, 0, 24, 24)),
        ({MODE: [b"Both"], f"{FLATS}num_flat_fields": [4]}, None),
        ({MODE: "End"}, (24,) * 4),
        ({"exchange/theta_white": [0, 0, 70, 172.5]}, (0, 0, 10, 24)),
        ({"exchange/theta_white": [0, 90, 180, 0]}, None),
        ({"exchange/theta_white": [0, 180]}, None),
        ({"exchange/data_white_post": SCAN["data_white"]}, None),
        ({"exchange/data_white_post": SCAN["data_white"], MODE: "Start"}, (0,) * 4 + (24,) * 2),
    ],
)
def test_when_the_flats_were_taken(scan_with, datasets, positions):
    path = scan_with(datasets, data_white=np.repeat(SCAN["data_white"], 2, 0))
    assert ct.open_scan(path)._recorded.flat_positions == positions


def test_flats_named_as_before_and_after(scan_with):
    flats = SCAN["data_white"]
    path = scan_with({}, data_white=None, data_white_pre=flats, data_white_post=flats[:1])
    assert ct.open_scan(path)._recorded.flat_positions == (0, 0, 24)
