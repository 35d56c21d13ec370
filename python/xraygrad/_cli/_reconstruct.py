"""``xraygrad reconstruct``."""

import argparse
import contextlib
from typing import Any

import xraygrad as xg
from xraygrad._cli._device import add_device, start
from xraygrad._cli._scan_options import SCAN, add_scan_options, given, keywords_for, open_scan

PURPOSE = "fit a volume to the photon counts of a parallel, fan or cone-beam scan"


def _slices(text: str) -> slice:
    try:
        start, stop = (int(end) if end.strip() else None for end in text.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not A:B, such as 0:2") from None
    return slice(start, stop)


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("scan", nargs="?", metavar="SCAN", help=f"{SCAN} (default: simulate one)")
    add(
        "-o",
        "--output",
        metavar="OUT.tif",
        default="reconstruction.tif",
        help="the volume, .tif or .h5, with a .png and a .json beside it (default: %(default)s)",
    )
    add_device(command)
    add("--center", type=float, metavar="X", help="the rotation centre's column (default: find it)")
    add(
        "--tilt",
        type=float,
        metavar="DEGREES",
        help="the axis's lean, positive if its column grows with the row (default: find it)",
    )
    add("--size", type=int, metavar="N", help="voxels a side (default: the field of view)")
    add("--slices", type=_slices, metavar="A:B", help="detector rows A to B-1 (default: all)")
    add(
        "--iterations",
        type=int,
        metavar="N",
        default=100,
        help="the most passes over the views (default: %(default)s)",
    )
    add(
        "--tv",
        type=float,
        metavar="W",
        default=1.0,
        help="the total-variation weight, as a multiple of the automatic one; 0 for none",
    )
    methods = ("fit", "fbp")
    add("--method", choices=methods, default="fit", help="fbp is FBP or FDK alone (default: fit)")
    add("--bin", type=int, metavar="K", default=1, help="average K × K pixels first")
    add(
        "--no-instrument",
        dest="instrument",
        action="store_false",
        help="leave drift, gains, stripes, zingers, tilt and the sense of rotation uncorrected",
    )
    add(
        "--fit",
        metavar="LIST",
        default=(),
        help="also fit any of center,angles,hardening,shifts; a fitted --center is only the start",
    )
    add_scan_options(command)
    add = command.add_argument_group("phase retrieval").add_argument
    add("--paganin", type=float, metavar="DELTA_OVER_BETA", help="use Paganin's filter")
    add("--energy", metavar="ENERGY", help="the beam's, such as 20keV (default: the file's)")
    add(
        "--distance", metavar="LENGTH", help="from the sample to the detector (default: the file's)"
    )
    add = command.add_argument_group("large scans").add_argument
    add("--slab", type=int, metavar="N", help="slices at a time (default: to suit the device)")
    add("--workers", type=int, metavar="N", help="share the slabs among N local Dask workers")
    add("--scheduler", metavar="ADDRESS", help="share them among a running Dask cluster's")


class _Progress:
    """A progress bar on a terminal. A log gets a plain line for each tenth of the slabs."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._tenths = 0

    def __call__(self, finished: float, slabs: int) -> None:
        from tqdm import tqdm

        tenths = 10 * int(finished) // slabs
        if self._bar is None:
            if finished:
                print(f"Resuming: {finished:.0f} of {slabs} slabs are finished", flush=True)
            form = "{l_bar}{bar}| {n:.2f}/{total} slabs [{elapsed}<{remaining}]"
            self._bar = tqdm(
                total=slabs, initial=finished, bar_format=form, smoothing=0.05, disable=None
            )
        elif self._bar.disable and self._tenths < tenths < 10:
            print(f"Progress: {tenths}0%", flush=True)
        self._tenths = max(tenths, self._tenths)
        self._bar.update(min(finished, slabs) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _simulated(options: argparse.Namespace) -> dict[str, Any]:
    """Reconstruct the phantom, and add its error to the report."""
    from xraygrad.ct._phantom import score

    if unused := given(options):
        raise xg.ct.ScanError(f"--{next(iter(unused)).replace('_', '-')} needs a SCAN")
    scan, truth = xg.ct.simulate_scan()
    source = "No scan was given, so this is a simulated noisy scan of a phantom"
    print("{}: {} views of {} × {} pixels".format(source, *scan.shape))
    report = _reconstruct(scan, options)
    error = score(options.output, report, truth[options.slices or slice(None)])
    print(f"Error against the true phantom: {error:.2%} (relative L2)")
    return report


def _reconstruct(scan: Any, options: argparse.Namespace) -> Any:
    import numpy as np

    shared = options.workers or options.scheduler
    device = options.device if shared else start(options.device)  # workers pick their own
    where = "Dask workers" if shared else device
    print(f"Working on {where} (a first run compiles its kernels)", flush=True)
    settings: dict[str, Any] = keywords_for(xg.ct.reconstruct_to, options) | {"device": device}
    with contextlib.closing(_Progress()) as progress:
        report = xg.ct.reconstruct_to(options.output, scan, progress=progress, **settings)
    for note in report["notes"]:
        if note not in scan.notes:
            print(note)
    row = scan.cone.center_row if scan.cone else (scan.shape[1] - 1) / 2
    on_row = f" of row {row:g}" if report["tilt"] else ""
    print(f"Rotation centre: column {report['center']:.2f}{on_row}")
    if report["angles"]:
        changes = np.degrees(np.subtract(report["angles"], scan.angles))
        print(f"Angles: moved by {changes.std():.3f}° rms, and {abs(changes).max():.3f}° at most")
    if spectrum := report["spectrum"]:
        energies = (f"{w:.0%} at {mu:.3g}" for w, mu in zip(*spectrum.values(), strict=True))
        print(f"Spectrum: {', '.join(energies)} times the volume's attenuation")
    if report["losses"]:
        print(f"Stopped after {report['iterations']} iterations: {report['message']}")
    slabs = f"the largest of {len(report['slabs'])} slabs" if report["slabs"][1:] else "one slab"
    memory = f"up to {report['memory'] / 2**20:,.0f} MiB of arrays on {report['device']}"
    print(f"Memory: {memory}, for {slabs}")
    noise = f", and the noise is {report['relative_noise']:.2%}" if report["relative_noise"] else ""
    print(f"Residual: {report['relative_residual']:.2%} of the measured line integrals{noise}")
    return report


def run(options: argparse.Namespace) -> None:
    from xraygrad.ct._io.output import output_paths

    outputs = output_paths(options.output)
    if options.scan is None:
        report = _simulated(options)
    else:
        print(scan := open_scan(options))
        report = _reconstruct(scan, options)
    print("Wrote {} (unit: {unit}), {} and {}".format(*outputs, unit=report["unit"]))
    if report["verdict"]:
        print(f"Warning: {report['verdict']}")
