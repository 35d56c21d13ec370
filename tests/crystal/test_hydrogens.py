"""Riding hydrogens, against gemmi's own placement."""

import gemmi
import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from crystal_oracles import shaken
from molecules import half_cystine, regularised
from xraygrad import crystal
from xraygrad.crystal._chemistry.hydrogens import riding


def ridden(data, library, name, **options):
    model = crystal.read_model(data / "crystal" / name)
    return model, riding(model, crystal.build_restraints(model, library), **options)


@pytest.mark.parametrize("name", ["4hg7.cif.gz", "1ehz.pdb.gz", "5d5w_mr.pdb.gz"])
def test_they_lie_where_gemmi_puts_them(data, more_monomers, name):
    model, result = ridden(data, more_monomers, name)
    structure, library = model.structure.clone(), gemmi.MonLib()
    library.read_monomer_lib(str(more_monomers), structure[0].get_all_residue_names())
    gemmi.prepare_topology(
        structure, library, h_change=gemmi.HydrogenChange.ReAddKnown, warnings=[].append
    )
    theirs = crystal.Model(structure)
    ours = np.flatnonzero(result.model.elements == "H")
    misses = KDTree(theirs.xyz[theirs.elements == "H"]).query(result.model.xyz[ours])[0]
    turns = np.bincount(result.parents[ours])[result.parents[ours]] == 3
    assert misses[~turns].max() < 0.15
    assert np.median(misses[turns]) < 0.1  # A methyl on a planar atom has no one best position.
    assert len(ours) == pytest.approx(np.sum(theirs.elements == "H"), rel=0.01)


def test_the_other_atoms_and_their_restraints_are_unchanged(data, monomers):
    model, result = ridden(data, monomers, "1g8a.pdb.gz")
    heavy = np.flatnonzero(model.elements != "H")
    assert [result.model.label(k) for k in result.kept] == [model.label(k) for k in heavy]
    np.testing.assert_array_equal(result.model.xyz[result.kept], model.xyz[heavy])
    np.testing.assert_array_equal(result.parents[result.kept], result.kept)
    np.testing.assert_allclose(result.model.b_factors, result.model.b_factors[result.parents])
    bare = ridden(data, monomers, "1g8a.pdb.gz", add=False)[1]
    direct = crystal.build_restraints(bare.model, monomers)
    assert len(bare.model) == len(heavy)
    for name, term in direct.terms.items():
        rows = [tuple(result.kept[list(row)]) for row in term.indices]
        assert [tuple(row) for row in result.restraints.terms[name].indices] == rows
        assert np.array_equal(
            *(np.concatenate(t.indices) for t in (term, bare.restraints.terms[name]))
        )


def test_they_follow_their_parents(data, monomers):
    _, result = ridden(data, monomers, "5e5z.pdb")
    hydrogens, xyz = result.model.elements == "H", result.model.xyz
    turned = Rotation.from_rotvec([0.3, -1, 2]).apply(xyz.copy()) + 5
    np.testing.assert_allclose(
        result.place(np.where(hydrogens[:, None], 0, turned)), turned, atol=1e-9
    )
    placed = result.place(shaken(result.model, 0.5).xyz)
    lengths = [np.linalg.norm(x - x[result.parents], axis=1) for x in (placed, xyz)]
    np.testing.assert_allclose(*lengths, atol=1e-9)
    assert np.isfinite(result.place(0 * xyz)).all()
    pairs = result.restraints.repulsion(xyz).indices
    assert hydrogens[pairs].any()
    assert not (result.parents[pairs[:, 0]] == pairs[:, 1]).any()


def test_missing_atoms_and_conformations(data, monomers):
    structure = crystal.read_model(data / "crystal/5e5z.pdb").structure
    valine, serine = structure[0][0][1], structure[0][0][3]
    valine.remove_atom("CG1", "*")
    oxygen = serine["OG"][0]
    oxygen.altloc, oxygen.occ = "A", 0.75
    other = oxygen.clone()
    other.altloc, other.occ, other.pos = "B", 0.25, other.pos + gemmi.Position(0.5, 0.5, 0.5)
    serine.add_atom(other)
    model = crystal.Model(structure)
    chain = riding(model, crystal.build_restraints(model, monomers)).model.structure[0][0]
    names = [{(a.name, a.altloc.strip("\0"), a.occ) for a in r if a.is_hydrogen()} for r in chain]
    assert {name for name, *_ in names[1]} == {"H", "HA", "HG21", "HG22", "HG23"}
    on_beta = {(name, *rest) for name in ("HB2", "HB3") for rest in (("A", 0.75), ("B", 0.25))}
    assert names[3] == {("H", "", 1), ("HA", "", 1), *on_beta}
    assert {name for name, *_ in names[2]} == {"H", "HA", "HB2", "HB3", "HD2", "HE1"}
    assert names[-1] == set()  # a water


def test_a_link_across_symmetry_is_carried_over(monomers):
    model = half_cystine()
    result = riding(model, crystal.build_restraints(model, monomers))
    assert len(result.model) == 7 + 6
    sulfur = regularised(result.model, result.restraints).xyz[0]
    assert 2 * np.hypot(sulfur[0], sulfur[2]) == pytest.approx(2.03, abs=0.01)
    assert len(result.restraints._with_links(model).structure.connections) == 1
