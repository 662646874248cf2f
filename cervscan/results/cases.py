"""A lab's own columns for its slides, such as accession number, age and HPV result."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from cervscan.common.errors import LabelError
from cervscan.common.files import write_atomically
from cervscan.common.text import read_rows, spelling_key
from cervscan.results.summary import read_record, record_text

STORED = ".cervscan-cases"
_FORMAT_VERSION = 1
_MOST_COLUMNS = 100
_SLIDE_HEADING = re.compile(
    r"(slide|file|path|image|scan|barcode|accession|case|specimen|sample|lab(?=n|i|#))"
    r"(name|id|no|nr|number|#)?"
)


_PATIENT_HEADING = re.compile(
    r"(patient|mrn|(nhs|hospital|medicalrecord)(?=n|i|#))(id|no|nr|number|#)?"
)
_CASE_HEADING = re.compile(r"(accession|case)(id|no|nr|number|#)?")


def patient_in(columns: Mapping[str, str]) -> str | None:
    """Return what a row of a lab's table calls its patient, or else its case."""
    for heading in (_PATIENT_HEADING, _CASE_HEADING):
        for name, value in columns.items():
            if value and heading.fullmatch(spelling_key(name)):
                return name_key(value)
    return None


def is_slide_heading(name: str) -> bool:
    """Whether a column with this heading may name slides."""
    return bool(_SLIDE_HEADING.fullmatch(spelling_key(name)))


def name_key(name: str) -> str:
    """Return a slide's name or an accession number, as they are compared."""
    return unicodedata.normalize("NFKC", name).strip().replace("\\", "/").casefold()


def names_for(slide: str) -> list[str]:
    """Return the keys by which a table may mean a slide, the most exact first.

    `C27-0103_2.svs` is also `C27-0103`, as scanners add a number or date after `_` or a space.
    """
    path = PurePosixPath(re.sub(r" - area \d+$", "", name_key(slide)))
    stem = path.stem.removesuffix(".ome")
    starts = [stem[: gap.start()] for gap in re.finditer("(?<=.)[_ ]", stem)]
    return [name_key(slide), str(path), path.name, stem, *reversed(starts)]


def naming_column(
    header: Sequence[str], rows: Sequence[Sequence[str]], known: Collection[str]
) -> int:
    """Return which of the columns that may name slides has most of the `known` keys."""
    columns = [k for k, name in enumerate(header) if is_slide_heading(name)]
    return max(
        columns, key=lambda k: len({name_key(r[k]) for r in rows if name_key(r[k]) in known})
    )


@dataclass(frozen=True)
class Case:
    """A row of a lab's table."""

    name: str  # what it calls its slide
    table: str
    columns: dict[str, str]


@dataclass(frozen=True)
class CaseTable:
    """A table as the lab saved it."""

    path: Path
    header: list[str]
    rows: list[tuple[str, list[str]]]  # where each is, and its cells

    @classmethod
    def read(cls, path: Path) -> CaseTable:
        """Read a table with a column that names slides."""
        header, rows = read_rows(
            path, lambda names: any(map(is_slide_heading, names)), "Slide, Accession or Case"
        )
        named = list(filter(None, header))
        if len(named) > _MOST_COLUMNS or len(set(named)) < len(named):
            raise LabelError(
                f"{path}: it needs at most {_MOST_COLUMNS} columns, named differently."
            )
        return cls(path, header, list(rows))

    def cases(self, known: Collection[str]) -> dict[str, Case]:
        """Return its rows by key. `known` holds the keys of the slides."""
        column = naming_column(self.header, [cells for _, cells in self.rows], known)
        cases: dict[str, Case] = {}
        for where, cells in self.rows:
            columns = {name: cell for name, cell in zip(self.header, cells, strict=True) if name}
            name = cells[column] or f"no name ({where.rpartition(', ')[2]})"
            case = Case(name, str(self.path.absolute()), columns)
            if cases.setdefault(name_key(name), case) != case:
                raise LabelError(f"{where}: {name!r} has an earlier row that differs. Keep one.")
        return cases


@dataclass(frozen=True)
class Cases:
    """The cases of a results folder, from every table that was given for it."""

    by_key: dict[str, Case] = field(default_factory=dict)
    format_version: int = _FORMAT_VERSION

    @classmethod
    def load(cls, root: Path) -> Cases:
        """Return what is stored in a results folder."""
        return read_record(root / STORED, cls, _FORMAT_VERSION) or cls()

    def add(self, table: CaseTable, slides: Iterable[str], root: Path) -> Cases:
        """Store a table's cases. A case that has left the table stays only if it has a slide."""
        known = {key for slide in slides for key in names_for(slide)}
        source = str(table.path.absolute())
        kept = {
            key: case for key, case in self.by_key.items() if case.table != source or key in known
        }
        write_atomically(root / STORED, record_text(cases := Cases(kept | table.cases(known))))
        return cases

    @property
    def headings(self) -> list[str]:
        """The lab's own, in its order."""
        return list(dict.fromkeys(name for case in self.by_key.values() for name in case.columns))

    def of(self, slide: str) -> Case | None:
        """Return the case of the slide with this name."""
        keys = names_for(slide) if self.by_key else ()
        return next((self.by_key[key] for key in keys if key in self.by_key), None)

    def cells(self, slide: str, headings: Sequence[str]) -> list[str]:
        """Return a slide's values under some headings."""
        case = self.of(slide)
        return [case.columns.get(name, "") if case else "" for name in headings]

    def unmatched(self, slides: Iterable[str]) -> dict[str, list[str]]:
        """Return the cases with no slide and the slides with no case, each under those words."""
        found = {slide: self.of(slide) for slide in slides} if self.by_key else {}
        used = {case.name for case in found.values() if case}
        lists = {
            "Cases with no slide": [c.name for c in self.by_key.values() if c.name not in used],
            "Slides with no case": [slide for slide, case in found.items() if case is None],
        }
        return {words: names for words, names in lists.items() if names}
