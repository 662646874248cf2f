"""An open slide: its identity, its files, its scale and one of its scanned areas."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Self

from cervscan.common.errors import SlideError
from cervscan.common.files import fingerprint as file_fingerprint
from cervscan.slides.files import (
    area_fingerprint,
    file_states,
    slide_files,
    slide_fingerprint,
    suffix_of,
)
from cervscan.slides.formats import open_reader
from cervscan.slides.image import Image
from cervscan.slides.scale import Scale, require_consistent_scale, settle_scale
from cervscan.slides.view import View

LONGEST_SIDE_MM = 200  # a large-format slide is 76 by 52


class Slide:
    """Coordinates are level-0 pixels of the area, turned upright. `image.frame` leads to QuPath's.

    `area` counts from 1, and must be given if the file has several that do not share a canvas.
    """

    def __init__(self, path: Path, area: int | None = None) -> None:
        self.path, self._area = path, area
        try:
            if suffix_of(path) == ".mrxs" and not path.exists() and path.with_suffix("").is_dir():
                raise SlideError(
                    f"{path}: its folder is here, but this file is missing. Copy it too."
                )
            self.files = slide_files(path)
            self._states = file_states(self.files)
        except OSError as error:
            raise SlideError(
                f"{path}: {error.strerror}. Check the path and its permissions."
            ) from error
        self.reader = open_reader(path, self.files)

    @classmethod
    def reopen(
        cls, path: Path, area: int | None, fingerprint: str | None, size: tuple[int, int] | None
    ) -> Self:
        """Open the slide that a result was made from, and no other that has taken its path."""
        if not path.exists():
            raise SlideError(
                f"{path}: the slide has moved. Screen its new folder, and its results follow."
            )
        with ExitStack() as stack:
            stack.enter_context(slide := cls(path, area))
            # 0.2.0 knew a slide by its first file.
            if fingerprint not in (slide.fingerprint, file_fingerprint(slide.files[0])):
                raise SlideError(f"{path}: another slide has taken this one's place. Put it back.")
            if slide.size != size:
                raise SlideError(
                    f"{path}: an earlier release read it differently. Screen it again."
                )
            stack.pop_all()
        return slide

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release its files."""
        self.reader.close()

    @property
    def area(self) -> int | None:
        """Its number among the file's scanned areas, or None if it is all of them."""
        return self._area if len(self.reader.areas) > 1 else None

    @cached_property
    def image(self) -> Image:
        """The area's pixels and geometry."""
        areas, number = self.reader.areas, self._area
        if number is None and (whole := areas[0] if len(areas) == 1 else self.reader.canvas):
            return whole
        if number is None or not 1 <= number <= len(areas):
            raise SlideError(
                f"{self.path}: it holds {len(areas)} scanned areas. `cervscan detect` screens them "
                f"all. From Python, give `area`, from 1 to {len(areas)}. To label it, export each "
                "area to a file of its own."
            )
        return areas[number - 1]

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in level-0 pixels."""
        return self.image.size

    @cached_property
    def fingerprint(self) -> str:
        """A digest of its content, which stays the same when it is moved or renamed."""
        return area_fingerprint(slide_fingerprint(self.files), self.area)

    def scale(
        self,
        mpp: float | None = None,
        override_mpp: float | None = None,
        image: Image | None = None,
    ) -> Scale:
        """Return its scale, or that of another of its areas, given the user's options."""
        image = image or self.image
        stated = image.stated_mpp
        if stated and image.conflicting_mpp and override_mpp is None:
            require_consistent_scale(self.path, (stated[0], image.conflicting_mpp), mpp)
            stated = None
        scale = settle_scale(self.path, stated, mpp, override_mpp)
        longest_mm = max(image.size[0] * scale.x, image.size[1] * scale.y) / 1000
        if longest_mm > LONGEST_SIDE_MM:
            raise SlideError(
                f"{self.path}: it claims to be {longest_mm:.0f} mm across, over the limit of "
                f"{LONGEST_SIDE_MM} mm. Check its scale, or export it again."
            )
        return scale

    def view(self, scale: Scale, mpp: float, is_scan: bool = True) -> View:
        """Return its pixels resampled to `mpp`. A view that is not for a scan caches little."""
        return View(self.image, scale, mpp, is_scan)

    def require_unchanged(self) -> None:
        """Refuse a slide of which any file has come, gone or changed since it was opened."""
        try:
            unchanged = file_states(slide_files(self.path)) == self._states
        except OSError:
            unchanged = False
        if not unchanged:
            raise SlideError(
                f"{self.path}: it changed while being read. Run again once it has been copied."
            )
