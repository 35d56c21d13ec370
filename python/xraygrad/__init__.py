"""Differentiable X-ray operators for NVIDIA Warp."""

import ast
import importlib
from pathlib import Path
from typing import Any

from xraygrad._util import moved_modules

__version__ = "0.2.0"

moved_modules.install()

# The stub lists the public names. Each loads on first use, so importing this imports no Warp.
_HOMES = {
    name.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for name in statement.names
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'xraygrad' has no attribute {name!r}")
    if _HOMES[name] == __name__:
        return importlib.import_module(f"{__name__}.{name}")
    globals()[name] = value = getattr(importlib.import_module(str(_HOMES[name])), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
