"""Faults in models, data and arguments that the other tests do not cover."""

import dataclasses
import re
from pathlib import Path
from types import SimpleNamespace

import gemmi
import numpy as np
import pytest

from xraygrad import crystal


@pytest.fixture(scope="module")
def entry(data, monomers):
    model = crystal.read_model(data / "crystal/5e5z.pdb")
    reflections = crystal.read_reflections(data / "crystal/5e5z.mtz")
    restraints = crystal.build_restraints(model, monomers)
    return SimpleNamespace(model=model, data=reflections, restraints=restraints, monomers=monomers)


def with_atoms(entry, **values):
    structure = entry.model.structure.clone()
    for place in structure[0].all():
        for name, value in values.items():
            setattr(place.atom, name, value)
    return crystal.Model(structure)


def with_a_copy(entry):
    structure = entry.model.structure.clone()
    structure.ncs.append(gemmi.NcsOp(gemmi.Transform(), "2", False))
    return crystal.Model(structure)


def with_a_ligand(entry, text):
    Path("a.cif").write_text(text)
    return crystal.build_restraints(entry.model, entry.monomers, ["a.cif"])


def score(entry, model=None, **options):
    return crystal.refine(model or entry.model, entry.data, None, **{"cycles": 0} | options)


REFUSALS = {
    "is of no known element": lambda e: with_atoms(e, element=gemmi.Element("X")),
    "xyz has shape (1, 3), not (47, 3)": lambda e: e.model.moved(np.ones((1, 3))),
    "b_factors has shape (1,)": lambda e: e.model.moved(e.model.xyz, np.ones(1)),
    "must end in .pdb or .cif": lambda e: crystal.save(score(e), "a.txt"),
    "is negative": lambda e: score(e, with_atoms(e, b_iso=-1)),
    "every atom's occupancy is 0": lambda e: score(e, with_atoms(e, occ=0)),
    "MTRIX records": lambda e: score(e, with_a_copy(e)),
    "target='huber'": lambda e: score(e, target="huber"),
    "refining needs restraints": lambda e: score(e, cycles=1),
    "sigmas has shape (1,)": lambda e: dataclasses.replace(e.data, sigmas=[1]),
    "and sigmas positive": lambda e: dataclasses.replace(e.data, sigmas=0 * e.data.sigmas),
    "a model with other atoms": lambda e: crystal.refine(
        with_atoms(e, element=gemmi.Element("C")), e.data, e.restraints
    ),
    "xyz has shape (2, 3)": lambda e: e.restraints.geometry(np.ones((2, 3))),
    "is not finite": lambda e: e.restraints.geometry(np.nan * e.model.xyz),
    "xyz must be a Warp array": lambda e: e.restraints.objective(e.model.xyz),
    "no data_ block": lambda e: with_a_ligand(e, "a note\n"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_the_fault_is_named(message, entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(crystal.CrystalError, match=re.escape(message)):
        REFUSALS[message](entry)
