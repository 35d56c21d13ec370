"""``xraygrad reconstruct``."""

import argparse
from pathlib import Path
from typing import Any

from xraygrad._cli._device import add_device, start


def _slices(text: str) -> slice:
    try:
        start, stop = (int(end) if end.strip() else None for end in text.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not A:B, such as 0:2") from None
    return slice(start, stop)


def add_to(commands: Any) -> None:
    """Declare the command."""
    purpose = "fit a volume to the photon counts of a parallel-beam scan"
    command = commands.add_parser("reconstruct", help=purpose, description=purpose)
    command.set_defaults(run=_run)
    add = command.add_argument
    add("scan", nargs="?", metavar="SCAN", help="a Data Exchange HDF5 file (default: simulate one)")
    add(
        "-o",
        "--output",
        metavar="OUT.tif",
        default="reconstruction.tif",
        help="the TIFF stack, with a .png and a .json beside it (default: %(default)s)",
    )
    add_device(command)
    add("--center", type=float, metavar="X", help="the axis's column (default: find it)")
    add("--size", type=int, metavar="N", help="voxels a side (default: the detector's width)")
    add("--slices", type=_slices, metavar="A:B", help="detector rows A to B-1 (default: all)")
    add("--iterations", type=int, metavar="N", default=100, help="at most (default: %(default)s)")
    add(
        "--tv",
        type=float,
        metavar="W",
        default=1.0,
        help="the prior's weight, as a multiple of the one chosen from the data; 0 for none",
    )


def _run(options: argparse.Namespace) -> None:
    from tqdm import tqdm

    from xraygrad import ct
    from xraygrad.ct._output import output_paths
    from xraygrad.ct._phantom import phantom_error, select_rows

    outputs = output_paths(options.output)
    truth = None
    if options.scan is None:
        scan, truth = select_rows(*ct.simulate_scan(), options.slices)
    else:
        scan = ct.read_scan(options.scan, slices=options.slices)
        if any(path.exists() and path.samefile(options.scan) for path in outputs):
            raise ct.ScanError(f"{options.scan}: the output would overwrite the scan")
    device = start(options.device)
    source = options.scan or "No scan was given, so this is a simulated noisy scan of a phantom"
    print("{}: {} views of {} × {} pixels".format(source, *scan.counts.shape))
    print(
        *scan.notes, f"Fitting on {device} (a first run compiles its kernels)", sep="\n", flush=True
    )

    with tqdm(total=options.iterations, unit="step", delay=0.01, mininterval=0.5) as bar:

        def progress(iteration: int, loss: float) -> None:
            bar.set_postfix_str(f"loss {loss:.6g}", refresh=False)
            bar.update()

        settings = {name: getattr(options, name) for name in ("center", "size", "iterations", "tv")}
        result = ct.reconstruct(scan, device=device, callback=progress, **settings)

    print(f"Rotation centre: column {result.center:.2f}")
    print(f"Stopped after {result.fit.iterations} iterations: {result.fit.message}")
    print(f"Residual: {result.report['relative_residual']:.2%} of the measured line integrals")
    result.report["scan"] = options.scan and Path(options.scan).name
    if truth is not None:
        result.report["error"] = error = phantom_error(result.volume, truth)
        print(f"Error against the true phantom: {error:.2%} (relative L2)")
    print("Wrote {}, {} and {}".format(*ct.save(result, options.output)))
