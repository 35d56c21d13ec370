import json

import numpy as np
import pytest
import tifffile

from xraygrad.ct._io.volume_file import Scale, VolumeFile, is_our_volume, read_volume


@pytest.mark.parametrize("slices", [1, 3, 5])
def test_imagej_gets_the_voxels_depth_and_the_labels_stay_first(tmp_path, slices):
    path, volume = tmp_path / "a.tif", np.arange(slices * 36, dtype="f4").reshape(slices, 6, 6)
    VolumeFile.create(path, volume.shape, Scale(2, 0.004)).write(0, volume)
    labels = {
        "shape": [slices, 6, 6],
        "axes": "ZYX",
        "format": 1,
        "unit": "1/mm",
        "voxel_size": 0.008,
    }
    with tifffile.TiffFile(path) as file:
        assert json.loads(file.pages[0].description) == labels
        assert file.shaped_metadata == (labels,)
        assert file.pages[0].tags.getall(270)[-1].value.startswith("ImageJ=")
        imagej = file.imagej_metadata
        assert (imagej["images"], imagej["unit"]) == (slices, "cm")
        assert imagej["spacing"] == pytest.approx(0.0008)
        assert file.pages[0].resolution == pytest.approx((1250, 1250))
    np.testing.assert_array_equal(read_volume(path), volume, strict=True)
    assert is_our_volume(path)
