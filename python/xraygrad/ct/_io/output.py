"""Writing a reconstruction: the volume, its picture and its report, all or nothing."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from xraygrad._util import files
from xraygrad.ct._io import picture
from xraygrad.ct._io.volume_file import HDF5, TIFF, Scale, VolumeFile, is_our_volume
from xraygrad.ct._reconstruct import Reconstruction
from xraygrad.ct._scan import Floats, ScanError

#: The version of the JSON report's layout.
_FORMAT = 1


def output_paths(path: files.PathLike, inputs: Iterable[Path] = ()) -> list[Path]:
    """Return the paths of the volume, picture and report, or refuse them as destinations."""
    stack = Path(path)
    if stack.suffix.lower() not in (*TIFF, *HDF5):
        raise ScanError(f"{stack}: the output is TIFF or HDF5, so its name must end in .tif or .h5")
    paths = [stack, stack.with_suffix(".png"), stack.with_suffix(".json")]
    files.check_destinations(paths, inputs, ScanError)
    return paths


def is_ours(path: Path) -> bool:
    """Return whether a volume, picture or report is an earlier result."""
    if path.suffix == ".png":
        return any(files.is_picture(path, inches) for inches in picture.INCHES)
    return files.is_report(path) if path.suffix == ".json" else is_our_volume(path)


def write_companions(
    drafts: list[Path], sections: picture.Sections, residual: Floats, report: dict[str, Any]
) -> None:
    """Draw the picture, with the middle slice's residual sinogram, and write the report."""
    picture.draw(drafts[0], sections, residual, report)
    files.write_report(drafts[1], _FORMAT, report)


def amend_report(volume: Path, report: dict[str, Any]) -> None:
    """Replace the report beside a volume."""
    with files.writing([volume.with_suffix(".json")], is_ours) as (draft,):
        files.write_report(draft, _FORMAT, report)


def save(result: Reconstruction, path: files.PathLike) -> list[Path]:
    """Write a volume as TIFF or HDF5, with a PNG picture and a JSON report beside it.

    The volume is float32, (slices, N, N). Its unit is 1/mm if the pixel size is known, and
    otherwise attenuation per detector pixel.

    Either all three files are written or none is. Earlier results of xraygrad are replaced. Any
    other file in the way is first moved to ``NAME.backup-1``, or the next free number, with a
    printed note. See :doc:`/reconstruction` for the report's keys.

    Args:
        result: From :func:`reconstruct`.
        path: The volume's file, ending in ``.tif``, ``.tiff``, ``.h5`` or ``.hdf5``.

    Returns:
        The paths of the volume, the picture and the report.

    Raises:
        ScanError: One of the three files is read-only, or the scan was read from it.
    """
    paths, scale = output_paths(path, result._files), Scale(1, result.pixel_size)
    known = {"center": result.center, "shape": [*result.volume.shape], "losses": result.fit.losses}
    with files.writing(paths, is_ours) as (stack, *companions):
        slices, sections = scale.apply(result.volume), picture.Sections(result.volume.shape)
        VolumeFile.create(stack, slices.shape, scale).write(0, slices)
        sections.add(0, slices)
        residual = result.residual[:, len(result.volume) // 2]
        write_companions(companions, sections, residual, known | result.report | scale.labels)
    return paths
