"""What is taken from the names in a folder of images."""

import pytest

from scan_files import assert_holds, contents, write, write_tiffs
from xraygrad import ct

SCAN = {name: a.astype("u2") if a.ndim == 3 else a for name, a in contents().items()}
HALVED = {name: a // 2 if a.ndim == 3 else a for name, a in SCAN.items()}


def renamed(folder, name):
    write_tiffs(folder, SCAN)
    for k in range(24):
        (folder / f"proj_{k}.tif").rename(folder / f"{name(k)}.tif")
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "darkRemoved/p{}.tif",
        "ff_corr/proj_{}.tif",
        "flat-field applied/{}.tif",
        "dark_cleaned/proj_{}.tif",
        "proj_flat_normalised_{}.tif",
        "white_mask.tif",
        "dark_stdev.tif",
        "bad_pixel_mask.tif",
    ],
)
def test_what_was_computed_from_the_fields_is_not_one_of_them(tmp_path, name):
    write_tiffs(write_tiffs(tmp_path, HALVED, [name]), SCAN)
    for path in (tmp_path, tmp_path / "proj_[0-9]*.tif"):
        assert_holds(ct.open_scan(path), SCAN)


def test_a_processed_copy_is_read_when_it_is_named(tmp_path):
    write_tiffs(write_tiffs(tmp_path, SCAN) / "dark_subtracted", HALVED)
    assert_holds(ct.open_scan(tmp_path / "dark_subtracted"), HALVED)


@pytest.mark.parametrize(
    "name",
    [
        lambda k: f"rock_r3.{k}",
        lambda k: f"rock_r3.{k + 95}_x",
        lambda k: f"rock_{k // 12}.{k % 12}",
        lambda k: f"rock_{200 + k * 7 % 24}ms_{k:03}",
        lambda k: f"rock_{1 + k * 7 % 5 / 100}s_{k * 10}",
        lambda k: f"rock_{89 + k % 3}kV_{k}",
        lambda k: f"rock_{7000 + k * k % 11}_{k + 1}",
        lambda k: f"rock_{k}_{50 - k}",
        lambda k: f"rock_{k * 0.125:g}",
        lambda k: f"rock_{100 * (1 + k // 12)}ms_{k % 12}",
        lambda k: f"rock_14_{7 + (20 + 2 * k) // 60:02}_{(20 + 2 * k) % 60:02}",
    ],
)
def test_views_are_put_in_the_order_of_their_counter(tmp_path, name):
    assert_holds(ct.open_scan(renamed(tmp_path, name)), SCAN)


@pytest.mark.parametrize("name", [lambda k: f"a_v7.{k}", lambda k: f"a_{90 + k % 4}ms_{k}"])
def test_a_range_of_angles_follows_the_counter_too(tmp_path, name):
    assert_holds(ct.open_scan(renamed(tmp_path, name), angles="0:180"), SCAN)
    (tmp_path / f"{name(10)}.tif").unlink()
    with pytest.raises(ct.ScanError, match=f"from {name(9)}.tif to {name(11)}.tif"):
        ct.open_scan(tmp_path, angles="0:180")


@pytest.mark.parametrize(
    "names",
    [
        ("bright_star_{}.tif", "flat_{}.tif", "dark_{}.tif"),
        ("white_ale{}.tif", "white_ale_flat{}.tif", "dark{}.tif"),
        ("flat_fish.tif", "flats.tif", "darks.tif"),
    ],
)
def test_a_sample_may_be_named_like_a_field(tmp_path, names):
    assert_holds(ct.open_scan(write_tiffs(tmp_path, SCAN, names)), SCAN)


def test_a_folder_of_fields_alone_is_no_scan_but_gives_its_fields(tmp_path):
    fields = write_tiffs(tmp_path / "a", SCAN, ["x.tif", "flat_pre{}.tif", "dark{}.tif"])
    (fields / "x.tif").rename(tmp_path / "x.tif")
    with pytest.raises(ct.ScanError, match=r"named like flats or darks: dark0.tif \(2\)"):
        ct.open_scan(fields)
    assert_holds(ct.open_scan(tmp_path / "x.tif", flat=fields, dark=fields, angles="0:180"), SCAN)


@pytest.mark.parametrize("pattern", ["", "v[2]_*.tif", "v*_[0-9]*.tif"])
def test_square_brackets_in_a_name_stand_for_themselves(tmp_path, pattern):
    names = "v[2]_{}.tif", "flat{}.tif", "dark{}.tif"
    write_tiffs(tmp_path / "run7", HALVED, names)
    assert_holds(ct.open_scan(write_tiffs(tmp_path / "run[7]", SCAN, names) / pattern), SCAN)


@pytest.mark.parametrize(
    ("first", "last", "positions"),
    [
        ("flat_pre_{}.tif", "flat_post.tif", (24, 24, 24, 0, 0)),
        ("OB_Before/{}.tif", "OB_After/ob.tif", (24, 24, 24, 0, 0)),
        ("a_whiteStart{}.tif", "b_whiteEnd.tif", (0, 0, 24, 24, 24)),
        ("flat_{}.tif", "flat_post.tif", None),
        ("flat_pre_a{}.tif", "flat_pre_b.tif", None),
    ],
)
def test_flats_from_before_and_after_the_views_are_placed(tmp_path, first, last, positions):
    write_tiffs(tmp_path, SCAN, ["cure_{}.tif", first, "dark{}.tif"])
    write_tiffs(tmp_path, HALVED | {"data": HALVED["data_white"][[0, 0, 0]]}, [last])
    assert ct.open_scan(tmp_path)._recorded.flat_positions == positions
    assert ct.open_scan(tmp_path, flat=9000)._recorded.flat_positions is None


def test_one_view_is_not_taken_for_a_sinogram(tmp_path):
    with pytest.raises(ct.ScanError, match=r"proj_4\.tif .* seems to be one view"):
        ct.open_scan(write_tiffs(tmp_path, SCAN) / "proj_4.tif", angles="0:180")


def test_a_folder_with_one_scan_file_is_read_as_that_file(tmp_path):
    opened = ct.open_scan(write(tmp_path / "a.h5").parent)
    assert_holds(opened, contents())
    assert "the scan is a.h5" in opened.notes
    ct.reconstruct_to(tmp_path / "out.h5", opened, method="fbp", instrument=False)
    assert_holds(ct.open_scan(tmp_path), contents())
    (tmp_path / "b.nxs").write_text("cut short")
    with pytest.raises(ct.ScanError, match=r"give one of a\.h5, b\.nxs$"):
        ct.open_scan(tmp_path)
    (tmp_path / "a.h5").unlink()
    with pytest.raises(ct.ScanError, match=r"b\.nxs: not an HDF5 file"):
        ct.open_scan(tmp_path)
