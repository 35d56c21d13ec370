"""The ``xraygrad`` command."""

import argparse
import atexit
import gc
import io
import logging
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import xraygrad as xg
from xraygrad._cli import _info, _reconstruct, _refine

_COMMANDS = {"reconstruct": _reconstruct, "info": _info, "refine": _refine}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # -90:90 is a value, not a flag

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"xraygrad: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="xraygrad", description="Fit models to X-ray measurements.")
    parser.add_argument("--version", action="version", version=f"xraygrad {xg.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.PURPOSE, description=module.PURPOSE)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # It may not be able to encode °, Å or a name.
            stream.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(arguments)
    atexit.register(gc.freeze)  # Python's last collection of Warp's objects would take a second.
    logging.disable()  # Libraries log their failures at length, and we report them in one line.
    try:
        from xraygrad._util.errors import allocating

        with allocating("the command"):
            options.run(options)
    except (xg.XraygradError, OSError, MemoryError) as failure:
        print(f"xraygrad: error: {str(failure) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("xraygrad: interrupted", file=sys.stderr)
        return 130
    finally:
        logging.disable(logging.NOTSET)
    return 0
