"""The picture beside a volume: slices through its middle, the residual and the loss."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from xraygrad.ct._scan import Floats
from xraygrad_kernels.math.integers import ceil_div

#: The picture's size with one row of panels, and with two.
INCHES = (15, 4.3), (15, 8.6)
#: With fewer slices, a section along the axis would show nothing.
_FEWEST_SLICES = 8
#: An image is binned to about this many pixels a side, which is more than its panel has.
_MOST_PIXELS = 700


class Sections:
    """The three orthogonal planes through a volume's middle, collected as its slices go by."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        slices, ny, nx = shape
        self.middle_slice = np.zeros((ny, nx), np.float32)
        self.middle_row = np.zeros((slices, nx), np.float32)
        self.middle_column = np.zeros((slices, ny), np.float32)

    def add(self, start: int, slices: Floats) -> None:
        count, ny, nx = slices.shape
        self.middle_row[start : start + count] = slices[:, ny // 2]
        self.middle_column[start : start + count] = slices[:, :, nx // 2]
        if 0 <= (middle := len(self.middle_row) // 2 - start) < count:
            self.middle_slice[:] = slices[middle]


def load_matplotlib() -> None:
    """Import what drawing needs, which takes half a second, while the caller waits for the disk."""
    import matplotlib.backends.backend_agg
    import matplotlib.figure  # noqa: F401


def _binned(image: Floats) -> Floats:
    for axis, side in enumerate(image.shape):
        starts = np.arange(0, side, ceil_div(side, _MOST_PIXELS))
        widths = np.expand_dims(np.diff(starts, append=side), 1 - axis)
        image = np.add.reduceat(image, starts, axis) / widths
    return image


def _add_scale_bar(axes: Any, width: int, report: dict[str, Any]) -> None:
    """Draw a bar of a round length, up to a quarter of an image that is this many voxels wide."""
    from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

    voxel = report["voxel_size"] or report.get("bin", 1)
    decade = 10 ** math.floor(math.log10(width * voxel / 4))
    length = decade * max(k for k in (1, 2, 5) if k == 1 or k * decade <= width * voxel / 4)
    label = f"{length:g} pixels"
    if report["voxel_size"]:
        label = f"{length:g} mm" if length >= 1 else f"{1000 * length:g} µm"
    bar = AnchoredSizeBar(axes.transData, length / voxel, label, "lower right", pad=0.3, sep=3)
    axes.add_artist(bar)


def _draw_sections(
    panels: list[Any], colour_bar: Any, sections: Sections, report: dict[str, Any]
) -> None:
    (slices, nx), ny = sections.middle_row.shape, len(sections.middle_slice)
    planes = [
        (sections.middle_slice, f"Slice {slices // 2} of {slices}", "column", "row"),
        (sections.middle_row, f"Row {ny // 2} of every slice", "column", "slice"),
        (sections.middle_column, f"Column {nx // 2} of every slice", "row", "slice"),
    ][: len(panels)]
    images = [_binned(plane) for plane, *_ in planes]
    white = max(*(np.quantile(image, 0.999) for image in images), 1e-30)
    for axes, image, (plane, title, across, down) in zip(panels, images, planes, strict=True):
        height, width = plane.shape
        # A thin section keeps its shape, in a panel that is tall enough for the bar below it.
        margin = max(width / 4 - height, 0)
        edges = (-0.5, width - 0.5, height - 0.5, -0.5)
        shown = axes.imshow(image, cmap="gray", vmin=0, vmax=white, extent=edges)
        axes.set(title=title, xlabel=across, ylabel=down, ylim=(edges[2] + margin, edges[3]))
        _add_scale_bar(axes, width, report)
    label = report["unit"].replace("1/mm", "attenuation per mm")
    colour_bar.figure.colorbar(shown, cax=colour_bar, label=label)


def _draw_residual(axes: Any, colour_bar: Any, residual: Floats, report: dict[str, Any]) -> None:
    edges = (-0.5, residual.shape[1] * report.get("bin", 1) - 0.5, len(residual) - 0.5, -0.5)
    image = _binned(np.nan_to_num(residual))
    limit = np.quantile(np.abs(image), 0.995) or 1
    shown = axes.imshow(image, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto", extent=edges)
    axes.figure.colorbar(shown, cax=colour_bar, label="measured − fitted line integral")
    title = f"Residual, axis at {report['center']:.2f}"
    axes.set(title=title, xlabel="detector column", ylabel="view")


def _draw_curve(axes: Any, image: Floats, losses: list[float]) -> None:
    if losses:
        axes.plot(losses)
        axes.set(title="Loss", xlabel="iteration")
    else:
        axes.plot(image[len(image) // 2], linewidth=0.8)
        axes.set(title=f"Row {len(image) // 2} of the slice", xlabel="column")
    axes.grid(alpha=0.3)


def draw(path: Path, sections: Sections, residual: Floats, report: dict[str, Any]) -> None:
    """Draw the sections, the middle slice's residual sinogram, and the loss or else a profile."""
    from matplotlib.figure import Figure

    two_rows = len(sections.middle_row) >= _FEWEST_SLICES
    figure = Figure(figsize=INCHES[two_rows])
    width, height = INCHES[two_rows]

    def panel(left: float, wide: float, row: int = 0) -> Any:
        """Place axes in inches. Matplotlib's own layout would draw everything three times."""
        bottom = 0.55 + 4.3 * row
        return figure.add_axes((left / width, bottom / height, wide / width, 3.4 / height))

    if two_rows:
        panels = [panel(left, 3.7, row=1) for left in (0.8, 5.3, 9.8)]
        _draw_sections(panels, panel(13.8, 0.15, row=1), sections, report)
        _draw_residual(panel(0.8, 6.0), panel(6.95, 0.15), residual, report)
        _draw_curve(panel(9.0, 4.95), sections.middle_slice, report["losses"])
    else:
        _draw_sections([panel(0.7, 3.4)], panel(4.25, 0.15), sections, report)
        _draw_residual(panel(6.1, 3.4), panel(9.65, 0.15), residual, report)
        _draw_curve(panel(11.6, 3.2), sections.middle_slice, report["losses"])
    figure.savefig(path, dpi=100, pil_kwargs={"compress_level": 3})
