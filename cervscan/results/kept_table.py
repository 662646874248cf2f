"""A CSV file that cervscan keeps up to date, and that people open and edit in a spreadsheet."""

import errno
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cervscan.common.files import write_atomically
from cervscan.results.history import dated, digest


class KeptTable:
    """A table that someone has edited is set aside, and a locked one is no error."""

    def __init__(self, path: Path, notify: Callable[[str], None]) -> None:
        self._path, self._notify = path, notify
        self._while_locked = path.with_stem(f"{path.stem} (latest)")
        self._digests = path.with_name(f".cervscan-{path.stem}")  # of the last tables written

    def write(self, text: str) -> str | None:
        """Replace the table. Returns a warning if it is locked."""
        table = text.encode(errors="replace")
        try:
            self._write(self._path, table)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EFBIG):
                raise
            with suppress(OSError):
                self._write(self._while_locked, table)
            return (
                f"{self._path} cannot be replaced, perhaps as it is open in a spreadsheet. "
                f"The current list is in {self._while_locked.name}."
            )
        with suppress(OSError):
            self._set_aside(self._while_locked)
            self._while_locked.unlink(missing_ok=True)
        return None

    def _write(self, path: Path, table: bytes) -> None:
        self._set_aside(path)
        present = {digest(_readable(each)) for each in (self._path, self._while_locked)}
        write_atomically(self._digests, "\n".join({*self._written() & present, digest(table)}))
        write_atomically(path, table)

    def _set_aside(self, path: Path) -> None:
        if path.exists() and digest(path.read_bytes()) not in self._written():
            # Without the record, as 0.2.0 kept none, it may or may not have been edited.
            kept = path.replace(dated(path, "edited" if self._written() else "of"))
            self._notify(f"{kept} keeps the list as it was.")

    def _written(self) -> set[str]:
        return set(_readable(self._digests).decode(errors="replace").split())


def _readable(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""
