"""Writing a reconstruction: the TIFF stack, its picture and its report, all or nothing."""

import os
from pathlib import Path

import numpy as np

from xraygrad._saving import drafts, writable, write_report
from xraygrad.ct._fit import Reconstruction
from xraygrad.ct._scan import ScanError

#: The version of the JSON report's layout.
_FORMAT = 1


def output_paths(path: str | os.PathLike[str]) -> list[Path]:
    """The three files for an output name, once it is clear that they can be written."""
    stack = Path(path)
    if stack.suffix.lower() not in (".tif", ".tiff"):
        raise ScanError(f"{stack}: the output is a TIFF stack, so its name must end in .tif")
    return writable([stack, stack.with_suffix(".png"), stack.with_suffix(".json")], ScanError)


def _draw(result: Reconstruction, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(15, 4.6), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    row = len(result.volume) // 2
    image, residual = result.volume[row], np.nan_to_num(result.residual[:, row])

    shown = left.imshow(image, cmap="gray", vmin=0, vmax=np.quantile(image, 0.999) or 1)
    figure.colorbar(shown, ax=left, label="attenuation per pixel")
    left.set(title=f"Slice {row} of {len(result.volume)}", xlabel="column", ylabel="row")

    limit = np.quantile(np.abs(residual), 0.995) or 1
    shown = middle.imshow(residual, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    figure.colorbar(shown, ax=middle, label="measured − fitted line integral")
    middle.set(
        title=f"Residual, axis at {result.center:.2f}", xlabel="detector column", ylabel="view"
    )

    right.plot(result.fit.losses)
    scale = "log" if min(result.fit.losses) > 0 else "linear"
    right.set(title="Loss", xlabel="iteration", yscale=scale)
    right.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def save(result: Reconstruction, path: str | os.PathLike[str]) -> list[Path]:
    """Write the volume as a float32 TIFF stack, with a PNG and a JSON report beside it.

    Earlier files of those names are replaced only once all three are complete.
    Returns the three paths. See :doc:`/reconstruction`.
    """
    import tifffile

    paths = output_paths(path)
    with drafts(paths) as (stack, picture, report):
        tifffile.imwrite(stack, result.volume, photometric="minisblack", metadata={"axes": "ZYX"})
        _draw(result, picture)
        write_report(report, _FORMAT, result.report)
    return paths
