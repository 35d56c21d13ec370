import h5py
import hdf5plugin
import numpy as np
import pytest

from scan_files import assert_holds, contents, write, write_nxtomo
from xraygrad import ct

PLAIN = contents() | {"data_white": contents()["data_white"] + [[[0]], [[64]]]}
DATA = "entry/instrument/detector/data"


@pytest.fixture
def path(tmp_path):
    return write_nxtomo(tmp_path / "scan.nx", PLAIN)


def move_out(path, how):
    """Put the frames in a file of their own, and return its path."""
    other = path.with_name("frames.bin")
    with h5py.File(path, "a") as file:
        frames = file[DATA][()]
        del file[DATA]
        if how == "raw":
            other.write_bytes(frames.tobytes())
            external = [(other.name, 0, frames.nbytes)]
            file.create_dataset(DATA, frames.shape, frames.dtype, external=external)
            return other
        with h5py.File(other, "w") as source:
            source.create_dataset("a/b", data=frames, chunks=(1, 3, 32), **hdf5plugin.LZ4())
        if how == "link":
            file[DATA] = h5py.ExternalLink(other.name, "a/b")
        else:
            layout = h5py.VirtualLayout(frames.shape, frames.dtype)
            layout[:] = h5py.VirtualSource(other.name, "a/b", frames.shape)
            file.create_virtual_dataset(DATA, layout)
    return other


@pytest.mark.parametrize("entry", ["entry", "scan 0007", "entry1/tomo_entry"])
@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}, dict(hdf5plugin.Bitshuffle())])
def test_nxtomo_under_any_name_and_compression(tmp_path, entry, storage):
    opened = ct.open_scan(write_nxtomo(tmp_path / "scan.nxs", PLAIN, entry, **storage))
    assert_holds(opened, PLAIN)
    assert opened.notes == ["invalid or alignment frames left out: 1"]


@pytest.mark.parametrize("block", [None, 512, 4096])
def test_it_is_known_by_its_signature_even_after_a_users_block(tmp_path, block):
    h5py.File(tmp_path / "scan.tif", "w", userblock_size=block).close()
    assert_holds(ct.open_scan(write_nxtomo(tmp_path / "scan.tif", PLAIN)), PLAIN)


@pytest.mark.parametrize("how", ["link", "virtual", "raw"])
def test_frames_in_another_file_are_read_and_never_taken_for_zeros(path, how):
    other = move_out(path, how)
    assert_holds(ct.open_scan(path), PLAIN)
    other.unlink()
    with pytest.raises(ct.ScanError, match=r"scan.nx: .*frames.bin"):
        ct.open_scan(path)


def test_several_entries_need_a_choice_unless_they_are_one(path):
    with h5py.File(path, "a") as file:
        file["default"] = h5py.SoftLink("/entry")
    assert_holds(ct.open_scan(path), PLAIN)
    second = PLAIN | {"data": PLAIN["data"][::-1]}
    write_nxtomo(path, second, "later")
    with pytest.raises(ct.ScanError, match="--entry: default, later"):
        ct.open_scan(path)
    assert_holds(ct.open_scan(path, entry="/later"), second)


def test_a_file_from_the_nxtomo_package(tmp_path):
    nxtomo, units = (
        pytest.importorskip("nxtomo"),
        pytest.importorskip("pint").get_application_registry(),
    )
    parts = [PLAIN["data_dark"], PLAIN["data_white"], PLAIN["data"], PLAIN["data"][:2]]
    made = nxtomo.NXtomo()
    made.instrument.detector.data = np.concatenate(parts)
    made.instrument.detector.image_key_control = np.repeat([2, 1, 0, -1], [2, 2, 24, 2]).tolist()
    made.sample.rotation_angle = np.r_[np.zeros(4), PLAIN["theta"], 90, 0] * units.degree
    made.instrument.detector.x_pixel_size = 6.5 * units.micrometer
    made.save(str(tmp_path / "a.nx"), "entry0000")
    assert_holds(ct.open_scan(tmp_path / "a.nx"), PLAIN)
    assert ct.open_scan(tmp_path / "a.nx").pixel_size == 0.0065
    made.sample.x_pixel_size = 650 * units.nanometer
    made.save(str(tmp_path / "b.nx"), "entry0000")
    opened = ct.open_scan(tmp_path / "b.nx")
    assert opened.pixel_size == 0.00065


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("instrument/detector/image_key", lambda keys: keys[1:], "but there are 29 frames"),
        ("instrument/detector/image_key", lambda keys: keys + 4, "not one of 0, 1, 2 and 3"),
        ("instrument/detector/image_key", lambda keys: keys * (keys != 1), "as a flat.*--flat"),
        ("instrument/detector/image_key", lambda keys: keys | 1, "no frame as a projection"),
        ("sample/rotation_angle", None, "rotation_angle: give the angles with --angles"),
        ("sample/rotation_angle", lambda angles: angles * 0, "the same angle"),
        ("sample/rotation_angle", lambda angles: angles[3:], "29 frames, 24 of them views"),
    ],
)
def test_a_faulty_entry_is_refused_with_the_cause(path, name, change, message):
    with h5py.File(path, "a") as file:
        values = file["entry"].pop(name)[()]
        if change:
            file["entry"][name] = change(values)
    with pytest.raises(ct.ScanError, match=message):
        ct.open_scan(path)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"detector/pixel_size_x": (6.5e-6, "m")}, 0.0065),
        ({"detector/pixel_size_x": (6.5, "µm"), "objective/resolution": (1.3, "microns")}, 0.0013),
        ({"detector/pixel_size_x": (6.5, "um"), "objective/magnification": (5, "")}, None),
        ({"detector/actual_pixel_size_x": (0.65, "")}, None),
    ],
)
def test_a_pixel_size_is_used_only_if_it_is_clear(tmp_path, fields, expected):
    with h5py.File(path := write(tmp_path / "scan.h5"), "a") as file:
        for name, (value, unit) in fields.items():
            file.create_dataset(f"measurement/instrument/{name}", data=value).attrs["units"] = unit
    assert ct.open_scan(path).pixel_size == expected
    assert expected or "--pixel-size" in ct.open_scan(path).notes[-1]
    assert ct.open_scan(path, pixel_size="2 micrometres").pixel_size == 0.002
    assert ct.open_scan(path, pixel_size="none").pixel_size is None


def test_lost_metadata_does_not_lose_the_scan(tmp_path):
    with h5py.File(path := write(tmp_path / "scan.h5"), "a") as file:
        file["measurement"] = h5py.ExternalLink("gone.h5", "measurement")
    assert "gone.h5" in ct.read_scan(path).notes[-1]


def test_what_a_file_lacks_can_come_from_others(tmp_path, path):
    bare = write(tmp_path / "bare.h5", data_white=None, data_dark=None, theta=[1, 2])
    assert_holds(ct.open_scan(bare, flat=path, dark=path, angles="0:180"), PLAIN)
    scan = ct.open_scan(bare, flat="6000", dark=50, angles=np.arange(24)).read()
    assert (np.unique(scan.flat), np.unique(scan.dark)) == (6000, 50)


def test_logged_data_are_read_as_such_and_counts_are_not(tmp_path):
    depth = ct.read_scan(counts := write(tmp_path / "counts.h5")).line_integrals()
    logged = write(tmp_path / "logged.h5", data=depth, data_white=None, data_dark=None)
    np.testing.assert_allclose(
        ct.open_scan(logged, logged=True).read().line_integrals(), depth, atol=1e-6
    )
    with pytest.raises(ct.ScanError, match="or --logged"):
        ct.open_scan(logged)
    with pytest.raises(ct.ScanError, match="leave out --logged"):
        ct.open_scan(counts, logged=True).read()
    with pytest.raises(ct.ScanError, match="are negative"):
        ct.open_scan(write(tmp_path / "sign.h5", data=-depth), logged=True).read()
