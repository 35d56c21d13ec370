"""Crystal structures, built on the public operators. See :doc:`/restraints`."""

from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._model import Model, read_model, write_model
from xraygrad.crystal._restraints import Geometry, Restraints, build_restraints
from xraygrad.crystal._terms import Term

__all__ = [
    "CrystalError",
    "Geometry",
    "Model",
    "Restraints",
    "Term",
    "build_restraints",
    "read_model",
    "write_model",
]
