import pickle

import numpy as np
import pytest
from PIL import Image

from scan_files import assert_holds, contents, write_tiffs
from xraygrad import ct

SCAN = {name: a.astype("u2") if a.ndim == 3 else a for name, a in contents().items()}
NAMES = {"data": "view", "data_white": "flat", "data_dark": "dark"}


def write_pngs(folder, scan, names=NAMES):
    for key, name in names.items():
        for number, frame in enumerate(scan[key]):
            Image.fromarray(frame).save(folder / f"{name}{number}.png")
    np.savetxt(folder / "angles.txt", scan["theta"])
    return folder


@pytest.mark.parametrize("pattern", ["", "view*.png", "*"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_grey_pngs_are_read_like_tiffs(tmp_path, dtype, pattern):
    divisor = 1 + SCAN["data_white"].max() // np.iinfo(dtype).max
    scan = SCAN | {key: (SCAN[key] // divisor).astype(dtype) for key in NAMES}
    opened = ct.open_scan(write_pngs(tmp_path, scan) / pattern)
    assert "PNG" in str(opened)
    assert_holds(pickle.loads(pickle.dumps(opened)), scan)


def test_a_result_saved_among_them_is_not_a_view(tmp_path):
    opened = ct.open_scan(write_pngs(tmp_path, SCAN))
    ct.reconstruct_to(tmp_path / "out.tif", opened, method="fbp", instrument=False)
    assert_holds(ct.open_scan(tmp_path), SCAN)


def test_their_fields_may_be_tiffs(tmp_path):
    (write_tiffs(tmp_path, SCAN, ["x.tif", "flat.tif", "dark.tif"]) / "x.tif").unlink()
    assert_holds(ct.open_scan(write_pngs(tmp_path, SCAN, {"data": "view"})), SCAN)


@pytest.mark.parametrize("views", ["view{}.tif", "view.tif"])
def test_previews_beside_tiffs_are_ignored(tmp_path, views):
    write_pngs(tmp_path, SCAN | {key: SCAN[key] // 3 for key in NAMES})
    write_tiffs(tmp_path, SCAN, [views, "flat{}.tif", "dark{}.tif"])
    for path in (tmp_path, tmp_path / "view*"):
        assert_holds(ct.open_scan(path), SCAN)


def test_a_colour_or_damaged_png_is_named(tmp_path):
    path = write_pngs(tmp_path, SCAN) / "view7.png"
    whole = path.read_bytes()
    for damaged in (whole[:20], whole[:-60], whole[:70] + bytes(9) + whole[79:]):
        path.write_bytes(damaged)
        with pytest.raises(ct.ScanError, match=r"view7\.png cannot be read"):
            ct.open_scan(tmp_path).read()
    Image.new("RGB", (32, 3)).save(path)
    with pytest.raises(ct.ScanError, match=r"view7\.png is a colour image"):
        ct.open_scan(tmp_path)
