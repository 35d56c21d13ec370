"""The header of a model's file."""

import gemmi


def forget_cell(structure: gemmi.Structure) -> None:
    """Drop what the header says of the cell that the structure had."""
    structure.raw_remarks = [line for line in structure.raw_remarks if line[:10] != "REMARK 290"]


def forget_scores(structure: gemmi.Structure) -> None:
    """Drop what the header says of an earlier refinement."""
    structure.raw_remarks = [line for line in structure.raw_remarks if line[:10] != "REMARK   3"]
    structure.meta.refinement = []
