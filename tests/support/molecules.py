"""Small crystals with one chemical feature each."""

import gemmi
import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad import crystal

TWOFOLD = "CRYST1   24.000   16.000   20.000  90.00  90.00  90.00 P 1 2 1"
CYSTEINE = {
    "SG": (0.0, 0.0, 0.0),
    "CB": (0.45, 1.25, 1.24),
    "CA": (1.95, 1.53, 1.31),
    "N": (2.73, 0.35, 1.72),
    "C": (2.23, 2.70, 2.27),
    "O": (2.92, 2.47, 3.29),
    "OXT": (1.74, 3.81, 1.96),
}


def model_of(header, *atoms):
    """A model of (residue, number, atom, element, position, occupancy) rows."""
    lines = [
        f"HETATM    1  {atom:4}{name:>3} A{number:4}    {x:8.3f}{y:8.3f}{z:8.3f}"
        f"{occupancy:6.2f} 10.00{element:>12}"
        for name, number, atom, element, (x, y, z), occupancy in atoms
    ]
    return crystal.Model(gemmi.read_pdb_string("\n".join([header, *lines])))


def cysteine(number, sulfur, flip=1):
    """The rows of a cysteine with its sulfur here. With ``flip=-1`` it is turned about y."""
    return [
        ("CYS", number, name, name[0], np.multiply(x, (flip, 1, flip)) + sulfur, 1)
        for name, x in CYSTEINE.items()
    ]


def half_cystine(header="", length=2.2):
    """A cysteine whose sulfur is so far from its own mate's, across a twofold axis."""
    return model_of(f"{header}\n{TWOFOLD}", *cysteine(1, (length / 2, 3, 0)))


def link_record(first, second, codes="  1555   1555", name=""):
    """A LINK between two (atom, residue, number) of chain A, or a LINKR if it has a name."""
    a, b = (f" {atom:4}{residue:>3} A{number:4}" for atom, residue, number in (first, second))
    return f"{'LINKR' if name else 'LINK':12}{a:30}{b:17}{'' if name else codes:13}{name}"


def regularised(model, restraints):
    """The model at the least of its restraints."""
    xyz = wp.array(model.xyz, dtype=wp.vec3, requires_grad=True)
    for _ in range(2):
        restraints.update(xyz)
        xg.minimize(lambda: restraints.nll(xyz), xyz, max_iterations=60)
    return model.moved(xyz.numpy())
