"""Macromolecular refinement: models, reflections, geometry restraints and the refinement itself.

It is built on the public operators. See :doc:`/restraints` and :doc:`/refinement`.
"""

from xraygrad._util.libraries import require as _require

_require("gemmi", __name__)

from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._io.output import save
from xraygrad.crystal._model import Model, read_model, write_model
from xraygrad.crystal._refine import Cycle, Refinement, refine
from xraygrad.crystal._reflections import Reflections, read_reflections
from xraygrad.crystal._restraints import Geometry, Restraints, build_restraints
from xraygrad.crystal._target import XrayTarget
from xraygrad.crystal._terms import Term

__all__ = [
    "CrystalError",
    "Cycle",
    "Geometry",
    "Model",
    "Refinement",
    "Reflections",
    "Restraints",
    "Term",
    "XrayTarget",
    "build_restraints",
    "read_model",
    "read_reflections",
    "refine",
    "save",
    "write_model",
]
