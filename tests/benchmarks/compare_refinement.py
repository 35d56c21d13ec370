"""Refine six real structures with ``xraygrad refine`` and with servalcat: ``nox -s refinement``.

Both programs add riding hydrogens, and servalcat's start declares the links that xraygrad finds.
Each is timed as a whole command. gemmi then scores both results alike, without hydrogens.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import gemmi
import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "support"))

from crystal_oracles import scored_by_gemmi, shaken
from xraygrad import crystal

#: Each start's model and data, and whether the model is shaken first.
PAIRS = {
    "4HG7": ("4hg7.cif.gz", "4hg7-sf.cif.gz", True),
    "1EHZ": ("1ehz.pdb.gz", "1ehz.mtz.gz", False),
    "5D5W": ("5d5w_mr.pdb.gz", "5d5w.mtz.gz", False),
    "2R4R": ("2r4r.pdb.gz", "2r4r.mtz.gz", False),
    "2H6O": ("2h6o.pdb.gz", "2h6o.mtz.gz", False),
    "1G8A": ("1g8a.pdb.gz", "1g8a.mtz.gz", True),
}


def spoilt(model):
    """The model shaken by 0.3 Å rms, with every atom isotropic and at the mean B."""
    structure, mean_b = shaken(model, 0.3).structure, model.b_factors.mean()
    for site in structure[0].all():
        site.atom.aniso, site.atom.b_iso = gemmi.SMat33f(0, 0, 0, 0, 0, 0), mean_b
    return crystal.Model(structure)


def write_start(name, source, folder):
    """Write the starts, and one MTZ with the amplitudes and the free set for both programs."""
    model_file, data_file, shake = PAIRS[name]
    model = crystal.read_model(source / model_file, hydrogens=False)
    data = crystal.read_reflections(source / data_file)
    start = spoilt(model) if shake else model
    crystal.write_model(start, folder / "start.pdb")
    crystal.write_model(crystal.build_restraints(start)._with_links(start), folder / "linked.pdb")
    mtz = gemmi.Mtz(with_base=True)
    mtz.spacegroup = data.space_group
    mtz.add_dataset("data")
    mtz.set_cell_for_all(data.cell)
    for label, kind in (("FP", "F"), ("SIGFP", "Q"), ("FREE", "I")):
        mtz.add_column(label, kind)
    mtz.set_data(np.column_stack([data.hkl, data.amplitudes, data.sigmas, ~data.free]).astype("f4"))
    mtz.write_to_file(str(folder / "data.mtz"))


def command_of(program, device):
    if program == "xraygrad":
        entry = "import sys; from xraygrad._cli import main; sys.exit(main())"
        flags = f"refine start.pdb data.mtz -o xraygrad.pdb --device {device}"
        return [sys.executable, "-c", entry, *flags.split()]
    flags = (
        "refine_xtal_norefmac --model linked.pdb --hklin data.mtz --labin FP,SIGFP,FREE --free 0 "
        "-s xray --ncycle 10 --hydrogen all -o servalcat"
    )
    return [sys.executable, "-m", "servalcat", *flags.split()]


def run(program, device, folder):
    """Run a program in a folder, and return its wall time in seconds."""
    started = time.perf_counter()
    with (folder / f"{program}.out").open("w") as log:
        subprocess.run(command_of(program, device), cwd=folder, stdout=log, check=True)
    return time.perf_counter() - started


def score(path):
    """Score a model against the data beside it, and against the restraints of its start."""
    start, model = crystal.read_model(path.with_name("start.pdb")), crystal.read_model(path)
    data = crystal.read_reflections(path.with_name("data.mtz"))
    r_work, r_free = scored_by_gemmi(model.structure, data)
    place = {model.label(atom): atom for atom in range(len(model))}
    xyz = model.xyz[[place[start.label(atom)] for atom in range(len(start))]]
    restraints = crystal.build_restraints(start)
    before, after = restraints.geometry(start.xyz), restraints.geometry(xyz)
    inverted = len(set(after.inverted) - set(before.inverted))
    return {"r_work": r_work, "r_free": r_free, "bonds": after.bond_rmsd, "inverted": inverted}


def compare(options, scratch):
    """Yield a row for each start and program."""
    source = Path(os.environ["XRAYGRAD_DATA"]) / "crystal"
    with tarfile.open(source / "monomers_extended.tar.gz") as archive:
        archive.extractall(scratch, filter="data")
    os.environ["CLIBD_MON"] = str(scratch / "monomers")
    for name in options.pairs:
        folder = scratch / name
        folder.mkdir(exist_ok=True)
        write_start(name, source, folder)
        for program in [options.only] if options.only else ["xraygrad", "servalcat"]:
            seconds = min(run(program, options.device, folder) for _ in range(options.repeats))
            scores = score(folder / f"{program}.pdb")
            yield {"pair": name, "program": program, **scores, "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("pairs", nargs="*", default=list(PAIRS), help=f"any of {list(PAIRS)}")
    add("--device", default="cpu", help="xraygrad's device (default: cpu)")
    add("--only", choices=["xraygrad", "servalcat"], help="run just this program")
    add("--repeats", type=int, default=2, help="time the best of so many: a first run compiles")
    add("--json", type=Path, help="also write the rows here")
    add("--keep", type=Path, help="keep the files and logs in this folder")
    options, rows = parser.parse_args(), []
    print("start  program         R  R-free  bonds, Å  newly inverted  time, s")
    with tempfile.TemporaryDirectory() as temporary:
        for row in compare(options, (options.keep or Path(temporary)).resolve()):
            line = "{pair:7}{program:9}{r_work:8.4f}{r_free:8.4f}{bonds:10.4f}{inverted:16}"
            print(line.format(**row) + f"{row['seconds']:9.1f}", flush=True)
            rows.append(row)
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))
    for program in dict.fromkeys(row["program"] for row in rows):
        mean = np.mean([row["r_free"] for row in rows if row["program"] == program])
        print(f"The mean R-free of {program} is {mean:.4f}")


if __name__ == "__main__":
    main()
