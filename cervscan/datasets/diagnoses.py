"""A lab's table of slides and their diagnoses."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cervscan.common.errors import LabelError
from cervscan.common.text import as_text, read_rows, spelling_key
from cervscan.datasets.diagnosis_wording import parse_diagnosis
from cervscan.datasets.options import read_options
from cervscan.model import bethesda
from cervscan.results import cases

_DIAGNOSIS_HEADING = re.compile(
    r"(?=.)(final|cytology|cytological|pap|bethesda)*"
    r"(label|diagnosis|dx|category|class|interpretation|result)?"
)
_NAMED = 5
_MAX_UNKNOWN_SHOWN = 50


@dataclass(frozen=True)
class Diagnoses:
    """What is known of whole slides."""

    by_slide: dict[Path, str] = field(default_factory=dict)  # a Bethesda category, or `ABNORMAL`
    patients: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # on what was left out


def read_diagnoses(table: Path, slides: Mapping[Path, str]) -> Diagnoses:
    """Read a table that has a column of slides or cases, and one of diagnoses.

    `slides` gives each slide's path below its folder. A case's diagnosis goes to all its slides.
    """
    header, lines = read_rows(
        table,
        lambda names: any(map(cases.is_slide_heading, names)) and bool(_diagnosis_columns(names)),
        "slides and their diagnoses, as Slide,Label or Accession,Diagnosis do",
    )
    if len(columns := _diagnosis_columns(header)) > 1:
        both = " and ".join(header[k] for k in columns)
        raise LabelError(f"{table}: {both} may each be the diagnosis. Call the right one Label.")
    rows, keys = list(lines), {path: _keys(path, name) for path, name in slides.items()}
    known = {key for each in keys.values() for key in each}
    naming = cases.naming_column(header, [cells for _, cells in rows], known)
    stated = {cases.name_key(cells[naming]) for _, cells in rows}
    by_key = defaultdict(list)
    for path, each in keys.items():
        by_key[next((key for key in each if key in stated), None)].append(path)

    found, left_out = Diagnoses(), defaultdict(list)
    mapping, unknown = _read_mapping(table.parent), dict[str, str]()
    for where, cells in rows:
        name, label, row = cells[naming], cells[columns[0]], dict(zip(header, cells, strict=True))
        named = by_key[cases.name_key(name)]
        if why := _why_left_out(label, row, bool(named)):
            left_out[why].append(name)
            continue
        if len({path.stem.casefold() for path in named}) < len(named):
            raise LabelError(
                f"{where}: {len(named)} slides are called {name!r}. Give its path below the folder."
            )
        if not (diagnosis := mapping.get(_normalize_text(label)) or parse_diagnosis(label)):
            unknown.setdefault(_normalize_text(label), f"{label!r} ({where.rpartition(', ')[2]})")
            continue
        for path in named:
            earlier = found.by_slide.setdefault(path, diagnosis)
            if (earlier == bethesda.NORMAL) != (diagnosis == bethesda.NORMAL):
                raise LabelError(
                    f"{where}: {name!r} is labelled both normal and abnormal. Keep one row."
                )
            if patient := cases.patient_in(row) or (name if len(named) > 1 else None):
                found.patients[path] = patient
    if unknown:
        raise LabelError(
            f"{table}: unknown labels: {list_names(list(unknown.values()), _MAX_UNKNOWN_SHOWN)}. "
            "Use Bethesda's wording, or map each under [diagnoses] in cervscan.toml beside the "
            'table, as in "Pap IIID" = "LSIL".'
        )
    found.notes.extend(left_out_note(f"rows that {why}", names) for why, names in left_out.items())
    if not found.by_slide:
        raise LabelError(
            f"{table}: no row gives the diagnosis of any of these slides. "
            f"Check the names under {header[naming]}. {' '.join(found.notes)}"
        )
    return found


def left_out_note(what: str, names: Sequence[str]) -> str:
    """Return a sentence that counts what was left out, and names the first few."""
    return f"Left out, {what}: {list_names(names)}."


def list_names(names: Sequence[str], limit: int = _NAMED) -> str:
    """Return the first `limit` names, and a count of the rest."""
    return ", ".join(names[:limit]) + f" and {len(names) - limit:,} more" * (len(names) > limit)


def _read_mapping(directory: Path) -> dict[str, str]:
    mapping = {}
    for text, meaning in (read_options(directory).diagnoses or {}).items():
        if not (diagnosis := parse_diagnosis(str(meaning))):
            raise LabelError(
                f"{directory / 'cervscan.toml'}: {text!r} is mapped to {meaning!r}. "
                "Map it to a Bethesda category, normal or abnormal."
            )
        mapping[_normalize_text(text)] = diagnosis
    return mapping


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())


def _diagnosis_columns(header: Sequence[str]) -> list[int]:
    """A lab's own columns follow ours in conclusions.csv, and `label` wins over any other."""
    keys = list(map(spelling_key, header))
    if "label" in keys and "signouts" not in keys:
        return [k for k, key in enumerate(keys) if key == "label"]
    columns = [k for k, key in enumerate(keys) if _DIAGNOSIS_HEADING.fullmatch(key)]
    return columns[:1] if "signouts" in keys else columns


def _keys(path: Path, name: str) -> list[str]:
    exact = map(cases.name_key, (path.absolute().as_posix(), as_text(name)))
    return [*exact, *cases.names_for(name)]


def _why_left_out(label: str, row: Mapping[str, str], has_slide: bool) -> str | None:
    values = {spelling_key(heading): spelling_key(value) for heading, value in row.items()}
    verdicts = (spelling_key(label), values.get("adequacy", ""))
    reasons = {
        "are unsatisfactory": any(each.startswith(("unsat", "inadequate")) for each in verdicts),
        "have no diagnosis": not label,
        "reviewers disagree on": values.get("state") == "disagreement",
        "name no slide here": not has_slide,
    }
    return next((why for why, holds in reasons.items() if holds), None)
