import numpy as np
import pytest
import tifffile
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnchoredOffsetbox

from foam import Foam
from xraygrad import ct


def drawn_sections(monkeypatch, write):
    """The panels that show the volume, by their titles."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: (figures.append(a[0]), save(*a, **k)))
    write()
    (figure,) = figures
    return {a.get_title(): a for a in figure.axes if a.images and a.images[0].cmap.name == "gray"}


def scale_bar(axes):
    """Its label, and its length in voxels."""
    (bar,) = (artist for artist in axes.artists if isinstance(artist, AnchoredOffsetbox))
    return bar.txt_label.get_text(), bar.size_bar.get_children()[0].get_width()


@pytest.mark.parametrize(
    ("pixel_size", "label", "voxels"),
    [(None, "10 pixels", 10), (0.004, "20 µm", 5), (0.25, "2 mm", 8)],
)
def test_three_planes_are_gathered_from_the_slabs_and_have_a_scale_bar(
    monkeypatch, tmp_path, pixel_size, label, voxels
):
    scan, out = Foam(40, 9).scan(30), tmp_path / "out.tif"
    scan = ct.Scan(scan.counts, scan.angles, scan.flat, pixel_size=pixel_size)
    panels = drawn_sections(monkeypatch, lambda: ct.reconstruct_to(out, scan, method="fbp", slab=2))
    volume = tifffile.imread(out)
    assert list(panels) == ["Slice 4 of 9", "Row 20 of every slice", "Column 20 of every slice"]
    for axes, plane in zip(
        panels.values(), (volume[4], volume[:, 20], volume[..., 20]), strict=True
    ):
        assert np.array_equal(axes.images[0].get_array(), plane)
        assert scale_bar(axes) == (label, pytest.approx(voxels))


def test_a_few_slices_get_one_plane(monkeypatch, tmp_path):
    result = ct.reconstruct(Foam(40, 7).scan(30), method="fbp")
    panels = drawn_sections(monkeypatch, lambda: ct.save(result, tmp_path / "out.tif"))
    assert list(panels) == ["Slice 3 of 7"]
