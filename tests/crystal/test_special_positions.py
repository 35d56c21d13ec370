"""Atoms on symmetry elements."""

import gemmi
import numpy as np
import pytest

from molecules import TWOFOLD, cysteine, model_of
from xraygrad import crystal
from xraygrad.crystal._chemistry.special_positions import special_positions

HEXAGONAL = "CRYST1   30.000   30.000   20.000  90.00  90.00 120.00 {}"
CUBIC = "CRYST1   30.000   30.000   30.000  90.00  90.00  90.00 {}"


@pytest.mark.parametrize(
    ("cell", "site", "order", "direction"),
    [
        (TWOFOLD, (12, 3, -10), 2, (0, 1, 0)),
        (HEXAGONAL.format("P 3"), (0, 30 / 3**0.5, 4), 3, (0, 0, 1)),
        (HEXAGONAL.format("P 6"), (0, 0, 4), 6, (0, 0, 1)),
        (HEXAGONAL.format("P 31 2 1"), (7, 0, 20 / 3), 2, (1, 0, 0)),
        (CUBIC.format("I 2 3"), (6, 6, 6), 3, np.ones(3) / 3**0.5),
        (CUBIC.format("F 4 3 2"), (15, 15, 0), 24, (0, 0, 0)),
    ],
)
@pytest.mark.parametrize("is_full", [True, False])
def test_a_water_is_put_on_its_axis_with_the_right_occupancy(cell, site, order, direction, is_full):
    occupancy, offset = 1 if is_full else round(1 / order, 2), np.array([0.2, -0.1, 0.15])
    model = model_of(
        cell, ("HOH", 1, "O", "O", site + offset, occupancy), ("HOH", 2, "O", "O", (3, 5, 9), 1)
    )
    result, projectors, (note,) = special_positions(model)
    along = np.outer(direction, direction)
    np.testing.assert_allclose(projectors, [along, np.eye(3)], atol=1e-6)
    np.testing.assert_allclose(result.xyz, [site + along @ offset, model.xyz[1]], atol=1e-3)
    assert result.occupancies == pytest.approx([1 / order, 1], abs=0.005)
    assert ("A/HOH 1/O" in note, "occupancy" in note) == (True, is_full)
    again = special_positions(result)[0]
    np.testing.assert_allclose(again.xyz, result.xyz, atol=1e-9)
    np.testing.assert_array_equal(again.occupancies, result.occupancies)


def test_its_anisotropy_takes_the_sites_symmetry():
    structure = model_of(TWOFOLD, ("HOH", 1, "O", "O", (0, 3, 0), 0.5)).structure
    structure[0][0][0][0].aniso = gemmi.SMat33f(0.3, 0.4, 0.5, 0.05, 0.06, 0.07)
    (u,) = special_positions(crystal.Model(structure))[0].u_tensors
    assert u == pytest.approx([0.3, 0.4, 0.5, 0, 0.06, 0])


@pytest.mark.parametrize(
    "model",
    [
        model_of(TWOFOLD, ("HOH", 1, "O", "O", (0.6, 3, 0), 0.5)),  # split about the axis
        model_of(TWOFOLD, *[(*row[:-1], 0.5) for row in cysteine(1, (0.3, 3, 0))]),  # disordered
        model_of(TWOFOLD.replace("P 1 2 1", "P 1 21 1"), ("HOH", 1, "O", "O", (0, 3, 0), 1)),
        model_of("", ("HOH", 1, "O", "O", (0, 0, 0), 1)),
    ],
)
def test_other_atoms_are_left_alone(model):
    result, projectors, notes = special_positions(model)
    np.testing.assert_array_equal(result.xyz, model.xyz)
    assert (projectors == np.eye(3)).all()
    assert notes == []


def test_a_neighbour_is_repelled_once_by_an_atom_on_an_axis(monomers):
    model = model_of(
        TWOFOLD, ("HOH", 1, "O", "O", (0, 3, 0), 0.5), ("HOH", 2, "O", "O", (2.4, 3, 0), 1)
    )
    assert crystal.build_restraints(model, monomers).repulsion(model.xyz).indices.tolist() == [
        [0, 1]
    ]
