"""``xraygrad refine``."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from xraygrad._cli._device import add_device, start

if TYPE_CHECKING:
    from xraygrad.crystal import Cycle

PURPOSE = "refine a crystal structure's positions and B factors against its diffraction data"


def _limits(text: str) -> float | tuple[float, float]:
    high, has_low, low = text.partition(":")
    try:
        return (float(high), float(low)) if has_low else float(high)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 2.5 or 2.5:20") from None


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="PDB or mmCIF, gzipped or not")
    add("data", metavar="DATA", help="MTZ or structure-factor mmCIF, gzipped or not")
    add(
        "-o",
        "--output",
        metavar="OUT",
        help="the model, .pdb or .cif, with a .mtz, a .png and a .json beside it "
        "(default: refined.pdb, or refined.cif for mmCIF input)",
    )
    add("--monomers", metavar="DIR", help="the CCP4 monomer library (default: $CLIBD_MON)")
    add(
        "--ligand",
        metavar="CIF",
        action="append",
        default=[],
        help="a restraint dictionary; may be repeated",
    )
    add(
        "--cycles", type=int, metavar="N", help="0 only scores the model (default: until converged)"
    )
    add("--resolution", type=_limits, metavar="HIGH[:LOW]", help="the reflections to use, in Å")
    add(
        "--hydrogens",
        choices=("riding", "input", "none"),
        help="add riding ones, which are not written; refine the model's own; or remove them "
        "(default: input if the model has any or is only scored, else riding)",
    )
    add("--labels", metavar="F,SIGF,FREE", help="the data's columns (default: find them by type)")
    targets = ("rice", "gaussian")
    add("--target", choices=targets, default="rice", help="the X-ray loss (default: rice)")
    add("--weight", type=float, metavar="W", help="the X-ray loss's weight (default: automatic)")
    add_device(command)


def _some(names: list[str]) -> str:
    listed = ", ".join(names[:6])
    return f"{listed} and {len(names) - 6} more" if len(names) > 6 else listed


def _show(cycle: "Cycle") -> None:
    if cycle.number == 0:
        print("cycle       R  R-free    FOM  bonds, Å  angles, °  inverted  cis  weight")
    free = "-" if cycle.r_free is None else f"{cycle.r_free:.4f}"
    line = f"{cycle.number:5}{cycle.r_work:8.4f}{free:>8}{cycle.mean_fom:7.3f}"
    if shape := cycle.geometry:
        line += f"{shape.bond_rmsd:10.4f}{shape.angle_rmsd:11.2f}"
        line += f"{len(shape.inverted):10}{len(shape.cis):5}"
    print(line + ("" if cycle.weight is None else f"{cycle.weight:8.2g}"), flush=True)


def _warn(first: "Cycle", last: "Cycle") -> None:
    if (before := first.geometry) and (after := last.geometry):
        lost = [name for name in before.cis if name not in after.cis]
        for what, names in (
            ("Inverted centres in the input", before.inverted if last is not first else []),
            ("Inverted centres", after.inverted),
            ("Cis peptides, at", [name for name in after.cis if name in before.cis]),
            ("New cis peptides, at", [name for name in after.cis if name not in before.cis]),
            ("Cis peptides that became trans, at", lost),
            ("Bonds over 0.3 Å from their length", after.broken),
        ):
            if names:
                print(f"{what}: {_some(names)}")
        if after.worst:
            print("The worst geometry:", *after.worst[:5], sep="\n  ")
    if last.r_work > 0.45:
        print(
            "R is near that of a random model: check the model's placement and the data's indexing"
        )


def run(options: argparse.Namespace) -> None:
    from xraygrad import crystal
    from xraygrad.crystal._io.output import output_paths
    from xraygrad.crystal._model import model_bytes
    from xraygrad.crystal._placement import reconcile
    from xraygrad.crystal._refine import default_hydrogens

    model = crystal.read_model(options.model)
    data = crystal.read_reflections(
        options.data, options.labels, model=model, resolution=options.resolution
    )
    library = options.monomers or os.environ.get("CLIBD_MON")
    hydrogens = options.hydrogens or default_hydrogens(model, options.cycles, bool(library))
    model, data = reconcile(model, data)
    from_pdb = model.structure.input_format.name == "Pdb"
    output = Path(options.output or ("refined.pdb" if from_pdb else "refined.cif"))
    inputs = [options.model, options.data, *options.ligand]
    name = Path(os.path.realpath(output))
    dictionaries = ["links_and_mods", "mon_lib_list", *model.structure[0].get_all_residue_names()]
    if library and name.stem in dictionaries:
        inputs += Path(library).rglob(f"{name.stem}.cif")
    output_paths(output, inputs)
    model_bytes(model, output)  # refuse now what could not be written later
    restraints, notes = None, ["There is no monomer library, so the geometry is not scored"]
    if options.cycles != 0 or library or hydrogens == "riding":
        restraints = crystal.build_restraints(model, options.monomers, options.ligand)
        notes = restraints.notes
    device = start(options.device)

    print(f"{options.model}: {len(model)} atoms in {data.space_group.xhm()}")
    print(f"{options.data}: {len(data)} reflections to {data.resolution.min():.2f} Å")
    notes = [*model.notes, *data.notes, *notes]
    print(*notes, f"Hydrogens: {hydrogens}", sep="\n")
    print(f"Target: {options.target}, on {device} (a first run compiles its kernels)", flush=True)
    settings = {name: getattr(options, name) for name in ("cycles", "target", "weight")}
    settings |= {"hydrogens": hydrogens, "device": device}
    result = crystal.refine(model, data, restraints, callback=_show, **settings)
    for note in result.notes:
        if note not in notes:
            print(note)
    if result.converged:
        print("Converged: the last cycle hardly lowered R")
    _warn(result.cycles[0], result.cycles[-1])
    print("Wrote {}, {}, {} and {}".format(*crystal.save(result, output)))
