"""Links as files really have them: undeclared, across symmetry, to metals, and gaps."""

import re
import shutil

import gemmi
import numpy as np
import pytest
import warp as wp

from crystal_oracles import shaken
from molecules import TWOFOLD, cysteine, half_cystine, link_record, model_of, regularised
from xraygrad import crystal

SSBOND = "SSBOND   1 CYS A    1    CYS A    {}                          1555   {}  2.00"


def bonds_between_residues(model, restraints):
    pairs = [[model.label(k) for k in row] for row in restraints.terms["bond_nll"].indices]
    return {frozenset(p) for p in pairs if len({name.rsplit("/", 1)[0] for name in p}) > 1}


def distance_to_mate(model, first, second):
    a, b = (gemmi.Position(*model.xyz[k]) for k in (first, second))
    return model.structure.cell.find_nearest_image(a, b, gemmi.Asu.Different).dist()


@pytest.fixture(scope="module")
def glycoprotein(data, more_monomers):
    model = crystal.read_model(data / "crystal/2h6o.pdb.gz")
    return model, crystal.build_restraints(model, more_monomers)


def test_every_sugar_is_found_bonded_to_its_nearest_acceptor(glycoprotein, more_monomers):
    model, restraints = glycoprotein
    labels = [model.label(k) for k in range(len(model))]
    expected = set()
    for k in (k for k, label in enumerate(labels) if label.endswith("/C1")):
        order = np.argsort(np.linalg.norm(model.xyz - model.xyz[k], axis=1))
        other = next(labels[n] for n in order if not labels[n].startswith(labels[k][:-2]))
        expected.add(frozenset((labels[k], other)))
    assert len(expected) == 87 + 14  # from sugar to sugar, and to asparagine
    for start in (model, shaken(model, 0.3)):
        found = bonds_between_residues(model, crystal.build_restraints(start, more_monomers))
        glycosidic = {pair for pair in found if any(name.endswith("/C1") for name in pair)}
        assert glycosidic <= expected
        assert len(expected - glycosidic) <= (start is not model)  # one starts 0.7 Å too long
        assert len(found - glycosidic) == 439 + 5  # peptides and disulfides
    text = " ".join(restraints.notes)
    assert (
        sum(" - ".join(sorted(pair)[::way]) in text for pair in expected for way in (1, -1)) == 99
    )


@pytest.mark.parametrize("suffix", [".pdb", ".cif"])
def test_the_links_that_were_found_are_written_once(glycoprotein, more_monomers, tmp_path, suffix):
    model, restraints = glycoprotein
    crystal.write_model(
        restraints._with_links(restraints._with_links(model)), tmp_path / f"x{suffix}"
    )
    again = crystal.read_model(tmp_path / f"x{suffix}")
    assert len(again.structure.connections) == 7 + 99
    second = crystal.build_restraints(again, more_monomers)
    assert bonds_between_residues(again, second) == bonds_between_residues(model, restraints)
    assert not any("Undeclared" in note for note in second.notes)
    assert second.geometry(again.xyz).inverted == restraints.geometry(model.xyz).inverted


def test_a_library_with_no_links_gets_built_in_ones_for_glycans(
    glycoprotein, more_monomers, tmp_path
):
    bare = shutil.copytree(more_monomers, tmp_path / "old", ignore=shutil.ignore_patterns("list"))
    for path in bare.glob("?/*.cif"):  # as residues in a chain, the way old libraries have them
        path.write_text(re.sub(r".*OXT.*\n", "", path.read_text()))
    model, full = glycoprotein
    fallback = crystal.build_restraints(model, bare)
    assert bonds_between_residues(model, fallback) == bonds_between_residues(model, full)
    for name, target, tolerance in (
        ("bond_nll", "references", 0.03),
        ("angle_nll", "references_deg", 5),
    ):
        ours, theirs = (
            {
                frozenset(row): value
                for row, value in zip(term.indices.tolist(), term.parameters[target], strict=True)
                if len({model.label(atom).rsplit("/", 1)[0] for atom in row}) > 1
            }
            for term in (fallback.terms[name], full.terms[name])
        )
        assert ours == pytest.approx(theirs, abs=tolerance)


def test_a_sugar_that_still_has_its_o1_is_not_linked(glycoprotein, more_monomers):
    structure = glycoprotein[0].structure.clone()

    def add_o1(number):
        sugar = structure[0]["A"][str(number)][0]
        oxygen = sugar["O5"][0].clone()
        oxygen.name, oxygen.pos = "O1", sugar["C1"][0].pos + gemmi.Position(1.4, 0, 0)
        sugar.add_atom(oxygen)
        return crystal.build_restraints(crystal.Model(structure), more_monomers)

    assert "1048/C1" not in " ".join(add_o1(1048).notes)
    with pytest.raises(crystal.CrystalError, match="NAG 1195/O1 is where its residue's link"):
        add_o1(1195)  # whose link is declared


@pytest.mark.parametrize("header", ["", SSBOND.format(1, 2555), SSBOND.format(1, 1555)])
@pytest.mark.parametrize("length", [1.7, 2.4])
def test_a_disulfide_across_a_twofold_axis(monomers, header, length):
    model = half_cystine(header, length)
    restraints = crystal.build_restraints(model, monomers)
    assert "A/CYS 1/SG - a symmetry mate's A/CYS 1/SG" in restraints.notes[0]
    assert restraints.geometry(model.xyz).broken == ["A/CYS 1/SG - a symmetry mate's A/CYS 1/SG"]
    result = regularised(model, restraints)
    assert distance_to_mate(result, 0, 0) == pytest.approx(2.03, abs=0.01)
    sulfur, carbon = result.xyz[:2]
    corner = (gemmi.Position(*x) for x in (carbon, sulfur, sulfur * (-1, 1, -1)))
    assert np.degrees(gemmi.calculate_angle(*corner)) == pytest.approx(103.8, abs=2)
    (written,) = restraints._with_links(result).structure.connections
    assert header or (written.type, written.asu) == (
        gemmi.ConnectionType.Disulf,
        gemmi.Asu.Different,
    )


@pytest.mark.parametrize("header", ["", SSBOND.format(9, 1655)])
def test_a_link_to_a_mate_costs_what_it_does_within_the_model(monomers, header):
    cell = TWOFOLD.replace("P 1 2 1", "P 1")

    def gradient(header, shift):
        model = model_of(header, *cysteine(1, (7.2, 3, 5)), *cysteine(9, (5 - shift, 3, 5), -1))
        restraints = crystal.build_restraints(model, monomers)
        xyz = wp.array(model.xyz, dtype=wp.vec3d, requires_grad=True)
        with wp.Tape() as tape:
            loss = restraints.nll(xyz)
        tape.backward(loss)
        return xyz.grad.numpy()

    within, across = gradient(cell, 0), gradient(f"{header}\n{cell}", 24)
    assert np.abs(within[0]).max() > 300
    np.testing.assert_allclose(across, within, atol=1e-3)


def test_a_disulfide_between_neighbours_leaves_their_peptide_bond(data, monomers):
    structure = crystal.read_model(data / "crystal/5e5z.pdb").structure
    first, second = structure[0][0][3], structure[0][0][4]
    for residue in (first, second):
        residue.name, sulfur = "CYS", residue["OG"][0]
        sulfur.name, sulfur.element = "SG", gemmi.Element("S")
    second["SG"][0].pos = first["SG"][0].pos + gemmi.Position(2, 0, 0)
    model = crystal.Model(structure)
    bonds = bonds_between_residues(model, crystal.build_restraints(model, monomers))
    assert {frozenset(("A/CYS 4/SG", "A/CYS 5/SG")), frozenset(("A/CYS 4/C", "A/CYS 5/N"))} <= bonds


def test_each_conformation_of_a_disulfide_is_bridged(monomers):
    structure = model_of(
        SSBOND.format(9, 1555), *cysteine(1, (7, 3, 5)), *cysteine(9, (5, 3, 5), -1)
    ).structure
    residue = structure[0][0][0]
    residue[0].altloc, residue[0].occ = "A", 0.5
    other = residue[0].clone()
    other.altloc, other.pos = "B", other.pos + gemmi.Position(0, 0.6, 0)
    residue.add_atom(other)
    model = crystal.Model(structure)
    bonds = bonds_between_residues(model, crystal.build_restraints(model, monomers))
    assert bonds == {frozenset((f"A/CYS 1/SG.{altloc}", "A/CYS 9/SG")) for altloc in "AB"}


def test_a_ligands_own_link_is_found(monomers, tmp_path):
    (tmp_path / "lig.cif").write_text("""
        data_comp_LIG
        loop_ _chem_comp_atom.comp_id _chem_comp_atom.atom_id _chem_comp_atom.type_symbol
        LIG C1 C LIG O1 O
        loop_ _chem_comp_bond.comp_id _chem_comp_bond.atom_id_1 _chem_comp_bond.atom_id_2
        _chem_comp_bond.type _chem_comp_bond.value_dist _chem_comp_bond.value_dist_esd
        LIG C1 O1 double 1.22 0.01
        data_link_list
        loop_ _chem_link.id _chem_link.comp_id_1 _chem_link.comp_id_2 _chem_link.group_comp_2
        LIG-CYS LIG CYS .
        data_link_LIG-CYS
        loop_ _chem_link_bond.atom_1_comp_id _chem_link_bond.atom_id_1
        _chem_link_bond.atom_2_comp_id _chem_link_bond.atom_id_2
        _chem_link_bond.type _chem_link_bond.value_dist _chem_link_bond.value_dist_esd
        1 C1 2 SG single 1.77 0.01
    """)

    def built(distance):
        ligand = [
            ("LIG", 9, f"{e}1", e, (x - distance, 0, 0), 1) for e, x in (("C", 0), ("O", -1.2))
        ]
        model = model_of("", *cysteine(1, (0, 0, 0)), *ligand)
        return model, crystal.build_restraints(model, monomers, tmp_path / "lig.cif")

    model, restraints = built(2.1)
    assert restraints.notes == [
        "Undeclared LIG-CYS links that were found (1): A/LIG 9/C1 - A/CYS 1/SG"
    ]
    xyz = regularised(model, restraints).xyz
    assert np.linalg.norm(xyz[7] - xyz[0]) == pytest.approx(1.77, abs=0.01)
    assert built(2.6)[1].notes == []
    dictionary = tmp_path / "lig.cif"
    dictionary.write_text(dictionary.read_text().partition("data_link_list")[0])
    (note,) = built(1.8)[1].notes
    assert "pushed apart unless one is declared (1): A/CYS 1/SG - A/LIG 9/C1" in note


def test_metals_are_held_at_their_usual_distances(more_monomers):
    header = link_record(("MN", "MN", 5), ("O", "HOH", 6)).replace("  MN  ", " MN   ", 1)
    atoms = ("MN", 5, "MN", "MN", (9, 9, 9), 1), ("HOH", 6, "O", "O", (9, 9, 11.5), 1)
    zinc = ("ZN", 7, "ZN", "ZN", (-2.5, 0, 0), 1)
    model = model_of(header, *cysteine(1, (0, 0, 0)), *atoms, zinc)
    restraints = crystal.build_restraints(model, more_monomers)
    assert restraints.notes == [
        "Undeclared ZN-CYS links that were found (1): A/ZN 7/ZN - A/CYS 1/SG"
    ]
    xyz = regularised(model, restraints).xyz
    assert np.linalg.norm(xyz[[7, 9]] - xyz[[8, 0]], axis=1) == pytest.approx(
        [2.19, 2.33], abs=0.02
    )


def test_links_to_absent_atoms_and_unknown_names_are_reported(data, monomers, more_monomers):
    (note, *_) = crystal.build_restraints(
        crystal.read_model(data / "crystal/1ehz.pdb.gz"), more_monomers
    ).notes
    assert "an atom is absent (18)" in note
    assert "A/MN 520/MN - A/HOH 717/O (no A/MN 520/MN)" in note
    header = link_record(("SG", "CYS", 1), ("SG", "CYS", 9), name="OLD-SS")
    model = model_of(header, *cysteine(1, (7.9, 3, 5)), *cysteine(9, (5, 3, 5), -1))
    restraints = crystal.build_restraints(model, monomers)
    assert (
        "no link OLD-SS that fits A/CYS 1/SG - A/CYS 9/SG, so it gets disulf" in restraints.notes[0]
    )
    assert "too long" in restraints.notes[1]
    assert len(bonds_between_residues(model, restraints)) == 1


@pytest.mark.parametrize("shift", [0, 6])
@pytest.mark.parametrize("suffix", [".pdb", ".cif"])
def test_a_declared_gap_stays_open_through_a_file(data, monomers, tmp_path, shift, suffix):
    record = link_record(("", "HIS", 3), ("", "SER", 4), name="gap")
    (tmp_path / "in.pdb").write_text(
        (data / "crystal/5e5z.pdb").read_text().replace("CRYST1", f"{record}\nCRYST1")
    )
    model = crystal.read_model(tmp_path / "in.pdb")
    later = [int(model.label(k).split()[1].split("/")[0]) > 3 for k in range(len(model))]
    model = model.moved(model.xyz + np.outer(later, (0, 0, shift)))
    for _ in range(2):
        restraints = crystal.build_restraints(model, monomers)
        assert (
            restraints.notes[-1] == "Gaps in the chains, which stay open (1): A/HIS 3 and A/SER 4"
        )
        assert len(bonds_between_residues(model, restraints)) == 4
        crystal.write_model(restraints._with_links(model), tmp_path / f"out{suffix}")
        model = crystal.read_model(tmp_path / f"out{suffix}")
