"""Reading and writing models."""

import gzip

import gemmi
import numpy as np
import pytest

from xraygrad import crystal

TEXT = """\
CRYST1   20.000   20.000   30.000  90.00  90.00  90.00 P 41
ATOM      1  N   ASN A   7       1.000   2.000   3.000  1.00 11.00           N
ATOM      2  CA AASN A   7       2.400   2.100  -3.000  0.60 12.00           C
ATOM      3  CA BASN A   7       2.300   2.200  -3.100  0.40 13.00           C
ATOM      4 HD21 ASN A   7       3.000   4.000   5.000  1.00 14.00           H
ATOM      5  HG  SER A   7A      4.000   4.000   5.000  1.00 15.00           H
HETATM    6 CA    CA A 101       9.000   9.000   9.000  1.00 16.00          CA
END
"""
LINES = TEXT.splitlines(keepends=True)


def read(tmp_path, contents, name="model.pdb", **options):
    path = tmp_path / name
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return crystal.read_model(path, **options)


def as_mmcif(text):
    structure = gemmi.read_pdb_string(text)
    structure.setup_entities()
    return structure.make_mmcif_document().as_string()


def contents_of(model):
    columns = model.xyz, model.b_factors, model.occupancies, model.elements
    return [c.tolist() for c in columns], [*map(model.label, range(len(model)))]


@pytest.mark.parametrize(
    "contents",
    [
        TEXT,
        gzip.compress(TEXT.encode()),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        "REMARK at 1.2 Å\n".encode("latin-1") + TEXT.encode(),
        TEXT.encode("utf-8-sig") + "REMARK at 1.2 Å\n".encode("latin-1"),
        "".join(line[:66].rstrip() + "\n" for line in LINES),
        as_mmcif(TEXT),
        gzip.compress(("A title\n" + as_mmcif(TEXT)).replace("\n", "\r\n").encode()),
    ],
    ids=range(11),
)
def test_every_usual_form_reads_the_same_whatever_its_name(tmp_path, contents):
    model = read(tmp_path, contents)
    assert model.elements.tolist() == ["N", "C", "C", "H", "H", "Ca"]
    assert model.xyz[2].tolist() == [2.3, 2.2, -3.1]
    assert model.b_factors.tolist() == [11, 12, 13, 14, 15, 16]
    assert [model.label(k) for k in (2, 4)] == ["A/ASN 7/CA.B", "A/SER 7A/HG"]
    assert (model.structure.spacegroup_hm, model.notes) == ("P 41", [])


def test_names_that_start_in_the_wrong_column_do_not_turn_carbon_into_calcium(tmp_path):
    text = "".join(
        line[:66].replace("  CA A", " CA  A").replace("  HG ", " HG  ") + "\n"
        for line in TEXT.splitlines()
    )
    assert read(tmp_path, text).elements.tolist() == ["N", "C", "C", "H", "H", "Ca"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "the file is empty"),
        ("a shopping list\n", "holds no atoms"),
        (b"MTZ \x00\x01\xff" * 9, "holds no atoms"),
        (gzip.compress(TEXT.encode())[:-20], "truncated or damaged"),
        (TEXT[:-22], "truncated: it ends within line 7"),
        (as_mmcif(TEXT)[:-30], "truncated, or not valid CIF"),
        (TEXT.replace("   2.400", "********"), r"line 3 has '\*+' in columns 31-38"),
        (TEXT.replace("12.00", "12,00"), "puts the atom's B"),
        (TEXT.replace("ATOM      3", " ATOM      3"), "line 4 is indented"),
        (TEXT + TEXT, "atoms follow the END on line 8"),
        (as_mmcif(TEXT).replace(" 2.4 ", " ? "), "A/ASN 7/CA.A lacks a coordinate"),
        ("".join(f"MODEL        {k}\n{LINES[1]}ENDMDL\n" for k in (1, 2)), "holds 2 models"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_refused_with_the_reason(tmp_path, contents, message):
    with pytest.raises(crystal.CrystalError, match=rf"model\.pdb: .*{message}"):
        read(tmp_path, contents)


def test_a_missing_file_or_end_record_is_named(tmp_path):
    with pytest.raises(crystal.CrystalError, match="no such file"):
        crystal.read_model(tmp_path / "absent.pdb")
    assert "no END record" in read(tmp_path, "".join(LINES[:3])).notes[0]


@pytest.mark.parametrize("name", ["out.pdb", "out.cif", "OUT.CIF.GZ"])
def test_a_moved_model_is_written_whole(tmp_path, name):
    model = read(tmp_path, TEXT)
    moved = model.moved(np.round(model.xyz + 1.5, 3))
    crystal.write_model(moved, tmp_path / name)
    assert contents_of(crystal.read_model(tmp_path / name)) == contents_of(moved)
    assert model.xyz[0].tolist() == [1, 2, 3]
    assert len(read(tmp_path, TEXT, hydrogens=False)) == 4


def test_what_pdb_cannot_hold_is_not_written(tmp_path):
    structure = gemmi.read_pdb_string(TEXT)
    structure[0][0][2].name = "A1ABC"
    for name, message in (("a.pdb", "write a .cif"), ("a.xyz", "must end in .pdb or .cif")):
        with pytest.raises(crystal.CrystalError, match=message):
            crystal.write_model(crystal.Model(structure), tmp_path / name)
    assert not list(tmp_path.iterdir())


REFMAC = "REMARK   3   ATOM RECORD CONTAINS RESIDUAL B FACTORS ONLY\n"
SUMMED = "REMARK   3   ATOM RECORD CONTAINS SUM OF TLS AND RESIDUAL B FACTORS\n"


@pytest.mark.parametrize(
    ("contents", "note"),
    [
        ("EXPDTA    NEUTRON DIFFRACTION\n" + TEXT, "with neutrons"),
        ("EXPDTA    X-RAY DIFFRACTION; NEUTRON DIFFRACTION\n" + TEXT, "with neutrons"),
        (as_mmcif("EXPDTA    ELECTRON CRYSTALLOGRAPHY\n" + TEXT), "with electrons"),
        (REFMAC + TEXT, "B factors are residual"),
        ("REMARK   3  U VALUES      : RESIDUAL ONLY\n" + TEXT, "B factors are residual"),
        (as_mmcif(TEXT) + "_refine.pdbx_TLS_residual_ADP_flag 'LIKELY RESIDUAL'", "are residual"),
        (SUMMED + "REMARK   3  U VALUES      : RESIDUAL ONLY\n" + TEXT, None),
        ("TITLE     ELECTRON TRANSFER PROTEIN\nEXPDTA    X-RAY DIFFRACTION\n" + TEXT, None),
    ],
    ids=range(8),
)
def test_a_header_that_bears_on_the_scattering_gets_a_note(tmp_path, contents, note):
    assert [note in found for found in read(tmp_path, contents).notes] == ([True] if note else [])


GAP = "LINKR            ASN A   7                     SER A   7A               gap     \n"
LINK = "LINK         N   ASN A   7                CA    CA A 101     1555   1555 12.21  \n"


@pytest.mark.parametrize("names", [("a.pdb", "b.pdb"), ("a.cif", "b.cif.gz", "c.pdb")])
def test_gaps_and_links_survive_but_not_a_link_to_an_absent_atom(tmp_path, names):
    model = read(tmp_path, GAP + LINK + LINK.replace(" N  ", " OD1") + TEXT)
    for name in names:
        crystal.write_model(model, tmp_path / name)
        model = crystal.read_model(tmp_path / name)
    lines = (tmp_path / name).read_text().splitlines(keepends=True)
    assert [line for line in lines if line.startswith("LINK")] == [GAP, LINK]


def test_conect_records_follow_their_atoms(tmp_path):
    text = TEXT.replace("END\n", "CONECT    1    6\nCONECT    6    1    4\nEND\n")
    crystal.write_model(read(tmp_path, text, hydrogens=False), tmp_path / "out.pdb")
    written = gemmi.read_structure(str(tmp_path / "out.pdb"))
    names = {site.atom.serial: str(site) for site in written[0].all()}
    bonds = {names[a]: [names[b] for b in held] for a, held in written.conect_map.items()}
    assert bonds == {"A/ASN 7/N": ["A/CA 101/CA"], "A/CA 101/CA": ["A/ASN 7/N"]}
