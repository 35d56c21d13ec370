"""Writing a reconstruction: the TIFF stack, its picture and its report, all or nothing."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np

import xraygrad as xg
from xraygrad.ct._fit import Reconstruction
from xraygrad.ct._scan import ScanError

#: The version of the JSON report's layout.
_FORMAT = 1


def output_paths(path: str | os.PathLike[str]) -> list[Path]:
    """The three files for an output name, once it is clear that they can be written."""
    stack = Path(path)
    if stack.suffix.lower() not in (".tif", ".tiff"):
        raise ScanError(f"{stack}: the output is a TIFF stack, so its name must end in .tif")
    if not stack.parent.is_dir():
        raise ScanError(f"{stack}: the folder {stack.parent} does not exist")
    if not os.access(stack.parent, os.W_OK):
        raise ScanError(f"{stack}: the folder {stack.parent} is not writable")
    paths = [stack, stack.with_suffix(".png"), stack.with_suffix(".json")]
    for taken in filter(Path.is_dir, paths):
        raise ScanError(f"{taken}: a folder of that name is in the way")
    return paths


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
    with tempfile.TemporaryDirectory(prefix=".xraygrad-", dir=paths[0].parent) as folder:
        stack, picture, report = drafts = [Path(folder, final.name) for final in paths]
        tifffile.imwrite(stack, result.volume, photometric="minisblack", metadata={"axes": "ZYX"})
        _draw(result, picture)
        contents = {"format": _FORMAT, "xraygrad": xg.__version__, **result.report}
        report.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
        for draft, final in zip(drafts, paths, strict=True):
            draft.replace(final)
    return paths
