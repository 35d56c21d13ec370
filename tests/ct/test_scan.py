import numpy as np
import pytest

from scan_files import contents, write
from xraygrad import ct

PLAIN = contents()
FRAMES = ("data", "data_white", "data_dark")


@pytest.mark.parametrize(
    ("attributes", "changes"),
    [
        ({"theta": {"units": np.bytes_("Degrees")}}, {}),
        ({"theta": {"units": "rad"}}, {"theta": np.radians(PLAIN["theta"])}),
        ({}, {"theta": np.radians(PLAIN["theta"])[:, None]}),
        ({}, {"data": PLAIN["data"].astype(">f8")}),
        ({}, {"data_white": PLAIN["data_white"][0], "data_dark": PLAIN["data_dark"][0]}),
        (
            {name: {"axes": "y:theta:x"} for name in FRAMES},
            {name: PLAIN[name].transpose(1, 0, 2) for name in FRAMES},
        ),
    ],
)
def test_the_same_scan_saved_another_way_reads_the_same(tmp_path, attributes, changes):
    scan = ct.read_scan(write(tmp_path / "scan.h5", attributes, **changes), slices=slice(1, None))
    np.testing.assert_allclose(scan.angles, np.radians(PLAIN["theta"]))
    assert np.array_equal(scan.counts, PLAIN["data"][:, 1:])
    assert np.array_equal(scan.flat, PLAIN["data_white"][0, 1:])
    assert np.array_equal(scan.dark, PLAIN["data_dark"][0, 1:])


def test_what_is_assumed_is_noted(tmp_path):
    scan = ct.read_scan(write(tmp_path / "scan.h5", data_dark=None))
    assert not scan.dark.any()
    assert "taken as 0" in scan.notes[0]
    assert "read as degrees" in scan.notes[1]


@pytest.mark.parametrize(
    ("attributes", "changes", "message"),
    [
        ({}, {"data": None}, "no dataset exchange/data "),
        ({}, {"data_white": None}, "no dataset exchange/data_white"),
        ({}, {"theta": None}, "no dataset exchange/theta"),
        ({}, {"theta": PLAIN["theta"][1:]}, r"theta has shape \(23,\), but .* 24 views"),
        ({}, {"theta": PLAIN["theta"] * np.nan}, "angle 0 is not finite"),
        ({}, {"data_dark": np.zeros((2, 3, 31))}, r"data_dark has shape \(2, 3, 31\)"),
        ({}, {"data": PLAIN["data"][0]}, r"exchange/data has shape \(3, 32\)"),
        ({}, {"data": PLAIN["data"] * 0}, "no count is above the dark field"),
        ({}, {"data": "counts"}, "must hold real numbers"),
        ({}, {"data_dark": PLAIN["data_white"], "data_white": PLAIN["data_dark"]}, "swapped"),
        ({"theta": {"units": "mm"}}, {}, "neither degrees nor radians"),
        ({"theta": {"units": "deg"}}, {"theta": np.radians(PLAIN["theta"])}, "spans only 3.01"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(tmp_path, attributes, changes, message):
    with pytest.raises(ct.ScanError, match=f"scan.h5: .*{message}"):
        ct.read_scan(write(tmp_path / "scan.h5", attributes, **changes))


def test_a_scan_too_large_for_memory_is_refused_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("xraygrad.ct._memory.host_memory", lambda: 20_000)
    with pytest.raises(ct.ScanError, match="take fewer slices"):
        ct.read_scan(write(tmp_path / "scan.h5"))
    assert ct.read_scan(tmp_path / "scan.h5", slices=slice(1)).shape == (24, 1, 32)


def test_binning_averages_live_pixels_and_keeps_a_centroid_in_its_place(tmp_path):
    spot = np.exp(-0.5 * ((np.arange(641) - 295.8) / 5) ** 2)
    counts = np.broadcast_to(1000 * (1 - spot / 2), (4, 3, 641)).copy()
    flat = np.full((3, 641), 1000.0)
    counts[:, 0, 10] = flat[0, 10] = 0
    counts[2, 2, 20] = np.nan
    path = write(
        tmp_path / "a.h5", data=counts, data_white=flat, data_dark=None, theta=[0, 9, 18, 27]
    )
    scan = ct.open_scan(path, pixel_size=0.1).read(bin=2)
    assert (scan.shape, scan.pixel_size) == ((4, 2, 320), 0.2)
    assert np.argwhere(~scan.mask).tolist() == [[2, 1, 10]]
    taken = np.nan_to_num(1 - scan.transmission())
    np.testing.assert_allclose(taken @ np.arange(320) / taken.sum(axis=-1), 147.65, atol=1e-3)


def test_uint16_counts_below_the_dark_level_give_finite_line_integrals():
    counts = np.array([[[90, 100, 600]]], np.uint16)
    scan = ct.Scan(counts, [0], np.full((1, 3), 1100, np.uint16), np.full((1, 3), 100, np.uint16))
    np.testing.assert_allclose(scan.transmission(), [[[-0.01, 0, 0.5]]])
    np.testing.assert_allclose(scan.line_integrals(), -np.log([[[0.25, 0.25, 0.5]]]), rtol=1e-6)


def test_one_flat_frame_is_not_taken_for_a_stack():
    flat = np.array([[100, 100], [200, 200]])
    assert (ct.Scan([flat / 2] * 2, [0, 1], flat).transmission() == 0.5).all()
