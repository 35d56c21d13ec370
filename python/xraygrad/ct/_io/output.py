"""Writing a reconstruction: the volume, its picture and its report, all or nothing."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from xraygrad._util.files import drafts, writable, write_report
from xraygrad.ct._io.volume_file import HDF5, TIFF, Scale, VolumeFile
from xraygrad.ct._reconstruct import Reconstruction
from xraygrad.ct._scan import Floats, ScanError

#: The version of the JSON report's layout.
_FORMAT = 1


def output_paths(path: str | os.PathLike[str]) -> list[Path]:
    """The three files for an output name, once it is clear that they can be written."""
    stack = Path(path)
    if stack.suffix.lower() not in (*TIFF, *HDF5):
        raise ScanError(f"{stack}: the output is TIFF or HDF5, so its name must end in .tif or .h5")
    return writable([stack, stack.with_suffix(".png"), stack.with_suffix(".json")], ScanError)


def _draw(path: Path, image: Floats, residual: Floats, report: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(15, 4.3), layout="constrained")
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
    paths: list[Path], volume: VolumeFile, residual: Floats, report: dict[str, Any]
) -> None:
    """The picture of the middle slice, whose residual is given, and the report."""
    _draw(paths[0], volume.read(volume.shape[0] // 2), residual, report)
    write_report(paths[1], _FORMAT, report)


def amend_report(volume: Path, report: dict[str, Any]) -> None:
    """Replace the report beside a volume."""
    with drafts([volume.with_suffix(".json")]) as (draft,):
        write_report(draft, _FORMAT, report)


def save(result: Reconstruction, path: str | os.PathLike[str]) -> list[Path]:
    """Write the volume as float32 TIFF or HDF5, with a PNG and a JSON report beside it.

    The values are per millimetre if the pixel size is known. Earlier files of those names are
    replaced only once all three are complete. Returns the three paths. See :doc:`/reconstruction`.
    """
    paths, scale = output_paths(path), Scale(1, result.pixel_size)
    known = {
        "center": result.center,
        "shape": list(result.volume.shape),
        "losses": result.fit.losses,
    }
    with drafts(paths) as (stack, *companions):
        volume = VolumeFile.create(stack, result.volume.shape, scale)
        volume.write(0, scale.apply(result.volume))
        residual = result.residual[:, len(result.volume) // 2]
        write_companions(companions, volume, residual, known | result.report | scale.labels)
    return paths
