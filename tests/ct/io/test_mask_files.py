import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from xraygrad import ct
from xraygrad.ct._io.formats.mask import read_mask

BAD = np.random.default_rng(0).random((7, 13)) < 0.2
GREY = BAD.astype("u1") * 255
RGB = np.dstack([GREY] * 3)


def pillow(mode):
    return lambda path: Image.fromarray(GREY).convert(mode).save(path)


def palette(colours):
    def save(path):
        image = Image.fromarray(BAD.astype("u1"))
        image.putpalette(colours)
        image.save(path)

    return save


def png(values):
    return lambda path: path.write_bytes(imagecodecs.png_encode(values))


def tiff(values, **storage):
    return lambda path: tifffile.imwrite(path, values, **storage)


def npy(values):
    return lambda path: np.save(path, values)


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        *((s, pillow(m)) for s in (".png", ".tif") for m in ("1", "L", "LA", "P", "RGB", "RGBA")),
        *((suffix, palette([0, 0, 0, 200, 0, 0])) for suffix in (".png", ".tif")),
        (".PNG", png(BAD.astype("u2"))),
        (".png", png((RGB > 0).astype("u2"))),
        (".png", png(np.dstack([RGB | 255, GREY]))),
        (".tif", tiff(BAD)),
        (".tif", tiff(GREY, photometric="miniswhite")),
        (".tif", tiff(np.where(BAD, np.nan, 0).astype("f4"), imagej=True)),
        (".tiff", tiff(-BAD[None].astype("i2"), compression="lzw")),
        (".tif", tiff(np.stack([GREY] * 3), photometric="rgb", planarconfig="separate")),
        (".npy", npy(BAD)),
        (".npy", npy(np.asfortranarray(BAD[None] * 0.5))),
    ],
)
def test_a_mask_reads_the_same_however_it_was_saved(tmp_path, suffix, save):
    save(tmp_path / f"bad{suffix}")
    np.testing.assert_array_equal(read_mask(tmp_path / f"bad{suffix}"), BAD, strict=True)


def test_a_list_of_columns_is_one_row(tmp_path):
    np.save(tmp_path / "bad.npy", BAD[0])
    np.testing.assert_array_equal(read_mask(tmp_path / "bad.npy"), BAD[:1], strict=True)


@pytest.mark.parametrize(
    ("suffix", "save", "message"),
    [
        (".png", lambda path: None, "no such file"),
        (".jpg", pillow("L"), "TIFF, PNG or .npy"),
        (".png", palette([255, 255, 255, 0, 0, 0]), "its palette"),
        (".png", png(np.dstack([RGB * 0, GREY])), "transparent"),
        (".png", png(RGB | 9), "every pixel"),
        (".tif", tiff(np.stack([GREY] * 2)), r"shape \(2, 7, 13\)"),
        (".npy", npy(np.array([["a"]])), "real numbers"),
        (".npy", npy(np.array([[None]])), "cannot be read"),
        *((s, lambda path: path.write_text("II*"), "damaged") for s in (".png", ".tif", ".npy")),
    ],
)
def test_an_unclear_mask_is_refused(tmp_path, suffix, save, message):
    save(tmp_path / f"bad{suffix}")
    with pytest.raises(ct.ScanError, match=message):
        read_mask(tmp_path / f"bad{suffix}")
