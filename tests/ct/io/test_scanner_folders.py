"""The folders of Nikon, SkyScan and Waygate scanners."""

import re

import numpy as np
import pytest
import tifffile

from scan_files import assert_holds, contents, write_tiffs
from scanner_files import FRAMES, TURN, VENDORS, scan
from xraygrad import ct
from xraygrad.ct._io.formats import nikon
from xraygrad.ct._io.formats.choice import open_reader
from xraygrad.ct._io.formats.header import Header


def assert_understood(opened, suffix):
    *_, degrees, center = VENDORS[suffix]
    read = opened.read()
    np.testing.assert_array_equal(read.counts, FRAMES[:12])
    np.testing.assert_allclose(np.degrees(read.angles), degrees)
    assert (read.flat == 48000).all()
    assert not read.dark.any()
    assert opened.cone == ct.Cone(50.5, 202, 3)
    assert opened.pixel_size == pytest.approx(0.4)
    assert opened._recorded.center == center
    assert not opened._recorded.half_acquisition


@pytest.mark.parametrize("suffix", VENDORS)
def test_the_header_gives_everything_and_other_images_are_left_out(tmp_path, suffix):
    header = scan(tmp_path, suffix)
    (tmp_path / "slices").mkdir()
    for extra in ("_bright_90kV", "_Dark_500", "_arc", "_rec0001", "_rec0002", "_ref00000001"):
        tifffile.imwrite(tmp_path / f"pièce 2{extra}.tif", FRAMES[0] // 2)
    tifffile.imwrite(tmp_path / "slices" / VENDORS[suffix][1].format(1), FRAMES[0].T)
    if suffix != "pca":  # the reconstruction leaves a copy of the header
        (tmp_path / f"pièce 2_rec.{suffix}").write_bytes(header.read_bytes())
    for path in (tmp_path, header):
        opened = ct.open_scan(path)
        assert_understood(opened, suffix)
        assert header in opened._files
        assert re.search(r"Format +(Nikon|Bruker SkyScan|Waygate)", str(opened))


@pytest.mark.parametrize("suffix", VENDORS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_header_reads_the_same_however_it_was_saved(tmp_path, suffix, encoding):
    header = scan(tmp_path, suffix)
    text = re.sub(r"(?<=\d)\.(?=\d)", ",", header.read_text("utf-8")).lower()
    header.write_bytes(text.replace("\n", " \r\n ").replace("=", " = ").encode(encoding))
    tifffile.imwrite(tmp_path / "preview.tif", FRAMES[0])
    assert_understood(ct.open_scan(tmp_path), suffix)


@pytest.mark.parametrize("suffix", VENDORS)
def test_views_may_be_renamed_and_lack_the_closing_one(tmp_path, suffix):
    scan(tmp_path, suffix, frames=FRAMES[:12], name="raw/v{}.tif")
    assert_understood(ct.open_scan(tmp_path), suffix)


def test_views_may_be_gathered_in_a_stack(tmp_path):
    scan(tmp_path, "pca", frames=[FRAMES], name="all.tif")
    assert_understood(ct.open_scan(tmp_path), "pca")


@pytest.mark.parametrize("suffix", VENDORS)
def test_flags_override_the_header(tmp_path, suffix):
    header = scan(tmp_path, suffix)
    opened = ct.open_scan(header, flat=50000, source_to_axis=60, pixel_size=0.5, center_row=1)
    assert (opened.cone, opened.pixel_size) == (ct.Cone(60, 202, 1), 0.5)
    assert (opened.read().flat == 50000).all()
    tifffile.imwrite(tmp_path / "bright.tif", FRAMES[0] + 20000)
    np.testing.assert_array_equal(
        ct.open_scan(header, flat=tmp_path).read().flat, FRAMES[0] + 20000
    )
    opened = ct.open_scan(header, source_to_axis="none")
    assert (opened.cone, opened.pixel_size) == (None, pytest.approx(0.1))


@pytest.mark.parametrize(
    ("angles", "views"),
    [
        ("0..360", 13),
        ("360:0", 12),
        ("0..330", 12),
        ("0:390", 13),
        (TURN, 12),
        (range(13), 13),
        ("12", 12),
        ("13", 13),
    ],
)
def test_the_callers_angles_decide_whether_the_closing_view_is_kept(tmp_path, angles, views):
    scan(tmp_path, "xtekct")
    if isinstance(angles, str) and angles.isdigit():
        np.savetxt(angles := tmp_path / "mine.txt", 30 * np.arange(views))
    with open_reader(tmp_path, None, angles) as reader:
        assert reader.counts.shape[0] == views


@pytest.mark.parametrize("suffix", VENDORS)
def test_a_folder_that_has_its_own_angles_does_without_a_header_that_does_not_fit(tmp_path, suffix):
    scan(write_tiffs(tmp_path, contents()), suffix, frames=[])
    opened = ct.open_scan(tmp_path)
    assert_holds(opened, contents())
    assert "header is not used" in opened.notes[0]


def test_a_list_beside_the_header_gives_the_angles_but_a_samples_name_makes_no_list(tmp_path):
    scan(tmp_path, "log").rename(tmp_path / "triangle.log")
    (tmp_path / "triangle_TS.csv").write_text("1,0.5,0.25")
    assert_understood(ct.open_scan(tmp_path), "log")
    np.savetxt(tmp_path / "triangle_angles.txt", 29 * np.arange(13))
    np.testing.assert_allclose(np.degrees(ct.open_scan(tmp_path).angles), 29 * np.arange(13))


def test_files_that_are_no_scanners_header_are_ignored(tmp_path):
    notes = ct.open_scan(write_tiffs(tmp_path, contents())).notes
    (tmp_path / "run.log").write_text("[12:00] started\n[Acquisition]\nexposure=2\n= 100%\n[]\n")
    (tmp_path / "model.pca").write_bytes(bytes(range(256)))
    (tmp_path / "._a.xtekct").write_bytes(b"\0\5")
    (tmp_path / "empty.log").touch()
    assert ct.open_scan(tmp_path).notes == notes
    with pytest.raises(ct.ScanError, match=r"\.log \(SkyScan\)"):
        ct.open_scan(tmp_path / "run.log")


@pytest.mark.parametrize(
    ("suffix", "old", "new", "message"),
    [
        ("xtekct", "Units=mm", "ObjectTilt=-35", r"laminography \(ObjectTilt=-35\)"),
        ("xtekct", "Units=mm", "Units=furlong", "not a metric length"),
        ("xtekct", "SrcToObject=50.5", "", r"no SrcToObject under \[XTekCT\]"),
        ("xtekct", "=202.0", "=1,202.0", "not a number"),
        ("xtekct", "=202.0", "=20", "nearer to the source"),
        ("xtekct", "SizeY=0.4", "SizeY=0.8", "not square"),
        ("xtekct", "PixelsX=20", "PixelsX=40", r"frames of shape \(6, 40\)"),
        ("xtekct", "Projections=12", "Projections=15", "describes 15 views, but .* are 13"),
        ("xtekct", "Projections=12", "Projections=1e12", "cannot be a count"),
        ("xtekct", "WhiteLevel=48000.0", "", "no flat level .*--flat"),
        ("log", "=ROUND", "=SPIRAL", "helical"),
        ("log", "Correction=ON", "Correction=OFF", "no flat level .*--flat"),
        ("log", "scans=1", "scans=3", "one of 3 parts"),
        ("log", "(mm)=50.5", "(mm)=0", "must be positive"),
        ("pca", "[Helixscan]\nActive=0", "[Helixscan]\nActive=1", "helical"),
        ("pca", "[Multiscan]\nActive=0", "[Multiscan]\nActive=1", "one of 4 parts"),
        ("pca", "Tilt=0.0", "Tilt=60", "laminography"),
    ],
)
def test_a_scan_that_cannot_be_read_is_refused_with_the_cause(tmp_path, suffix, old, new, message):
    scan(tmp_path, suffix, (old, new))
    with pytest.raises(ct.ScanError, match=message):
        ct.open_scan(tmp_path)


def test_missing_views_and_a_helical_header_are_refused(tmp_path):
    header = scan(tmp_path, "xtekct", frames=[])
    with pytest.raises(ct.ScanError, match="no views beside it named like pièce 2_0001"):
        ct.open_scan(tmp_path)
    scan(tmp_path, "xtekct")
    (tmp_path / "pièce 2_0005.tif").unlink()
    with pytest.raises(ct.ScanError, match=r"2_0004\.tif to .*2_0006\.tif"):
        ct.open_scan(tmp_path)
    header.rename(header.with_suffix(".xtekhelixct"))
    with pytest.raises(ct.ScanError, match="helical"):
        ct.open_scan(tmp_path)


def test_one_part_of_a_tall_scan_is_read_by_its_header(tmp_path):
    for part, frames in (("t~00", FRAMES // 2), ("t~01", FRAMES)):
        changes = ("pièce 2", part), ("scans=1", "scans=2")
        header = scan(tmp_path, "log", *changes, frames=frames, name=part + "{:04}.tif")
        header.rename(tmp_path / f"{part}.log")
    with pytest.raises(ct.ScanError, match=r"among t~00\.log, t~01\.log"):
        ct.open_scan(tmp_path)
    assert_understood(ct.open_scan(tmp_path / "t~01.log"), "log")


@pytest.mark.parametrize("files", [12, 13])
def test_a_skyscan_short_scan_keeps_every_view(tmp_path, files):
    changes = ("=30.000", "=16"), ("=CC", "=CW"), ("Reference Intensity=48000", "")
    read = ct.read_scan(scan(tmp_path, "log", *changes, frames=FRAMES[:files]))
    np.testing.assert_allclose(np.degrees(read.angles), -16 * np.arange(files))
    assert (read.flat == 65535).all()


@pytest.mark.parametrize(
    ("setting", "center", "half"),
    [
        ("ObjectOffsetX=-0.1", 8.5, False),
        ("ObjectOffsetX=0.7", 16.5, True),
        ("DetectorOffsetX=2.4", 4.5, True),
    ],
)
def test_nikons_offsets_place_the_axis(tmp_path, setting, center, half):
    recorded = ct.open_scan(scan(tmp_path, "xtekct", ("DetectorOffsetX=0.0", setting)))._recorded
    assert (recorded.center, recorded.half_acquisition) == (pytest.approx(center), half)


@pytest.mark.parametrize(
    ("name", "title", "line", "sense"),
    [
        (
            "_ctdata.txt",
            "Projections\tFrames\n12\t4\nProjection\tAngle(deg)\tTime(s)",
            "{}\t{:.3f}\t9.5",
            1,
        ),
        ("pièce 2.ang", "Proj\tAngle(deg)", "{}:\t{:07.3f}", -1),
    ],
)
def test_nikons_measured_angles_are_used_if_they_are_complete(tmp_path, name, title, line, sense):
    turned = 30.0 * np.arange(13) + np.sin(np.arange(13)).round(3)
    rows = [title, *(line.format(k, (7.5 + sense * a) % 360) for k, a in enumerate(turned, 1))]
    (tmp_path / name).write_text("\r\n".join(rows))
    opened = ct.open_scan(scan(tmp_path, "xtekct"))
    np.testing.assert_allclose(np.degrees(opened.angles), -7.5 - turned[:12])
    assert tmp_path / name in opened._files
    ignoring = scan(tmp_path, "xtekct", ("Remark", "AngleFile_Use=False\nRemark"))
    assert_understood(ct.open_scan(ignoring), "xtekct")
    (tmp_path / name).write_text("\r\n".join(rows[:8]))
    opened = ct.open_scan(scan(tmp_path, "xtekct"))
    assert_understood(opened, "xtekct")
    assert f"{name} is not used, as it lists" in opened.notes[0]


def test_a_real_nikon_header_agrees_with_its_own_voxel_size(data):
    found = nikon.describe(Header(data / "ct/nikon_radiogram.xtekct"))
    voxel = found.pitch * found.source_to_axis / found.source_to_detector
    assert voxel == pytest.approx(0.013614837863123)
    assert (found.frame, found.white_level, found.center) == ((2000, 1500), 60000, None)
    np.testing.assert_allclose(found.degrees, -3.365 - np.arange(3142) * 360 / 3142, atol=1e-5)
