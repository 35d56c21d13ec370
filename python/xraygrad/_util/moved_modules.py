"""The private modules that stored pickles name, and where their contents are now.

A pickle names a class or function by the module that defined it. So when a module that defines a
public object moves, or one whose objects a public object holds, its old name goes in this table.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_OLD_OPERATOR_MODULES = (
    "define_loss diffraction errors geometry losses minimize plan projection recipe restraints "
    "sigma_floor spectral structure_factors topology total_variation transmission "
    "transmission_spec workspace"
)
_MOVED = {
    **{f"xraygrad._{name}": "xraygrad" for name in _OLD_OPERATOR_MODULES.split()},
    **{
        f"xraygrad.ct._{name}": "xraygrad.ct"
        for name in ("center", "opening", "output", "run", "scan_file")
    },
    "xraygrad.ct._schedule.run": "xraygrad.ct",
    "xraygrad.crystal._output": "xraygrad.crystal",
    "xraygrad._libraries": "xraygrad._util.libraries",
    "xraygrad.ct._formats": "xraygrad.ct._io.formats",
    "xraygrad.ct._formats.frames": "xraygrad.ct._io.formats.frames",
    "xraygrad.ct._formats.hdf5": "xraygrad.ct._io.formats.hdf5",
    "xraygrad.ct._formats.tiff": "xraygrad.ct._io.formats.tiff",
}


class _Importer:
    """Imports an old name as a module that looks up every attribute in the new one."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _MOVED:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave the making of an empty module to Python."""

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(_MOVED[module.__name__])
        vars(module)["__getattr__"] = lambda name: getattr(home, name)


def install() -> None:
    """Make the old names importable."""
    sys.meta_path.append(_Importer())
