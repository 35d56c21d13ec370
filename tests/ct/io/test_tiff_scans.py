import pickle
import re

import numpy as np
import pytest
import tifffile

from scan_files import assert_holds, contents, write_tiffs
from xraygrad import ct

PLAIN = {
    name: np.round(values) if values.ndim == 3 else values for name, values in contents().items()
}
STACKS = ("tomo.tif", "flats.tif", "darks.tif")


def as_type(dtype):
    return {name: a.astype(dtype) if a.ndim == 3 else a for name, a in PLAIN.items()}


@pytest.mark.parametrize(
    "names",
    [
        ("proj_{}.tif", "flat_{}.tif", "dark_{}.tif"),
        ("Tomo{:04}.TIFF", "OpenBeam{}.TIFF", "DarkField{}.TIFF"),
        ("projections/{}.tif", "flats/{}.tif", "darks/{}.tif"),
        ("white_oak_{}.tif", "white_oak_ref{}.tif", "white_oak_dark{}.tif"),
        ("dark_flat_fish_{}.tif", "dark_flat_fish_flat{}.tif", "dark_flat_fish_dark{}.tif"),
        ("scan_{:06}.tif", "io{:06}.tif", "di{:06}.tif"),
        STACKS,
    ],
)
def test_files_are_told_apart_and_ordered_by_their_names(tmp_path, names):
    write_tiffs(tmp_path, as_type("u2"), names)
    (tmp_path / "._proj_0.tif").write_text("a Mac's note")
    assert_holds(ct.open_scan(tmp_path), PLAIN)
    if "/" not in names[0]:
        assert_holds(ct.open_scan(tmp_path / re.sub("{.*}", "*", names[0])), PLAIN)


@pytest.mark.parametrize("names", [("p{}.tif", "flat{}.tif", "dark{}.tif"), STACKS])
@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        ("i2", {"byteorder": ">"}),
        ("u4", {"bigtiff": True, "rowsperstrip": 1}),
        ("f4", {"imagej": True, "truncate": True}),
        ("f8", {"compression": "zlib", "metadata": None}),
        ("u2", {"compression": "lzw", "predictor": True}),
        ("u2", {"tile": (16, 16)}),
        ("u2", {"ome": True}),
    ],
)
def test_any_type_and_storage(tmp_path, names, dtype, storage):
    assert_holds(ct.open_scan(write_tiffs(tmp_path, as_type(dtype), names, **storage)), PLAIN)


def test_three_flats_saved_as_colour_planes_are_three_flats(tmp_path):
    scan = PLAIN | {"data_white": PLAIN["data_white"][0] + [[[0]], [[3]], [[9]]]}
    write_tiffs(tmp_path, scan, STACKS)
    tifffile.imwrite(tmp_path / "flats.tif", scan["data_white"], photometric="rgb", planarconfig=2)
    assert_holds(ct.open_scan(tmp_path), scan)


def test_names_that_are_signed_decimal_angles_are_put_in_their_order(tmp_path):
    write_tiffs(tmp_path, PLAIN)
    for number in range(24):
        (tmp_path / f"proj_{number}.tif").rename(tmp_path / f"at_{(number - 9) / 4:g}.tif")
    assert_holds(ct.open_scan(tmp_path, angles="0:180"), PLAIN)


def test_unusual_names_need_a_pattern_or_flags(tmp_path):
    write_tiffs(tmp_path, PLAIN, ("a{}.tif", "hell{}.tif", "dunkel{}.tif"))
    with pytest.raises(ct.ScanError, match=r"a0.tif \(24\), dunkel0.tif \(2\).*--flat"):
        ct.open_scan(tmp_path)
    with pytest.raises(ct.ScanError, match="give the flat field with --flat"):
        ct.open_scan(tmp_path / "a*.tif")
    for path in (tmp_path, tmp_path / "a*.tif"):
        assert_holds(ct.open_scan(path, flat=tmp_path / "hell*", dark=tmp_path / "dunk*"), PLAIN)


@pytest.mark.parametrize("stems", [("scan1", "scan2"), ("oak_", "ash_"), ("oak_", "other/ash_")])
def test_a_stack_does_not_take_the_flats_of_another_scan_beside_it(tmp_path, stems):
    scans = PLAIN, PLAIN | {"data_white": 2 * PLAIN["data_white"]}
    for stem, scan in zip(stems, scans, strict=True):
        write_tiffs(tmp_path, scan, [f"{stem}{part}.tif" for part in ("", "_flat", "_dark")])
    for stem, scan in zip(stems, scans, strict=True):
        assert_holds(ct.open_scan(tmp_path / f"{stem}.tif", angles="0:180"), scan)


def test_ranges_say_whether_they_reach_their_end_and_allow_no_gap(tmp_path):
    (write_tiffs(tmp_path, PLAIN) / "angles.txt").unlink()
    with pytest.raises(ct.ScanError, match="give the angles with --angles"):
        ct.open_scan(tmp_path)
    for text in ("0:180", "0..172.5"):
        assert_holds(ct.open_scan(tmp_path, angles=text), PLAIN)
    (tmp_path / "proj_11.tif").unlink()
    with pytest.raises(ct.ScanError, match=r"from proj_10.tif to proj_12.tif"):
        ct.open_scan(tmp_path, angles="0:180")


def test_a_reconstruction_saved_among_the_projections_is_not_one_of_them(tmp_path):
    opened = ct.open_scan(write_tiffs(tmp_path, PLAIN))
    ct.reconstruct_to(tmp_path / "out.tif", opened, method="fbp", instrument=False)
    assert_holds(ct.open_scan(tmp_path), PLAIN)
    with pytest.raises(ct.ScanError, match="would overwrite the scan"):
        ct.reconstruct_to(tmp_path / "flat_1.tif", opened)


def test_only_imagejs_calibration_counts_as_a_pixel_size(tmp_path):
    write_tiffs(tmp_path, as_type("u2"), STACKS, resolution=(72, 72))
    assert ct.open_scan(tmp_path).pixel_size is None
    marks = {"imagej": True, "resolution": (0.5, 0.5), "metadata": {"unit": "micron"}}
    assert ct.open_scan(write_tiffs(tmp_path, as_type("u2"), STACKS, **marks)).pixel_size == 0.002


@pytest.mark.parametrize(
    "storage", [{}, {"metadata": None}, {"imagej": True, "truncate": True}, {"compression": "zlib"}]
)
@pytest.mark.parametrize("share", [0, 0.002, 0.5, 0.9])
def test_a_truncated_stack_is_refused(tmp_path, storage, share):
    stack = write_tiffs(tmp_path, as_type("u2"), STACKS, **storage) / "tomo.tif"
    stack.write_bytes(stack.read_bytes()[: int(share * stack.stat().st_size)])
    with pytest.raises(ct.ScanError, match=r"tomo.tif .*truncated"):
        ct.open_scan(tmp_path, angles="0:180")


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.ones((3, 31)), r"proj_5.tif has frames of shape \(3, 31\)"),
        (np.ones((3, 32, 3), "u1"), "colour"),
    ],
)
def test_a_stray_image_is_named(tmp_path, image, message):
    tifffile.imwrite(write_tiffs(tmp_path, PLAIN) / "proj_5.tif", image)
    with pytest.raises(ct.ScanError, match=message):
        ct.open_scan(tmp_path)


@pytest.mark.parametrize("storage", [{}, {"compression": "zlib"}])
def test_one_image_is_a_sinogram_and_the_rows_of_its_flat_are_exposures(tmp_path, storage):
    scan = {name: a[:, 1] if a.ndim == 3 else a for name, a in PLAIN.items()}
    scan["data_white"] = scan["data_white"] + [[0], [8]]
    scan["data_dark"] = scan["data_dark"][:1]
    write_tiffs(tmp_path, scan, STACKS, **storage)
    for path in (tmp_path, tmp_path / "tomo.tif"):
        read = pickle.loads(pickle.dumps(ct.open_scan(path))).read()
        np.testing.assert_array_equal(read.counts, scan["data"][:, None])
        np.testing.assert_allclose(read.flat[0], scan["data_white"].mean(0))
        np.testing.assert_allclose(read.dark, scan["data_dark"])


def test_a_measured_sinogram(data):
    path = data / "ct/sinogram_360_neutron_image.tif"
    read = ct.open_scan(path, flat=46950, angles="0..360").read()
    np.testing.assert_array_equal(read.counts, tifffile.imread(path)[:, None])
    assert read.angles[-1] == pytest.approx(2 * np.pi)


@pytest.mark.parametrize("samples", [3, 4])
def test_views_in_colour_planes_are_refused(tmp_path, samples):
    write_tiffs(tmp_path, PLAIN)
    for k, view in enumerate(PLAIN["data"]):
        planes = np.stack([view] * samples)
        tifffile.imwrite(tmp_path / f"proj_{k}.tif", planes, photometric="rgb", planarconfig=2)
    with pytest.raises(ct.ScanError, match=r"proj_0\.tif is a colour image"):
        ct.open_scan(tmp_path, angles="0:180")


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"PhysicalSizeX": 2.75}, 0.00275),
        ({"PhysicalSizeX": 0.4, "PhysicalSizeY": 0.4, "PhysicalSizeXUnit": "µm"}, 0.0004),
        ({"PhysicalSizeX": 37, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.037}, 37e-6),
        ({"PhysicalSizeX": 0.2, "PhysicalSizeXUnit": "mm"}, 0.2),
        ({"PhysicalSizeX": 1, "PhysicalSizeXUnit": "pixel"}, None),
        ({}, None),
    ],
)
def test_an_ome_tiff_gives_its_pixel_size(tmp_path, sizes, expected):
    write_tiffs(tmp_path, as_type("u2"), STACKS, ome=True, metadata=sizes)
    assert ct.open_scan(tmp_path).pixel_size == expected


def test_oblong_pixels_are_refused(tmp_path):
    sizes = {"PhysicalSizeX": 3, "PhysicalSizeY": 6}
    write_tiffs(tmp_path, as_type("u2"), STACKS, ome=True, metadata=sizes)
    with pytest.raises(ct.ScanError, match="not square"):
        ct.open_scan(tmp_path)
