"""Time the operators beside their peers, on each device present: ``nox -s bench``."""

import argparse
import importlib
import json
import os
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import torch
import warp as wp
from timing import Report

HERE = Path(__file__).parent


def main():
    families = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=families, help=f"any of {families}")
    parser.add_argument("--device", help="only this device")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    options = parser.parse_args()

    sys.path.append(str(HERE.parent / "support"))
    wp.config.log_level = wp.LOG_WARNING
    os.environ.setdefault("XRAYGRAD_NUM_THREADS", str(torch.get_num_threads()))
    torch.set_num_threads(int(os.environ["XRAYGRAD_NUM_THREADS"]))
    report = Report()
    for device in [wp.get_device(options.device)] if options.device else wp.get_devices()[:2]:
        print(device.name if device.is_cuda else f"CPU, {torch.get_num_threads()} threads")
        for family in options.families:
            module = importlib.import_module(f"bench_{family}")
            if measure := getattr(module, "cuda" if device.is_cuda else "cpu", None):
                report.device, report.family = measure.__name__, family
                measure(report, device)
            if options.json:
                options.json.write_text(json.dumps(report.rows, indent=1))


if __name__ == "__main__":
    main()
