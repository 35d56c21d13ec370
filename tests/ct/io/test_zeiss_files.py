import pickle

import numpy as np
import pytest

from xraygrad import ct
from zeiss_files import COUNTS, DEGREES, FLAT, FRAME, VIEWS, versa


def test_a_cone_scan_needs_no_flags(tmp_path):
    versa(tmp_path / "a_Drift.txrm")
    for path in (versa(tmp_path / "a.txrm"), tmp_path):
        read = pickle.loads(pickle.dumps(ct.open_scan(path))).read(slice(3, 9))
        np.testing.assert_array_equal(read.counts, COUNTS[:, 3:9])
        np.testing.assert_array_equal(read.flat, FLAT[3:9])
        np.testing.assert_allclose(np.degrees(read.angles), -DEGREES)
        assert (read.cone, read.pixel_size) == (ct.Cone(20, 80, 12.5), pytest.approx(0.1))
    assert ct.open_scan(tmp_path, source_to_axis="none").pixel_size == 0.025


def test_shifts_move_the_sample_and_not_the_flat_field(tmp_path):
    shifts = np.random.default_rng(3).integers(-4, 5, (2, VIEWS))
    sample = np.ones(FRAME)
    sample[10:20, 25:35] = 0.5
    counts = [(FLAT * np.roll(sample, -shift, (0, 1))).astype("u2") for shift in shifts.T]
    changes = dict(
        zip(("Alignment/Y-Shifts", "Alignment/X-Shifts"), shifts.astype("f4"), strict=True)
    )
    read = ct.read_scan(versa(tmp_path / "a.txrm", changes, counts), slices=slice(8, 14))
    np.testing.assert_allclose(read.counts / read.flat, [sample[8:14]] * VIEWS, atol=2e-3)


def test_several_references_are_averaged_and_another_file_may_give_them(tmp_path):
    several = {f"MultiReferenceData/Image{k}": COUNTS[k] + 900 for k in (1, 2)}
    path = versa(tmp_path / "a.txrm", several | {"ReferenceData/Image": None})
    np.testing.assert_array_equal(ct.read_scan(path).flat, COUNTS[1:3].mean(0) + 900)
    single = {"ReferenceData/Image": None, "ImageInfo/NoOfImages": np.uint32(1)}
    flat = versa(
        tmp_path / "b.xrm", single | {"ImageInfo/AcquisitionMode": np.uint32(2)}, [COUNTS[0] + 900]
    )
    np.testing.assert_array_equal(ct.open_scan(path, flat=flat).read().flat, COUNTS[0] + 900)


def test_a_scan_that_was_stopped_gives_the_views_that_it_took(tmp_path):
    path = versa(tmp_path / "a.txrm", {"ImageInfo/ImagesTaken": np.uint32(70)}, COUNTS[:70])
    np.testing.assert_array_equal(ct.read_scan(path).counts, COUNTS[:70])


@pytest.mark.parametrize(
    ("stream", "values", "message"),
    [
        ("ImageInfo/AcquisitionMode", np.uint32(10), "not a tomography"),
        ("ImageInfo/NoOfImages", np.uint32(10**9), "no Zeiss scan"),
        ("ImageInfo/DataType", np.uint32(3), "DataType is 3"),
        ("ImageInfo/ImageWidth", np.uint32(10**6), "not a frame of shape"),
        ("ImageData2/Image101", None, "Image101 is absent"),
        ("ImageInfo/StoRADistance", DEGREES - 300, "not a circular scan"),
        ("ImageInfo/DtoRADistance", None, "DtoRADistance is absent"),
        ("ImageInfo/Angles", None, "--angles"),
        ("ReferenceData/Image", None, "no reference image.*--flat"),
    ],
)
def test_a_file_that_is_no_whole_scan_is_refused(tmp_path, stream, values, message):
    with pytest.raises(ct.ScanError, match=message):
        ct.open_scan(versa(tmp_path / "a.txrm", {stream: values}))


@pytest.mark.parametrize("share", [0, 0.001, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_refused(tmp_path, share):
    whole = versa(tmp_path / "a.txrm").read_bytes()
    (tmp_path / "a.txrm").write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(ct.ScanError, match="truncated"):
        ct.read_scan(tmp_path / "a.txrm")


def test_a_zone_plate_microscopes_real_file(data):
    path = data / "ct/txrm_test_chip_tomo.txrm"
    opened = ct.open_scan(path, flat=480)
    assert (opened.shape, opened.cone) == ((7, 256, 256), None)
    assert opened.pixel_size == pytest.approx(0.1558e-3, rel=1e-3)
    assert opened._recorded.energy == pytest.approx(9.2, rel=1e-3)
    np.testing.assert_allclose(np.degrees(opened.angles), 45 - 15 * np.arange(7), atol=0.02)
    np.testing.assert_array_equal(opened.read().counts[0, 0, :4], [10, 11, 16, 17])
    assert any("1.28 pixels are not applied" in note for note in opened.notes)
