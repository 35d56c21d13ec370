"""A refinement's figures, as a deposited model states them: REMARK 3, or mmCIF's ``_refine``."""

import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import gemmi
import numpy as np

import xraygrad
from xraygrad.crystal._intensities import shells_of
from xraygrad.crystal._io import header
from xraygrad.crystal._io.model_writing import Scores
from xraygrad.crystal._model import Mask, Model
from xraygrad.crystal._solve.agreement import r_factor

if TYPE_CHECKING:
    from xraygrad.crystal._refine import Refinement

_METHOD = "X-RAY DIFFRACTION"
_RIDING = "XRAYGRAD ADDED RIDING HYDROGENS, WHICH ARE NOT WRITTEN."
_TARGETS = {"rice": "MAXIMUM LIKELIHOOD", "gaussian": "LEAST SQUARES"}
#: Each figure's item in ``_refine``, and its name in REMARK 3 under its heading there.
_LAYOUT = {
    "": {"pdbx_stereochemistry_target_values": "REFINEMENT TARGET"},
    "DATA USED IN REFINEMENT.": {
        "ls_d_res_high": "RESOLUTION RANGE HIGH (ANGSTROMS)",
        "ls_d_res_low": "RESOLUTION RANGE LOW  (ANGSTROMS)",
        "ls_percent_reflns_obs": "COMPLETENESS FOR RANGE        (%)",
        "ls_number_reflns_obs": "NUMBER OF REFLECTIONS",
    },
    "FIT TO DATA USED IN REFINEMENT.": {
        "pdbx_ls_cross_valid_method": "CROSS-VALIDATION METHOD",
        "ls_R_factor_obs": "R VALUE     (WORKING + TEST SET)",
        "ls_R_factor_R_work": "R VALUE            (WORKING SET)",
        "ls_R_factor_R_free": "FREE R VALUE",
        "ls_percent_reflns_R_free": "FREE R VALUE TEST SET SIZE   (%)",
        "ls_number_reflns_R_free": "FREE R VALUE TEST SET COUNT",
    },
    "B VALUES.": {"B_iso_mean": "MEAN B VALUE      (OVERALL, A**2)"},
    "OVERALL ANISOTROPIC B VALUE.": {
        f"aniso_B[{i}][{j}]": f"B{i}{j} (A**2)" for i, j in ("11", "22", "33", "12", "13", "23")
    },
    "BULK SOLVENT MODELLING.": {
        "solvent_model_details": "METHOD USED",
        "solvent_model_param_ksol": "KSOL",
        "solvent_model_param_bsol": "BSOL",
    },
}
#: The same for ``_refine_ls_shell``, of which REMARK 3 holds the last row.
_SHELL_LAYOUT = {
    "pdbx_total_number_of_bins_used": "TOTAL NUMBER OF BINS USED",
    "d_res_high": "BIN RESOLUTION RANGE HIGH       (A)",
    "d_res_low": "BIN RESOLUTION RANGE LOW        (A)",
    "percent_reflns_obs": "BIN COMPLETENESS (WORKING+TEST) (%)",
    "number_reflns_R_work": "REFLECTIONS IN BIN    (WORKING SET)",
    "R_factor_R_work": "BIN R VALUE           (WORKING SET)",
    "R_factor_R_free": "BIN FREE R VALUE",
    "number_reflns_R_free": "BIN FREE R VALUE TEST SET COUNT",
}


class Shell(NamedTuple):
    """The final fit in a range of resolution."""

    #: The limits, in Å.
    d_max: float
    d_min: float
    #: The share of the possible reflections that are used.
    completeness: float
    working_reflections: int
    free_reflections: int
    #: Either is None if there are no such reflections.
    r_work: float | None
    r_free: float | None


def had_riding_hydrogens(model: Model) -> bool:
    """Return whether the header says that xraygrad scored this model with riding hydrogens."""
    return _RIDING in header.refinement_text(model.structure)


def fit_by_shell(result: "Refinement", max_shells: int = 12) -> list[Shell]:
    """Return the fit in shells of equal numbers of reflections, from low resolution to high."""
    data, f_model, shells = result.data, result.coefficients["model"], []
    number, spacing = shells_of(data._squares, 100, max_shells), data.resolution
    hkl = gemmi.make_miller_array(data.cell, data.space_group, 0.999 * spacing.min())
    possible = data.cell.calculate_d_array(hkl)
    for rows in (number == n for n in range(number.max() + 1)):
        d_max, d_min = float(spacing[rows].max()), float(spacing[rows].min())
        inside = np.sum((possible >= d_min * (1 - 1e-6)) & (possible <= d_max * (1 + 1e-6)))
        sets = rows & ~data.free, rows & data.free
        working, free = (int(chosen.sum()) for chosen in sets)
        r_work, r_free = (r_factor(data, f_model, chosen) for chosen in sets)
        completeness = float(rows.sum() / max(inside, rows.sum()))
        shells.append(Shell(d_max, d_min, completeness, working, free, r_work, r_free))
    return shells


def _fixed(number: float | None, decimals: int) -> str | None:
    return None if number is None else f"{round(number, decimals) + 0.0:.{decimals}f}"


def _overall(result: "Refinement") -> dict[str, Any]:
    """Return the items of ``_refine``. One that is not known is None."""
    data, last, (whole,) = result.data, result.cycles[-1], fit_by_shell(result, 1)
    details = f"{last.number} CYCLES." if last.number else "THE MODEL WAS SCORED, AND NOT REFINED."
    tensor = [_fixed(b, 2) for b in result.overall_b or [None] * 6]
    r_all = r_factor(data, result.coefficients["model"], np.ones(len(data), bool))
    return {
        "pdbx_refine_id": _METHOD,
        "pdbx_diffrn_id": 1,
        "pdbx_stereochemistry_target_values": _TARGETS[result.target],
        "ls_d_res_high": _fixed(whole.d_min, 2),
        "ls_d_res_low": _fixed(whole.d_max, 2),
        "ls_percent_reflns_obs": _fixed(100 * whole.completeness, 1),
        "ls_number_reflns_obs": len(data),
        "ls_number_reflns_R_work": whole.working_reflections,
        "ls_number_reflns_R_free": whole.free_reflections,
        "ls_percent_reflns_R_free": _fixed(100 * data.free.mean(), 1),
        "pdbx_ls_cross_valid_method": "FREE R-VALUE" if data.free.any() else "NONE",
        "ls_R_factor_obs": _fixed(r_all, 4),
        "ls_R_factor_R_work": _fixed(last.r_work, 4),
        "ls_R_factor_R_free": _fixed(last.r_free, 4),
        "B_iso_mean": _fixed(result.model.b_factors[_heavy(result.model)].mean(), 2),
        **dict(zip(_LAYOUT["OVERALL ANISOTROPIC B VALUE."], tensor, strict=True)),
        "solvent_model_details": "FLAT BULK SOLVENT MODEL",
        "solvent_model_param_ksol": _fixed(result.k_sol, 3),
        "solvent_model_param_bsol": _fixed(result.b_sol, 1),
        "details": details + (f"\n{_RIDING}" if result.hydrogens == "riding" else ""),
    }


def _heavy(model: Model) -> Mask:
    return ~model._hydrogen | model._hydrogen.all()


def _atom_counts(model: Model) -> dict[str, int]:
    """Count the atoms other than hydrogen by their kind, under the names of ``_refine_hist``."""
    protein, nucleic = "pdbx_number_atoms_protein", "pdbx_number_atoms_nucleic_acid"
    ligand, solvent = "pdbx_number_atoms_ligand", "number_atoms_solvent"
    counts = dict.fromkeys((protein, nucleic, ligand, solvent), 0)
    for part in model.structure[0].subchains():
        kind = solvent if part[0].is_water() else ligand
        if part[0].entity_type == gemmi.EntityType.Polymer:
            kind = protein if "Peptide" in part.check_polymer_type().name else nucleic
        counts[kind] += sum(not atom.is_hydrogen() for residue in part for atom in residue)
    return counts | {"number_atoms_total": sum(counts.values())}


def _shell_items(shell: Shell, count: int) -> dict[str, Any]:
    values = (
        count,
        _fixed(shell.d_min, 3),
        _fixed(shell.d_max, 3),
        _fixed(100 * shell.completeness, 1),
        shell.working_reflections,
        _fixed(shell.r_work, 4),
        _fixed(shell.r_free, 4),
        shell.free_reflections,
    )
    return dict(zip(_SHELL_LAYOUT, values, strict=True))


def _category(*rows: dict[str, Any]) -> dict[str, list[str]]:
    rows = tuple({"pdbx_refine_id": _METHOD} | row for row in rows)
    return {
        tag: ["?" if row[tag] is None else gemmi.cif.quote(str(row[tag])) for row in rows]
        for tag in rows[0]
    }


def _paragraph(heading: str, figures: dict[str, Any]) -> list[str]:
    width = max(map(len, figures))
    lines = [f"  {name:{width}} : {'NULL' if v is None else v}" for name, v in figures.items()]
    return ["", f" {heading}", *lines] if heading else ["", *lines]


def scores_of(result: "Refinement", shells: list[Shell]) -> Scores:
    """Return the last cycle's figures for the model's header."""
    overall, geometry, atoms = (
        _overall(result),
        result.cycles[-1].geometry,
        _atom_counts(result.model),
    )
    bins = [_shell_items(shell, len(shells)) for shell in shells]
    limits = {"d_res_high": overall["ls_d_res_high"], "d_res_low": overall["ls_d_res_low"]}
    categories = {
        "_refine.": _category(overall),
        "_refine_hist.": _category({"cycle_id": "LAST", **atoms, **limits}),
        "_refine_ls_shell.": _category(*bins[::-1]),
    }
    lines = _paragraph("REFINEMENT.", {"PROGRAM    ": f"XRAYGRAD {xraygrad.__version__}"})
    for heading, names in _LAYOUT.items():
        lines += _paragraph(heading, {name: overall[tag] for tag, name in names.items()})
    last_bin = {name: bins[-1][tag] for tag, name in _SHELL_LAYOUT.items()}
    lines += _paragraph("FIT IN THE HIGHEST RESOLUTION BIN.", last_bin)
    kinds = (f"{kind} ATOMS" for kind in ("PROTEIN", "NUCLEIC ACID", "HETEROGEN", "SOLVENT"))
    counted = dict(zip(kinds, atoms.values(), strict=False))
    lines += _paragraph("NUMBER OF NON-HYDROGEN ATOMS USED IN REFINEMENT.", counted)
    if geometry:
        bonds, angles = _fixed(geometry.bond_rmsd, 4), _fixed(geometry.angle_rmsd, 2)
        categories["_refine_ls_restr."] = _category(
            {"type": "o_bond_d", "dev_ideal": bonds}, {"type": "o_angle_deg", "dev_ideal": angles}
        )
        deviations = {
            "BOND LENGTHS                       (A)": bonds,
            "BOND ANGLES                  (DEGREES)": angles,
        }
        lines += _paragraph("RMS DEVIATIONS FROM IDEAL VALUES.", deviations)
    lines += ["", " OTHER REFINEMENT REMARKS:", *(f" {t}" for t in overall["details"].split("\n"))]
    return Scores([f"REMARK   3 {line}" for line in lines], categories)


def _cis_peptides(structure: gemmi.Structure) -> list[gemmi.CisPep]:
    found = []
    for chain in structure[0]:
        for first, second in itertools.pairwise(chain.get_polymer().first_conformer()):
            tail, head = first.find_atom("C", "*"), second.find_atom("N", "*")
            omega = math.degrees(gemmi.calculate_omega(first, second))
            if tail and head and tail.pos.dist(head.pos) < 2 and abs(omega) < 90:
                peptide = gemmi.CisPep()
                peptide.partner_c = gemmi.AtomAddress(chain.name, first.seqid, first.name, "")
                peptide.partner_n = gemmi.AtomAddress(chain.name, second.seqid, second.name, "")
                peptide.model_num, peptide.reported_angle = structure[0].num, round(omega, 2)
                found.append(peptide)
    return found


def final_structure(result: "Refinement") -> gemmi.Structure:
    """Return the refined structure, with its method, resolution and cis peptides in its header."""
    structure = result.model.structure.clone()
    header.forget_scores(structure)
    header.drop_remarks(structure, 2)
    structure.resolution = result.data.resolution.min()
    if "_exptl.method" not in structure.info and not structure.meta.experiments:
        structure.info["_exptl.method"] = _METHOD
    structure.cispeps = _cis_peptides(structure)
    return structure
