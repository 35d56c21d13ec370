"""Carries authors, the citation and the molecules' names between PDB and mmCIF, as gemmi does not.

References:
    wwPDB, Atomic Coordinate Entry Format, version 3.3, for the records' columns.
"""

import re
import textwrap

import gemmi
from gemmi.cif import as_string, quote

from xraygrad.crystal._io import header
from xraygrad.crystal._io.header import Sections


def _rows(categories: Sections, name: str) -> list[dict[str, str]]:
    table = categories.get(name, {})
    return [
        {tag: " ".join(as_string(value).split()) for tag, value in zip(table, row, strict=True)}
        for row in zip(*table.values(), strict=True)
    ]


def _record(start: str, *paragraphs: str) -> list[str]:
    """Wrap text into a record. Its further lines are numbered in the columns that end ``start``."""
    lines = [line for text in paragraphs for line in textwrap.wrap(text.upper(), 78 - len(start))]
    first = f"{start} " if start.startswith("JRNL") else start
    starts = [first, *(f"{start[:-2]}{number:2} " for number in range(2, 100))]
    return [head + line for head, line in zip(starts, lines, strict=False)]


def _joined(lines: list[str], start: int) -> str:
    """Return the text of a record's lines. A line that ends in a hyphen runs on."""
    parts = [line[start:80].strip() for line in lines]
    return "".join(part if part.endswith("-") else f"{part} " for part in parts).strip()


def _names_record(start: str, names: list[str]) -> list[str]:
    """Return a record that lists names such as ``Doe, A.B.`` as ``A.B.DOE``."""
    listed = ", ".join("".join(name.split(", ", 1)[::-1]) for name in names)
    return [line.replace(", ", ",") for line in _record(start, listed)]


def _journal(categories: Sections) -> list[str]:
    cited = next((row for row in _rows(categories, "_citation.") if row.get("id") == "primary"), {})
    authors = _rows(categories, "_citation_author.")
    names = [row.get("name", "") for row in authors if row.get("citation_id") == "primary"]
    journal, volume, page, year = (
        cited.get(tag, "") for tag in ("journal_abbrev", "journal_volume", "page_first", "year")
    )
    volume = f"V.{volume:>4.4}" if volume else ""
    place = f"JRNL        REF    {journal.upper():28.28}  {volume:6} {page:>5.5} {year:4.4}"
    return [
        *_names_record("JRNL        AUTH  ", names),
        *_record("JRNL        TITL  ", cited.get("title", "")),
        *([place] if journal else []),
        *_record("JRNL        PMID  ", cited.get("pdbx_database_id_PubMed", "")),
        *_record("JRNL        DOI   ", cited.get("pdbx_database_id_DOI", "")),
    ]


def as_records(structure: gemmi.Structure) -> Sections:
    """Return the AUTHOR, JRNL, COMPND and HETNAM records of a structure from an mmCIF file."""
    categories, ligands = header.original(structure, True), []
    molecules: list[str] = []
    names = {row.get("id"): row.get("pdbx_description") for row in _rows(categories, "_entity.")}
    chains = {
        part.subchain_id(): chain.name for chain in structure[0] for part in chain.subchains()
    }
    for entity in structure.entities:
        held = [chains[subchain] for subchain in entity.subchains if subchain in chains]
        if entity.entity_type == gemmi.EntityType.Polymer and held and names.get(entity.name):
            molecules += [f"MOL_ID: {len(molecules) // 3 + 1}", f"MOLECULE: {names[entity.name]}"]
            molecules += [f"CHAIN: {', '.join(held)}"]
    hetero = {r.name for chain in structure[0] for r in chain if r.het_flag == "H"} - {"HOH"}
    for row in _rows(categories, "_chem_comp."):
        if row.get("id") in hetero:
            for n, part in enumerate(textwrap.wrap(row.get("name", "").upper(), 54), 1):
                ligands.append(
                    f"HETNAM  {n if n > 1 else '':2} {row['id']:>3} {' ' * (n > 1)}{part}"
                )
    records = {
        "COMPND": _record("COMPND    ", *";\n".join(molecules).splitlines()),
        "AUTHOR": _names_record("AUTHOR    ", list(structure.meta.authors)),
        "JRNL": _journal(categories),
        "HETNAM": ligands,
    }
    return {name: lines for name, lines in records.items() if lines}


def _citation(lines: list[str]) -> Sections:
    def part(name: str) -> list[str]:
        return [line for line in lines if line[12:16].rstrip() == name]

    place = "".join(part("REF")[:1])
    fields = {
        "id": "primary",
        "title": _joined(part("TITL"), 19),
        "journal_abbrev": _joined([line[:47] for line in part("REF")], 19),
        "journal_volume": place[51:55].strip(),
        "page_first": place[56:61].strip(),
        "year": place[62:66].strip(),
        "pdbx_database_id_PubMed": _joined(part("PMID"), 19),
        "pdbx_database_id_DOI": _joined(part("DOI"), 19),
    }
    names = filter(None, map(str.strip, _joined(part("AUTH"), 19).split(",")))
    authors = [quote(re.sub(r"^((?:-?\w{1,3}\.)+)(.+)", r"\2, \1", name)) for name in names]
    return {
        "_citation.": {tag: [quote(text) if text else "?"] for tag, text in fields.items()},
        "_citation_author.": {
            "citation_id": ["primary"] * len(authors),
            "name": authors,
            "ordinal": [str(n + 1) for n in range(len(authors))],
        },
    }


def add_categories(structure: gemmi.Structure, categories: Sections) -> None:
    """Add the citation and the molecules' names of a structure from a PDB file to its mmCIF."""
    records = header.original(structure, False)
    if "JRNL" in records:
        categories |= _citation(records["JRNL"])
    if "COMPND" not in records and "HETNAM" not in records:
        return
    compounds = re.findall(
        r"MOLECULE: ([^;]*);.*?CHAIN: ([^;]*)", _joined(records.get("COMPND", []), 10)
    )
    polymers = {chain.strip(): name for name, held in compounds for chain in held.split(",")}
    names = {}
    for chain in structure[0]:
        for part in chain.subchains():
            own = [
                line[:70]
                for line in records.get("HETNAM", [])
                if line[11:14].strip() == part[0].name
            ]
            if entity := structure.get_entity_of(part):
                is_polymer = entity.entity_type == gemmi.EntityType.Polymer
                names[entity.name] = polymers.get(chain.name) if is_polymer else _joined(own, 15)
    found = [names.get(as_string(key)) for key in categories["_entity."]["id"]]
    categories["_entity."]["pdbx_description"] = [quote(name) if name else "?" for name in found]
