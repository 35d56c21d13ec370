"""Restraints from a monomer library, against gemmi's own measures."""

import itertools
import re
import shutil

import gemmi
import numpy as np
import pytest
import warp as wp
from scipy.spatial.distance import cdist

import xraygrad as xg
from arrays import put
from crystal_oracles import shaken
from molecules import model_of
from xraygrad import crystal

LIGAND = """
data_comp_LIG
loop_
_chem_comp_atom.comp_id _chem_comp_atom.atom_id _chem_comp_atom.type_symbol
LIG C1 C LIG O1 O
loop_
_chem_comp_bond.comp_id _chem_comp_bond.atom_id_1 _chem_comp_bond.atom_id_2
_chem_comp_bond.type _chem_comp_bond.value_dist _chem_comp_bond.value_dist_esd
LIG C1 O1 triple 1.128 0.01
"""


@pytest.fixture(scope="module")
def protein(data):
    return crystal.read_model(data / "crystal/1g8a.pdb.gz", hydrogens=False)


@pytest.fixture
def peptide(data):
    """Six residues and a water, as a structure to edit."""
    return crystal.read_model(data / "crystal/5e5z.pdb").structure


def count_peptide_links(structure, monomers):
    restraints = crystal.build_restraints(crystal.Model(structure), monomers)
    return len(restraints.terms["omega_nll"].indices)


def test_angles_and_rmsd_match_gemmis(protein, monomers):
    structure, library = protein.structure.clone(), gemmi.MonLib()
    library.read_monomer_lib(str(monomers), structure[0].get_all_residue_names())
    topology = gemmi.prepare_topology(structure, library)
    rows = [[atom.serial - 1 for atom in torsion.atoms] for torsion in topology.torsions]
    ours = xg.dihedral_angles(put(protein.xyz, "f8"), xg.Topology(rows, len(protein))).numpy()
    np.testing.assert_allclose(ours, [t.calculate() for t in topology.torsions], atol=1e-12)

    restraints = crystal.build_restraints(protein, monomers)
    rules = {tuple(row): t.restr for row, t in zip(rows, topology.torsions, strict=True)}
    omega, others = (restraints.terms[name] for name in ("omega_nll", "torsion_nll"))
    assert [rules[tuple(row)].label for row in omega.indices] == ["omega"] * 226
    prolines = ["PRO" in protein.label(atom) for atom in omega.indices[:, 2]]
    assert omega.parameters["is_proline"].tolist() == prolines
    kept = [rules[tuple(row)] for row in others.indices]
    assert {rule.label[:3] for rule in kept} == {"chi", "sp2"}
    assert [(r.value, r.esd, r.period) for r in kept] == list(
        zip(*others.parameters.values(), strict=True)
    )

    geometry = restraints.geometry(protein.xyz)
    bonds = [bond.calculate() - bond.restr.value for bond in topology.bonds]
    angles = [np.degrees(angle.calculate()) - angle.restr.value for angle in topology.angles]
    assert geometry.bond_rmsd == pytest.approx(np.sqrt(np.mean(np.square(bonds))))
    assert geometry.angle_rmsd == pytest.approx(np.sqrt(np.mean(np.square(angles))))
    assert (round(geometry.bond_rmsd, 3), round(geometry.angle_rmsd, 2)) == (0.023, 1.98)
    assert (geometry.cis, geometry.inverted) == (["A/PRO 214/N"], [])


@pytest.mark.long
def test_a_shaken_protein_keeps_its_links_and_is_repaired(protein, monomers):
    model = shaken(protein, 0.3 * 3**0.5)  # 0.3 Å along each axis
    restraints = crystal.build_restraints(model, monomers)
    assert len(restraints.terms["omega_nll"].indices) == 226
    before = restraints.geometry(model.xyz)
    assert min(len(before.inverted), len(before.cis), len(before.broken)) > 1
    xyz = wp.array(model.xyz, dtype=wp.vec3, requires_grad=True)
    xg.minimize(restraints.objective(xyz), xyz, max_iterations=150)
    after = restraints.geometry(xyz)
    assert after.bond_rmsd < 0.01
    assert after.angle_rmsd < 1.5
    assert (after.inverted, after.broken) == ([], [])


def test_the_sequence_decides_the_links(peptide, monomers):
    chain = peptide[0][0]
    for residue, number in zip(chain, ["-1", "1", "1A", "1B", "2", "9"], strict=False):
        residue.seqid = gemmi.SeqId(number)
    assert count_peptide_links(shaken(crystal.Model(peptide), 0.5).structure, monomers) == 5
    peptide.clear_sequences()
    for atom in chain[0]:
        atom.pos += gemmi.Position(9, 0, 0)
    assert "renumber them" in crystal.build_restraints(crystal.Model(peptide), monomers).notes[0]
    assert count_peptide_links(peptide, monomers) == 5
    del chain[4]
    assert count_peptide_links(peptide, monomers) == 3


def test_alternative_conformations_are_restrained_apart(peptide, monomers):
    single = crystal.build_restraints(crystal.Model(peptide), monomers)
    serine = peptide[0][0][3]
    for atom in serine:
        atom.altloc, atom.occ = "A", 0.7
    for atom in [atom.clone() for atom in serine]:
        atom.altloc, atom.pos = "B", atom.pos + gemmi.Position(0.2, 0.1, 0)
        serine.add_atom(atom)
    model = crystal.Model(peptide)
    restraints = crystal.build_restraints(model, monomers)
    added = {
        k: len(term.indices) - len(single.terms[k].indices) for k, term in restraints.terms.items()
    }
    assert (added["bond_nll"], added["omega_nll"], added["chiral_nll"]) == (7, 2, 1)
    pairs = restraints.repulsion(model.xyz)
    within = np.isclose(pairs.parameters["transforms"], np.eye(3, 4)).all(axis=(1, 2))
    for rows in (*(term.indices for term in restraints.terms.values()), pairs.indices[within]):
        for row in rows:
            assert not {".A", ".B"} <= {model.label(atom)[-2:] for atom in row}


def test_the_pair_list_holds_every_contact_between_molecules(peptide, monomers):
    model = crystal.Model(peptide)
    term = crystal.build_restraints(model, monomers).repulsion(model.xyz)
    transforms, (first, second) = term.parameters["transforms"], model.xyz[term.indices.T]
    mates = (transforms[:, :, :3] @ second[..., None])[..., 0] + transforms[:, :, 3]
    distances = np.linalg.norm(mates - first, axis=1)[
        ~np.isclose(transforms, np.eye(3, 4)).all(axis=(1, 2))
    ]
    cell, expected = peptide.cell, []
    fractions = [cell.fractionalize(gemmi.Position(*x)).tolist() for x in model.xyz]
    for k, operation in enumerate(peptide.find_spacegroup().operations()):
        images = np.array([operation.apply_to_xyz(x) for x in fractions])
        for shift in itertools.product(range(-3, 4), repeat=3):
            if k or any(shift):
                apart = cdist(model.xyz, (images + shift) @ np.array(cell.orth.mat.tolist()).T)
                expected += apart[np.triu(apart < 3.5)].tolist()
    assert len(expected) > 20
    np.testing.assert_allclose(np.sort(distances[distances < 3.5]), sorted(expected), atol=1e-3)


def test_atoms_that_stray_by_many_cells_keep_their_contacts(monomers):
    rng = np.random.default_rng(0)
    cell = "CRYST1   14.000   14.000   12.000  90.00  90.00 120.00 P 31 2 1"
    model = model_of(cell, *(("HOH", k, "O", "O", rng.uniform(0, 9, 3), 1) for k in range(20)))
    restraints = crystal.build_restraints(model, monomers)
    lattice = np.array(model.structure.cell.orth.mat.tolist())

    def contacts(xyz):
        indices, rules = restraints.repulsion(xyz)
        mates = rules["transforms"] @ np.c_[xyz, np.ones(20)][indices[:, 1], :, None]
        distances = np.linalg.norm(mates[..., 0] - xyz[indices[:, 0]], axis=1)
        return sorted(zip(*indices.T, distances, strict=True))

    expected = contacts(model.xyz)
    assert len(expected) > 50
    strayed = model.xyz + rng.integers(-500, 500, (20, 3)) @ lattice.T
    np.testing.assert_allclose(contacts(strayed), expected, atol=1e-6)


def test_a_water_repels_its_own_mate_unless_it_is_on_the_axis(monomers):
    cell = "CRYST1   20.000   20.000   20.000  90.00  90.00  90.00 P 1 2 1"
    for x, expected in ((1.0, ((2 * 1.52 - 0.5 - 2.0) / 0.2) ** 2 / 4), (0.0, 0.0)):
        model = model_of(cell, ("HOH", 1, "O", "O", (x, 3, 0), 1))
        losses = crystal.build_restraints(model, monomers).objective(put(model.xyz))()
        assert losses[-1][1].numpy()[0] == pytest.approx(expected, rel=1e-5)


def test_disulfides_are_found_and_those_across_symmetry_are_not_pushed_apart(monomers):
    cell = "CRYST1   20.000   20.000   20.000  90.00  90.00  90.00 P 1 2 1"
    bridge = model_of(
        cell, ("CYS", 1, "SG", "S", (5, 5, 5), 1), ("CYS", 9, "SG", "S", (7, 5, 5), 1)
    )
    restraints = crystal.build_restraints(bridge, monomers)
    assert restraints.terms["bond_nll"].parameters["references"] == pytest.approx([2.03], abs=0.01)
    header = (
        f"SSBOND   1 CYS A    1    CYS A    1                          1555   2555  2.00\n{cell}"
    )
    alone = model_of(header, ("CYS", 1, "SG", "S", (1, 5, 0), 1))
    restraints = crystal.build_restraints(alone, monomers)
    assert "symmetry mate" in restraints.notes[0]
    assert len(restraints.repulsion(alone.xyz).indices) == 0


def test_a_ligand_needs_a_dictionary_that_fits(monomers, tmp_path):
    model = model_of("", ("LIG", 1, "C1", "C", (0, 0, 0), 1), ("LIG", 1, "O1", "O", (1.2, 0, 0), 1))
    with pytest.raises(crystal.CrystalError, match=r"no dictionary for LIG.*--ligand"):
        crystal.build_restraints(model, monomers)
    path = tmp_path / "lig.cif"
    path.write_text(LIGAND, newline="\r\n")
    geometry = crystal.build_restraints(model, monomers, path).geometry(model.xyz)
    assert geometry.bond_rmsd == pytest.approx(0.072)
    for text, message in (
        (LIGAND.replace("O1", "O2"), "has no atom like A/LIG 1/O1"),
        (LIGAND.replace("1.128", "?"), "has no bond lengths"),
        (LIGAND.replace("O1 O", "O1 N"), "O1 is O in the model and N in the dictionary"),
        ("data_x _a.b 1", "defines no residue"),
    ):
        path.write_text(text)
        with pytest.raises(crystal.CrystalError, match=message):
            crystal.build_restraints(model, monomers, [path])


def test_the_library_is_found_or_its_absence_explained(peptide, monomers, monkeypatch, tmp_path):
    monkeypatch.delenv("CLIBD_MON", raising=False)
    for folder in (None, tmp_path):
        with pytest.raises(crystal.CrystalError, match=r"CLIBD_MON.*refmac-dictionary"):
            count_peptide_links(peptide, folder)
    monkeypatch.setenv("CLIBD_MON", f"{monomers}/")
    assert count_peptide_links(peptide, None) == 5


def test_a_library_with_no_links_gets_built_in_ones(protein, monomers, tmp_path):
    bare = shutil.copytree(
        monomers, tmp_path / "old", ignore=shutil.ignore_patterns("list", "ener_lib.cif")
    )
    with pytest.raises(crystal.CrystalError, match="is incomplete"):
        crystal.build_restraints(protein, bare)
    for path in bare.glob("?/*.cif"):  # as residues in a chain, the way old libraries have them
        path.write_text(re.sub(r".*OXT.*\n", "", path.read_text()))
    full, fallback = (crystal.build_restraints(protein, folder) for folder in (monomers, bare))
    assert "built-in" in fallback.notes[0]
    for name, target, tolerance in (
        ("bond_nll", "references", 0.02),
        ("angle_nll", "references_deg", 5),
    ):
        ours, theirs = (
            {
                min(tuple(row), tuple(row[::-1])): value
                for row, value in zip(term.indices, term.parameters[target], strict=True)
            }
            for term in (fallback.terms[name], full.terms[name])
        )
        assert ours.keys() == theirs.keys()
        for row in ours:
            if len({protein.label(atom).rsplit("/", 1)[0] for atom in row}) > 1:
                assert ours[row] == pytest.approx(theirs[row], abs=tolerance)
    assert fallback.geometry(protein.xyz).cis == ["A/PRO 214/N"]


def test_every_hydrogen_is_held_even_one_that_the_dictionary_does_not_name(data, monomers):
    model = crystal.read_model(data / "crystal/1g8a.pdb.gz")
    restraints = crystal.build_restraints(model, monomers)
    assert set(np.flatnonzero(model.elements == "H")) <= set(
        restraints.terms["bond_nll"].indices.flat
    )
    assert "A/MET 1/H1" in restraints.notes[0]


def test_nucleic_acids_sugars_and_ligands_keep_their_rotatable_bonds_free(data, more_monomers):
    def torsions(name):
        model = crystal.read_model(data / "crystal" / name)
        rows = crystal.build_restraints(model, more_monomers).terms["torsion_nll"].indices
        return [[re.split("[/ .]", model.label(atom))[1:4:2] for atom in row] for row in rows]

    assert torsions("1ehz.pdb.gz") == []
    assert not [row for row in torsions("5d5w_mr.pdb.gz") if row[1][0] in ("DA", "DC", "DG", "DT")]
    # Of a glycan, only the amide that joins it to asparagine is planar.
    with_sugar = [
        row for row in torsions("2h6o.pdb.gz") if ["NAG", "C1"] in row or ["NDG", "C1"] in row
    ]
    assert [[name for _, name in row] for row in with_sugar] == [["CB", "CG", "ND2", "C1"]] * 14
    ligand = {
        frozenset(name for _, name in row) for row in torsions("4hg7.cif.gz") if row[0][0] == "NUT"
    }
    block = gemmi.cif.read(str(more_monomers / "n/NUT.cif"))[-1]
    planar = {
        frozenset(list(row)[1:])
        for row in block.find("_chem_comp_tor.", ["id", *(f"atom_id_{k}" for k in "1234")])
        if row[0].startswith("sp2_sp2")
    }
    assert ligand
    assert ligand <= planar


def test_contacts_follow_the_atoms_types(more_monomers):
    def closest(first, second):
        atoms = (
            (*first[:1], 1, *first[1:], (0, 0, 0), 1),
            (*second[:1], 9, *second[1:], (2.6, 0, 0), 1),
        )
        model = model_of("", *atoms)
        (distance,) = crystal.build_restraints(model, more_monomers).repulsion(model.xyz)[1][
            "distances"
        ]
        return distance

    water, carbonyl = ("HOH", "O", "O"), ("ALA", "O", "O")
    assert closest(carbonyl, carbonyl) == pytest.approx(2 * 1.52)  # two acceptors cannot bond
    assert closest(carbonyl, water) == pytest.approx(2 * 1.52 - 0.5)
    assert closest(("ALA", "CB", "C"), water) == pytest.approx(1.94 + 1.52)  # with its hydrogens
    assert closest(("MG", "MG", "MG"), water) == pytest.approx(0.71 + 1.28)


@pytest.mark.parametrize(
    ("atom", "kind"), [("A/HIS 3/CE1", "plane"), ("A/VAL 2/CG1", "bond"), ("A/HOH 101/O", "clash")]
)
def test_the_worst_atoms_are_named(peptide, monomers, atom, kind):
    model = crystal.Model(peptide)
    restraints, xyz = crystal.build_restraints(model, monomers), model.xyz.copy()
    at = {model.label(k): x for k, x in enumerate(xyz)}
    if kind == "plane":
        normal = np.cross(at["A/HIS 3/ND1"] - at[atom], at["A/HIS 3/NE2"] - at[atom])
        at[atom] += 0.4 * normal / np.linalg.norm(normal)
    elif kind == "bond":
        at[atom] += 0.3 * (at[atom] - at["A/VAL 2/CB"])
    else:
        at[atom][:] = at["A/VAL 2/CG1"] + 0.8 * (at["A/VAL 2/CG1"] - at["A/VAL 2/CB"])
    worst = restraints.geometry(xyz).worst
    assert len(worst) == 10
    assert any(atom in line and kind in line for line in worst[:2])
    scores = [float(line.rpartition("= ")[2][:-1]) for line in worst]
    assert scores == sorted(scores, reverse=True)
    if kind == "bond":
        assert f"bond {np.linalg.norm(at[atom] - at['A/VAL 2/CB']):.2f} Å, ideal 1.5" in worst[0]
