"""Reading back the pictures that a slide's review.html holds, whichever release wrote it."""

import base64
import json
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path


@dataclass
class StoredCell:
    """A cell that the page shows."""

    id: str
    name: str
    box_qupath: list[float]
    plane: int
    is_normal: bool  # it is shown for comparison
    is_brightened: bool = False
    abnormality: float = 0
    jpeg: bytes = field(default=b"", repr=False)


class StoredGallery(HTMLParser):
    """The cells of one page, and its coverage map as a JPEG."""

    def __init__(self, page: Path) -> None:
        super().__init__()
        self.cells: list[StoredCell] = []
        self.findings: list[StoredCell] = []  # the first gallery, which 0.3.0 and earlier lack
        self.coverage_map = b""
        self._last: StoredCell | None = None
        self._section, self._in_score = "", False
        self.feed(page.read_text("utf-8", "replace"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = {name: value or "" for name, value in attrs}
        self._section = given.get("id", self._section)
        self._in_score = given.get("title", "").lower().startswith("abnormality")
        if tag == "figure":
            box, plane = json.loads(given["data-box"]), int(given["data-plane"])
            flags = self._section == "normals", "data-brightened" in given
            self._last = StoredCell(given["data-id"], given["data-name"], box, plane, *flags)
            (self.findings if self._section == "findings" else self.cells).append(self._last)
        elif tag == "img":
            jpeg = base64.b64decode(given["src"].partition(",")[2])
            if self._section == "map":
                self.coverage_map = jpeg
            elif self._last:
                self._last.jpeg = jpeg

    def handle_data(self, data: str) -> None:
        if self._in_score and self._last:
            self._last.abnormality, self._in_score = float(data), False
