"""Writing files whole, and telling files apart."""

import hashlib
import os
import uuid
from pathlib import Path

PARTIAL_SUFFIX = ".cervscan-partial"
OUTPUT_MARKER = ".cervscan"  # lists the files in its folder that cervscan wrote
_LISTED_BY_AN_EMPTY_MARKER = "curves.png labels.jpg split.json start.safetensors synthetic.tiff"
_SAMPLE_BYTES = 1 << 20


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Replace `path` in one step, so that it is never seen half-written."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        partial.touch(mode)
        with partial.open("wb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def mark_as_ours(folder: Path, *names: str) -> None:
    """Record that some files of a folder are cervscan's, so that none is taken for a slide."""
    write_atomically(folder / OUTPUT_MARKER, "\n".join(sorted({*marked_as_ours(folder), *names})))


def marked_as_ours(folder: Path) -> list[str]:
    """Return the names of the files that were so recorded. 0.2.0 left the marker empty."""
    try:
        listed = (folder / OUTPUT_MARKER).read_text(errors="replace")
    except OSError:
        return []
    return (listed or _LISTED_BY_AN_EMPTY_MARKER).split()


def fingerprint(path: Path) -> str:
    """Hash a file's length, beginning, middle and end: quick on a slide of many gigabytes."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in sorted({0, max(size - _SAMPLE_BYTES, 0) // 2, max(size - _SAMPLE_BYTES, 0)}):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
