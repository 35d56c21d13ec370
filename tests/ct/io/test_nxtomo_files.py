"""What an NXtomo file records beside its frames, and NeXus files with several detectors."""

import h5py
import numpy as np
import pytest

from scan_files import assert_holds, contents, write_nxtomo
from xraygrad import ct

SCAN = contents()
#: Which of the 29 frames that write_nxtomo writes are views.
IS_VIEW = np.repeat([False, True, False], [3, 24, 2])
DETECTOR = "instrument/detector/"
PIXEL = {f"{DETECTOR}x_pixel_size": (20, "um")}
EARLY = {"version": 1.4}


@pytest.fixture
def scan_with(tmp_path):
    """Write a scan with further datasets, each given as its values or as (values, unit)."""

    def make(datasets, scan=SCAN, **attributes):
        (path := tmp_path / "scan.nx").unlink(missing_ok=True)
        with h5py.File(write_nxtomo(path, scan), "a") as file:
            file["entry"].attrs.update(attributes)
            for name, values in datasets.items():
                file[f"entry/{name}"], *unit = values if isinstance(values, tuple) else [values]
                if unit:
                    file[f"entry/{name}"].attrs["units"] = unit[0]
        return path

    return make


def test_diamonds_own_file(data):
    opened = ct.open_scan(data / "ct/k11/k11-18014.nxs")
    assert opened.shape == (3001, 22, 26)
    assert np.degrees(opened.angles[[0, -1]]) == pytest.approx([90, 270], abs=0.1)
    assert opened.read().counts.any()
    with pytest.raises(ct.ScanError, match="give the NeXus file that links to it"):
        ct.open_scan(data / "ct/k11/k11-18014/k11-18014-imaging.h5")


LOST = h5py.ExternalLink("lost.h5", "x")


def with_detectors(path, others, axes="spin_set", **plotted):
    """Rename the camera, add other detectors, and keep the angles only in an NXdata group."""
    with h5py.File(path, "a") as file:
        entry = file["entry"]
        entry.move("instrument/detector", "instrument/pco")
        for name, frames in others.items():
            entry[f"instrument/{name}/data"] = frames
            entry[f"instrument/{name}/image_key"] = entry["instrument/pco/image_key"]
        for detector in entry["instrument"].values():
            detector.attrs["NX_class"] = "NXdetector"
        plot = entry.create_group("tomo")
        plot.attrs.update(NX_class="NXdata", axes=[axes, ".", "."])
        plot.update(counts=entry["instrument/pco/data"], spin=entry.pop("sample/rotation_angle"))
        plot.update(plotted)
    return path


@pytest.mark.parametrize("logger", [LOST, np.ones(29), np.ones((29, 1, 8))])
def test_a_logger_is_not_taken_for_the_camera(scan_with, logger):
    path = with_detectors(scan_with({}), {"adc": logger}, spin_set=LOST, bragg_angle=np.arange(29))
    assert_holds(opened := ct.open_scan(path), SCAN)
    assert "the angles are from entry/tomo/spin" in opened.notes


def test_two_cameras_need_a_choice(scan_with):
    path = with_detectors(scan_with({}), {"overview": np.ones((29, 5, 7))})
    choice = "--entry: entry/instrument/overview, entry/instrument/pco$"
    for entry in (None, "entry", "entry/instrument/none"):
        with pytest.raises(ct.ScanError, match=choice):
            ct.open_scan(path, entry=entry)
    assert_holds(ct.open_scan(path, entry="entry/instrument/pco"), SCAN)


def test_a_logger_does_not_stand_in_for_a_lost_camera(scan_with):
    with h5py.File(
        path := with_detectors(scan_with({}), {"adc": np.ones((29, 1, 8))}), "a"
    ) as file:
        del file["entry/instrument/pco/data"]
        file["entry/instrument/pco/data"] = LOST
    with pytest.raises(ct.ScanError, match=r"pco/data links to x in lost\.h5"):
        ct.open_scan(path)


@pytest.mark.parametrize(
    ("axes", "plotted", "message"),
    [
        ("seconds", {"seconds": np.arange(29)}, "no dataset sample/rotation_angle"),
        (".", {"two_theta": np.arange(29)}, "could be any of tomo/spin, tomo/two_theta"),
    ],
)
def test_a_plots_axis_is_not_guessed_to_be_the_rotation(scan_with, axes, plotted, message):
    with pytest.raises(ct.ScanError, match=f"{message}: give the angles with --angles"):
        ct.open_scan(with_detectors(scan_with({}), {}, axes, **plotted))


NARROW = {"instrument/source/distance": (-3, "cm"), f"{DETECTOR}distance": (1.47, "m")}


@pytest.mark.parametrize(
    ("sizes", "options", "size"),
    [
        (PIXEL, {}, 0.0004),
        ({"sample/x_pixel_size": (0.4, "um")}, {}, 0.0004),
        (PIXEL | {"sample/x_pixel_size": (40, "nm")}, {}, 0.00004),
        (PIXEL | {"sample/x_pixel_size": (20, "um")}, {}, 0.02),
        (PIXEL, {"pixel_size": "7um"}, 0.007),
        (PIXEL, {"pixel_size": "none"}, None),
        (PIXEL, {"source_to_axis": "none"}, 0.02),
    ],
)
def test_a_narrow_cone_is_parallel_but_magnifies(scan_with, sizes, options, size):
    opened = ct.open_scan(scan_with(NARROW | sizes), **options)
    assert (opened.cone, opened.pixel_size) == (None, size)
    assert ("divided by the magnification, 50" in str(opened)) == (sizes == PIXEL and not options)


WIDE = {"instrument/source/distance": (-10, "mm"), f"{DETECTOR}distance": (10, "mm")}


@pytest.mark.parametrize("beam", [{}, NARROW, WIDE], ids=["parallel", "narrow", "cone"])
def test_oblong_pixels_are_refused_unless_a_size_is_given(scan_with, beam):
    oblong = beam | PIXEL | {f"{DETECTOR}y_pixel_size": (0.025, "mm")}
    with pytest.raises(ct.ScanError, match=r"not square .*y_pixel_size is 0.025 mm.*--pixel-size"):
        ct.open_scan(path := scan_with(oblong))
    assert ct.open_scan(path, pixel_size=0.02).pixel_size == 0.02
    assert ct.open_scan(path, pixel_size="none").pixel_size is None
    one_row = {name: v if name == "theta" else v[:, :1] for name, v in SCAN.items()}
    assert ct.open_scan(scan_with(oblong, one_row)).shape == (24, 1, 32)


def moved(axis, travel):
    """A stage that moves steadily over the views, and far away for the other frames."""
    positions = np.full(29, 8.0)
    positions[IS_VIEW] = 1.5 + np.linspace(0, travel, 24)
    return {f"sample/{axis}_translation": (positions, "mm")}


@pytest.mark.parametrize(("axis", "attributes"), [("y", {}), ("z", EARLY)])
def test_motion_along_the_axis_is_refused(scan_with, axis, attributes):
    message = rf"{axis}_translation moves .* along the rotation axis by 0.1 mm \(5.0 pixels\)"
    with pytest.raises(ct.ScanError, match=message):
        ct.open_scan(scan_with(PIXEL | moved(axis, 0.1), **attributes))


@pytest.mark.parametrize(("axis", "attributes"), [("x", {}), ("z", {}), ("y", EARLY)])
def test_horizontal_motion_is_recorded_and_noted_once(scan_with, axis, attributes):
    opened = ct.open_scan(scan_with(WIDE | PIXEL | moved(axis, 0.008), **attributes))
    motion = opened._recorded.sideways_motion
    assert f"sample/{axis}_translation" in motion
    assert "0.008 mm (0.8 pixels)" in motion
    assert opened.notes.count(motion) == 1


@pytest.mark.parametrize(("size", "noise"), [(PIXEL, 0.004), ({}, 0.0004)])
def test_encoder_noise_and_the_move_for_the_flats_are_not_motion(scan_with, size, noise):
    opened = ct.open_scan(scan_with(size | moved("x", noise) | moved("y", noise)))
    assert opened._recorded.sideways_motion is None


def test_malformed_optional_values_do_not_stop_the_scan(scan_with):
    malformed = {
        "sample/x_translation": np.full(29, np.nan),
        "sample/y_translation": np.arange(5),
        "sample/z_translation": LOST,
        "beam/incident_energy": ("high", "keV"),
        f"{DETECTOR}x_rotation_axis_pixel_position": np.nan,
        f"{DETECTOR}half_acquisition": np.zeros(0),
        f"{DETECTOR}field_of_view": 3,
        f"{DETECTOR}x_flipped": LOST,
        f"{DETECTOR}y_pixel_size": h5py.Empty("f"),
        f"{DETECTOR}transformations/ry": LOST,
    }
    assert_holds(opened := ct.open_scan(path := scan_with(malformed)), SCAN)
    path.unlink()
    assert opened._recorded == ct.open_scan(scan_with({}))._recorded


@pytest.mark.parametrize(
    ("datasets", "expected"),
    [
        ({}, {"flat_positions": (0, 24), "center": None, "half_acquisition": False}),
        ({f"{DETECTOR}estimated_cor_from_motor": -4.0}, {"center": 11.5}),
        ({f"{DETECTOR}x_rotation_axis_pixel_position": 25.0}, {"center": None}),
        ({f"{DETECTOR}field_of_view": "Half"}, {"half_acquisition": True}),
        ({f"{DETECTOR}field_of_view": "Full"}, {"half_acquisition": False}),
        ({f"{DETECTOR}x_flipped": True}, {"flipped_columns": True, "flipped_rows": False}),
        ({f"{DETECTOR}y_flipped": 1}, {"flipped_columns": False, "flipped_rows": True}),
        ({"instrument/monochromator/energy": (31000, "eV")}, {"energy": 31}),
        ({"beam/incident_wavelength": (0.5, "Angstrom")}, {"energy": pytest.approx(24.79684)}),
        ({"instrument/source/energy": (6, "GeV")}, {"energy": None}),
        (
            {"beam/incident_wavelength": (0.3, "nm"), "instrument/source/probe": "neutron"},
            {"energy": None},
        ),
    ],
)
def test_what_is_recorded(scan_with, datasets, expected):
    recorded = ct.open_scan(scan_with(datasets))._recorded
    assert {name: getattr(recorded, name) for name in expected} == expected


def turned(path, group, vector, angle, unit):
    with h5py.File(path, "a") as file:
        turn = file.create_dataset(f"entry/{group}transformations/turn", data=angle)
        turn.attrs.update(transformation_type="rotation", vector=vector, units=unit)
    return ct.open_scan(path)


@pytest.mark.parametrize(
    ("group", "attributes", "vector", "flips"),
    [
        (DETECTOR, {}, (0, -1, 0), (True, False)),
        (DETECTOR, {}, (0, 0, 1), (True, True)),
        (DETECTOR, EARLY, (0, 0, 1), (True, False)),
        (DETECTOR, EARLY, (0, 1, 0), (False, True)),
        ("sample/", {}, (0, 1, 0), (False, False)),
    ],
)
def test_half_a_turn_of_the_detector_is_a_flip(scan_with, group, attributes, vector, flips):
    recorded = turned(scan_with({}, **attributes), group, vector, -np.pi, "rad")._recorded
    assert (recorded.flipped_columns, recorded.flipped_rows) == flips


def test_any_other_turn_of_the_detector_is_noted_once(scan_with):
    opened = turned(scan_with(WIDE | PIXEL), DETECTOR, (0, 0, 1), 90, "deg")
    assert str(opened).count("turns the detector by 90°") == 1
    assert (opened._recorded.flipped_columns, opened._recorded.flipped_rows) == (False, False)


@pytest.mark.parametrize("left_right", [False, True])
@pytest.mark.parametrize("up_down", [False, True])
def test_what_the_nxtomo_package_records(tmp_path, left_right, up_down):
    made = pytest.importorskip("nxtomo").NXtomo()
    units = pytest.importorskip("pint").get_application_registry()
    detector, flat = made.instrument.detector, SCAN["data_white"][:1]
    parts = [flat, SCAN["data"][:9], flat, SCAN["data"][9:], SCAN["data"][:2], flat]
    detector.data = np.concatenate(parts)
    keys = np.repeat([1, 0, 1, 0, -1, 1], [len(part) for part in parts])
    detector.image_key_control = keys.tolist()
    made.sample.rotation_angle = np.cumsum(keys == 0) * 15.0 * units.degree
    made.sample.y_translation = (keys != 0) * 4.0 * units.millimeter
    made.instrument.beam.incident_energy = 43 * units.keV
    detector.distance = 35 * units.centimeter
    detector.half_acquisition, detector.x_rotation_axis_pixel_position = True, 10.25
    detector.set_transformation_from_lr_flipped(left_right)
    detector.set_transformation_from_ud_flipped(up_down)
    made.save(str(tmp_path / "a.nx"), "entry0000")
    opened = ct.open_scan(tmp_path / "a.nx")
    expected = opened._recorded._replace(
        center=25.75, half_acquisition=True, flipped_columns=left_right, flipped_rows=up_down,
        sideways_motion=None, energy=43, distance=350, flat_positions=(0, 9, 24),
    )  # fmt: skip
    assert opened._recorded == expected
    assert "turns the detector" not in str(opened)
