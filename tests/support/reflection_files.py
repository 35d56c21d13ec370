"""Small reflection files, made to order."""

import gemmi
import numpy as np

from xraygrad import crystal


def sorted_indices(cell, group, d_min):
    hkl = gemmi.make_miller_array(cell, group, d_min)
    return hkl[np.lexsort(hkl.T[::-1])]


CELL, GROUP = gemmi.UnitCell(21, 23, 25, 90, 90, 90), gemmi.SpaceGroup("P 21 21 21")
HKL = sorted_indices(CELL, GROUP, 2.0)
RNG = np.random.default_rng(0)
F, SIGMA = RNG.uniform(20, 99, len(HKL)).round(1), RNG.uniform(1, 2, len(HKL)).round(1)
FREE = RNG.random(len(HKL)) < 0.07
MEASURED = {"FP F": F, "SIGFP Q": SIGMA}


def mtz_of(columns, hkl=HKL, cell=CELL, group=GROUP, **dataset):
    """An MTZ file's bytes. Each column is named by its label and type, as in ``"FP F"``."""
    mtz = gemmi.Mtz(with_base=True)
    mtz.spacegroup = group
    mtz.add_dataset("test")
    mtz.set_cell_for_all(cell)
    for name, value in dataset.items():
        setattr(mtz.datasets[1], name.removeprefix("own_"), value)
    for name in columns:
        mtz.add_column(*name.split())
    mtz.set_data(np.column_stack([hkl, *columns.values()]).astype("f4"))
    return mtz.write_to_bytes()


def cif_of(columns, lattice=True, hkl=HKL, cell=CELL):
    sides = zip(
        ("length_a", "length_b", "length_c", "angle_alpha", "angle_beta", "angle_gamma"),
        cell.parameters,
        strict=True,
    )
    header = [f"_cell.{k} {v}" for k, v in sides] + [f"_symmetry.space_group_name_H-M '{GROUP.hm}'"]
    tags = [f"_refln.{tag}" for tag in ("index_h", "index_k", "index_l", *columns)]
    rows = [" ".join(map(str, row)) for row in zip(*hkl.T, *columns.values(), strict=True)]
    lines = ["data_test", *(header if lattice else []), "loop_", *tags, *rows, ""]
    return "\n".join(lines).encode()


def read(tmp_path, contents, *labels, **options):
    (path := tmp_path / "data.any").write_bytes(contents)
    return crystal.read_reflections(path, *labels, **options)


def exact_structure_factors(structure, hkl):
    """gemmi's direct sum."""
    calculator = gemmi.StructureFactorCalculatorX(structure.cell)
    return np.array([calculator.calculate_sf_from_model(structure[0], h) for h in hkl.tolist()])
