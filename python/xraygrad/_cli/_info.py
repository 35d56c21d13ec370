"""``xraygrad info``."""

import argparse

from xraygrad._cli._scan_options import SCAN, add_scan_options, open_scan

PURPOSE = "say what is understood of a CT scan, from its headers"


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("scan", metavar="SCAN", help=SCAN)
    add_scan_options(command)


def run(options: argparse.Namespace) -> None:
    print(open_scan(options))
