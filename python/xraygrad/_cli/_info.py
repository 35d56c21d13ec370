"""``xraygrad info``."""

from typing import Any

from xraygrad._cli._scan_options import SCAN, add_scan_options, open_scan


def add_to(commands: Any) -> None:
    """Declare the command."""
    purpose = "say what is understood of a CT scan, from its headers"
    command = commands.add_parser("info", help=purpose, description=purpose)
    command.set_defaults(run=lambda options: print(open_scan(options)))
    command.add_argument("scan", metavar="SCAN", help=SCAN)
    add_scan_options(command)
