"""Writing a reconstruction: the volume, its picture and its report, all or nothing."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from xraygrad._util import files
from xraygrad.ct._io.volume_file import HDF5, TIFF, Scale, VolumeFile, is_our_volume
from xraygrad.ct._reconstruct import Reconstruction
from xraygrad.ct._scan import Floats, ScanError

#: The version of the JSON report's layout.
_FORMAT = 1
_INCHES = (15, 4.3)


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
        return files.is_picture(path, _INCHES)
    return files.is_report(path) if path.suffix == ".json" else is_our_volume(path)


def _draw(path: Path, image: Floats, residual: Floats, report: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=_INCHES, layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    slices, losses = report["shape"][0], report["losses"]

    shown = left.imshow(image, cmap="gray", vmin=0, vmax=max(np.quantile(image, 0.999), 1e-30))
    figure.colorbar(shown, ax=left, label=report["unit"].replace("1/mm", "attenuation per mm"))
    left.set(title=f"Slice {slices // 2} of {slices}", xlabel="column", ylabel="row")

    residual = np.nan_to_num(residual)
    limit = np.quantile(np.abs(residual), 0.995) or 1
    edges = (-0.5, residual.shape[1] * report.get("bin", 1) - 0.5, len(residual) - 0.5, -0.5)
    shown = middle.imshow(residual, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto", extent=edges)
    figure.colorbar(shown, ax=middle, label="measured − fitted line integral")
    title = f"Residual, axis at {report['center']:.2f}"
    middle.set(title=title, xlabel="detector column", ylabel="view")

    if losses:
        right.plot(losses)
        right.set(title="Loss", xlabel="iteration", yscale="log" if min(losses) > 0 else "linear")
    else:
        right.plot(image[len(image) // 2], linewidth=0.8)
        right.set(title=f"Row {len(image) // 2} of the slice", xlabel="column")
    right.grid(alpha=0.3)
    figure.savefig(path, dpi=100, bbox_inches="tight")  # a square slice pushes its label out


def write_companions(
    drafts: list[Path], volume: VolumeFile, residual: Floats, report: dict[str, Any]
) -> None:
    """Draw the middle slice with its residual sinogram, and write the report."""
    _draw(drafts[0], volume.read(volume.shape[0] // 2), residual, report)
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
        volume = VolumeFile.create(stack, result.volume.shape, scale)
        volume.write(0, scale.apply(result.volume))
        residual = result.residual[:, len(result.volume) // 2]
        write_companions(companions, volume, residual, known | result.report | scale.labels)
    return paths
