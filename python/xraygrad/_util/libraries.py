"""Libraries that only some features need, and that an installation may lack."""

import importlib
import sys
from types import ModuleType

from xraygrad._util.errors import XraygradError

_EXTRAS = ("torch", "jax")


class MissingLibraryError(XraygradError, ModuleNotFoundError):
    """A feature's library is not installed."""


def require(name: str, feature: str, package: str = "") -> ModuleType:
    """Import a library, or say how to get it. ``package`` is what to install, if not its name."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as absent:
        if name in _EXTRAS:
            advice = f"pip install 'xraygrad[{name}]'"
        elif sys.version_info >= (3, 15) and not package:
            advice = "see 'Python 3.15' in the book's Getting started"
        else:
            advice = f"pip install {package or name}"
        raise MissingLibraryError(f"{feature} needs {name}: {advice}", name=absent.name) from absent
