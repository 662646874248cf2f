"""Reading the text files that people make, and writing tables that spreadsheets open rightly."""

import csv
import gzip
import io
import json
import math
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from cervscan.common.errors import LabelError

MAX_BYTES = 256 << 20
MAX_JSON_VALUES = 16_000_000  # about 350,000 boxes; each value takes up to 80 bytes once parsed
_UNPACKING_ERRORS = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)


@lru_cache(4096)
def spelling_key(name: str) -> str:
    """Return what is left of a name without case, width, spaces and punctuation."""
    plain = unicodedata.normalize("NFKC", name)
    return re.sub(r"[\s_.,:*\u2010-\u2015\u2212-]", "", plain).casefold()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _UNPACKING_ERRORS as error:
        cause = getattr(error, "strerror", None) or error
        raise LabelError(f"{path}: cannot be read ({cause}). Check or export it again.") from error


def zipped_names(path: Path) -> list[str]:
    """Return the files in a zip archive, less what macOS adds."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        return [name for name in archive.namelist() if not name.startswith("__MACOSX")]


def read_bytes(path: Path) -> bytes:
    """Return an annotation file's content, unpacked if QuPath gzipped or zipped it."""
    with _reading(path):
        if path.suffix.lower() == ".zip":
            (name,) = zipped_names(path)
            with zipfile.ZipFile(path) as archive:
                content = archive.open(name).read(MAX_BYTES + 1)
        else:
            with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
                content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise LabelError(f"{path}: over the limit of {MAX_BYTES >> 20} MiB. Split it.")
    return content


def read_text(path: Path) -> str:
    """Return a UTF-8 file's text."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise LabelError(
            f"{path}: not UTF-8 text. Save it as UTF-8 (in Excel, CSV UTF-8)."
        ) from error


def read_json(path: Path) -> Any:
    """Return a JSON file's value."""
    content = read_bytes(path)
    # An object takes twice the memory of a list.
    if content.count(b",") + content.count(b"[") + 2 * content.count(b"{") > MAX_JSON_VALUES:
        raise LabelError(
            f"{path}: over the limit of {MAX_JSON_VALUES // 10**6} million values. Export fewer "
            "objects, or leave out their measurements."
        )
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise LabelError(f"{path}: not valid JSON ({error}). Mend or export it again.") from error
    except MemoryError as error:
        raise LabelError(f"{path}: too large for this machine's memory. Split it.") from error


def read_rows(
    path: Path, is_header: Callable[[list[str]], bool], wanted: str
) -> tuple[list[str], Iterator[tuple[str, list[str]]]]:
    """Return a table's header, wherever it is, and each row's place in the file and its cells.

    `wanted` says what a header must name, for the error if there is none.
    """
    lines = read_text(path).splitlines(True)

    def rows(names: list[str], start: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
        table = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        with blaming(str(path)):
            for row in table:
                where, cells = f"{path}, line {start + table.line_num}", list(map(str.strip, row))
                if any(cells[len(names) :]):
                    raise LabelError(f"{where}: more cells than the header has. Quote its text.")
                if any(cells) and cells != names:
                    yield where, (cells + [""] * len(names))[: len(names)]

    with blaming(str(path)):
        for start, line in enumerate(lines, 1):
            for delimiter in ",;\t|":
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if is_header(names := list(map(str.strip, cells))):
                    return names, rows(names, start, delimiter)
    raise LabelError(f"{path}: no header row names {wanted}. Add one.")


def read_table(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's place in the file and its wanted columns."""
    wanted = list(map(spelling_key, columns))
    names, rows = read_rows(
        path, lambda names: set(wanted) <= set(map(spelling_key, names)), ", ".join(columns)
    )
    header = list(map(spelling_key, names))
    if any(header.count(key) > 1 for key in wanted):
        raise LabelError(f"{path}: its header names a column twice. Mend or delete it.")
    places = list(map(header.index, wanted))
    for where, cells in rows:
        yield where, [cells[place] for place in places]


def number(value: object) -> float:
    """Return a finite number, given as a number or as text with a decimal point or comma."""
    text = str(value).strip()
    if "," in text and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"{text!r} has either a decimal comma or a thousands separator")
    try:
        parsed = float(text.replace(",", "."))
    except ValueError:
        parsed = math.nan
    if not math.isfinite(parsed):
        raise ValueError(f"{value!r} is not a plain number such as 998 or 0.5")
    return parsed


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Turn a record's wrong shape into an error that says where the record is."""
    try:
        yield
    except KeyError as error:
        raise LabelError(f"{where}: {error} is missing or unknown. Mend or delete it.") from error
    except RecursionError as error:
        raise LabelError(f"{where}: it nests too deeply. Mend or delete it.") from error
    except (AttributeError, OverflowError, IndexError, TypeError, ValueError, csv.Error) as error:
        raise LabelError(f"{where}: {error}. Mend or delete it.") from error


def as_text(value: str) -> str:
    """Keep a spreadsheet from running a user's text as a formula."""
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table. Text from users must have been through `as_text`."""
    table = csv.writer(buffer := io.StringIO())
    table.writerow(header)
    table.writerows(rows)
    text = buffer.getvalue()
    return text if text.isascii() else f"\ufeff{text}"  # without the mark, Excel misreads UTF-8
