"""Unit cells and space groups, as files give them."""

import gemmi
import numpy as np

from xraygrad.crystal._files import CrystalError

#: In Å. The largest cells that have been measured, of viruses, are under 2500 Å.
_MAX_EDGE = 5000


def printed_cell(cell: gemmi.UnitCell) -> str:
    """Return a cell's six parameters as text."""
    return " ".join(f"{number:g}" for number in np.round(cell.parameters, 2))


def on_axes_of(cell: gemmi.UnitCell, group: gemmi.SpaceGroup) -> gemmi.SpaceGroup:
    """Return a rhombohedral group on the axes that the cell has, and any other group unchanged.

    Files give the same number, and often the same name, for hexagonal and rhombohedral axes.
    """
    if group.ext not in "HR":
        return group
    return gemmi.find_spacegroup_by_name(group.hm, cell.alpha, cell.gamma)


def file_name_of(group: gemmi.SpaceGroup) -> str:
    """Return a group's name as the PDB writes it: H 3 on hexagonal axes, and R 3 otherwise."""
    return {"H": f"H{group.hm[1:]}", "R": group.hm}.get(group.ext, group.xhm())


def check_lattice(cell: gemmi.UnitCell, group: gemmi.SpaceGroup) -> None:
    """Refuse a cell that no crystal has, or that plainly lacks the group's symmetry."""
    edges = np.array(cell.parameters[:3])
    if not (((edges > 1) & (edges <= _MAX_EDGE)).all() and cell.volume > 0):
        raise CrystalError(
            f"the cell {printed_cell(cell)} is impossible: it needs a volume, and edges of 1 to "
            f"{_MAX_EDGE} Å"
        )
    if not cell.is_compatible_with_spacegroup(group, 0.05 * edges.max() ** 2):
        raise CrystalError(f"the cell {printed_cell(cell)} lacks the symmetry of {group.xhm()}")


def radiation_notes(subject: str, method: str) -> list[str]:
    """Return a warning if a file's method or radiation is not X-rays alone."""
    particles = [f"{name}s" for name in ("neutron", "electron") if name in method.lower()]
    if not particles:
        return []
    return [
        f"{subject} from an experiment with {' and '.join(particles)} ({method}), but only X-ray "
        "scattering is calculated: the results are wrong unless the data are X-ray data"
    ]
